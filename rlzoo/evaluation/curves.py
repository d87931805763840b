"""Telling when several checkpoints are the course of one run."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlzoo.text import printable

_COUNTS_RUNS = r"(?:seed|run|trial)[\W_]?"


@dataclass(frozen=True)
class NameSeries:
    """Several names, split into what they share and what tells them apart."""

    #: Each name without what all of them have in common.
    labels: list[str]
    #: The number in each name, such as a step, if they differ in nothing else.
    numbers: list[int] | None
    #: What they have in common, with * for the rest.
    pattern: str


def name_series(names: Sequence[str]) -> NameSeries:
    words = [re.findall(r"(?s)[0-9]{1,18}|[^\W\d_]+|.", name) for name in names]
    shortest = min(map(len, words))
    before = min(_in_common(words), shortest - 1)
    after = min(_in_common([w[::-1] for w in words]), shortest - 1 - before)
    labels = ["".join(w[before : len(w) - after]) for w in words]
    if len(set(labels)) < len(labels) or len(labels) == 1:
        return NameSeries(list(names), None, "")
    pattern = "".join([*words[0][:before], "*", *words[0][len(words[0]) - after :]])
    is_numbered = all(re.fullmatch("[0-9]{1,18}", label) for label in labels)
    return NameSeries(labels, list(map(int, labels)) if is_numbered else None, pattern)


def _in_common(words: list[list[str]]) -> int:
    """How many words all of them start with."""
    alike = [len(set(column)) == 1 for column in zip(*words, strict=False)]
    return [*alike, False].index(False)


def curve_steps(
    names: Sequence[str], recorded: Sequence[int | None], *, one_folder: bool
) -> dict[str, int] | None:
    """How far each checkpoint is into its run, by name; None unless they are of one run.

    They are if their names differ only in a number, or if they lie in `one_folder` and record
    their steps. A number that follows the word seed, or that names a folder as in
    Hopper-v3_2/Hopper-v3.zip, tells runs apart, unless the folder is called a checkpoint.
    """
    series = name_series(names)
    counts_runs = re.search(rf"(?i){_COUNTS_RUNS}\*", series.pattern) or (
        re.search(r"\*.*[/\\]", series.pattern)
        and not re.search(r"(?i)(checkpoint|ckpt|step|iter|epoch)\w?\*", series.pattern)
    )
    numbers = None if counts_runs else series.numbers
    steps = [step for step in recorded if step is not None]
    if len(steps) == len(names) and any(steps):
        numbers = steps if numbers or one_folder else None
    if numbers is None or len(set(numbers)) < 2:
        return None
    return dict(zip(names, numbers, strict=True))


def runs_of(recorded: Mapping[str, int | None]) -> list[dict[str, int]]:
    """The runs among these checkpoints, each as `curve_steps` gives it. The rest stand alone.

    `recorded` has the steps that each one's file records, if any.
    """
    if steps := curve_steps(list(recorded), list(recorded.values()), one_folder=False):
        return [steps]
    alike: dict[str, list[str]] = defaultdict(list)
    for name in recorded:
        stem = name.removesuffix(Path(name).suffix)
        numbers = re.finditer(rf"(?i)({_COUNTS_RUNS})?[0-9]+", stem)
        if step := next((number for number in reversed(list(numbers)) if not number[1]), None):
            alike[f"{stem[: step.start()]}*{stem[step.end() :]}"].append(name)
    found = (
        curve_steps(names, [recorded[name] for name in names], one_folder=False)
        for names in alike.values()
    )
    return [steps for steps in found if steps]


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Each name with only as many of its folders as it takes to tell all names apart."""
    # Options in brackets may hold paths too.
    split = {name: name.partition("(") for name in names}
    labels = {name: name for name in names}
    for count in range(1, 1 + max(len(Path(path).parts) for path, _, _ in split.values())):
        shorter = {
            name: str(Path(*Path(path).parts[-count:])) + bracket + options
            for name, (path, bracket, options) in split.items()
        }
        if len(set(shorter.values())) == len(shorter):
            labels = shorter
            break
    return {name: printable(label) for name, label in labels.items()}
