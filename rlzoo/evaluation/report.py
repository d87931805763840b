"""Several evaluations as one report, and what they show in a sentence."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rlzoo.evaluation.curves import short_names
from rlzoo.evaluation.perturbations import perturbation_text
from rlzoo.evaluation.results import Evaluation
from rlzoo.text import counted, some_of

# A training return that is higher by this share of its size is worth a word.
_WELL_BELOW = 0.2
_MOST_NAMED = 6


def return_format(values: Iterable[float]) -> Callable[..., str]:
    """Formats returns alike, with three or four digits in the largest of `values`."""
    largest = max(map(abs, values), default=0) or 1
    decimals = min(max(2 - math.floor(math.log10(largest)), 0 if largest >= 1000 else 1), 8)

    def number(value: float | None, sign: str = "") -> str:
        return "" if value is None else f"{value:{sign}z,.{decimals}f}"

    return number


def difference_text(result: Evaluation, other: Evaluation, name: str) -> str:
    """The rest of a sentence about `result`, in which `other` is called `name`."""
    if (found := result.minus(other)) is None:
        return f"has no episode in common with {name}"
    if found.interval == [0, 0]:
        return f"earns exactly what {name} does in every episode, so there is no difference"
    amount = return_format([found.mean, *(found.interval or ())])
    text = f"earns {amount(abs(found.mean))}"
    if found.interval:
        text += f" ± {amount(found.interval[1] - found.mean)}"
    text += f" {'more' if found.mean >= 0 else 'less'} than {name}"
    if found.is_real:
        return f"{text}, and the difference is real"
    episodes = counted(min(len(result.episodes), len(other.episodes)), "episode")
    return f"{text}, which {episodes} cannot tell from chance"


@dataclass(frozen=True)
class Report:
    env: str
    #: The version that was asked for, if `env` was played in its place.
    retired_env: str | None
    seeds: Sequence[int]
    max_steps: int | None
    #: For each model in turn, one for each perturbation.
    results: list[Evaluation]
    #: By model, how far it is into the run, if the models are the checkpoints of one.
    steps: dict[str, int] | None = None
    #: The models that took their mode, and have a distribution to sample from.
    could_sample: list[str] = field(default_factory=list)
    interrupted: bool = False

    @cached_property
    def models(self) -> list[str]:
        return list(dict.fromkeys(result.model for result in self.results))

    @cached_property
    def number(self) -> Callable[..., str]:
        return return_format(x for result in self.results for x in (result.mean, result.std or 0))

    def in_order(self) -> list[Evaluation]:
        """Along the learning curve, if there is one; otherwise as they were given."""
        steps = self.steps
        return sorted(self.results, key=lambda x: steps[x.model]) if steps else self.results

    def best(self) -> Evaluation:
        """The highest mean under the first perturbation. Of equal ones, the last."""
        return max(reversed(self._comparable()), key=lambda result: result.mean)

    def to_dict(self) -> dict[str, Any]:
        return {
            "env": self.env,
            "retired_env": self.retired_env,
            "models": [result.to_dict() for result in self.results],
            "best": self.best().model,
            "verdict": " ".join(self.verdict()) or None,
            "remarks": self.remarks(),
            "interrupted": self.interrupted,
        }

    def failure(self, least: float) -> str | None:
        """Why `--min-return` fails; None only if all episodes were played, and no mean is lower."""
        if self.interrupted:
            return "not all episodes were played."
        below = [
            f"{self._title(result)} earns {result.mean:,.6g}"
            for result in self.results
            if result.mean < least
        ]
        return f"{some_of(below, _MOST_NAMED)}, below --min-return {least:g}." if below else None

    def remarks(self) -> list[str]:
        """What a reader must know to take the figures rightly."""
        remarks = []
        if self.interrupted:
            remarks.append(
                "Interrupted: these figures are of the episodes that were complete. Short episodes "
                "end first, so an incomplete row is biased towards them."
            )
        last = self._comparable()[-1:] if self.steps else self._comparable()
        for result in last:
            trained, high = result.training_return, (result.interval or [result.mean])[-1]
            is_plain = not any((result.perturbation or {}).values()) and not self.max_steps
            if trained is None or not is_plain or result.model not in self.could_sample:
                continue
            if trained > high and trained - result.mean > _WELL_BELOW * abs(trained):
                remarks.append(
                    f"{self.names[result.model]} earned {self.number(trained)} in training, where "
                    "it sampled its actions. Here it took its mode: try --sample."
                )
        return remarks

    def verdict(self) -> list[str]:
        """Whether the differences are real, which is whether their intervals leave zero out."""
        if self.steps and len(self.models) > 1:
            return [self._best_checkpoint()]
        sentences = []
        if len(self._comparable()) < len(self.results):
            rows = Counter(result.model for result in self.results)
            sentences += [self._robustness(model) for model, count in rows.items() if count > 1]
        if len(self._comparable()) > 1:
            sentences.append(self._comparison())
        return sentences

    @cached_property
    def names(self) -> dict[str, str]:
        return short_names(self.models)

    def _title(self, result: Evaluation) -> str:
        setting = perturbation_text(result.perturbation)
        name = self.names[result.model]
        return f"{name} with {setting}" if setting else name

    def _comparable(self) -> list[Evaluation]:
        first = self.results[0].perturbation
        return [result for result in self.in_order() if result.perturbation == first]

    def _comparison(self) -> str:
        first, *others = self._comparable()
        if len(others) == 1:
            rest = difference_text(others[0], first, self.names[first.model])
            return f"{self._title(others[0])} {rest}."
        groups: dict[str, list[str]] = {}
        for result in others:
            found = result.difference
            finding = "no real difference for"
            if found and found.is_real:
                finding = "a real gain for" if found.mean > 0 else "a real loss for"
            groups.setdefault(finding, []).append(self.names[result.model])
        listed = "; ".join(f"{text} {some_of(x, _MOST_NAMED)}" for text, x in groups.items())
        return f"Against {self._title(first)}, these episodes show {listed}."

    def _best_checkpoint(self) -> str:
        best, rows = self.best(), self._comparable()
        text = f"The best checkpoint is {self._title(best)}, with {self.number(best.mean)}"
        if best is not rows[-1]:
            return f"{text}: it {difference_text(best, rows[-1], 'the last')}."
        second = max(rows[:-1], key=lambda result: result.mean)
        return f"{text}: it {difference_text(best, second, 'the second best')}."

    def _robustness(self, model: str) -> str:
        first, *others = (result for result in self.results if result.model == model)
        worse = [
            f"{self.number(-found.mean)} at {perturbation_text(result.perturbation)}"
            for result in others
            if (found := result.minus(first)) and found.is_real and found.mean < 0
        ]
        start, name = f"Against {perturbation_text(first.perturbation)}", self.names[model]
        if not worse:
            episodes = counted(len(first.episodes), "episode")
            return f"{start}, {episodes} of {name} cannot tell any loss from chance."
        return f"{start}, {name} has a real loss of {some_of(worse, _MOST_NAMED)}."
