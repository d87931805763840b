"""The values that follow from two spaces, in the forms that constructors take."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from rlzoo.catalog.arguments import meaning
from rlzoo.custom.constructing.usage import Usage
from rlzoo.spaces.images import ImageLayout, is_image, layout_of
from rlzoo.spaces.leaves import Leaf, leaves_of, size_of

#: What a name may mean that stands for the range of the actions.
BOUNDS = ("high", "low", "scale", "centre")
_SPACE_ATTRIBUTES = {"shape", "n", "nvec", "low", "high", "spaces", "dtype", "sample", "__class__"}
_ENV_ATTRIBUTES = {
    f"{s}{role}_space" for s in ("", "single_") for role in ("observation", "action")
}
_ORDER = {
    "size": ("size", "shape", "space"),
    "shape": ("shape", "size"),
    "space": ("space", "size", "shape"),
}


class SpacesEnv(gymnasium.Env[Any, Any]):
    """An environment, or a vector of one, that has its spaces and cannot be stepped."""

    num_envs = 1

    def __init__(self, obs_space: Space[Any], act_space: Space[Any], vector: bool) -> None:
        self.single_observation_space, self.single_action_space = obs_space, act_space
        self.observation_space = batch_space(obs_space, 1) if vector else obs_space
        self.action_space = batch_space(act_space, 1) if vector else act_space

    def __repr__(self) -> str:
        return "<an environment with these spaces>"


def implied(name: str, usage: Usage) -> str | None:
    """What a name means, or failing that, what the attributes read from it show."""
    if meant := meaning(name):
        return None if "called" in usage.kinds and name in ("act", "a") else meant
    return "env" if usage.parts.keys() & _ENV_ATTRIBUTES else None


def used_as(usage: Usage) -> str | None:
    """Whether code treats a value as a "space", a "shape" or a "size"."""
    if usage.parts.keys() & _SPACE_ATTRIBUTES:
        return "space"
    if "keyed" in usage.kinds:
        return used_as(next(iter(usage.parts.values()))) or "shape"
    if "sequence" in usage.kinds:
        return "shape"
    return "size" if usage.kinds & {"number", "linear", "conv"} else None


@dataclass(frozen=True)
class SpaceView:
    """One way to describe the spaces to a constructor. Only images have more than one."""

    obs_space: Space[Any]
    act_space: Space[Any]
    channels_first: bool = True
    #: Whether the size of an image is its number of values, not of channels.
    flat: bool = False

    def values(self, name: str, usage: Usage) -> list[Any]:
        """What may be meant by a name that is used in this way, the likeliest first."""
        side, _, form = (implied(name, usage) or "").partition(" ")
        if not form:
            return self._facts(side.rstrip("?"), usage)
        space = self.obs if side == "obs" else self.act_space
        from_spaces = {
            "space": space,
            "size": self._size(space, usage),
            "shape": self._shape(side, usage),
        }
        if (used := used_as(usage)) == "space":
            return [space]
        if side == "obs" and used == "shape" and isinstance(space, spaces.Dict):
            # Code that looks keys up may measure a batch of observations.
            return [from_spaces["shape"], space, _example_batch(space), from_spaces["size"]]
        return [from_spaces[each] for each in dict.fromkeys(filter(None, (used, *_ORDER[form])))]

    @cached_property
    def obs(self) -> Space[Any]:
        return _channels_first(self.obs_space) if self.channels_first else self.obs_space

    @cached_property
    def image(self) -> ImageLayout | None:
        images = [leaf for leaf in leaves_of(self.obs_space) if is_image(leaf)]
        return layout_of(images[0].shape) if len(images) == 1 else None

    def _size(self, space: Space[Any], usage: Usage) -> int:
        flat = self.flat or usage.kinds & {"linear", "conv"} == {"linear"}
        if space is self.obs and self.image and not flat:
            return self.image.channels
        return sum(size_of(leaf.space) for leaf in leaves_of(space) if leaf.readable)

    def _shape(self, side: str, usage: Usage) -> Any:
        if side == "obs" and "keyed" in usage.kinds:
            # Code that takes a dict of shapes reads the observation as the environment gives it.
            given = self.obs_space if self.channels_first else _channels_first(self.obs_space)
            shapes = _shape_of(given)
            return shapes if isinstance(shapes, dict) else {next(iter(usage.parts)): shapes}
        return _shape_of(self.obs if side == "obs" else self.act_space)

    def _facts(self, meant: str, usage: Usage) -> list[Any]:
        act = self.act_space
        if meant == "env":
            vector = any(name.startswith("single_") for name in usage.parts)
            env = SpacesEnv(self.obs, act, vector)
            # Some wrappers of Atari have a method that gives the number of actions.
            if "called" in usage.parts.get("action_space", Usage()).kinds:
                vars(env)["action_space"] = partial(int, size_of(act))
            return [env]
        if meant in ("channels", "height", "width"):
            return [getattr(self.image, meant)] if self.image else []
        if meant in BOUNDS:
            return _bounds(act, meant, usage) if isinstance(act, spaces.Box) else []
        facts = {
            "continuous": isinstance(act, spaces.Box),
            "discrete": not isinstance(act, spaces.Box),
            "device": torch.get_default_device(),
            "cuda": False,
        }
        return [facts[meant]] if meant in facts else []


def _bounds(box: spaces.Box, meant: str, usage: Usage) -> list[Any]:
    if not box.is_bounded():
        return []
    low, high = box.low.astype(np.float32), box.high.astype(np.float32)
    array = {"high": high, "low": low, "scale": (high - low) / 2, "centre": (high + low) / 2}[meant]
    uniform = (low == low.flat[0]).all() and (high == high.flat[0]).all()
    # One number would be wrong for actions whose bounds differ.
    found = [torch.tensor(array), array]
    if uniform:
        found.insert(0, float(array.flat[0]))
    if meant == "high" and "sequence" in usage.kinds:
        found.insert(0, [float(low.flat[0]), float(high.flat[0])] if uniform else [low, high])
    return found


def _shape_of(space: Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _shape_of(child) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_shape_of, space.spaces))
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(map(int, space.nvec.flat))
    return tuple(map(int, space.shape or (size_of(space),)))


def _example_batch(space: Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _example_batch(child) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_example_batch, space.spaces))
    return torch.zeros(()).expand(1, *(space.shape or ()))


def _channels_first(space: Space[Any]) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _channels_first(child)) for key, child in space.spaces.items()])
    if not isinstance(space, spaces.Box) or not is_image(Leaf((), space)):
        return space
    layout = layout_of(space.shape)
    shape = (layout.channels, layout.height, layout.width)
    low, high = (
        (np.moveaxis(x, -1, -3) if layout.order == "hwc" and x.ndim > 2 else x).reshape(shape)
        for x in (space.low, space.high)
    )
    return spaces.Box(low, high, shape, low.dtype.type)
