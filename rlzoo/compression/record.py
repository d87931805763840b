"""What `shrink` finds."""

from dataclasses import asdict, dataclass, field
from typing import Any

from rlzoo.compression.offline import LogError
from rlzoo.contract.model import Model


@dataclass(frozen=True)
class Figures:
    """The size of a policy and, if it has played, its mean return with the 95% interval."""

    model: str
    params: int
    #: For the teacher, its float32 weights alone. None for a student that has no C.
    flash_bytes: int | None
    mean: float | None = None
    interval: list[float] | None = None
    #: The share of the teacher's return.
    kept: float | None = None


@dataclass(frozen=True)
class Shrunk:
    """docs/shrink.md defines each figure."""

    #: The student. In int8, its weights are those that int8 holds exactly.
    model: Model
    teacher: Figures
    student: Figures
    #: `create_model(student.model, obs, act, options=options)` builds such a network.
    options: dict[str, Any]
    #: Those of the options that were sized.
    sized: list[str]
    dtype: str
    rounds: int
    #: Whether Ctrl-C cut the work short.
    interrupted: bool
    #: Whether `student.flash_bytes` is an upper estimate, for want of a compiler.
    flash_is_estimate: bool
    keep: float | None = None
    #: With a limit on latency: that of the trained student, in seconds.
    latency_s: float | None = None
    #: For a search by `keep`: each student that was tried, on the seeds that chose among them.
    tried: list[Figures] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    #: The file whose return `student` gives, and the seeds of its episodes.
    judged: str | None = None
    seeds: list[int] = field(default_factory=list)
    #: Where those episodes were cut short, beyond any limit of the environment's own.
    max_steps: int | None = None
    random_mean: float | None = None
    kept: float | None = None
    kept_interval: list[float] | None = None
    #: Without an environment: the student's error on the end of the log.
    held_out: LogError | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool | None:
        """Whether the student keeps the share `keep`; None if none was asked for."""
        return None if self.keep is None else self.kept is not None and self.kept >= self.keep

    def to_dict(self) -> dict[str, Any]:
        """The JSON of `rlzoo shrink`."""
        figures = {name: value for name, value in vars(self).items() if name != "model"}
        return figures | {
            "teacher": asdict(self.teacher),
            "student": asdict(self.student),
            "tried": [asdict(each) for each in self.tried],
            "held_out": self.held_out and asdict(self.held_out),
            "passed": self.passed,
            "robot": [asdict(task) for task in self.model.training_env.run.robot],
        }
