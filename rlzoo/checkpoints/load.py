"""Opening any checkpoint that rlzoo reads."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from rlzoo import limits
from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.array_stores import is_orbax
from rlzoo.checkpoints.containers.contents import Contents, reading
from rlzoo.checkpoints.containers.table import open_contents
from rlzoo.checkpoints.frameworks.framework import Framework
from rlzoo.checkpoints.frameworks.table import BARE, FRAMEWORKS, framework_of
from rlzoo.checkpoints.hub.fetching import fetch_checkpoint
from rlzoo.checkpoints.robot.run_folder import tasks_beside
from rlzoo.checkpoints.statistics import second_set_error
from rlzoo.checkpoints.statistics_files import read_statistics
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, shorten
from rlzoo.files import user_path
from rlzoo.hub import is_on_hub, place_of
from rlzoo.questions import NO_STATISTICS, without
from rlzoo.spaces.parse import SpaceLike, read_space

_SEARCH_DEPTH, _MOST_LISTED = 3, 10
_FLAG_USES = {
    "module": "RLlib checkpoint folders, and state dicts of several agents",
    "factory": "files of rlzoo, SB3 or RLlib that were saved with your own code",
}


def load(
    path: StrPath,
    obs_space: SpaceLike | None = None,
    act_space: SpaceLike | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    inference_only: bool = False,
    normalize: StrPath | None = None,
    module: str | None = None,
    factory: str | None = None,
) -> Model:
    """Open a trained policy, from rlzoo's own file or from another library's checkpoint.

    `path` is a file, a folder that holds one checkpoint, or hf://ORG/REPO[@REVISION][/FILE] on the
    Hugging Face Hub. Nothing that it names is imported or run, but a local path that ends in .c is
    code, which is compiled and run. `obs_space` and `act_space` give the spaces of a file that
    names none; for any other they must fit the saved ones.
    `options`, such as {"encoder.activation": "elu"}, give what the file does not say. With
    `inference_only`, the parts that only training needs are left out.
    `normalize` is a file of observation statistics, or "none". `module` chooses one of several
    RLlib modules or agents. `factory` names your own code again, for a file saved from it.

    Returns the model, in eval mode. If its actions depend on something that neither the file nor
    the arguments say, an RlzooError names all that is missing.

    >>> rlzoo.save(rlzoo.create_model("mlp", "4", "2"), "policy.safetensors")
    >>> model = load("policy.safetensors")
    >>> rlzoo.Actor(model, backend="eager")(np.zeros((1, 4), np.float32)).shape
    (1,)
    """
    checkpoint = read_checkpoint(
        path, LoadFlags(normalize=normalize, module=module, factory=factory)
    )
    model = checkpoint.model(
        obs_space, act_space, options, inference_only, to_count=checkpoint.opens_unanswered
    )
    for question in model.open_questions:
        warnings.warn(f"{checkpoint.path}: {question.sentence}", stacklevel=2)
    obs = None if obs_space is None else read_space(obs_space, "obs")
    act = None if act_space is None else read_space(act_space, "act")
    # An environment's own spaces do not say that the policy was trained on them.
    unlike = model.training_env.differences(obs, act)
    stated = [flag for flag, space in (("obs", obs), ("act", act)) if space is not None]
    model.training_env = model.training_env.with_answers(*set(stated) - unlike.keys())
    return model


def find_checkpoint(path: StrPath) -> Path:
    """The checkpoint that a path stands for: the file itself, or the only one in a folder."""
    if is_on_hub(path):
        return fetch_checkpoint(path).path
    path = user_path(path)
    found: list[Path] = []
    if path.is_dir():
        with reading(path):
            found = list(islice(checkpoints_in(path), _MOST_LISTED + 1))
    if len(found) == 1:
        return found[0]
    if found:
        lines = [f"  {checkpoint}" for checkpoint in found[:_MOST_LISTED]]
        if len(found) > _MOST_LISTED:
            lines.append("  and older ones")
        raise RlzooError(
            "\n".join([f"{path} holds several checkpoints. Give one of them:", *lines])
        )
    # SB3's own load adds the suffix too.
    if not path.is_file() and Path(f"{path}.zip").exists():
        return Path(f"{path}.zip")
    if path.is_dir():
        raise RlzooError(
            f"the folder {path} holds no checkpoint that rlzoo knows, down to {_SEARCH_DEPTH} "
            "folders below it. Give the file itself, to list its tensors or see why it is not read."
        )
    return path


def checkpoints_in(folder: Path) -> Iterator[Path]:
    """The checkpoints of known frameworks in a folder and its subfolders, newest first.

    A folder that is a checkpoint itself, as RLlib's are, gives only itself.
    """
    candidates: dict[Path, Path] = {}
    waiting = [(folder, 0)]
    for path, depth in waiting:
        is_candidate = path.is_file() or _is_known(path)
        if is_candidate and path.is_dir() and _is_known(Path(f"{path}.zip")):
            # On the Hugging Face Hub, an SB3 archive lies beside its own unzipped copy.
            continue
        if is_candidate:
            # A link such as latest.pt and the file that it leads to are one checkpoint.
            if not (path.is_symlink() and place_of(path) in candidates):
                candidates[place_of(path)] = path
        elif path.is_dir() and depth <= _SEARCH_DEPTH:
            with suppress(PermissionError):
                visible = (child for child in path.iterdir() if not child.name.startswith("."))
                waiting += [(child, depth + 1) for child in sorted(visible)]
            if len(waiting) > limits.FOLDER_ENTRIES:
                raise RlzooError(
                    f"it holds more files than the limit of {limits.FOLDER_ENTRIES:,}. Give the "
                    "checkpoint itself."
                )
    newest_first = sorted(candidates.values(), key=lambda path: -path.stat().st_mtime)
    return filter(_is_known, newest_first)


def _is_known(path: Path) -> bool:
    with suppress(RlzooError), reading(path):
        if is_orbax(path):
            # Its own files are no checkpoints, and reading it says what is wrong with it.
            return True
        contents = open_contents(path)
        return contents is not None and framework_of(contents) in FRAMEWORKS
    return False


def open_checkpoint(path: StrPath) -> tuple[Contents, Framework]:
    """The contents of the checkpoint that a path stands for, and the framework that reads them."""
    return _opened(find_checkpoint(path))


def _opened(path: Path) -> tuple[Contents, Framework]:
    with reading(path):
        contents = open_contents(path)
        framework = framework_of(contents) if contents else None
        if contents is None or framework is None:
            known = ", ".join(framework.name for framework in FRAMEWORKS)
            raise RlzooError(f"it is not a checkpoint that rlzoo knows. It reads those of {known}.")
    return contents, framework


def read_checkpoint(path: StrPath, flags: LoadFlags) -> Checkpoint:
    """Open a file or folder, and translate its network as far as the file allows."""
    fetched = fetch_checkpoint(path) if is_on_hub(path) else None
    # A fetched folder is not searched, since the cache may hold other files in it, code too.
    contents, framework = _opened(fetched.path) if fetched else open_checkpoint(path)
    path = contents.path
    with reading(path):
        if flags.module is not None and "module" in framework.flags and contents.tree is not None:
            contents = _one_agent(contents, flags.module)
            framework, flags = framework_of(contents) or BARE, replace(flags, module=None)
        for flag, use in _FLAG_USES.items():
            if getattr(flags, flag) is not None and flag not in framework.flags:
                raise RlzooError(f"--{flag} has no effect on {path}: it is for {use}.")
        checkpoint = framework.read(contents, flags)
        own, beside = checkpoint.run.robot, tasks_beside(path, is_export=framework.is_export)
        # What rlzoo wrote into a file is of its own run, wherever the file lies.
        if not any(task.source.endswith(".yaml") for task in own):
            checkpoint.run = replace(checkpoint.run, robot=(*own, *beside))
    if fetched:
        checkpoint.origin = fetched.note
        checkpoint.run = replace(checkpoint.run, env_id=checkpoint.run.env_id or fetched.env_id)
    if flags.normalize is not None:
        checkpoint.normalize_given = True
        checkpoint.questions = without("normalize", checkpoint.questions)
    if flags.normalize is not None and flags.normalize != NO_STATISTICS:
        if checkpoint.statistics:
            raise second_set_error(path)
        checkpoint.statistics = checkpoint.as_in_training(read_statistics(flags.normalize))
    return checkpoint


def _one_agent(contents: Contents, key: str) -> Contents:
    if key not in contents.dicts:
        known = shorten(", ".join(contents.dicts), 200) or "none"
        raise RlzooError(f"--module names no dict in it: {shorten(key)}. Its dicts: {known}.")
    return contents.part(key)
