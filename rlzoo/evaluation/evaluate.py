"""Evaluating one model from Python, and the sweep over models and perturbations behind `eval`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any

import gymnasium

from rlzoo import limits
from rlzoo.contract.model import Model, require_model
from rlzoo.envs.adapters import Env, as_env, failing_as, is_env
from rlzoo.envs.recipe import recipe_for
from rlzoo.errors import RlzooError, shorten
from rlzoo.evaluation.episodes import BATCH, EpisodeResult, Player, Setup
from rlzoo.evaluation.parallel import play_in_parallel
from rlzoo.evaluation.perturbations import (
    NoiseUnits,
    Perturb,
    Perturbation,
    checked,
    measure_units,
    needs_units,
    require_applicable,
)
from rlzoo.evaluation.results import Evaluation
from rlzoo.questions import UnansweredError
from rlzoo.runtime.playing import adapted_env, playable
from rlzoo.runtime.snapshot import dtype_name

_NORMALISED = "The returns are of the rewards beneath NormalizeReward."
_ONE_AT_A_TIME = (
    "The environment or the policy uses a global random generator, so episodes were played one at "
    "a time, with that generator seeded for each."
)

#: Takes a model's name, its perturbation, its episodes so far, and the steps of the longest one in
#: progress.
OnProgress = Callable[[str, Perturbation, list[EpisodeResult], int], None]


def evaluate(
    model: Model,
    env: Any = None,
    *,
    episodes: int = 20,
    seed: int = 0,
    deterministic: bool | None = None,
    max_steps: int | None = None,
    jobs: int = 1,
    perturbation: Mapping[str, float] | None = None,
    backend: str = "auto",
    dtype: str = "float32",
    num_envs: int = BATCH,
) -> Evaluation:
    """Let a policy play whole episodes, and sum up their returns.

    Args:
        model: The policy. Neither it nor any global random generator is changed.
        env: An id, a function that makes an environment, or one environment, which then plays the
            episodes in turn. Without it, the environment of the checkpoint's RL Zoo run.
        episodes: How many to play. Episode i starts from `env.reset(seed=seed + i)`.
        seed: The first episode's seed.
        deterministic: Whether to take the mode. By default a checkpoint does, and others sample.
        max_steps: Truncate episodes after so many steps.
        jobs: How many of joblib's workers share the episodes; -1 for all cores.
        perturbation: Delay or noise, such as {"delay": 2, "obs-noise": 0.1}.
        backend, dtype: As for an Actor.
        num_envs: The most environments that play at a time. No return depends on it.

    Returns:
        A record with `mean`, `std`, `iqm`, `interval`, `returns`, `lengths` and `to_dict()`.

    Example:
        result = rlzoo.evaluate(rlzoo.load("ppo.zip"), "CartPole-v1", episodes=100)
        print(result.mean, result.interval)
    """
    require_model(model)
    model.require_policy()
    model.require_answers()
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**62:
        raise RlzooError(f"seed must be a whole number from 0 up, not {shorten(repr(seed))}.")
    seeds = range(seed, seed + limits.count("episodes", episodes, limits.EPISODES))
    setup = Setup(
        model,
        env_maker(model, env),
        model.evaluated_by_mode if deterministic is None else bool(deterministic),
        None if max_steps is None else limits.count("max_steps", max_steps, 2**62),
        backend,
        dtype_name(dtype),
        limits.count("num_envs", num_envs, limits.BATCH),
    )
    sweep = Sweep(seeds, [checked(perturbation or {})], jobs)
    sweep.run(setup)
    return sweep.results[0]


@dataclass
class Sweep:
    """Evaluates one model after another, on the same seeds and under the same perturbations."""

    seeds: Sequence[int]
    perturbations: Sequence[Perturbation] = ({},)
    jobs: int = 1
    on_progress: OnProgress = field(default=lambda *_: None)
    #: For each model in turn, one for each perturbation. After Ctrl-C the last may be partial.
    results: list[Evaluation] = field(default_factory=list)
    #: For each result, what it was played with.
    plays: list[tuple[Setup, Perturb]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # By the observation space. Later models meet the noise that was measured for the first.
    _units: dict[str, NoiseUnits] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.jobs != -1:
            limits.count("jobs", self.jobs, limits.THREADS)

    def run(self, setup: Setup) -> None:
        self.on_progress(setup.model.name, {}, [], 0)
        with closing(Player(setup)) as player:
            require_applicable(player, self.perturbations)
            space = str(player.pool.observation_space)
            if needs_units(self.perturbations) and space not in self._units:
                self._units[space] = measure_units(player)
            if player.pool.normalises_rewards and _NORMALISED not in self.notes:
                self.notes.append(_NORMALISED)
            for perturbation in self.perturbations:
                self._run_one(player, Perturb(perturbation, self._units.get(space, {})))
            if player.uses_global_generator and _ONE_AT_A_TIME not in self.notes:
                self.notes.append(_ONE_AT_A_TIME)

    def _run_one(self, player: Player, perturb: Perturb) -> None:
        done: list[EpisodeResult] = []
        tick = partial(self.on_progress, player.setup.model.name, perturb.perturbation, done)

        def report(result: EpisodeResult) -> None:
            done.append(result)
            tick(0)

        try:
            tick(0)
            if self.jobs == 1:
                player.play(self.seeds, report, perturb, tick)
            else:
                play_in_parallel(player, self.seeds, report, perturb, self.jobs)
        finally:
            if done:
                self._add(Evaluation.of(player, perturb.perturbation, done))
                self.plays.append((replace(player.setup, backend=player.actor.backend), perturb))

    def _add(self, result: Evaluation) -> None:
        if len(self.results) >= len(self.perturbations):
            first = self.results[len(self.results) % len(self.perturbations)]
            result = replace(result, difference=result.minus(first))
        self.results.append(result)


def env_maker(model: Model, env: Any) -> Callable[[], Env]:
    """A function that makes what `env` stands for. Raises if the model cannot play that."""
    run = model.training_env.run
    if env is None and run.env_id is None:
        raise RlzooError(f"{model.name} does not say which environment it is for. Give env.")
    source = run.env_id if env is None else env
    if isinstance(source, str):
        recipe, question = recipe_for(source, {}, (), run, [])
        if question:
            hint = "In Python, give a function that makes the environment in its wrappers."
            raise UnansweredError(model.name, [question], [hint])
        source = replace(recipe, presses_fire=model.training_env.presses_fire)
    elif not (is_env(source) or callable(source)):
        raise RlzooError(
            f"env must be an id, an environment or a function that makes one, not "
            f"{type(source).__name__}."
        )
    return _CheckedMaker(model, source)


@dataclass
class _CheckedMaker:
    """Makes environments for a model, and checks the first against it."""

    model: Model
    source: Any
    is_checked: bool = False

    def __call__(self) -> Env:
        with failing_as("make the environment"):
            env = self.source if is_env(self.source) else self.source()
            if not isinstance(env, gymnasium.Env):
                env = as_env("env", env)
        if self.is_checked:
            return adapted_env(self.model, env)
        self.is_checked = True
        return playable(self.model, env)
