"""Making an environment's observations those that a checkpoint was trained on."""

import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo.errors import RlzooError
from rlzoo.spaces import atari
from rlzoo.spaces.envs import Env
from rlzoo.spaces.images import holds_pixels, is_image, layout_of
from rlzoo.spaces.leaves import Leaf, PaddedLeaf, leaves_of, stated_bounds
from rlzoo.spaces.stacking import GYMNASIUM, Convention
from rlzoo.spaces.wrappers import Loader, ShortWrappers, Wrapper

_FIRED = 'FIRE starts each game and life, as in its training. --wrap "atari(fire=false)" overrides.'
_FIRE = (
    "Most libraries' Atari wrappers also press FIRE to start a game or a life. If the agent waits "
    "for it, add --wrap fire."
)


class Likeness(IntEnum):
    NONE = 0
    #: The weights fit, but only one side holds pixels of 0..255.
    SHAPES = 1
    #: The weights fit, but the bounds differ.
    KINDS = 2
    SAME = 3


@dataclass(frozen=True)
class Trained:
    """What a checkpoint tells of the observations that it was trained on."""

    space: Space[Any]
    #: Whether its weights fit a space, which may be laid out otherwise.
    takes: Callable[[Space[Any]], bool]
    #: The likeliest first.
    conventions: Sequence[Convention]

    def likeness(self, space: Space[Any]) -> Likeness:
        if not self.takes(space):
            return Likeness.NONE
        pairs = list(zip(_readable(self.space), _readable(space), strict=True))
        if any(holds_pixels(ours) != holds_pixels(theirs) for ours, theirs in pairs):
            return Likeness.SHAPES
        same = all(
            np.allclose(np.ravel(a), np.ravel(b))
            for ours, theirs in pairs
            for a, b in zip(stated_bounds(ours), stated_bounds(theirs), strict=True)
        )
        return Likeness.SAME if same else Likeness.KINDS


def wrap(
    env: Env,
    wrappers: Sequence[Wrapper],
    load: Loader,
    trained: Trained | None = None,
    *,
    presses_fire: bool = False,
) -> tuple[Env, list[str]]:
    """The environment in its wrappers, stacked by the convention that fits best, and notes."""
    choosing = trained and any(wrapper.follows_convention for wrapper in wrappers)
    settles_fire = any(wrapper.name == "fire" or "fire" in wrapper.kwargs for wrapper in wrappers)
    is_atari = any(wrapper.name == "atari" for wrapper in wrappers) and atari.can_fire(env)
    tried: list[tuple[Likeness, Env, list[str]]] = []
    failures = []
    for convention in trained.conventions if trained and choosing else [GYMNASIUM]:
        # The one wrapper of RLlib's that centres pixels also presses FIRE.
        fires = (presses_fire or convention.centred) and not settles_fire
        short, wrapped = ShortWrappers(convention, fires), env
        try:
            for wrapper in wrappers:
                wrapped = wrapper.around(wrapped, short, load)
        except RlzooError as error:
            failures.append(error)
            continue
        likeness = trained.likeness(wrapped.observation_space) if trained else Likeness.SAME
        notes = short.notes if choosing else []
        if is_atari and fires:
            notes.append(_FIRED)
        elif is_atari and trained and not settles_fire:
            notes.append(_FIRE)
        tried.append((likeness, wrapped, notes))
        if likeness == Likeness.SAME:
            break
    if failures and not any(likeness for likeness, *_ in tried):
        raise failures[0]
    return max(tried, key=lambda found: found[0])[1:]


def advice(env: Env, wrappers: Sequence[Wrapper], load: Loader, trained: Trained) -> str | None:
    """A sentence with the `--wrap` flags that make the bare `env` fit, if known wrappers do.

    The wrappers that were given are kept, unless fewer need adding without them.
    """
    found = []
    for kept in (wrappers, ()) if wrappers else ((),):
        for convention in trained.conventions:
            for texts, wrapped in _Search(trained.space, convention, load).chains(env, kept):
                likeness = trained.likeness(wrapped.observation_space)
                if texts and likeness >= Likeness.KINDS:
                    found.append((likeness, len(kept) - len(texts), texts))
    if not found:
        return None
    likeness, _, texts = max(found, key=lambda chain: chain[:2])
    flags = " ".join(f"--wrap {shlex.quote(text)}" for text in texts).replace("'", '"')
    if likeness == Likeness.SAME:
        return f"The spaces fit with {flags}"
    return f"The shapes, though not the bounds, fit with {flags}"


Chain = tuple[list[str], Env]


@dataclass(frozen=True)
class _Search:
    """Each stage adds one of its wrappers or none, in the order in which people apply them."""

    target: Space[Any]
    convention: Convention
    load: Loader

    def chains(self, env: Env, kept: Sequence[Wrapper]) -> Iterator[Chain]:
        with suppress(RlzooError):
            for wrapper in kept:
                env = wrapper.around(env, ShortWrappers(self.convention), self.load)
            chains: list[Chain] = [([wrapper.text for wrapper in kept], env)]
            yield from (([*chains[0][0], text], made) for text, made in self._atari(env))
            stages = (self._view, self._pick, self._grey, self._resize, self._time)
            for stage in (*stages, self._flatten, self._stack, self._flatten):
                chains += [([*texts, t], made) for texts, old in chains for t, made in stage(old)]
            yield from chains

    def _atari(self, env: Env) -> Iterator[tuple[str, Env]]:
        for leaf in filter(is_image, leaves_of(self.target)) if atari.shows_raw_frames(env) else ():
            size = layout_of(leaf.shape).height
            # Three channels are colours, and not as many frames.
            if (frames := leaf.size // size**2) not in (0, 3):
                given = [f"size={size}"] * (size != self.convention.atari_size)
                given += [f"frames={frames}"] * (frames != 4)
                text = f"atari({','.join(given)})" if given else "atari"
                yield text, atari.outline(env, self.convention, size, frames)

    def _view(self, env: Env) -> Iterator[tuple[str, Env]]:
        names = ("FlatObs", "RGBImgPartialObs", "FullyObs", "RGBImgObs", "OneHotPartialObs")
        if any(kind.__name__ == "MiniGridEnv" for kind in type(env.unwrapped).__mro__):
            yield from self._tried(env, (f"minigrid.wrappers:{name}Wrapper" for name in names))

    def _pick(self, env: Env) -> Iterator[tuple[str, Env]]:
        if isinstance(env.observation_space, spaces.Dict):
            yield from self._tried(env, ["image"])
            keys = list(getattr(self.target, "spaces", ()))
            if isinstance(self.target, spaces.Dict) and len(keys) < len(env.observation_space):
                listed = ",".join(map(str, keys))
                yield from self._tried(env, [f"FilterObservation(filter_keys=[{listed}])"])

    def _grey(self, env: Env) -> Iterator[tuple[str, Env]]:
        return self._tried(env, ["GrayscaleObservation", "GrayscaleObservation(keep_dim=true)"])

    def _resize(self, env: Env) -> Iterator[tuple[str, Env]]:
        ours, wanted = Leaf((), env.observation_space), Leaf((), self.target)
        if holds_pixels(ours) and len(ours.shape) < 4 and is_image(wanted):
            layout = layout_of(wanted.shape)
            size = (layout.height, layout.width)
            # A picture with its channels first would be resized along the wrong axes.
            if size != ours.shape[:2] and layout_of(ours.shape).order == "hwc":
                space = spaces.Box(0, 255, size + ours.shape[2:], np.uint8)
                text = f"ResizeObservation(shape=[{layout.height},{layout.width}])"
                yield text, atari.with_space(env, space)

    def _time(self, env: Env) -> Iterator[tuple[str, Env]]:
        # Any vector that is one longer would fit, so the last bound must be the time limit.
        limit = env.spec and env.spec.max_episode_steps
        if isinstance(self.target, spaces.Box) and self.target.high.flat[-1] == limit:
            yield from self._tried(env, ["TimeAwareObservation"])

    def _flatten(self, env: Env) -> Iterator[tuple[str, Env]]:
        if len(self.target.shape or ()) in (1, 2) and not _is_vector(env.observation_space):
            yield from self._tried(env, ["FlattenObservation"])

    def _stack(self, env: Env) -> Iterator[tuple[str, Env]]:
        ours, wanted = (
            sum(math.prod(leaf.shape) for leaf in _readable(space))
            for space in (env.observation_space, self.target)
        )
        if ours and wanted >= ours and wanted % ours == 0:
            yield from self._tried(env, [f"stack:{wanted // ours}"])

    def _tried(self, env: Env, texts: Iterable[str]) -> Iterator[tuple[str, Env]]:
        """Those wrappers that accept the environment."""
        for text in texts:
            with suppress(RlzooError):
                short = ShortWrappers(self.convention)
                yield text, Wrapper.parse(text).around(env, short, self.load)


def _readable(space: Space[Any]) -> list[Leaf]:
    return [leaf for leaf in leaves_of(space) if leaf.readable and not isinstance(leaf, PaddedLeaf)]


def _is_vector(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1
