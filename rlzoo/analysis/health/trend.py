"""Several diagnoses as the course of one run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rlzoo.analysis.health.report import Diagnosis


@dataclass(frozen=True)
class Trend:
    diagnoses: list[Diagnosis]
    #: Each name without what all of them have in common.
    labels: list[str]
    #: The number in each name, such as a step, if they differ in nothing else.
    steps: list[int] | None
    #: What they have in common, with * for the rest.
    pattern: str


def trend_of(diagnoses: Sequence[Diagnosis]) -> Trend:
    """In the order of their numbers, since a shell puts 10000 before 2000; otherwise as given."""
    words = [re.findall(r"(?s)[0-9]{1,18}|[^\W\d_]+|.", x.model) for x in diagnoses]
    shortest = min(map(len, words))
    before = min(_in_common(words), shortest - 1)
    after = min(_in_common([w[::-1] for w in words]), shortest - 1 - before)
    labels = ["".join(w[before : len(w) - after]) for w in words]
    if len(set(labels)) < len(labels) or len(labels) == 1:
        return Trend(list(diagnoses), [x.model for x in diagnoses], None, "")
    pattern = "".join([*words[0][:before], "*", *words[0][len(words[0]) - after :]])
    if not all(re.fullmatch("[0-9]{1,18}", label) for label in labels):
        return Trend(list(diagnoses), labels, None, pattern)
    order = sorted(range(len(labels)), key=lambda n: int(labels[n]))
    steps = [int(labels[n]) for n in order]
    return Trend([diagnoses[n] for n in order], [f"{x:,}" for x in steps], steps, pattern)


def _in_common(words: list[list[str]]) -> int:
    """How many words all of them start with."""
    alike = [len(set(column)) == 1 for column in zip(*words, strict=False)]
    return [*alike, False].index(False)
