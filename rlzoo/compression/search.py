"""Training one student within a limit, or several to find the smallest that keeps a share."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from rlzoo.compression.goal import Goal
from rlzoo.compression.judging import Yardstick
from rlzoo.compression.students import Students
from rlzoo.compression.training import CHOICE_EPISODES, Clock, Experience, Progress, Training
from rlzoo.errors import RlzooError
from rlzoo.torch_tools.sizes import count_parameters

_TRIALS = 5

#: Takes how far the work is, from 0 to 1, and a line about it.
Show = Callable[[float, str], None]


@dataclass(frozen=True)
class SizeTrial:
    #: The widths.
    options: dict[str, Any]
    training: Training

    @property
    def parameters(self) -> int:
        return count_parameters(self.training.student)


@dataclass
class StudentSearch:
    """After `run`, even an interrupted one, `best` gives the student to write."""

    students: Students
    experience: Experience
    goal: Goal
    device: torch.device
    show: Show
    trials: list[SizeTrial] = field(default_factory=list)
    #: On the seeds that choose. Only a search by `keep` needs it.
    yardstick: Yardstick | None = None

    def run(self) -> None:
        self.show(0, "sizing the student")
        widest = self.students.largest(self.goal.limit, math.inf)
        if self.goal.keep is None:
            self._train(widest, Clock(self.goal.seconds, self.goal.rounds), 1)
        else:
            self._bisect(widest)

    def best(self) -> SizeTrial | None:
        """The smallest that keeps the share, or else the one that played best."""
        trained = [trial for trial in self.trials if trial.training.rounds]
        if keeping := [trial for trial in trained if self._keeps(trial)]:
            return min(keeping, key=lambda trial: trial.parameters)

        def merit(trial: SizeTrial) -> tuple[float, int]:
            returns = trial.training.returns
            return returns.mean if returns else -math.inf, trial.parameters

        return max(trained, key=merit, default=None)

    def _bisect(self, widest: dict[str, Any]) -> None:
        """Halves the ratio of the smallest size that keeps the share to the largest that fails."""
        students, judge = self.students, self.experience.judge
        assert judge is not None
        end = time.monotonic() + self.goal.seconds
        self.yardstick = judge.yardstick(
            judge.choice_seeds(CHOICE_EPISODES), lambda _: self.show(0, "playing the teacher")
        )
        if not self.yardstick.is_usable:
            raise RlzooError(
                f"{self.experience.teacher.name} earns {self.yardstick.teacher.mean:.4g}, and a "
                f"random policy {self.yardstick.random.mean:.4g}, so there is no share to keep."
            )
        low, high = (count_parameters(students.build(x)) for x in (students.smallest, widest))
        for left in range(_TRIALS, 0, -1):
            # With nothing found so far, the last trial is of the likeliest size.
            is_last_hope = left == 1 and not any(map(self._keeps, self.trials))
            size = high if is_last_hope else math.sqrt(low * high)
            options = students.largest(None, size) if size < high else widest
            if any(trial.options == options for trial in self.trials):
                options = widest if not any(map(self._keeps, self.trials)) else students.smallest
            if any(trial.options == options for trial in self.trials):
                return
            clock = Clock((end - time.monotonic()) / left, self.goal.rounds)
            if self.trials and clock.is_late():
                return
            trial = self._train(options, clock, _TRIALS)
            if self._keeps(trial):
                high = trial.parameters
            else:
                low = trial.parameters

    def _keeps(self, trial: SizeTrial) -> bool:
        returns, keep = trial.training.returns, self.goal.keep
        return bool(
            returns and keep and self.yardstick and self.yardstick.surely_kept(returns) >= keep
        )

    def _train(self, options: dict[str, Any], clock: Clock, of: int) -> SizeTrial:
        student = self.students.build(options)
        trial = SizeTrial(options, Training(student, self.experience, self.goal.dtype, self.device))
        self.trials.append(trial)
        trial.training.run(clock, partial(self._show_round, trial, of))
        return trial

    def _show_round(self, trial: SizeTrial, of: int, progress: Progress) -> None:
        parts = [f"round {progress.round}", f"loss {progress.loss:.3g}"]
        if progress.recent_return is not None:
            parts.append(f"return {progress.recent_return:,.5g}")
        if of > 1:
            parts.insert(0, f"{trial.parameters:,} parameters")
        self.show((len(self.trials) - 1 + progress.done) / of, "  ".join(parts))
