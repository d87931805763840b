"""What SB3 saves: an algorithm's archive, and the file of `policy.save`."""

import base64
import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium.spaces import Box

from rlzoo import limits
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.named_tensors import checked_tensors, named_tensors
from rlzoo.checkpoints.containers.pickled_values import as_setting, describe_class
from rlzoo.checkpoints.containers.pickles import PickledName, PickledObject, as_dict, read_pickle
from rlzoo.checkpoints.containers.torch_files import read_torch_file
from rlzoo.checkpoints.frameworks.framework import Framework
from rlzoo.checkpoints.frameworks.sb3.extractors import SavedPolicy
from rlzoo.checkpoints.frameworks.sb3.last_observations import LastStep, batch_of
from rlzoo.checkpoints.frameworks.sb3.policies import counted_checkpoint, translate
from rlzoo.checkpoints.frameworks.sb3.rl_zoo import zoo_run
from rlzoo.checkpoints.frameworks.sb3.sbx import read_sbx
from rlzoo.checkpoints.frameworks.sb3.vecnormalize import settle_statistics
from rlzoo.checkpoints.frameworks.sb3.zoo_policies import is_zoo_policy, read_zoo_policy
from rlzoo.checkpoints.translation import UnclaimedTensors
from rlzoo.errors import RebuildError
from rlzoo.torch_tools.tensors import Tensors

_VERSION = "_stable_baselines3_version"
_BY_MODULE = {
    "stable_baselines3.common.policies": "actor-critic",
    "stable_baselines3.ppo.policies": "actor-critic",
    "stable_baselines3.dqn.policies": "dqn",
    "stable_baselines3.sac.policies": "sac",
    "stable_baselines3.td3.policies": "td3",
    "sb3_contrib.common.recurrent.policies": "actor-critic",
    "sb3_contrib.common.maskable.policies": "maskable",
    "sb3_contrib.ars.policies": "ars",
    "sb3_contrib.qrdqn.policies": "qr-dqn",
    "sb3_contrib.tqc.policies": "sac",
    "sb3_contrib.crossq.policies": "sac",
}
_SPACES = ("observation_space", "action_space")
# By a part that only this family has; the first that fits counts.
_BY_PART = {
    "value_net": "actor-critic",
    "action_net": "ars",
    "q_net.q_net": "dqn",
    "quantile_net.quantile_net": "qr-dqn",
    "actor.log_std": "sac",
    "actor.mu": "td3",
}
# An actor or a Q-network can be saved by itself. By one of its parts, its name in a policy.
_OWNERS = {"mu": "actor", "q_net": "q_net", "quantile_net": "quantile_net"}
# Its `data` holds the weights too.
_SBX_BYTES = limits.CHECKPOINT_BYTES
_OLD, _NEW = (1, 2), (2, 0)


def _recognises(contents: Contents) -> bool:
    return _is_archive(contents) or _is_policy_file(contents.tree)


def _is_archive(contents: Contents) -> bool:
    return {"data", "policy.pth"} <= set(contents.members)


def _is_policy_file(tree: Any) -> bool:
    data = tree.get("data") if isinstance(tree, dict) and "state_dict" in tree else None
    return isinstance(data, dict) and all(key in data for key in _SPACES)


def _read(contents: Contents, flags: LoadFlags) -> Checkpoint:
    if _is_archive(contents):
        return _read_archive(contents, flags)
    return _read_policy_file(contents.path, contents.tree, flags)


def _read_archive(contents: Contents, flags: LoadFlags) -> Checkpoint:
    path = contents.path
    data = json.loads(contents.read("data", limits.METADATA_BYTES))
    tensors = checked_tensors(read_torch_file(contents.read("policy.pth", limits.CHECKPOINT_BYTES)))
    if is_zoo_policy(tensors):
        checkpoint = read_zoo_policy(path, tensors, data, flags)
    else:
        checkpoint = _read_stock_policy(contents, data, tensors, flags)
    return _with_run(checkpoint, data, flags)


def _read_stock_policy(
    contents: Contents, data: dict[str, Any], tensors: Tensors, flags: LoadFlags
) -> Checkpoint:
    """An archive's policy of one of SB3's own classes."""
    version = b"0.0"
    if _VERSION in contents.members:
        version = contents.read(_VERSION, limits.METADATA_BYTES)[:20]
    policy = _entry(data, "policy_class")
    source = f"SB3's {describe_class(policy).rpartition('.')[2]}"
    spaces = [_entry(data, key) for key in _SPACES]
    checkpoint = counted_checkpoint(contents.path, source, tensors, spaces)
    try:
        arguments = as_dict(_entry(data, "policy_kwargs") or {})
        checkpoint.arguments = _of_the_network(arguments | {"use_sde": data.get("use_sde") or None})
        numbers = tuple(map(int, re.findall(rb"\d+", version)[:2]))
        saved = SavedPolicy(_family(policy), arguments, tensors, numbers, data)
        checkpoint.translation = translate(saved, checkpoint, flags)
    except RebuildError as error:
        checkpoint.rebuild_error = str(error)
    if "goal_selection_strategy" in data and isinstance(checkpoint.obs_space, Box):
        checkpoint.notes.append(
            "HER joined its input before 1.1: give it observation and then desired_goal, in one "
            "array."
        )
    return checkpoint


def _of_the_network(arguments: dict[Any, Any]) -> dict[Any, Any]:
    others = (*_SPACES, "lr_schedule", "optimizer_class", "optimizer_kwargs")
    return {key: value for key, value in arguments.items() if key not in others}


def _is_sbx(contents: Contents) -> bool:
    members = set(contents.members)
    return {"data", _VERSION} <= members and b"sbx." in contents.read("data", _SBX_BYTES)


def _read_sbx(contents: Contents, flags: LoadFlags) -> Checkpoint:
    data = json.loads(contents.read("data", _SBX_BYTES))
    policy, *spaces = (_entry(data, key) for key in ("policy", *_SPACES))
    checkpoint = read_sbx(contents.path, policy, spaces, data.get("exploration_rate"))
    return _with_run(checkpoint, data, flags)


def _with_run(checkpoint: Checkpoint, data: dict[str, Any], flags: LoadFlags) -> Checkpoint:
    """With what the archive and the files beside it say of its environment and statistics."""
    run = zoo_run(checkpoint.path)
    checkpoint.presses_fire = run.presses_fire
    checkpoint.run = replace(run.environment(), steps=_steps(data), mean_return=_mean_return(data))
    # Also for a policy that cannot be rebuilt, as its weights may go into the user's own code.
    settle_statistics(checkpoint, _last_step(data, checkpoint), run, flags.normalize is not None)
    return checkpoint


def _family(policy: Any) -> str:
    if not isinstance(policy, PickledName) or policy.module not in _BY_MODULE:
        raise RebuildError(
            f"its policy class is {describe_class(policy)}, which rlzoo does not know"
        )
    return "ars-linear" if policy.name == "ARSLinearPolicy" else _BY_MODULE[policy.module]


def _last_step(data: dict[str, Any], checkpoint: Checkpoint) -> LastStep:
    assert checkpoint.obs_space is not None
    # Only off-policy algorithms have a replay buffer.
    off_policy = "buffer_size" in data
    try:
        seen, original = (
            batch_of(_entry(data, key), checkpoint.obs_space)
            for key in ("_last_obs", "_last_original_obs")
        )
        steps, total = int(data.get("num_timesteps", 0)), data.get("_total_timesteps") or 0
        # The progress is brought up to date after the callbacks of a step or a rollout have run.
        done = 0 < total <= steps and math.isclose(
            1 - data["_current_progress_remaining"], steps / total, rel_tol=1e-12
        )
        # ARS plays its episodes without keeping what it saw.
        last = LastStep(seen, original, off_policy, steps, done and "n_delta" not in data)
        last.normalised(checkpoint.obs_space)
    except (ValueError, LookupError, TypeError, AttributeError):
        # An environment may have returned anything, and the policy is sound all the same.
        return LastStep(None, {} if data.get("_last_original_obs") else None, off_policy)
    return last


def _steps(data: dict[str, Any]) -> int | None:
    steps = data.get("num_timesteps")
    return steps if isinstance(steps, int) and steps >= 0 else None


def _mean_return(data: dict[str, Any]) -> float | None:
    """Of the last episodes that its Monitor saw, which SB3 logs as `ep_rew_mean`."""
    try:
        returns = [float(as_setting(x["r"])) for x in _entry(data, "ep_info_buffer").elements]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return sum(returns) / len(returns) if returns and math.isfinite(sum(returns)) else None


def _entry(data: dict[str, Any], key: str) -> Any:
    """An entry of `data`; those that JSON could not hold are pickles in base64."""
    entry = data.get(key)
    if isinstance(entry, dict) and ":serialized:" in entry:
        return read_pickle(base64.b64decode(entry[":serialized:"]))
    return entry


def _read_policy_file(path: Path, content: dict[Any, Any], flags: LoadFlags) -> Checkpoint:
    arguments, tensors = dict(content["data"]), named_tensors(content["state_dict"])
    if is_zoo_policy(tensors):
        checkpoint = read_zoo_policy(path, tensors, {}, flags)
    else:
        checkpoint = _read_stock_policy_file(path, arguments, tensors, flags)
    settle_statistics(checkpoint, LastStep(), zoo_run(path), flags.normalize is not None)
    return checkpoint


def _read_stock_policy_file(
    path: Path, arguments: dict[Any, Any], tensors: Tensors, flags: LoadFlags
) -> Checkpoint:
    checkpoint = counted_checkpoint(
        path, "SB3's policy.save", tensors, [arguments[key] for key in _SPACES]
    )
    checkpoint.arguments = _of_the_network(arguments)
    try:
        if isinstance(extractor := arguments.pop("features_extractor", None), PickledObject):
            arguments["features_extractor_class"] = extractor.maker
            has = UnclaimedTensors(tensors).has
            owner = next((name for part, name in _OWNERS.items() if has(part)), "critic")
            tensors = {f"{owner}.{name}": tensor for name, tensor in tensors.items()}
        version = _OLD if "sde_net_arch" in arguments else _NEW
        saved = SavedPolicy(
            _family_by_tensors(arguments, UnclaimedTensors(tensors)), arguments, tensors, version
        )
        checkpoint.translation = translate(saved, checkpoint, flags)
    except RebuildError as error:
        checkpoint.rebuild_error = str(error)
    return checkpoint


def _family_by_tensors(arguments: dict[Any, Any], tensors: UnclaimedTensors) -> str:
    family = next((family for part, family in _BY_PART.items() if tensors.has(part)), None)
    if family is None:
        raise RebuildError("its tensors are not those of a policy of SB3 or sb3-contrib")
    if family == "actor-critic" and "use_sde" not in arguments:
        return "maskable"
    # Before 1.7, the linear policy recorded hidden layers that it did not have.
    single = sum(name.endswith(".weight") for name in tensors.left) == 1
    return "ars-linear" if family == "ars" and single else family


FRAMEWORK = Framework("Stable-Baselines3", _recognises, _read, ("factory",))
SBX = Framework("SBX", _is_sbx, _read_sbx)
