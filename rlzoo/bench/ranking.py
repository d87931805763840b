"""Several models in order of speed, each by its fastest back end and thread count."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlzoo.bench.results import Case, Rank, Result


def ranking(results: Sequence[Result]) -> list[Rank]:
    """A ranking for each mode, device, dtype and batch size at which several were measured."""
    contests: dict[tuple[Any, ...], list[Result]] = defaultdict(list)
    for result in fastest_ways(results):
        contests[result.key("model", "backend", "threads")].append(result)
    ranks = []
    for rivals in (rivals for rivals in contests.values() if len(rivals) > 1):
        rivals.sort(key=seconds_of)
        for place, result in enumerate(rivals, 1):
            ratio, error = time_ratio(result, rivals[0])
            ranks.append(
                Rank(
                    **result.model_dump(include=set(Case.model_fields)),
                    rank=place,
                    median_s=seconds_of(result),
                    ratio=ratio,
                    ratio_error=0 if place == 1 else error,
                )
            )
    return ranks


def fastest_ways(results: Sequence[Result]) -> list[Result]:
    """Of the rows that differ only in back end and threads, the one with the least median."""
    ways: dict[tuple[Any, ...], list[Result]] = defaultdict(list)
    for result in results:
        if result.measured:
            ways[result.key("backend", "threads")].append(result)
    return [min(rows, key=seconds_of) for rows in ways.values()]


def time_ratio(slower: Result, faster: Result) -> tuple[float, float]:
    """The ratio of two medians, and its uncertainty from half of each IQR."""
    ratio = seconds_of(slower) / seconds_of(faster)
    spreads = ((result.iqr_s or 0) / 2 / seconds_of(result) for result in (slower, faster))
    return ratio, ratio * math.hypot(*spreads)


def seconds_of(result: Result) -> float:
    return result.median_s or 0.0


def unlike_work(
    results: Sequence[Result], models: Mapping[str, Mapping[str, Any]]
) -> Iterator[str]:
    """Warnings for a ranking of models whose calls do not do the same job."""
    ranked = dict.fromkeys(rank.model for rank in ranking(results))
    if len({(models[name]["obs"], models[name]["act"]) for name in ranked}) > 1:
        yield "These models have different spaces. --env, or --obs and --act, gives all the same."
    chunks = {result.model: result.chunk for result in results if result.chunk}
    if names := [name for name in ranked if chunks.get(name, 1) > 1]:
        yield f"{', '.join(names)}: the ranking has a whole decision, which lasts several steps."
