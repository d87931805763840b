"""Two saved runs, case by case."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from rlzoo.bench.results import LEAST_CALLS, Result, Run

_HARDWARE = ("cpu", "cores", "gpus", "system", "torch", "onnxruntime", "python", "rlzoo", "tf32")

Verdict = Literal["slower", "faster", "same", "broken", "mended", "unmeasured"]


@dataclass(frozen=True)
class Pair:
    old: Result
    new: Result

    @property
    def change(self) -> float | None:
        """The change of the median time, in percent. Above 0 is slower."""
        if not (self.old.measured and self.new.measured):
            return None
        assert self.old.median_s and self.new.median_s
        return 100 * (self.new.median_s / self.old.median_s - 1)

    @property
    def noise(self) -> float:
        """The two IQRs together, in percent of the old median. A smaller change is not real."""
        return 100 * (_spread(self.old) + _spread(self.new)) / (self.old.median_s or 1)

    @property
    def verdict(self) -> Verdict:
        if (change := self.change) is not None:
            return "same" if abs(change) <= self.noise else "slower" if change > 0 else "faster"
        if any(result.status.startswith("interrupted") for result in (self.old, self.new)):
            return "unmeasured"
        if self.old.measured:
            return "broken"
        return "mended" if self.new.measured else "unmeasured"

    def regressed(self, percent: float) -> bool:
        return self.verdict == "broken" or (
            self.verdict == "slower" and (self.change or 0) > percent
        )


@dataclass(frozen=True)
class Comparison:
    pairs: list[Pair]
    only_old: list[Result]
    only_new: list[Result]
    #: What differs between the machines and the models: old and new value.
    differences: dict[str, tuple[Any, Any]]


def compare_runs(old: Run, new: Run) -> Comparison:
    waiting = {result.key(): result for result in old.results}
    matched = {r.key(): waiting.pop(r.key()) for r in new.results if r.key() in waiting}
    # Two machines differ in their count of threads, so a case may match on all but that.
    spare: dict[tuple[Any, ...], tuple[list[Result], list[Result]]] = defaultdict(lambda: ([], []))
    for side, results in enumerate(
        (waiting.values(), (r for r in new.results if r.key() not in matched))
    ):
        for result in results:
            spare[result.key("threads")][side].append(result)
    for olds, news in spare.values():
        if len(olds) == len(news) == 1:
            matched[news[0].key()] = waiting.pop(olds[0].key())
    return Comparison(
        [Pair(matched[result.key()], result) for result in new.results if result.key() in matched],
        list(waiting.values()),
        [result for result in new.results if result.key() not in matched],
        _differences(old, new),
    )


def _spread(result: Result) -> float:
    """The result's spread. Ctrl-C may have left too few calls for an IQR to mean anything."""
    return (result.median_s if 0 < result.calls < LEAST_CALLS else result.iqr_s) or 0.0


def _differences(old: Run, new: Run) -> dict[str, tuple[Any, Any]]:
    facts = {key: (old.environment.get(key), new.environment.get(key)) for key in _HARDWARE}
    for name in old.models.keys() & new.models.keys():
        for key in ("obs", "act", "settings", "params", "macs"):
            facts[f"{name} {key}"] = old.models[name].get(key), new.models[name].get(key)
    return {key: values for key, values in facts.items() if values[0] != values[1]}
