"""Returns on given seeds, and the share of the teacher's that a student keeps."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from rlzoo.contract.model import Model
from rlzoo.envs.adapters import Env
from rlzoo.envs.rollout import Episode, Rollout, random_policy
from rlzoo.evaluation.environments import EnvPool
from rlzoo.evaluation.episodes import ENDLESS, EpisodeResult, Player, Setup
from rlzoo.evaluation.statistics import mean_interval, standard_deviation

# The seeds for choosing a student, and those for training it, lie this far from the verdict's.
_FOR_CHOICE, _FOR_TRAINING = 2**29, 2**30


class OutOfTime(Exception):
    """Raised by a `tick`, to end an evaluation."""


@dataclass(frozen=True)
class Returns:
    """Of one policy's episodes, in the order of their seeds."""

    values: np.ndarray
    steps: int

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def interval(self) -> list[float] | None:
        return mean_interval(self.values.tolist())

    def error_beside(self, other: "Returns") -> float:
        """The standard error of the difference between the two means, seed by seed."""
        gaps = (self.values - other.values).tolist()
        return (standard_deviation(gaps) or 0.0) / math.sqrt(len(gaps))


@dataclass(frozen=True)
class Yardstick:
    """Shares are counted from a random policy's return up to the teacher's."""

    teacher: Returns
    random: Returns

    @property
    def span(self) -> float:
        return self.teacher.mean - self.random.mean

    @property
    def is_usable(self) -> bool:
        """Whether the teacher plays better than at random."""
        return self.span > self.teacher.error_beside(self.random)

    def kept(self, student: Returns) -> float:
        return (student.mean - self.random.mean) / self.span

    def surely_kept(self, student: Returns) -> float:
        """One standard error less, since other seeds will give the verdict."""
        return self.kept(student) - student.error_beside(self.teacher) / self.span

    def kept_interval(self, student: Returns) -> list[float] | None:
        interval = mean_interval((student.values - self.teacher.values).tolist())
        return interval and [1 + gap / self.span for gap in interval]


class Judge:
    """Plays policies in one environment, and keeps three sets of seeds apart."""

    def __init__(
        self, teacher: Model, make_env: Callable[[], Env], max_steps: int | None, seed: int
    ) -> None:
        self._teacher, self._make_env, self._seed = teacher, make_env, seed
        self._rng = np.random.default_rng(seed)
        self.pool = EnvPool(make_env)
        # An untrained student may never end an episode that the teacher ends at once.
        self.max_steps = max_steps or (None if self.pool.has_time_limit else ENDLESS)
        self._first_for_choice = _FOR_CHOICE + int(self._rng.integers(_FOR_CHOICE // 2))

    def close(self) -> None:
        self.pool.close()

    def verdict_seeds(self, count: int) -> range:
        """Those of `eval --seed`."""
        return range(self._seed, self._seed + count)

    def choice_seeds(self, count: int) -> list[int]:
        return [(self._seed + self._first_for_choice + n) % 2**32 for n in range(count)]

    def training_seed(self) -> int:
        return (self._seed + _FOR_TRAINING + int(self._rng.integers(_FOR_TRAINING))) % 2**32

    def returns(
        self,
        model: Model,
        seeds: Sequence[int],
        tick: Callable[[int], None],
        backend: str = "auto",
    ) -> Returns:
        """As `eval` plays them. `tick` is called now and then, with the episodes so far."""
        by_mode = model.has_mode and not model.acting_noise
        setup = Setup(model, self._make_env, by_mode, self.max_steps, backend)
        done: list[EpisodeResult] = []
        with closing(Player(setup)) as player:
            player.play(seeds, done.append, tick=lambda _: tick(len(done)))
        by_seed = {episode.seed: episode.total_reward for episode in done}
        return Returns(np.array([by_seed[x] for x in seeds]), sum(x.length for x in done))

    def yardstick(self, seeds: Sequence[int], tick: Callable[[int], None]) -> Yardstick:
        """`tick` counts up to twice the seeds."""
        teacher = self.returns(self._teacher, seeds, tick)
        episodes: list[Episode] = []
        for seed in seeds:
            tick(len(seeds) + len(episodes))
            episodes.append(self._at_random(seed))
        values = np.array([episode.total_reward for episode in episodes])
        return Yardstick(teacher, Returns(values, sum(episode.length for episode in episodes)))

    def _at_random(self, seed: int) -> Episode:
        env = self.pool.take(seed)
        env.action_space.seed(seed)
        episode = Episode(env, seed)
        waiting = [episode]
        policy = random_policy(self._teacher, env)
        try:
            for _ in Rollout(
                self._teacher,
                policy,
                lambda _: waiting.pop() if waiting else None,
                1,
                self.max_steps,
            ):
                pass
        finally:
            self.pool.give_back(env)
        return episode
