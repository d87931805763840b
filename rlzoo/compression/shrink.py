"""From a teacher to a student's files, and the verdict on them."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from rlzoo import limits
from rlzoo.catalog.budgets import Given
from rlzoo.catalog.options.values import flatten
from rlzoo.catalog.registry import Catalog, StrPath, load_catalog
from rlzoo.compression.files import (
    check_destinations,
    playable_files,
    require_playable,
    try_formats,
    write_student,
)
from rlzoo.compression.flash import flash_if_any
from rlzoo.compression.goal import EPISODES, SECONDS, Goal, read_goal
from rlzoo.compression.judging import Judge
from rlzoo.compression.offline import error_on
from rlzoo.compression.record import Figures, Shrunk
from rlzoo.compression.search import Show, SizeTrial, StudentSearch
from rlzoo.compression.sources import Log
from rlzoo.compression.students import Students, acting_parameters, sees_images, student_template
from rlzoo.compression.training import Experience
from rlzoo.contract.model import Model, require_model
from rlzoo.custom.importing.isolation import generators_restored
from rlzoo.data.columns import Columns, require_data
from rlzoo.data.reading import read_observations
from rlzoo.data.stream import ObservationStream
from rlzoo.envs.adapters import Env
from rlzoo.errors import RlzooError, is_interrupt, shorten
from rlzoo.evaluation.episodes import seed_global_generators
from rlzoo.evaluation.evaluate import env_maker
from rlzoo.files import user_path
from rlzoo.guard.scope import guard
from rlzoo.runtime.devices import CPU, resolve_device, torch_threads
from rlzoo.runtime.snapshot import require_finite_weights, snapshot


def shrink(
    model: Model,
    env: Any = None,
    *,
    data: Any = None,
    flash: Given = None,
    params: Given = None,
    latency: Given = None,
    keep: Given = None,
    dtype: str = "int8",
    student: str | None = None,
    seconds: float = SECONDS,
    seed: int = 0,
    rounds: int | None = None,
    columns: Columns | None = None,
    student_options: Mapping[str, Any] | None = None,
    episodes: int = EPISODES,
    max_steps: int | None = None,
    device: str | torch.device = "cpu",
    output: StrPath | Iterable[StrPath] = (),
    force: bool = False,
) -> Shrunk:
    """Train a small policy to act as `model` does, and measure the return that it keeps.

    Args:
        model: The teacher. Neither it nor any global random generator is changed.
        env: As for `evaluate`. Without it and `data`, that of the checkpoint's RL Zoo run.
        data, columns: A log of observations to learn from. With it alone, no return is measured.
        flash, params, latency: The limit, such as "16KB", "5k" or "10us".
        keep: Find the smallest student that keeps this share, such as "95%", within any limit.
        dtype: "int8" or "float32", for the weights.
        student, student_options: A zoo model to size, in place of the usual one, and its options.
        seconds, rounds: How long to train. A `seed` with `rounds` repeats a run.
        episodes, max_steps: For the verdict, which plays the seeds from `seed` up.
        device: Where the student trains.
        output, force: Files to export it to, and whether they may be replaced.

    Returns:
        A record with the student as `model`, the share that it `kept`, and `to_dict()`. After
        Ctrl-C it holds the best student so far, and `interrupted` is true.

    Example:
        small = rlzoo.shrink(rlzoo.load("sac.zip"), "Pendulum-v1", flash="2KB", output="policy.c")
        print(small.kept, small.student.flash_bytes)
    """
    goal = read_goal(flash, params, latency, keep, dtype=dtype, seconds=seconds, rounds=rounds)
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise RlzooError(f"seed must be a whole number from 0 up, not {shorten(repr(seed))}.")
    require_data(columns, data)
    require_model(model)
    model.require_policy()
    model.require_answers()
    given = [output] if isinstance(output, str | Path) else output
    job = Job(
        model,
        goal,
        None if env is None and data is not None else env_maker(model, env),
        None if data is None else read_observations(model, data, columns=columns),
        student=student,
        student_options=flatten(student_options or {}),
        seed=int(seed),
        episodes=limits.count("episodes", episodes, limits.EPISODES),
        max_steps=None if max_steps is None else limits.count("max_steps", max_steps, 2**62),
        device=resolve_device(device),
        paths=list(map(user_path, given)),
        force=force,
    )
    result = job.run()
    if result.interrupted:
        warnings.warn("Interrupted, so the student is the best one so far.", stacklevel=2)
    return result


@dataclass
class Job:
    teacher: Model
    goal: Goal
    make_env: Callable[[], Env] | None
    observations: ObservationStream | None
    student: str | None = None
    student_options: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    episodes: int = EPISODES
    max_steps: int | None = None
    device: torch.device = CPU
    paths: Sequence[Path] = ()
    force: bool = False
    catalog: Catalog = field(default_factory=lambda: load_catalog(None))
    show: Show = field(default=lambda done, text: None)

    def run(self) -> Shrunk:
        if self.goal.keep is not None and self.make_env is None:
            raise RlzooError("a share of the return cannot be kept without an environment to play.")
        check_destinations(self.paths, self.goal.dtype, self.force)
        if self.make_env:
            require_playable(self.paths)
        # One thread is the fastest for small dense layers.
        threads = None if sees_images(self.teacher) else 1
        with guard, generators_restored(), torch_threads(threads), ExitStack() as cleanup:
            search = self._prepare(cleanup)
            interrupted = _is_interrupted(search.run)
            if (trial := search.best()) is None:
                raise KeyboardInterrupt
            # Minutes of training are at stake, so a first Ctrl-C here only starts the writing anew.
            written: list[Path] = []
            if _is_interrupted(lambda: self._write(search, trial, written)):
                if interrupted:
                    raise KeyboardInterrupt
                self._write(search, trial, written)
                return self._record(search, trial, interrupted=True)
            result = self._record(search, trial, interrupted=interrupted)
            try:
                return self._with_verdict(result, search.experience)
            except (KeyboardInterrupt, Exception) as error:
                if not is_interrupt(error):
                    raise
                return replace(result, interrupted=True)

    def _prepare(self, cleanup: ExitStack) -> StudentSearch:
        goal, teacher = self.goal, snapshot(self.teacher, CPU, "float32").for_inference()
        require_finite_weights(self.teacher, teacher, "It cannot teach.")
        self.show(0, "sizing the student")
        template = student_template(teacher, self.catalog, self.student, self.student_options)
        students = Students(teacher, template, goal.dtype, self.seed)
        if goal.limit:
            students.require_possible(goal.limit)
        seed_global_generators(self.seed)
        judge = log = None
        if self.make_env:
            judge = Judge(teacher, self.make_env, self.max_steps, self.seed)
            cleanup.enter_context(closing(judge))
        if self.observations:
            log = Log(teacher, self.observations, holds_out=judge is None)
        self.show(0, "watching the teacher")
        experience = Experience(teacher, judge, log)
        students.fit_to(experience.first)
        if self.paths:
            self.show(0, "trying the formats")
            # The files that are asked for must not change what a seed trains.
            with generators_restored():
                untrained = students.build(students.smallest)
                try_formats(untrained, self.paths, goal.dtype, experience.first)
        return StudentSearch(students, experience, goal, self.device, self.show)

    def _write(self, search: StudentSearch, trial: SizeTrial, written: list[Path]) -> None:
        student, limit = trial.training.student, self.goal.limit
        if limit and limit.figure == "flash_bytes":
            search.students.require_within(student, limit)
        for path in self.paths[len(written) :]:
            self.show(1, f"writing {path.name}")
            write_student(student, path, self.goal.dtype, search.experience.first, self.force)
            written.append(path)

    def _record(self, search: StudentSearch, trial: SizeTrial, *, interrupted: bool) -> Shrunk:
        student, dtype, taught = trial.training.student, self.goal.dtype, self.teacher
        flash, parameters = flash_if_any(student, dtype), acting_parameters(taught)
        limit = self.goal.limit
        is_timed = limit and limit.figure == "latency_s" and not interrupted
        tried = []
        for each in sorted(search.trials, key=lambda trial: trial.parameters):
            if search.yardstick and (returns := each.training.returns):
                size = flash_if_any(each.training.student, dtype)
                figures = returns.mean, returns.interval, search.yardstick.kept(returns)
                tried.append(
                    Figures(student.name, each.parameters, size.total if size else None, *figures)
                )
        return Shrunk(
            student,
            Figures(taught.name, parameters, 4 * parameters),
            Figures(student.name, trial.parameters, flash.total if flash else None),
            {**search.students.template.options, **trial.options},
            list(trial.options),
            dtype,
            trial.training.rounds,
            interrupted,
            flash_is_estimate=bool(flash and flash.is_estimate),
            keep=self.goal.keep,
            latency_s=search.students.cost(student, limit) if limit and is_timed else None,
            tried=tried,
            paths=list(map(str, self.paths)),
            notes=list(dict.fromkeys(self.observations.notes)) if self.observations else [],
        )

    def _with_verdict(self, result: Shrunk, experience: Experience) -> Shrunk:
        """Of several files, the one that earns least stands for all."""
        judge, log = experience.judge, experience.log
        if judge is None:
            assert log is not None
            error = error_on(result.model, experience.loss, log.labelled(log.held_out))
            return replace(result, held_out=error)
        files = playable_files(self.paths) or {None: result.model}
        seeds = judge.verdict_seeds(self.episodes)

        def tick(name: str, count: int) -> Callable[[int], None]:
            return lambda done: self.show(done / count, f"playing {name}")

        returns = {
            path: judge.returns(model, seeds, tick(path or "the student", len(seeds)))
            for path, model in files.items()
        }
        judged = min(returns, key=lambda path: returns[path].mean)
        student = returns[judged]
        yardstick = judge.yardstick(seeds, tick("the teacher and a random policy", 2 * len(seeds)))
        kept = yardstick.kept(student) if yardstick.is_usable else None
        teacher = yardstick.teacher
        return replace(
            result,
            teacher=replace(result.teacher, mean=teacher.mean, interval=teacher.interval),
            student=replace(
                result.student, mean=student.mean, interval=student.interval, kept=kept
            ),
            judged=judged,
            seeds=list(seeds),
            max_steps=judge.max_steps,
            random_mean=yardstick.random.mean,
            kept=kept,
            kept_interval=None if kept is None else yardstick.kept_interval(student),
        )


def _is_interrupted(work: Callable[[], None]) -> bool:
    try:
        work()
    except (KeyboardInterrupt, Exception) as error:
        if not is_interrupt(error):
            raise
        return True
    return False
