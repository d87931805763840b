"""Finding and reading an RLModule in RLlib's checkpoint folders, without Ray."""

import os
from pathlib import Path
from typing import Any

import torch

from rlzoo import limits
from rlzoo.checkpoints.containers import checked_tensors
from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.counting import count_saved
from rlzoo.checkpoints.pickled_spaces import as_space
from rlzoo.checkpoints.pickled_values import as_array, describe_class
from rlzoo.checkpoints.pickles import as_dict, read_pickle
from rlzoo.checkpoints.reader import Flags, Reader
from rlzoo.checkpoints.rllib.modules import translate
from rlzoo.checkpoints.rllib.zoo_modules import CLASSES, RESCALE, translate_own
from rlzoo.errors import Obstacle, RlzooError, choose
from rlzoo.files import read_bytes
from rlzoo.spaces.leaves import leaves_of

_ARGUMENTS = "class_and_ctor_args.pkl"
# Ray 2.40 gave the same plain pickle the second name.
_WEIGHTS = ("module_state.pkl", "module_state.pt")
# APPO's target networks.
_TARGETS = ("_old_encoder", "_old_pi")
_OTHER_ENDINGS = ("pt*", "zip", "onnx", "safetensors")
_WAY_DOWN = ("learner_group", "learner", "rl_module")


def _read(folder: Path, flags: Flags) -> Checkpoint:
    home = _module_folder(folder, flags.module)
    made = as_dict(read_pickle(read_bytes(home / _ARGUMENTS, limits.METADATA_BYTES)))
    arguments = as_dict(made["ctor_args_and_kwargs"][1])
    state = as_dict(read_pickle(read_bytes(_weights_file(home), limits.CHECKPOINT_BYTES)))
    limits.within(len(state), limits.TENSORS, "its number of tensors")
    arrays = {name: as_array(value) for name, value in state.items()}
    total = sum(array.nbytes for array in arrays.values())
    limits.within(total, limits.CHECKPOINT_BYTES, "the size of its tensors in bytes")
    tensors = checked_tensors({name: torch.tensor(array) for name, array in arrays.items()})
    constants = [name for name in tensors if name.endswith("log_std_clip_param_const")]
    targets = [part for part in _TARGETS if any(name.startswith(part) for name in tensors)]
    weights = {
        n: t for n, t in tensors.items() if n not in constants and not n.startswith(_TARGETS)
    }
    checkpoint = Checkpoint(
        folder,
        f"RLlib's {describe_class(made['class']).rpartition('.')[2]}",
        tensors,
        *count_saved(tensors, targets=targets or None, buffers=constants),
        as_space(arguments["observation_space"]),
        as_space(arguments["action_space"]),
        library="rllib",
    )
    is_ours = made["class"] in CLASSES
    if flags.factory is not None and not is_ours:
        raise RlzooError("--factory has no effect on it, as rlzoo's adapter did not make it.")
    try:
        checkpoint.translation = (
            translate_own(as_dict(arguments["model_config"]), checkpoint, flags)
            if is_ours
            else translate(made["class"], arguments, checkpoint, weights)
        )
    except Obstacle as obstacle:
        checkpoint.obstacle = str(obstacle)
        return checkpoint
    _follow_algorithm(checkpoint, _algorithm_config(home))
    return checkpoint


def _module_folder(folder: Path, module: str | None) -> Path:
    for name in _WAY_DOWN:
        folder = folder / name if (folder / name).is_dir() else folder
    modules = {path.parent.name: path.parent for path in sorted(folder.glob(f"*/{_ARGUMENTS}"))}
    modules = {name: path for name, path in modules.items() if any(path.glob("module_state.*"))}
    if not modules and any(folder.glob("module_state.*")):
        modules = {folder.resolve().name: folder}
    if not modules:
        inside = sorted(path.name for path in folder.glob("checkpoint*") if path.is_dir())
        hint = f" Did you mean {folder / inside[-1]}?" if inside else ""
        patterns = (f"{depth}*.{ending}" for depth in ("", "*/") for ending in _OTHER_ENDINGS)
        files = (path for pattern in patterns for path in folder.glob(pattern))
        if newest := max(filter(Path.is_file, files), key=os.path.getmtime, default=None):
            hint = f" Of other libraries, give one file, such as {newest}."
        if (folder / "policies").is_dir():
            hint = " It is from RLlib's old API stack, which has none."
        raise RlzooError(f"the folder holds no RLModule checkpoint.{hint}")
    if module is None and len(modules) > 1:
        raise RlzooError(
            f"it holds several modules. Choose one with --module: {', '.join(modules)}."
        )
    name = next(iter(modules)) if module is None else module
    return modules.get(name) or modules[choose("module", name, modules)]


def _weights_file(home: Path) -> Path:
    for name in _WEIGHTS:
        if (home / name).exists():
            return home / name
    raise RlzooError(f"its weights are not in {_WEIGHTS[0]}. Save it without use_msgpack.")


def _algorithm_config(home: Path) -> dict[Any, Any] | None:
    """The settings of the algorithm in whose checkpoint the module lies, if it does."""
    parents = home.resolve().parents
    if tuple(parent.name for parent in parents[:3]) != _WAY_DOWN[::-1]:
        return None
    root = parents[3]
    if (root / "algorithm_state.pkl").is_file():
        state = read_pickle(read_bytes(root / "algorithm_state.pkl", limits.METADATA_BYTES))
        return as_dict(as_dict(state)["config"])
    if (root / _ARGUMENTS).is_file():
        made = read_pickle(read_bytes(root / _ARGUMENTS, limits.METADATA_BYTES))
        positional, named = as_dict(made)["ctor_args_and_kwargs"]
        return as_dict(positional[0] if positional else named["config"])
    return None


def _follow_algorithm(checkpoint: Checkpoint, config: dict[Any, Any] | None) -> None:
    assert checkpoint.translation is not None and checkpoint.act_space is not None
    settings = config or {}
    options, is_policy = checkpoint.translation.options, checkpoint.translation.factory == "policy"
    is_open = RESCALE not in options or "normalize_actions" in settings
    if is_policy and is_open and any(leaf.continuous for leaf in leaves_of(checkpoint.act_space)):
        options[RESCALE] = rescale = bool(settings.get("normalize_actions", True))
        basis = "as the algorithm's normalize_actions says"
        if "normalize_actions" not in settings:
            basis = "which is RLlib's default; a module's checkpoint lacks normalize_actions"
        checkpoint.notes.append(
            f"Box actions are {'rescaled from -1..1' if rescale else 'clipped, not rescaled,'} to "
            f"their bounds, {basis}. --set head.rescale={str(not rescale).lower()} overrides."
        )
    checkpoint.had_connectors = bool(settings.get("_env_to_module_connector"))
    if checkpoint.had_connectors or settings.get("_module_to_env_connector"):
        checkpoint.notes.append(
            "The algorithm had custom connectors, which are not part of the module. Give the model "
            "observations as those connectors passed them on."
        )


READER = Reader(
    "RLlib checkpoint folders", lambda found: found.is_folder, _read, ("module", "factory")
)
