"""Sorting and filtering the rows of `rlzoo list` by what the models cost."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Annotated, Any

from typer import Option

from rlzoo.catalog.budgets import read_count, read_time
from rlzoo.errors import RlzooError, choose

Row = dict[str, Any]
LATENCY = "latency_s"
#: What --sort takes, and the key of that figure in a row.
_FIGURES = {"params": "params", "macs": "macs", "latency": LATENCY}


@dataclass(frozen=True)
class Ranking:
    sort: Annotated[
        str | None, Option(metavar="BY", help="params, macs or latency; the least comes first.")
    ] = None
    max_params: Annotated[
        str | None, Option(metavar="N", help="Only models with at most so many parameters: 250k.")
    ] = None
    max_macs: Annotated[
        str | None, Option(metavar="N", help="Only models with at most so many MACs: 1.5M.")
    ] = None
    max_latency: Annotated[
        str | None, Option(metavar="TIME", help="Only models that act in this time here: 40us.")
    ] = None
    backend: Annotated[
        str | None, Option(metavar="B", help="The Actor's back end for latency. Default: auto.")
    ] = None


class Ranker:
    """Reads the flags at once, so that a slip in one does not wait for the models to be built."""

    def __init__(self, flags: Ranking) -> None:
        given: dict[str, tuple[str | None, Callable[[str, str], float]]] = {
            "params": (flags.max_params, read_count),
            "macs": (flags.max_macs, read_count),
            "latency": (flags.max_latency, read_time),
        }
        self.most = {
            _FIGURES[name]: read(f"--max-{name}", text)
            for name, (text, read) in given.items()
            if text is not None
        }
        self.key = None if flags.sort is None else _FIGURES[choose("order", flags.sort, _FIGURES)]
        self.asked = bool(self.key or self.most)
        self.timed = LATENCY in (self.key, *self.most)
        if flags.backend is not None and not self.timed:
            raise RlzooError("--backend has no effect without --sort latency or --max-latency.")
        self.backend = flags.backend or "auto"

    def allows(self, row: Row) -> bool:
        """By the figures that the row has so far."""
        return all(row.get(key, 0) <= most for key, most in self.most.items())

    def ranked(self, rows: list[Row]) -> list[Row]:
        kept = list(filter(self.allows, rows))
        return kept if self.key is None else sorted(kept, key=itemgetter(self.key))
