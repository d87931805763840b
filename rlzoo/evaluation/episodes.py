"""Playing episodes so that each depends on its seed alone.

A back end may round differently at another batch size, or at another place in the batch, and a
physics engine magnifies that. So the Actor's batch size depends only on the model, and an episode's
place in the batch only on its seed, however many episodes, environments or processes there are.
"""

import math
import random
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rlzoo.contract.model import Model
from rlzoo.contract.ports import acting_leaves
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.envs.adapters import Env
from rlzoo.envs.rollout import Episode, Rollout
from rlzoo.errors import NonFiniteError, RlzooError
from rlzoo.evaluation.environments import EnvPool
from rlzoo.guard.scope import guard
from rlzoo.runtime.actor import Actor, use_episode_noise
from rlzoo.runtime.arguments import STATE_KEPT
from rlzoo.runtime.backends.table import AUTO
from rlzoo.runtime.devices import torch_threads
from rlzoo.runtime.playing import played_rows
from rlzoo.torch_tools.sizes import count_parameters

BATCH = 32
#: Without a time limit, an episode of this many steps is taken to be endless.
ENDLESS = 10_000
# Beyond these, the network's arithmetic outweighs the cost of a call, and idle places would show.
_MOST_PARAMETERS, _MOST_VALUES = 500_000, 4096
_SUCCESS_KEYS = ("is_success", "success")
_TICK_SECONDS = 0.1

#: Wraps the environment of one episode.
EpisodeWrapper = Callable[[Env], Env]


@dataclass(frozen=True)
class EpisodeResult:
    seed: int
    total_reward: float
    length: int
    truncated: bool
    #: None if the environment's last `info` does not say.
    success: bool | None


@dataclass(frozen=True)
class Setup:
    """A policy, its environment and how it acts. It can be sent to another process."""

    model: Model
    make_env: Callable[[], Env]
    deterministic: bool
    max_steps: int | None = None
    backend: str = AUTO
    dtype: str = "float32"
    #: The most environments that play at a time.
    num_envs: int = BATCH


def batch_size(model: Model) -> int:
    """The Actor's batch size for a model: 1 where a batch would be slower, or mix episodes."""
    lean = model.for_inference()
    values = sum(leaf.size for leaf in acting_leaves(lean.input_ports))
    is_large = count_parameters(lean) > _MOST_PARAMETERS or values > _MOST_VALUES
    # A batch with chunks decides whenever one element must.
    return 1 if is_large or lean.chunk_length or lean.batched() is None else BATCH


class _SharedGenerator(Exception):
    """A global random generator was used while several episodes were being played."""


class Player:
    """An Actor and its environments. Close it after use."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.batch = setup, batch_size(setup.model)
        with guard, generators_restored():
            self.pool = EnvPool(setup.make_env)
            self.actor = self._make_actor()
        self._noise = use_episode_noise(self.actor)
        #: Whether the environment or the policy is known to use a global random generator.
        self.uses_global_generator = False

    def play(
        self,
        seeds: Sequence[int],
        report: Callable[[EpisodeResult], None],
        wrapper: EpisodeWrapper | None = None,
        tick: Callable[[int], None] = lambda steps: None,
    ) -> None:
        """Play an episode for each seed, and `report` each as it ends.

        `tick` is called now and then with the steps so far of the longest episode in progress.
        """
        waiting = dict.fromkeys(seeds)

        def finish(result: EpisodeResult) -> None:
            del waiting[result.seed]
            report(result)

        with guard, generators_restored(), torch_threads(1):
            while waiting:
                alone = self.pool.is_single or self.uses_global_generator
                most = 1 if alone else self.setup.num_envs
                queues: dict[int, deque[int]] = {}
                for seed in waiting:
                    if len(queues) < most or seed % self.batch in queues:
                        queues.setdefault(seed % self.batch, deque()).append(seed)
                try:
                    self._play_places(queues, finish, wrapper, tick)
                except _SharedGenerator:
                    self.uses_global_generator = True

    def close(self) -> None:
        with guard:
            self.pool.close()

    def _play_places(
        self,
        queues: dict[int, deque[int]],
        finish: Callable[[EpisodeResult], None],
        wrapper: EpisodeWrapper | None,
        tick: Callable[[int], None],
    ) -> None:
        """Each place in the batch plays its queue of seeds."""
        setup, alone = self.setup, len(queues) == 1
        taken: dict[Episode, Env] = {}

        def next_episode(place: int) -> Episode | None:
            if not queues.get(place):
                return None
            seed = queues[place].popleft()
            if alone:
                seed_global_generators(seed)
            if not setup.deterministic:
                self._noise.seed(place, seed)
            env = self.pool.take(seed)
            episode = Episode(wrapper(env) if wrapper else env, seed)
            taken[episode] = env
            return episode

        is_limited = setup.max_steps or self.pool.has_time_limit
        limit = setup.max_steps if is_limited else ENDLESS + 1
        rollout = Rollout(setup.model, self.actor, next_episode, self.batch, limit)
        generators, last_tick = _global_generators(), time.monotonic()
        try:
            for number, step in enumerate(rollout):
                playing = step.playing.values()
                if not math.isfinite(sum([episode.reward for episode in playing])):
                    _require_finite_rewards(list(playing))
                if (step.ended or not number) and not alone and _global_generators() != generators:
                    raise _SharedGenerator
                for episode in step.ended:
                    if not is_limited and episode.length > ENDLESS:
                        raise _endless(episode)
                    self.pool.give_back(taken.pop(episode))
                    finish(_result(episode))
                if (now := time.monotonic()) - last_tick > _TICK_SECONDS:
                    last_tick = now
                    tick(max(episode.length for episode in playing))
        except NonFiniteError as error:
            raise _with_seed(error, rollout.batch) from error
        finally:
            for env in taken.values():
                self.pool.give_back(env)

    def _make_actor(self) -> Actor:
        setup = self.setup
        return Actor(
            setup.model,
            num_envs=self.batch,
            backend=setup.backend,
            dtype=setup.dtype,
            deterministic=setup.deterministic,
            # Sums round differently on another number of threads.
            threads=1,
            data=None if setup.dtype == "float32" else self._calibration(),
        )

    def _calibration(self) -> Any:
        """The observations that `export --env` calibrates a lower precision on."""
        seed_global_generators(0)
        env = self.pool.take(0)
        try:
            return played_rows(self.setup.model, env)
        finally:
            self.pool.give_back(env)


def _result(episode: Episode) -> EpisodeResult:
    assert episode.seed is not None
    flags = (episode.info.get(key) for key in _SUCCESS_KEYS)
    success = next((bool(np.all(flag)) for flag in flags if flag is not None), None)
    return EpisodeResult(
        episode.seed, episode.total_reward, episode.length, episode.truncated, success
    )


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def _global_generators() -> tuple[object, ...]:
    _, key, *position = np.random.get_state()
    numpy_state = np.asarray(key).tobytes(), position
    return random.getstate(), numpy_state, torch.get_rng_state().numpy().tobytes()


def _require_finite_rewards(episodes: list[Episode]) -> None:
    for episode in episodes:
        if not math.isfinite(episode.reward):
            raise NonFiniteError(
                f"the environment gave the reward {episode.reward} at step {episode.length:,} of "
                f"the episode with seed {episode.seed}, so it has no return. "
                + _replay(episode.seed)
            )


def _endless(episode: Episode) -> RlzooError:
    return RlzooError(
        f"the environment has no time limit, and the episode with seed {episode.seed} has not "
        f"ended after {ENDLESS:,} steps. Set a limit, which may be higher, with --max-steps N."
    )


def _with_seed(error: NonFiniteError, batch: list[Episode]) -> NonFiniteError:
    """The Actor's error, with the episode in place of its position in the batch."""
    if not (found := re.search(r" in environment (\d+)", str(error))):
        return error
    episode = batch[int(found[1])]
    cause = str(error).removesuffix(STATE_KEPT).replace(found[0], "")
    where = f"at step {episode.length + 1:,} of the episode with seed {episode.seed}"
    return NonFiniteError(f"{where}, {cause}{_replay(episode.seed)}")


def _replay(seed: int | None) -> str:
    return f"--seed {seed} --episodes 1 plays it again."
