"""DAgger (Ross et al., 2011): the student acts, the teacher labels, and the student learns."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch

from rlzoo.compression.judging import Judge, OutOfTime, Returns
from rlzoo.compression.labels import ImitationLoss
from rlzoo.compression.learner import Learner
from rlzoo.compression.offline import error_on
from rlzoo.compression.replay import Replay
from rlzoo.compression.sources import Log, Play
from rlzoo.compression.students import sees_images
from rlzoo.contract.model import Model
from rlzoo.data.stream import Chunk
from rlzoo.runtime.actor import Actor
from rlzoo.runtime.step import exploration_of
from rlzoo.torch_tools.tensors import Tensors

CHOICE_EPISODES = 32
# How often a step is learned from, on average.
_REPLAYS = 16
# The share of the training in which the learning rate rises. It then falls to zero.
_WARM_UP = 0.02
# The largest std of the noise on continuous actions, as a share of their usual size.
_MOST_NOISE = 0.2
# Between two evaluations of a student it trains on this many times their steps.
_TRAINING_TO_CHOICE = 3


@dataclass(frozen=True)
class Progress:
    #: From 0 to 1.
    done: float
    round: int
    loss: float
    #: The mean of the latest episodes.
    recent_return: float | None


class Clock:
    """How far a student's training is: by rounds if their number is given, or else by time."""

    def __init__(self, seconds: float, rounds: int | None) -> None:
        self._start, self._seconds, self._rounds = time.monotonic(), seconds, rounds
        #: Seconds to leave at the end, for the last evaluation.
        self.reserve = 0.0

    def done(self, rounds: float) -> float:
        if self._rounds:
            return rounds / self._rounds
        left = max(self._seconds - self.reserve, self._seconds / 2)
        return (time.monotonic() - self._start) / left

    def is_late(self) -> bool:
        return not self._rounds and time.monotonic() - self._start >= self._seconds


class Experience:
    """The labelled steps of all sources. They outlast a student, and serve the next."""

    def __init__(self, teacher: Model, judge: Judge | None, log: Log | None) -> None:
        self.teacher, self.judge, self.log = teacher, judge, log
        self.play = None
        if judge:
            self.play = Play(teacher, judge.pool, judge.max_steps, judge.training_seed)
        first = []
        if self.play:
            by_mode = teacher.has_mode and not teacher.acting_noise
            backend = "eager" if teacher.declared_graph is None else "auto"
            actor = _actor(teacher, self.play.batch, backend, by_mode)
            first.append(self.play.collect(actor, lambda: False))
            self.play.restart()
        if log:
            first.append(log.collect(jitter=False))
        #: The teacher's own steps, which give the statistics.
        self.first: Tensors = first[0].inputs
        self.loss = ImitationLoss.calibrated(teacher.layout, self.first)
        self.replays = [Replay(chunk) for chunk in first]

    def gather(self, actor: Actor | None, is_late: Callable[[], bool]) -> int:
        """One round of new steps. Returns their number."""
        chunks: list[Chunk] = []
        if self.play and actor:
            chunks.append(self.play.collect(actor, is_late))
        if self.log:
            chunks.append(self.log.collect(jitter=True))
        for replay, chunk in zip(self.replays, chunks, strict=True):
            replay.add(chunk)
        return sum(chunk.reset.numel() for chunk in chunks)


@dataclass(frozen=True)
class _Seen:
    weights: Tensors
    #: For a log, minus the loss on the part that chooses.
    returns: Returns


@dataclass
class Training:
    """Trains one student. After `run`, even an interrupted one, `student` is the best seen."""

    student: Model
    experience: Experience
    dtype: str
    device: torch.device
    rounds: int = 0
    #: What that student earned on the seeds that choose, if there was time to play them.
    returns: Returns | None = None
    _seen: list[_Seen] = field(default_factory=list)

    def run(self, clock: Clock, show: Callable[[Progress], None]) -> None:
        try:
            self._train(clock, show)
        finally:
            if self.experience.play:
                self.experience.play.restart()
            if self._seen:
                self.student.load_state_dict(self._seen[-1].weights)
                self.returns = self._seen[-1].returns

    def _train(self, clock: Clock, show: Callable[[Progress], None]) -> None:
        experience, play = self.experience, self.experience.play
        learner = Learner(
            self.student,
            experience.loss,
            experience.replays,
            dtype=self.dtype,
            device=self.device,
            sees_images=sees_images(self.student),
        )
        actor = self._exploring_actor(play.batch) if play else None
        steps = experience.first[next(iter(experience.first))].shape[:2].numel()
        unjudged, judged_on = 0, steps
        while True:
            loss = self._learn(learner, math.ceil(_REPLAYS * steps / learner.batch), clock)
            learner.publish()
            self.rounds, unjudged = self.rounds + 1, unjudged + steps
            recent = float(np.mean(play.returns)) if play and play.returns else None
            show(Progress(min(clock.done(self.rounds), 1.0), self.rounds, loss, recent))
            is_last = clock.done(self.rounds) >= 1
            if is_last or unjudged >= _TRAINING_TO_CHOICE * judged_on:
                began = time.monotonic()
                with suppress(OutOfTime):
                    unjudged, judged_on = 0, self._judge(clock)
                clock.reserve = 1.5 * (time.monotonic() - began)
            if is_last or clock.is_late():
                return
            if actor:
                actor.load_weights(self.student)
            steps = experience.gather(actor, lambda: clock.done(self.rounds) >= 1)

    def _learn(self, learner: Learner, updates: int, clock: Clock) -> float:
        losses: list[torch.Tensor] = []
        for number in range(updates):
            done = clock.done(self.rounds + number / updates)
            if done >= 1 and losses:
                break
            losses.append(learner.update(max(min(0.1 + done / _WARM_UP, 1 - done), 0.0)))
        return float(torch.stack(losses).mean())

    def _exploring_actor(self, batch: int) -> Actor:
        """In some environments noise pushes the student off its path, to learn the way back."""
        size = self.student.options.get("head.mean_scale", 1.0)
        explores = exploration_of(self.student) == "noise"
        actor = _actor(self.student, batch, "eager", not explores)
        if explores:
            actor.noise = _MOST_NOISE * size * np.linspace(-1, 1, batch).clip(0)
        return actor

    def _judge(self, clock: Clock) -> int:
        """Keep the student as it is now, unless an earlier one was better. Returns the steps."""
        judge, log, loss = self.experience.judge, self.experience.log, self.experience.loss

        def tick(_: int) -> None:
            if clock.is_late():
                raise OutOfTime

        if judge:
            if judge.pool.is_single and self.experience.play:
                self.experience.play.restart()
            returns = judge.returns(
                self.student, judge.choice_seeds(CHOICE_EPISODES), tick, "eager"
            )
        else:
            assert log is not None
            error = error_on(self.student, loss, log.labelled(log.for_choice))
            returns = Returns(np.array([-error.loss]), error.steps)
        # A later student has learned more, so it wins unless the best is ahead beyond chance.
        best = max(self._seen, key=lambda seen: seen.returns.mean, default=None)
        if best is None or returns.mean >= best.returns.mean - returns.error_beside(best.returns):
            weights = {name: x.clone() for name, x in self.student.state_dict().items()}
            self._seen = [*filter(None, [best]), _Seen(weights, returns)]
        return returns.steps


def _actor(model: Model, batch: int, backend: str, deterministic: bool) -> Actor:
    seed = int(torch.randint(2**31, ()))
    return Actor(model, num_envs=batch, backend=backend, deterministic=deterministic, seed=seed)
