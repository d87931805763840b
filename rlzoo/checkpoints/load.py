"""Opening any checkpoint that rlzoo reads."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from rlzoo import limits
from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints import state_dicts, zoo_format
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Signature, reading
from rlzoo.checkpoints.frameworks import onnx_files
from rlzoo.checkpoints.frameworks.cleanrl import is_flax
from rlzoo.checkpoints.frameworks.rllib import folders
from rlzoo.checkpoints.frameworks.sb3 import files as archive
from rlzoo.checkpoints.frameworks.torchscript import exports
from rlzoo.checkpoints.reader import Reader
from rlzoo.checkpoints.statistics import second_set
from rlzoo.checkpoints.statistics_files import read_statistics
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError
from rlzoo.files import user_path
from rlzoo.questions import NO_STATISTICS, without
from rlzoo.spaces.parse import SpaceLike, read_space

#: The first that recognises a file reads it.
READERS = (
    zoo_format.READER,
    archive.READER,
    folders.READER,
    exports.READER,
    state_dicts.READER,
    onnx_files.READER,
)
_SEARCH_DEPTH, _MOST_LISTED = 3, 10
# By their first bytes, what a clone or a failed download leaves in a checkpoint's place.
_STUBS = {
    b"": "it is empty.",
    b"version https://": "it is a Git LFS pointer, and not the file itself. Run `git lfs pull`.",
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
    """A trained model, in eval mode, from rlzoo's own file or another library's checkpoint.

    Nothing that the file names is imported or run. Spaces, if given, must fit the saved ones.
    `normalize` is a file of observation statistics or "none", `module` chooses among RLlib
    modules, and `factory` names your own code again for a file that was saved from it.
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
        if path.is_file() or _is_known(path):
            # A link such as latest.pt and the file that it leads to are one checkpoint.
            if not (path.is_symlink() and path.resolve() in candidates):
                candidates[path.resolve()] = path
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
        signature = Signature.of(path)
        reader = next((reader for reader in READERS if reader.recognises(signature)), None)
        if reader in (zoo_format.READER, state_dicts.READER):
            return reader.read(path, LoadFlags()).source not in ("torch.save", "safetensors")
        return reader is not None
    return False


def find_reader(path: StrPath) -> tuple[Path, Reader]:
    """The file that is meant, and the reader of its format."""
    path = find_checkpoint(path)
    with reading(path):
        signature = Signature.of(path)
        reader = next((reader for reader in READERS if reader.recognises(signature)), None)
        if reader is None and is_flax(signature.first_bytes):
            raise RlzooError(
                "it holds Flax's parameters, as CleanRL's JAX scripts save them, and rlzoo reads "
                "no JAX network. Export it to ONNX."
            )
        if reader is None and (stub := _STUBS.get(signature.first_bytes)):
            raise RlzooError(stub)
        if reader is None:
            known = ", ".join(reader.files for reader in READERS)
            raise RlzooError(f"it is not a checkpoint that rlzoo knows. Those are: {known}.")
    return path, reader


def read_checkpoint(path: StrPath, flags: LoadFlags) -> Checkpoint:
    path, reader = find_reader(path)
    with reading(path):
        for flag, value in vars(flags).items():
            takers = [other.files for other in READERS if flag in other.flags]
            if value is not None and takers and flag not in reader.flags:
                raise RlzooError(
                    f"--{flag} has no effect on {path}: it is for {' and '.join(takers)}."
                )
        checkpoint = reader.read(path, flags)
    if flags.normalize is not None:
        checkpoint.normalize_given = True
        checkpoint.questions = without("normalize", checkpoint.questions)
    if flags.normalize is not None and flags.normalize != NO_STATISTICS:
        if checkpoint.statistics:
            raise second_set(path)
        checkpoint.statistics = checkpoint.as_in_training(read_statistics(flags.normalize))
    return checkpoint
