"""Finding and reading an RLModule in RLlib's checkpoint folders, without Ray."""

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
from rlzoo.errors import Obstacle, RlzooError, choose
from rlzoo.files import read_bytes
from rlzoo.spaces.leaves import leaves_of

_ARGUMENTS, _WEIGHTS = "class_and_ctor_args.pkl", "module_state.pkl"
_WAY_DOWN = ("learner_group", "learner", "rl_module")


def _read(folder: Path, flags: Flags) -> Checkpoint:
    home = _module_folder(folder, flags.module)
    made = as_dict(read_pickle(read_bytes(home / _ARGUMENTS, limits.METADATA_BYTES)))
    arguments = as_dict(made["ctor_args_and_kwargs"][1])
    state = as_dict(read_pickle(read_bytes(home / _WEIGHTS, limits.CHECKPOINT_BYTES)))
    limits.within(len(state), limits.TENSORS, "its number of tensors")
    arrays = {name: as_array(value) for name, value in state.items()}
    total = sum(array.nbytes for array in arrays.values())
    limits.within(total, limits.CHECKPOINT_BYTES, "the size of its tensors in bytes")
    tensors = checked_tensors({name: torch.tensor(array) for name, array in arrays.items()})
    constants = [name for name in tensors if name.endswith("log_std_clip_param_const")]
    weights = {name: tensor for name, tensor in tensors.items() if name not in constants}
    checkpoint = Checkpoint(
        folder,
        f"RLlib's {describe_class(made['class']).rpartition('.')[2]}",
        tensors,
        *count_saved(tensors, buffers=constants),
        as_space(arguments["observation_space"]),
        as_space(arguments["action_space"]),
        library="rllib",
    )
    try:
        checkpoint.translation = translate(made["class"], arguments, checkpoint, weights)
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
        if (folder / "policies").is_dir():
            hint = " It is from RLlib's old API stack, which has none."
        raise RlzooError(f"the folder holds no RLModule checkpoint.{hint}")
    if module is None and len(modules) > 1:
        raise RlzooError(
            f"it holds several modules. Choose one with --module: {', '.join(modules)}."
        )
    name = next(iter(modules)) if module is None else module
    home = modules.get(name) or modules[choose("module", name, modules)]
    if not (home / _WEIGHTS).exists():
        raise RlzooError("its weights are not in module_state.pkl. Save it without use_msgpack.")
    return home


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
    if any(leaf.continuous for leaf in leaves_of(checkpoint.act_space)):
        rescale = bool(settings.get("normalize_actions", True))
        checkpoint.translation.options["head.rescale"] = rescale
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


READER = Reader("RLlib checkpoint folders", lambda found: found.is_folder, _read, ("module",))
