"""The observation of a LeRobot policy: its own features, or an environment's keys for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo import limits
from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.frameworks.lerobot.config import ENV_STATE, STATE, PolicyConfig
from rlzoo.errors import RebuildError
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import holds_pixels
from rlzoo.spaces.leaves import Leaf, leaves_of

# What LeRobot makes of the keys of its Gymnasium environments.
_OF_ENVIRONMENTS = {
    "agent_pos": STATE,
    "environment_state": ENV_STATE,
    "pixels": "observation.image",
}


@dataclass(frozen=True)
class Observation:
    space: Space[Any]
    #: The observation key of each feature, in the order in which the encoder joins them.
    keys: dict[str, str]
    #: Where the cameras' colours are.
    layout: str = "chw"


def observation_for(config: PolicyConfig, renamed: dict[str, str], answers: Answers) -> Observation:
    """The features that the network reads, as the config describes them or as the user does."""
    values = sum(np.prod(config.shape(key), dtype=object) for key in config.read)
    limits.within(values, limits.SPACE_VALUES, "the number of values in a space")
    if not config.read:
        raise RebuildError("its config names no feature that the network reads")
    callers = {feature: key for key, feature in renamed.items()}
    own = {
        feature: Leaf((callers.get(feature, feature),), _box(config, feature))
        for feature in config.read
    }
    if answers.obs is None:
        return _assembled(own, "chw")
    given = {_feature_of(leaf, renamed): leaf for leaf in leaves_of(answers.obs)}
    for layout in ("chw", "hwc"):
        if all(key in given and _fits(given[key], own[key].shape, layout) for key in own):
            return _assembled({key: given[key] for key in own}, layout)
    raise answers.misfit("obs", describe(_assembled(own, "chw").space))


def _box(config: PolicyConfig, feature: str) -> Space[Any]:
    low, high = (0, 1) if feature in config.cameras else (-np.inf, np.inf)
    return spaces.Box(low, high, config.shape(feature))


def _feature_of(leaf: Leaf, renamed: dict[str, str]) -> str:
    name = _OF_ENVIRONMENTS.get(leaf.name, leaf.name)
    if name.startswith("pixels."):
        name = f"observation.images.{name.removeprefix('pixels.')}"
    return renamed.get(name, name)


def _fits(leaf: Leaf, shape: tuple[int, ...], layout: str) -> bool:
    """An image must hold pixels of 0..255, or of 0..1."""
    if not leaf.continuous or len(shape) == 1:
        return leaf.continuous and leaf.shape == shape
    low, high = leaf.bounds
    in_range = holds_pixels(leaf) or bool((low == 0).all() and (high == 1).all())
    return in_range and leaf.shape == (shape if layout == "chw" else (*shape[1:], shape[0]))


def _assembled(leaves: dict[str, Leaf], layout: str) -> Observation:
    """A space of only these keys, nested as they were given."""
    tree: dict[Any, Any] = {}
    for leaf in leaves.values():
        branch = tree
        for step in leaf.path[:-1]:
            branch = branch.setdefault(step, {})
        # LeRobot rounds to float32 first, which matters where a joint's spread is nearly zero.
        is_vector = len(leaf.shape) == 1
        branch[leaf.path[-1]] = spaces.Box(-np.inf, np.inf, leaf.shape) if is_vector else leaf.space
    space = _as_space(tree)
    features = {leaf.name: feature for feature, leaf in leaves.items()}
    return Observation(space, {features[x.name]: x.name for x in leaves_of(space)}, layout)


def _as_space(tree: Any) -> Space[Any]:
    if isinstance(tree, Space):
        return tree
    return spaces.Dict({key: _as_space(branch) for key, branch in tree.items()})
