"""The result of an evaluation, and the difference between two."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from rlzoo.evaluation.episodes import EpisodeResult, Player
from rlzoo.evaluation.perturbations import Perturbation
from rlzoo.evaluation.statistics import interquartile_mean, mean_interval, standard_deviation


@dataclass(frozen=True)
class ReturnDifference:
    """One model's return less another's, on the seeds that both have played."""

    mean: float
    interval: list[float] | None

    @property
    def is_real(self) -> bool:
        """Whether the 95% interval leaves zero out."""
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


@dataclass(frozen=True)
class Evaluation:
    """How one model played, under one perturbation. docs/eval.md defines each figure."""

    model: str
    perturbation: dict[str, float] | None
    #: In the order of their seeds.
    episodes: list[EpisodeResult]
    mean: float
    std: float | None
    iqm: float
    interval: list[float] | None
    #: The shares of the episodes that a limit ended, and that were a success.
    truncated: float
    success: float | None
    deterministic: bool
    backend: str
    training_return: float | None
    training_steps: int | None
    difference: ReturnDifference | None = None

    @classmethod
    def of(
        cls, player: Player, perturbation: Perturbation, results: Iterable[EpisodeResult]
    ) -> Self:
        episodes = sorted(results, key=lambda episode: episode.seed)
        returns = [episode.total_reward for episode in episodes]
        # Some environments set the flag only on a success.
        successes = [bool(episode.success) for episode in episodes]
        has_success = any(episode.success is not None for episode in episodes)
        model = player.setup.model
        return cls(
            model=model.name,
            perturbation=dict(perturbation) or None,
            episodes=episodes,
            mean=float(np.mean(returns)),
            std=standard_deviation(returns),
            iqm=interquartile_mean(returns),
            interval=mean_interval(returns),
            truncated=float(np.mean([episode.truncated for episode in episodes])),
            success=float(np.mean(successes)) if has_success else None,
            deterministic=player.setup.deterministic,
            backend=player.actor.backend,
            training_return=model.training_env.run.mean_return,
            training_steps=model.training_env.run.steps,
        )

    @property
    def seeds(self) -> list[int]:
        return [episode.seed for episode in self.episodes]

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self.episodes]

    @property
    def lengths(self) -> list[int]:
        return [episode.length for episode in self.episodes]

    def minus(self, other: "Evaluation") -> ReturnDifference | None:
        """The paired difference from `other`; None if they have no seed in common."""
        theirs = dict(zip(other.seeds, other.returns, strict=True))
        gaps = [x.total_reward - theirs[x.seed] for x in self.episodes if x.seed in theirs]
        return ReturnDifference(float(np.mean(gaps)), mean_interval(gaps)) if gaps else None

    def to_dict(self) -> dict[str, Any]:
        """One entry of `models` in the JSON of `rlzoo eval`."""
        figures = {name: value for name, value in vars(self).items() if name != "episodes"}
        return figures | {
            "difference": self.difference and asdict(self.difference),
            "seeds": self.seeds,
            "returns": self.returns,
            "lengths": self.lengths,
        }
