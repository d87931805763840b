"""What SB3's `policy.save` writes: a state dict, and the arguments of an unnamed class."""

from pathlib import Path
from typing import Any

from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.named_tensors import named_tensors
from rlzoo.checkpoints.pickles import PickledObject
from rlzoo.checkpoints.reader import Flags
from rlzoo.checkpoints.sb3.last_observations import LastStep
from rlzoo.checkpoints.sb3.policies import listed, translate
from rlzoo.checkpoints.sb3.rl_zoo import ZooRun
from rlzoo.checkpoints.sb3.saved import SavedPolicy
from rlzoo.checkpoints.sb3.vecnormalize import settle_statistics
from rlzoo.checkpoints.translation import UnclaimedTensors
from rlzoo.errors import Obstacle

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
_OLD, _NEW = (1, 2), (2, 0)


def is_policy_file(content: Any) -> bool:
    data = content.get("data") if isinstance(content, dict) and "state_dict" in content else None
    return isinstance(data, dict) and all(key in data for key in _SPACES)


def read_policy_file(path: Path, content: dict[Any, Any], flags: Flags) -> Checkpoint:
    arguments, tensors = dict(content["data"]), named_tensors(content["state_dict"])
    checkpoint = listed(path, "SB3's policy.save", tensors, [arguments[key] for key in _SPACES])
    try:
        if isinstance(extractor := arguments.pop("features_extractor", None), PickledObject):
            arguments["features_extractor_class"] = extractor.maker
            has = UnclaimedTensors(tensors).has
            owner = next((name for part, name in _OWNERS.items() if has(part)), "critic")
            tensors = {f"{owner}.{name}": tensor for name, tensor in tensors.items()}
        version = _OLD if "sde_net_arch" in arguments else _NEW
        saved = SavedPolicy(
            _family(arguments, UnclaimedTensors(tensors)), arguments, tensors, version
        )
        checkpoint.translation = translate(saved, checkpoint, flags)
    except Obstacle as obstacle:
        checkpoint.obstacle = str(obstacle)
        return checkpoint
    settle_statistics(checkpoint, LastStep(), ZooRun(), flags.normalize is not None)
    return checkpoint


def _family(arguments: dict[Any, Any], tensors: UnclaimedTensors) -> str:
    family = next((family for part, family in _BY_PART.items() if tensors.has(part)), None)
    if family is None:
        raise Obstacle("its tensors are not those of a policy of SB3 or sb3-contrib")
    if family == "actor-critic" and "use_sde" not in arguments:
        return "maskable"
    # Before 1.7, the linear policy recorded hidden layers that it did not have.
    single = sum(name.endswith(".weight") for name in tensors.left) == 1
    return "ars-linear" if family == "ars" and single else family
