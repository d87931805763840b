"""Wrapping an environment so that it gives the observations that a policy was trained on."""

import math
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rlzoo.catalog.references import is_reference
from rlzoo.envs import atari
from rlzoo.envs.adapters import Env, failing_as
from rlzoo.envs.stacking import GYMNASIUM, FrameConvention
from rlzoo.envs.teams import TeamEnv, has_agents
from rlzoo.envs.wrappers import ShortWrappers, WrapperSpec
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.images import holds_pixels, is_image, layout_of
from rlzoo.spaces.leaves import Leaf, PaddedLeaf, leaves_of, stated_bounds

_FIRED = 'FIRE starts each game and life, as in its training. --wrap "atari(fire=false)" overrides.'
_FIRE = (
    "Most libraries' Atari wrappers also press FIRE to start a game or a life. If the agent waits "
    "for it, add --wrap fire."
)


class SpaceMatch(IntEnum):
    """How well an observation space matches the one that a policy was trained on."""

    NONE = 0
    #: The weights fit, but only one side holds pixels of 0..255.
    SHAPES = 1
    #: The weights fit, but the bounds differ.
    KINDS = 2
    SAME = 3


@dataclass(frozen=True)
class TrainedSpace:
    """What a checkpoint tells of the observations that it was trained on."""

    space: Space[Any]
    #: Whether its weights fit a space, which may be laid out otherwise.
    takes: Callable[[Space[Any]], bool]
    #: The ways in which its frames may have been stacked, the likeliest first.
    conventions: Sequence[FrameConvention]

    def match(self, space: Space[Any]) -> SpaceMatch:
        if not self.takes(space):
            return SpaceMatch.NONE
        saved, given = _readable(self.space), _readable(space)
        if len(given) < len(saved):
            # It is the actor's part alone, perhaps without its name.
            return SpaceMatch.KINDS
        pairs = list(zip(saved, given, strict=True))
        if any(holds_pixels(ours) != holds_pixels(theirs) for ours, theirs in pairs):
            return SpaceMatch.SHAPES
        same = all(
            np.allclose(np.ravel(a), np.ravel(b))
            for ours, theirs in pairs
            for a, b in zip(stated_bounds(ours), stated_bounds(theirs), strict=True)
        )
        return SpaceMatch.SAME if same else SpaceMatch.KINDS


class Wrapped(NamedTuple):
    env: Env
    notes: list[str]
    #: How the short wrappers were applied, so that a copy can be wrapped alike.
    short: ShortWrappers


def wrap(
    env: Env,
    wrappers: Sequence[WrapperSpec],
    trained: TrainedSpace | None = None,
    *,
    presses_fire: bool = False,
    usual: FrameConvention = GYMNASIUM,
) -> Wrapped:
    """Apply the wrappers, stacking frames in the way that fits `trained` best, or as `usual`."""
    if has_agents(env):
        return Wrapped(*_wrap_team(env, wrappers), ShortWrappers(usual))
    choosing = trained and any(wrapper.follows_convention for wrapper in wrappers)
    settles_fire = any(wrapper.name == "fire" or "fire" in wrapper.kwargs for wrapper in wrappers)
    is_atari = any(wrapper.name == "atari" for wrapper in wrappers) and atari.can_fire(env)
    tried: list[tuple[SpaceMatch, Wrapped]] = []
    failures = []
    for convention in trained.conventions if trained and choosing else [usual]:
        # The one wrapper of RLlib's that centres pixels also presses FIRE.
        fires = (presses_fire or convention.centred) and not settles_fire
        short, wrapped = ShortWrappers(convention, fires), env
        try:
            for wrapper in wrappers:
                wrapped = wrapper.apply(wrapped, short)
        except RlzooError as error:
            failures.append(error)
            continue
        match = trained.match(wrapped.observation_space) if trained else SpaceMatch.SAME
        notes = short.notes if choosing else []
        if is_atari and fires:
            notes.append(_FIRED)
        elif is_atari and trained and not settles_fire:
            notes.append(_FIRE)
        tried.append((match, Wrapped(wrapped, notes, short)))
        if match == SpaceMatch.SAME:
            break
    if failures and not any(match for match, *_ in tried):
        raise failures[0]
    return max(tried, key=lambda found: found[0])[1]


def _wrap_team(env: Any, wrappers: Sequence[WrapperSpec]) -> tuple[Env, list[str]]:
    for wrapper in wrappers:
        if not is_reference(wrapper.name):
            raise RlzooError(
                f"--wrap {shorten(wrapper.text)} is for one agent, and the environment has "
                "several. Name a wrapper of PettingZoo environments, as in "
                "--wrap supersuit:frame_stack_v1."
            )
        env = wrapper.apply(env, ShortWrappers(GYMNASIUM))
    with redirect_stdout(sys.stderr), failing_as("make the environment"):
        try:
            team = TeamEnv(env)
        except RlzooError as error:
            raise RlzooError(f"cannot use the environment: {error}") from None
    listed = shorten(", ".join(map(str, team.names)), 80)
    notes = [f"The agents are {listed}. The team's reward is the sum of theirs."]
    if not team.has_state:
        notes.append(
            "The environment has no state(), so the state is all agents' observations, joined."
        )
    return team, notes


def advice(env: Env, wrappers: Sequence[WrapperSpec], trained: TrainedSpace) -> str | None:
    """A sentence with the `--wrap` flags that make the bare `env` fit, if known wrappers do.

    The wrappers that were given are kept, unless fewer need adding without them.
    """
    found = []
    for kept in (wrappers, ()) if wrappers else ((),):
        for convention in trained.conventions:
            for texts, wrapped in _Search(trained.space, convention).chains(env, kept):
                match = trained.match(wrapped.observation_space)
                if texts and match >= SpaceMatch.KINDS:
                    found.append((match, len(kept) - len(texts), texts))
    if not found:
        return None
    match, _, texts = max(found, key=lambda chain: chain[:2])
    flags = " ".join(f"--wrap {shlex.quote(text)}" for text in texts).replace("'", '"')
    if match == SpaceMatch.SAME:
        return f"The spaces fit with {flags}"
    return f"The shapes, though not the bounds, fit with {flags}"


Chain = tuple[list[str], Env]


@dataclass(frozen=True)
class _Search:
    """Tries chains of wrappers. Each stage adds one or none, in the order that people use."""

    target: Space[Any]
    convention: FrameConvention

    def chains(self, env: Env, kept: Sequence[WrapperSpec]) -> Iterator[Chain]:
        with suppress(RlzooError):
            for wrapper in kept:
                env = wrapper.apply(env, ShortWrappers(self.convention))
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
                given = []
                if size != self.convention.atari_size:
                    given.append(f"size={size}")
                if frames != 4:
                    given.append(f"frames={frames}")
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
        """Each of these wrappers that accepts the environment, with the result."""
        for text in texts:
            with suppress(RlzooError):
                short = ShortWrappers(self.convention)
                yield text, WrapperSpec.parse(text).apply(env, short)


def _readable(space: Space[Any]) -> list[Leaf]:
    return [leaf for leaf in leaves_of(space) if leaf.readable and not isinstance(leaf, PaddedLeaf)]


def _is_vector(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1
