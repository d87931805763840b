"""What `diagnose` reports. docs/checks.md defines each figure."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rlzoo.analysis.findings.finding import Finding
from rlzoo.evaluation.curves import name_series


@dataclass(frozen=True)
class LayerHealth:
    """A layer with weights, measured after its activation. None is a figure that is not known."""

    name: str
    units: int | None
    dormant: float | None
    saturated: float | None
    rank: int | None
    weight_norm: float
    activation: str | None = None
    #: Whether another layer reads it.
    hidden: bool = False


@dataclass(frozen=True)
class ValueSummary:
    mean: float
    std: float
    min: float
    max: float


@dataclass(frozen=True)
class PolicyHealth:
    entropy: float | None = None
    at_bounds: float | None = None
    #: Such as "action=2".
    never_taken: list[str] | None = None
    value: ValueSummary | None = None
    memory_steps: int | None = None
    #: From one step to the next, as a share of the range.
    action_change: float | None = None
    #: The share of the steps in which a Box entry jumps back, for the entry that does so most.
    action_flips: float | None = None


@dataclass(frozen=True)
class InputInfluence:
    """How far an input moves the action: an observation key, an entry or a block of entries."""

    name: str
    influence: float | None
    #: It never varies in the observations, so that its influence is not known.
    constant: bool = False
    #: It varies, and changes neither the outputs nor the hidden state.
    ignored: bool = False


@dataclass(frozen=True)
class Outlier:
    name: str
    #: The share of the observations in which it is far from the normaliser's mean.
    share: float
    #: The farthest, in the normaliser's standard deviations.
    deviations: float
    layer: str


@dataclass(frozen=True)
class EntrySpread:
    """An entry's mean and std over the observations, in the normaliser's standard deviations."""

    name: str
    shift: float
    spread: float


@dataclass(frozen=True)
class InputHealth:
    leaves: list[InputInfluence]
    #: Those that move the action most come first.
    entries: list[InputInfluence]
    #: None without a normaliser that has statistics.
    out_of_range: list[Outlier] | None
    spreads: list[EntrySpread] = field(default_factory=list)


@dataclass(frozen=True)
class Diagnosis:
    model: str
    observations: int
    layers: list[LayerHealth]
    policy: PolicyHealth
    inputs: InputHealth
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: The figures that are not exact, such as {"policy.memory_steps": "lower"}.
    bounds: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def scalars(self) -> dict[str, float]:
        """Flat, finite numbers for a logger, under names such as `dormant/encoder.dense.0`."""
        policy, outliers = self.policy, self.inputs.out_of_range
        figures = {
            f"{figure}/{layer.name}": getattr(layer, figure)
            for figure in ("dormant", "saturated", "rank", "weight_norm")
            for layer in self.layers
        }
        figures |= {
            "policy/entropy": policy.entropy,
            "policy/at_bounds": policy.at_bounds,
            "policy/never_taken": None if policy.never_taken is None else len(policy.never_taken),
            "policy/memory_steps": policy.memory_steps,
            "policy/action_change": policy.action_change,
            "policy/action_flips": policy.action_flips,
            **{
                f"value/{name}": x
                for name, x in (vars(policy.value) if policy.value else {}).items()
            },
            **{f"influence/{leaf.name}": leaf.influence for leaf in self.inputs.leaves},
            "inputs/ignored": sum(entry.ignored for entry in self.inputs.entries),
            "inputs/out_of_range": None if outliers is None else len(outliers),
            "findings": len(self.findings),
        }
        return {n: float(x) for n, x in figures.items() if x is not None and abs(x) < float("inf")}


@dataclass(frozen=True)
class Trend:
    """Several diagnoses as the course of one run. The other fields are those of a NameSeries."""

    diagnoses: list[Diagnosis]
    labels: list[str]
    steps: list[int] | None
    pattern: str


def trend_of(diagnoses: Sequence[Diagnosis]) -> Trend:
    """In the order of their numbers, since a shell puts 10000 before 2000; otherwise as given."""
    series = name_series([diagnosis.model for diagnosis in diagnoses])
    if series.numbers is None:
        return Trend(list(diagnoses), series.labels, None, series.pattern)
    order = sorted(range(len(diagnoses)), key=series.numbers.__getitem__)
    steps = sorted(series.numbers)
    return Trend([diagnoses[n] for n in order], [f"{x:,}" for x in steps], steps, series.pattern)
