"""Delay and noise between a policy and its environment, as a robot would add them."""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space

from rlzoo import limits
from rlzoo.envs.adapters import Env
from rlzoo.errors import RlzooError, choose, shorten
from rlzoo.evaluation.episodes import Player
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf, assemble, leaves_of, stated_bounds

#: Each kind, with what its value means.
KINDS = {
    "obs-noise": "a std, in units of each entry's spread",
    "action-noise": "a std, in units of each entry's range",
    "delay": "a number of steps",
    "repeat": "the chance that the last action is held",
}
# Spreads are measured on the first steps of the episodes with these seeds.
_MEASURED_SEEDS, _MEASURED_STEPS = range(5), 1000

#: A value for each of some kinds.
Perturbation = Mapping[str, float]
#: By `obs`, `action` or a key below those: the size of one unit of noise in each entry.
NoiseUnits = dict[str, np.ndarray]


def parse_perturbations(flags: Sequence[str]) -> list[Perturbation]:
    """Every combination of the values in flags such as delay=0,1,2. Without flags, one empty."""
    values: dict[str, list[float]] = {}
    for flag in flags:
        name, _, listed = flag.partition("=")
        kind = choose("perturbation", name, KINDS)
        try:
            values.setdefault(kind, []).extend(map(float, listed.split(",")))
        except ValueError:
            raise RlzooError(
                f"--perturb takes KIND=V[,V...], not {shorten(flag)!r}. "
                "Example: --perturb delay=0,1,2,4"
            ) from None
    limits.within(math.prod(map(len, values.values())), limits.PERTURBATIONS, "the sweep's size")
    combinations = itertools.product(*map(dict.fromkeys, values.values()))
    return [checked(dict(zip(values, each, strict=True))) for each in combinations]


def checked(perturbation: Perturbation) -> Perturbation:
    """With each kind in its own spelling, and a delay as a whole number."""
    found: dict[str, float] = {}
    for name, value in perturbation.items():
        kind = choose("perturbation", name, KINDS)
        most = {"delay": limits.SEQUENCE, "repeat": 1}.get(kind, 1e6)
        in_range = isinstance(value, Real) and 0 <= value <= most
        if not in_range or (kind == "delay" and value != int(value)):
            raise RlzooError(f"{kind} is {KINDS[kind]}, from 0 to {most:,.0f}, not {value!r}.")
        found[kind] = int(value) if kind == "delay" else float(value)
    return found


def perturbation_text(perturbation: Perturbation | None) -> str:
    return " ".join(f"{kind}={value:g}" for kind, value in (perturbation or {}).items())


def require_applicable(player: Player, perturbations: Sequence[Perturbation]) -> None:
    used = {kind for each in perturbations for kind, value in each.items() if value}
    spaces = {"obs-noise": player.pool.observation_space, "action-noise": player.pool.action_space}
    for kind, space in spaces.items():
        if kind in used and not _boxes(space):
            hint = " For discrete actions, use repeat." if kind == "action-noise" else ""
            raise RlzooError(f"{kind} needs a Box, not {shorten(describe(space))}.{hint}")
    if used & {"delay", "repeat"} and player.setup.model.always_masks:
        raise RlzooError(
            f"delay and repeat would play old actions of {player.setup.model.name}, which the "
            "current action mask may forbid."
        )


def needs_units(perturbations: Sequence[Perturbation]) -> bool:
    return any(each.get("obs-noise") or each.get("action-noise") for each in perturbations)


def measure_units(player: Player) -> NoiseUnits:
    """The std of each observation entry in the policy's own play, and each action entry's range.

    An action entry without bounds has its std too.
    """
    meters: dict[int | None, _Meter] = {}
    player.play(_MEASURED_SEEDS, lambda result: None, lambda env: _Meter(env, meters))
    units = {}
    for key in meters[0].sums:
        # In the order of the seeds, since a sum's rounding depends on its order.
        count, total, squares = np.sum([meters[seed].sums[key] for seed in _MEASURED_SEEDS], 0)
        units[key] = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    for leaf in _boxes(player.pool.action_space):
        low, high = stated_bounds(leaf)
        key = leaf.key("action")
        units[key] = np.where(np.isfinite(high - low), high - low, units[key])
    return units


@dataclass(frozen=True)
class Perturb:
    """Wraps an episode's environment in a perturbation."""

    perturbation: Perturbation
    units: NoiseUnits = field(default_factory=dict)

    def __call__(self, env: Env) -> Env:
        return _Perturbed(env, self) if any(self.perturbation.values()) else env


class _Perturbed(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An action is delayed, then perhaps held, and then gets its noise."""

    def __init__(self, env: Env, perturb: Perturb) -> None:
        super().__init__(env)
        self._values = dict.fromkeys(KINDS, 0.0) | dict(perturb.perturbation)
        self._units = perturb.units
        self._spaces = {"obs": env.observation_space, "action": env.action_space}
        self._leaves = {role: leaves_of(space) for role, space in self._spaces.items()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # Each kind has its own generator, so that adding one leaves the others' noise as it was.
        self._generators = {
            kind: np.random.default_rng([seed or 0, 2, number]) for number, kind in enumerate(KINDS)
        }
        self._queue: deque[Any] = deque(maxlen=int(self._values["delay"]) + 1)
        self._held = None
        obs, info = self.env.reset(seed=seed, options=options)
        return self._noisy("obs", obs), info

    def step(self, action: Any) -> Any:
        # Until the queue is full, its oldest entry is the episode's first action.
        self._queue.append(action)
        if self._held is None or self._generators["repeat"].random() >= self._values["repeat"]:
            self._held = self._queue[0]
        # An environment may scale its action in place, and this one may be played again.
        obs, *rest = self.env.step(self._noisy("action", deepcopy(self._held)))
        return self._noisy("obs", obs), *rest

    def _noisy(self, role: str, value: Any) -> Any:
        kind = f"{role}-noise"
        if not (std := self._values[kind]):
            return value
        parts = {}
        for leaf in self._leaves[role]:
            part = leaf.pick(value)
            if (unit := self._units.get(leaf.key(role))) is not None:
                part = part + std * unit * self._generators[kind].standard_normal(leaf.shape)
                if leaf.dtype.kind != "f":
                    part = np.round(part)
                # A sensor's reading may leave its bounds, unless its dtype cannot hold that.
                if role == "action" or leaf.dtype.kind != "f":
                    part = np.clip(part, *leaf.bounds)
                part = np.asarray(part, leaf.dtype)
            parts[leaf.path] = part
        return assemble(self._spaces[role], parts.__getitem__)


class _Meter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds up the count, the values and their squares for each Box, over a short episode."""

    def __init__(self, env: Env, by_seed: dict[int | None, "_Meter"]) -> None:
        super().__init__(env)
        self._by_seed, self._steps = by_seed, 0
        self._boxes = {"obs": _boxes(env.observation_space), "action": _boxes(env.action_space)}
        self.sums: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._by_seed[seed] = self
        obs, info = self.env.reset(seed=seed, options=options)
        self._add("obs", obs)
        return obs, info

    def step(self, action: Any) -> Any:
        self._add("action", action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._add("obs", obs)
        self._steps += 1
        return obs, reward, terminated, truncated or self._steps == _MEASURED_STEPS, info

    def _add(self, role: str, value: Any) -> None:
        for leaf in self._boxes[role]:
            x, key = np.asarray(leaf.pick(value), np.float64).reshape(leaf.shape), leaf.key(role)
            self.sums[key] = self.sums.get(key, 0) + np.stack([np.ones_like(x), x, x * x])


def _boxes(space: Space[Any]) -> list[Leaf]:
    """The parts that can take noise."""
    return [leaf for leaf in leaves_of(space) if leaf.continuous and not leaf.is_mask]
