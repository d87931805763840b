"""Finding and reading an RLModule in RLlib's checkpoint folders, without Ray."""

from pathlib import Path
from typing import Any

from rlzoo import limits
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.named_tensors import arrays_as_tensors, checked_tensors
from rlzoo.checkpoints.containers.pickled_values import as_space, describe_class
from rlzoo.checkpoints.containers.pickles import as_dict, read_pickle
from rlzoo.checkpoints.counting import count_saved
from rlzoo.checkpoints.frameworks.framework import Framework
from rlzoo.checkpoints.frameworks.rllib import connectors
from rlzoo.checkpoints.frameworks.rllib.connectors import ARGUMENTS, WAY_DOWN
from rlzoo.checkpoints.frameworks.rllib.modules import CLASSES, RESCALE, translate, translate_own
from rlzoo.errors import RebuildError, RlzooError, choose
from rlzoo.files import read_bytes
from rlzoo.spaces.leaves import leaves_of

# Ray 2.40 gave the same plain pickle the second name.
_WEIGHTS = ("module_state.pkl", "module_state.pt")
# APPO's target networks.
_TARGETS = ("_old_encoder", "_old_pi")


def _read(contents: Contents, flags: LoadFlags) -> Checkpoint:
    home = _module_folder(contents.path, flags.module)
    made = as_dict(read_pickle(read_bytes(home / ARGUMENTS, limits.METADATA_BYTES)))
    arguments = as_dict(made["ctor_args_and_kwargs"][1])
    state = as_dict(read_pickle(read_bytes(_weights_file(home), limits.CHECKPOINT_BYTES)))
    tensors = checked_tensors(arrays_as_tensors(state))
    constants = [name for name in tensors if name.endswith("log_std_clip_param_const")]
    targets = [part for part in _TARGETS if any(name.startswith(part) for name in tensors)]
    weights = {
        n: t for n, t in tensors.items() if n not in constants and not n.startswith(_TARGETS)
    }
    checkpoint = Checkpoint(
        contents.path,
        f"RLlib's {describe_class(made['class']).rpartition('.')[2]}",
        tensors,
        *count_saved(tensors, targets=targets or None, buffers=constants),
        as_space(arguments["observation_space"]),
        as_space(arguments["action_space"]),
        library="rllib",
    )
    checkpoint.arguments = _of_the_network(arguments, home)
    is_ours = made["class"] in CLASSES
    if flags.factory is not None and not is_ours:
        raise RlzooError("--factory has no effect on it, as rlzoo's adapter did not make it.")
    try:
        checkpoint.translation = (
            translate_own(as_dict(arguments["model_config"]), checkpoint, flags)
            if is_ours
            else translate(made["class"], arguments, checkpoint, weights)
        )
    except RebuildError as error:
        checkpoint.rebuild_error = str(error)
        return checkpoint
    _follow_algorithm(checkpoint, home, flags)
    return checkpoint


def _of_the_network(arguments: dict[Any, Any], home: Path) -> dict[str, Any]:
    settings = as_dict(arguments.get("model_config") or {}).items()
    return {
        "model_config": {key: x for key, x in settings if "initializer" not in str(key)},
        "inference_only": arguments.get("inference_only") or None,
        "call": {"rescale": _normalises_actions(home)},
    }


def _normalises_actions(home: Path) -> Any:
    """None if neither the algorithm's config nor its connectors say."""
    after = connectors.find_pipeline(home, "module_to_env_connector")
    config = _algorithm_config(home) or {}
    return config.get("normalize_actions", after.rescales if after else None)


def _recognises(contents: Contents) -> bool:
    folder = contents.path
    # The old API stack's folders are recognised so that the error can name them.
    return folder.is_dir() and bool(
        _modules(folder) or any(folder.glob("policies/*/policy_state.*"))
    )


def _modules(folder: Path) -> dict[str, Path]:
    """The folder of each RLModule, by its id."""
    for name in WAY_DOWN:
        folder = folder / name if (folder / name).is_dir() else folder
    modules = {path.parent.name: path.parent for path in sorted(folder.glob(f"*/{ARGUMENTS}"))}
    modules = {name: path for name, path in modules.items() if any(path.glob("module_state.*"))}
    if not modules and any(folder.glob("module_state.*")):
        return {folder.resolve().name: folder}
    return modules


def _module_folder(folder: Path, module: str | None) -> Path:
    if not (modules := _modules(folder)):
        raise RlzooError("it is from RLlib's old API stack, which saves no RLModule.")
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
    if tuple(parent.name for parent in parents[:3]) != WAY_DOWN[::-1]:
        return None
    root = parents[3]
    if (root / "algorithm_state.pkl").is_file():
        state = read_pickle(read_bytes(root / "algorithm_state.pkl", limits.METADATA_BYTES))
        return as_dict(as_dict(state)["config"])
    if (root / ARGUMENTS).is_file():
        made = read_pickle(read_bytes(root / ARGUMENTS, limits.METADATA_BYTES))
        positional, named = as_dict(made)["ctor_args_and_kwargs"]
        return as_dict(positional[0] if positional else named["config"])
    return None


def _follow_algorithm(checkpoint: Checkpoint, home: Path, flags: LoadFlags) -> None:
    assert checkpoint.translation is not None and checkpoint.act_space is not None
    config = _algorithm_config(home) or {}
    before = connectors.find_pipeline(home, "env_to_module_connector")
    after = connectors.find_pipeline(home, "module_to_env_connector")
    stated = _normalises_actions(home)
    options, is_policy = checkpoint.translation.options, checkpoint.translation.factory == "policy"
    is_open = RESCALE not in options or stated is not None
    if is_policy and is_open and any(leaf.continuous for leaf in leaves_of(checkpoint.act_space)):
        options[RESCALE] = rescale = stated is None or bool(stated)
        basis = "as the algorithm's normalize_actions says"
        if stated is None:
            basis = "which is RLlib's default; a module's checkpoint lacks normalize_actions"
        checkpoint.notes.append(
            f"Box actions are {'rescaled from -1..1' if rescale else 'clipped, not rescaled,'} to "
            f"their bounds, {basis}. --set head.rescale={str(not rescale).lower()} overrides."
        )
    is_custom = bool(config.get("_env_to_module_connector"))
    if connectors.stacks_frames(before, is_custom):
        checkpoint.stacking = "rllib-connector"
    if flags.normalize is None:
        connectors.follow_observations(checkpoint, before, is_custom, home.name)
    connectors.follow_actions(checkpoint, after, bool(config.get("_module_to_env_connector")))


FRAMEWORK = Framework("RLlib", _recognises, _read, ("module", "factory"))
