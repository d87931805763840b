"""Stacking frames as each library does. A policy needs the order that it was trained on."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation

from rlzoo import limits
from rlzoo.envs.adapters import Env
from rlzoo.errors import RlzooError, choose, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import is_sb3_channels_first, is_sb3_image
from rlzoo.spaces.leaves import Leaf, assemble, leaves_of
from rlzoo.spaces.training_env import Stacking

Library = Literal["gymnasium", "sb3", "rllib"]
_PADDINGS = {"zero": "zeros", "reset": "copies of the first frame"}


def _sb3_axis(leaf: Leaf) -> int:
    return 0 if is_sb3_channels_first(leaf) else -1


@dataclass(frozen=True)
class FrameConvention:
    """One way to prepare and stack frames."""

    library: Library
    #: The class that stacks in this way, for messages.
    name: str
    #: What fills the stack after a reset.
    padding: str
    #: The axis of a leaf along which its frames are joined. None: a new first axis.
    axis: Callable[[Leaf], int] | None = None
    #: Whether a picture's channels are moved to the front before that.
    transposed: bool = False
    atari_size: int = 84
    #: Whether Atari's pixels become x / 128 - 1.
    centred: bool = False

    def padded(self, padding: str | None) -> "FrameConvention":
        return replace(self, padding=choose("padding", str(padding or self.padding), _PADDINGS))

    def __str__(self) -> str:
        return f"as {self.name} does, with {_PADDINGS[self.padding]} after a reset"


GYMNASIUM = FrameConvention("gymnasium", "Gymnasium's FrameStackObservation", "reset")
_SB3 = FrameConvention("sb3", "SB3's VecFrameStack", "zero", _sb3_axis)
_RLLIB = FrameConvention("rllib", "RLlib's FrameStack", "reset", lambda _: -1)
_CONVENTIONS = (
    GYMNASIUM,
    _SB3,
    replace(_SB3, transposed=True),
    replace(_SB3, axis=lambda _: 0),
    _RLLIB,
    replace(_RLLIB, centred=True),
    replace(_RLLIB, centred=True, atari_size=64),
)


def conventions_for(stacking: Stacking) -> list[FrameConvention]:
    """Every convention, with the library's own first. Its users may have followed another."""
    library, _, by_connector = stacking.partition("-")
    connector = {"name": "RLlib's FrameStacking connector", "padding": "zero"}
    return [
        replace(found, **connector) if by_connector and found.library == library else found  # type: ignore[arg-type]
        for found in sorted(_CONVENTIONS, key=lambda found: found.library != library)
    ]


def stacked(env: Env, frames: int, convention: FrameConvention) -> Env:
    """The last `frames` observations, oldest first."""
    leaves = leaves_of(env.observation_space)
    size = max(sum(leaf.size for leaf in leaves), 1)
    limits.count("the number of frames", frames, min(limits.SEQUENCE, limits.SPACE_VALUES // size))
    if convention.axis is None:
        return FrameStackObservation(env, frames, padding_type=convention.padding)
    for leaf in leaves:
        if not leaf.continuous or not leaf.shape:
            raise RlzooError(
                f"{convention.name} joins only Boxes with an axis, and {leaf.key('obs')} is "
                f"{shorten(describe(leaf.space))}."
            )
    return _JoinedFrames(env, frames, convention)


class _JoinedFrames(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Frames end to end along an axis that they already have, leaf by leaf."""

    def __init__(self, env: Env, frames: int, convention: FrameConvention) -> None:
        super().__init__(env)
        assert convention.axis is not None
        self.frames, self.padding = frames, convention.padding
        self.leaves = leaves_of(env.observation_space)
        pictures = filter(is_sb3_image, self.leaves if convention.transposed else [])
        self.turned = [leaf for leaf in pictures if _sb3_axis(leaf) == -1]
        self.axes = {f: 0 if f in self.turned else convention.axis(f) for f in self.leaves}
        self.history = {leaf: deque[Any](maxlen=frames) for leaf in self.leaves}
        self.observation_space = self._space(env.observation_space, ())

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        for leaf in self.leaves:
            first = self._frame(leaf, leaf.pick(obs))
            filler = np.zeros_like(first) if self.padding == "zero" else first
            self.history[leaf].extend([filler] * self.frames)
        return self._pushed(obs), info

    def step(self, action: Any) -> Any:
        obs, *rest = self.env.step(action)
        return self._pushed(obs), *rest

    def _pushed(self, obs: Any) -> Any:
        joined = {}
        for leaf, history in self.history.items():
            history.append(self._frame(leaf, leaf.pick(obs)))
            joined[leaf.path] = np.concatenate(history, self.axes[leaf])
        return assemble(self.env.observation_space, joined.__getitem__)

    def _frame(self, leaf: Leaf, value: Any) -> Any:
        # A copy, since an environment may write its next observation into the same array.
        frame = np.array(value, leaf.dtype).reshape(leaf.shape)
        return np.moveaxis(frame, -1, 0) if leaf in self.turned else frame

    def _space(self, space: spaces.Space[Any], path: Sequence[Any]) -> spaces.Space[Any]:
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(k, self._space(s, (*path, k))) for k, s in space.spaces.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple(self._space(s, (*path, i)) for i, s in enumerate(space.spaces))
        leaf = next(leaf for leaf in self.leaves if leaf.path == path)
        # Both libraries repeat each bound in place, although frames follow one another. Doing the
        # same lets a saved space show whose stacking made it.
        low, high = (self._frame(leaf, x).repeat(self.frames, self.axes[leaf]) for x in leaf.bounds)
        return spaces.Box(low, high, dtype=leaf.dtype.type)
