"""What a benchmark run gives. This is also the schema of its JSON file."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

SCHEMA = 1
OK = "ok"
# A case that has used its time stops early, but not before it has this many calls.
LEAST_CALLS = 5
MODES = ("act", "forward", "train")

_Seconds = Annotated[float, Field(ge=0, le=1e9)]


class _Record(BaseModel):
    # Later releases may add keys, so unknown ones are no error.
    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False, defer_build=True)


class Case(_Record):
    """One thing to measure."""

    model: str
    device: str
    backend: str
    mode: str
    dtype: str
    threads: int
    batch: int
    seq: int
    #: The calls a second of a control loop. Without it, each call follows the last at once.
    rate_hz: float | None = None

    def title(self) -> str:
        """The heading of the rows that differ only in back end, threads and batch."""
        return f"{self.model}: {self.conditions()}"

    def conditions(self) -> str:
        steps = f", {self.seq:,} steps" if self.seq > 1 else ""
        rate = f", at {self.rate_hz:,g} Hz" if self.rate_hz else ""
        return f"{self.mode} on {self.device}, {self.dtype}{steps}{rate}"

    def key(self, *without: str) -> tuple[Any, ...]:
        """What tells this case from the others, apart from some fields."""
        return tuple(getattr(self, name) for name in Case.model_fields if name not in without)


class Result(Case):
    #: "ok", or the reason that there are no figures.
    status: str
    #: Of single calls, pooled over the rounds.
    median_s: _Seconds | None = None
    iqr_s: _Seconds | None = None
    p99_s: _Seconds | None = None
    p999_s: _Seconds | None = None
    max_s: _Seconds | None = None
    calls: int = 0
    samples_per_s: float | None = None
    setup_s: _Seconds | None = None
    peak_bytes: int | None = None
    gflops: float | None = None
    #: `gflops` over the rate of the fastest matrix product on the same device, dtype and threads.
    matmul_share: float | None = None
    #: The largest change in the policy's outputs against float32.
    drift: float | None = None
    #: What `auto` chose.
    chosen_backend: str | None = None
    #: For a model with action chunks, whose calls are decisions: the steps that one lasts for, and
    #: the mean time of those.
    chunk: int | None = None
    step_s: _Seconds | None = None
    #: At a rate: the calls that ended after their period, and the median of calls with no pause.
    missed: int | None = None
    back_to_back_s: _Seconds | None = None

    @property
    def measured(self) -> bool:
        return self.status == OK and bool(self.median_s)

    @property
    def beats_matmul(self) -> bool:
        """Whether it beats the fastest product, by luck or by fewer products than counted."""
        return (self.matmul_share or 0) > 1

    def capped(self) -> Self:
        return self.model_copy(update={"matmul_share": 1.0}) if self.beats_matmul else self


class Rank(Case):
    """A model's fastest way in one case, against those of the other models."""

    rank: int
    median_s: _Seconds
    #: Its median over that of the fastest model.
    ratio: float
    ratio_error: float

    def ratio_text(self) -> str:
        if self.rank == 1:
            return "1"
        digits = 2 if self.ratio < 10 else 1 if self.ratio < 100 else 0
        return f"{self.ratio:,.{digits}f} ± {self.ratio_error:,.{digits}f}"


class Run(_Record):
    environment: dict[str, Any] = {}
    #: The spaces, options and counts of each model, by name.
    models: dict[str, dict[str, Any]] = {}
    results: list[Result]
    ranking: list[Rank] = []
    #: The notes and warnings that were printed while the run was set up and measured.
    notes: list[str] = []
    warnings: list[str] = []
    conclusions: list[str] = []
    interrupted: bool = False

    def document(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **self.model_dump()}
