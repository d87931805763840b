"""Which columns of a table are the observation, and which hold the model's other inputs."""

import itertools
import re
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from rlzoo.data.logs import is_logged_beside
from rlzoo.data.sources import NamedArrays, observation_keys
from rlzoo.data.tables import LogTable
from rlzoo.errors import RlzooError, fold, nearest, shorten
from rlzoo.spaces.leaves import Leaf
from rlzoo.text import counted, some_of
from rlzoo.vocabulary import CLOCK, CLOCK_QUALIFIERS, says_only

#: As --columns takes them, or each name or range apart.
Columns = str | Iterable[str | int]

_NUMBERED = re.compile(r"(.*?\D)[\s_./\[(]?(\d{1,9})[\])]?")
_LISTED = 12
# From so many steps on, a clock is told from chance even if it jitters.
_LONG = 8


def require_data(columns: Columns | None, data: object) -> None:
    if columns is not None and data is None:
        raise RlzooError("columns has no effect without data to choose them from.")


def table_arrays(
    table: LogTable, acting: list[Leaf], critics: list[Leaf], columns: Columns | None
) -> tuple[NamedArrays, list[str]]:
    """The table as [rows, columns] arrays by name, and notes on what was taken as the observation.

    Raises unless `columns` or the table itself says which columns those are.
    """
    header, notes = _Header(table), []
    keys = {leaf: observation_keys(leaf, alone=len(acting) == 1) for leaf in acting}
    named = {leaf: next(filter(None, map(header.find, keys[leaf])), []) for leaf in acting}
    if columns is not None:
        chosen = header.choose(columns)
        _require_count(header, chosen, acting, "--columns names")
        if clocks := _clocks(header, chosen):
            notes.append(f"--columns includes {header.text(clocks)}, which looks like a clock.")
        named = _shared_out(chosen, acting)
        if len(acting) > 1:
            parts = [f"{leaf.name} from {header.text(own)}" for leaf, own in named.items()]
            notes.append(f"The observation takes {some_of(parts, _LISTED)}.")
    elif all(named.values()):
        for leaf, own in named.items():
            _require_count(header, own, [leaf], f"for {leaf.key('obs')}, {table.source} has")
    elif len(acting) > 1:
        missing = some_of([leaf.name for leaf, own in named.items() if not own], _LISTED)
        order = some_of([f"{leaf.size:,} for {leaf.name}" for leaf in acting], _LISTED)
        raise RlzooError(
            f"{table.source} has no columns called {missing}. {header.listing()} Choose them with "
            f"--columns, in this order: {order}."
        )
    else:
        named = {acting[0]: _remaining(header, acting[0], notes)}
    taken = {column for own in named.values() for column in own}
    groups = {name: own for name, own in header.groups.items() if taken.isdisjoint(own)}
    for leaf in critics:
        if own := next(filter(None, map(header.find, observation_keys(leaf, alone=False))), []):
            named[leaf] = own
    found = {name.replace("-", "_"): own for name, own in groups.items()}
    found |= {leaf.key("obs"): own for leaf, own in named.items()}
    return {name: partial(table.numbers, own) for name, own in found.items()}, notes


class _Header:
    """Finds columns by name, forgiving letter case, and spaces or `-` for `_`."""

    def __init__(self, table: LogTable) -> None:
        self.table, self.names = table, table.names
        self._exact: dict[str, list[int]] = {}
        self._folded: dict[str, list[int]] = {}
        numbered: dict[str, list[tuple[int, int]]] = {}
        for column, name in enumerate(self.names):
            self._exact.setdefault(name, []).append(column)
            self._folded.setdefault(_folded(name), []).append(column)
            if match := _NUMBERED.fullmatch(name):
                numbered.setdefault(_folded(match[1]), []).append((int(match[2]), column))
        #: The columns such as q_0, q_1 and q_2 by their common name, in the order of their numbers.
        self.series = {name: [column for _, column in sorted(x)] for name, x in numbered.items()}
        self.groups = self.series | self._folded

    def find(self, name: str) -> list[int]:
        """The column of this name, or else the numbered columns of it, or none."""
        own = self._exact.get(name) or self._folded.get(_folded(name), [])
        own = own or self.series.get(_folded(name), [])
        if len({self.names[column] for column in own}) < len(own) or (
            len(own) > 1 and _folded(name) in self._folded
        ):
            raise RlzooError(
                f"{self.table.source} has several columns called {shorten(name)}, at the positions "
                f"{some_of(list(map(str, own)), _LISTED)}. Give --columns their positions."
            )
        return own

    def choose(self, columns: Columns) -> list[int]:
        if isinstance(columns, str):
            columns = [columns] if columns in self._exact else columns.split(",")
        chosen: list[int] = []
        for item in filter(None, (str(item).strip() for item in columns)):
            first, dots, last = item.partition("..")
            if not dots or item in self._exact:
                chosen += self._one(item)
                continue
            start, end = self._one(first.strip())[0], self._one(last.strip())[-1]
            if start > end:
                raise RlzooError(
                    f"--columns {shorten(item)} runs backwards: in {self.table.source}, "
                    f"{shorten(last)} comes first. Name the columns one by one to reorder them."
                )
            chosen += range(start, end + 1)
        return chosen

    def _one(self, name: str) -> list[int]:
        if name and (own := self.find(name)):
            return own
        # Where the header itself counts, a number must not mean a position too.
        is_position = name.isdecimal() and len(name) < 10 and "0" not in self._exact
        if is_position and int(name) < len(self.names):
            return [int(name)]
        raise RlzooError(
            f"--columns: {self.table.source} has no column {shorten(name)!r}."
            f"{'' if name.isdecimal() else nearest(name, self.names[:1000])} {self.listing()}"
        )

    def text(self, chosen: Sequence[int]) -> str:
        """These columns as --columns takes them."""
        parts = []
        for _, pairs in itertools.groupby(enumerate(chosen), lambda pair: pair[1] - pair[0]):
            run = [self._label(column) for _, column in pairs]
            parts += [f"{run[0]}..{run[-1]}"] if len(run) > 2 else run
        return shorten(",".join(parts), 200)

    def _label(self, column: int) -> str:
        name = self.names[column]
        return name if name and "," not in name and len(self._exact[name]) == 1 else str(column)

    def listing(self) -> str:
        if not self.table.has_header:
            return f"It has no header, so its columns are called 0 to {len(self.names) - 1}."
        shown = [name or "one without a name" for name in self.names]
        for name, own in self.series.items():
            if len(own) > 2 and own == list(range(own[0], own[-1] + 1)) and name:
                shown[own[0] : own[-1] + 1] = [self.text(own), *[""] * (len(own) - 1)]
        return f"Its columns are {some_of([shorten(x, 60) for x in shown if x], 2 * _LISTED)}."


def _remaining(header: _Header, leaf: Leaf, notes: list[str]) -> list[int]:
    """All columns but those that are plainly something else, if they are as many as `leaf` has."""
    table, chosen, others = header.table, [], []
    beside = {c for name, own in header.groups.items() if is_logged_beside(name) for c in own}
    for column, name in enumerate(header.names):
        if column in beside or _is_clock_name(name) or table.is_text(column):
            others.append(column)
        else:
            chosen.append(column)
    clocks = _clocks(header, chosen)
    if len(chosen) != leaf.size or clocks:
        besides = [_described(header, column) for column in others]
        found = f"{table.source} has {counted(len(chosen), 'column')}"
        if besides:
            found += f" besides {some_of(besides, 6)}"
        found += f", and the model takes {counted(leaf.size, 'value')}."
        if clocks:
            found += (
                f" Column {header.text(clocks[:1])} rises steadily, as a time or an index does."
            )
        rest = [column for column in chosen if column not in clocks]
        example = header.text(rest) if len(rest) == leaf.size else "NAME,FIRST..LAST"
        raise RlzooError(
            f"{found} {header.listing()}\nChoose the observation's, in order: --columns {example}"
        )
    for own in header.series.values():
        if own != sorted(own) and own[0] in chosen:
            raise RlzooError(
                f"the columns {header.text(sorted(own))} of {table.source} are not in the order of "
                "their numbers. Give the observation's order with --columns."
            )
    if others:
        left_out = some_of([header.names[column] or "the index" for column in others], 6)
        notes.append(
            f"The observation is {header.text(chosen)} of {table.source}, without "
            f"{shorten(left_out, 200)}. --columns chooses others."
        )
    return chosen


def _described(header: _Header, column: int) -> str:
    name = shorten(header.names[column], 40) or "the index"
    if header.table.is_text(column):
        return f"{name} (text, such as {shorten(header.table.columns[column][0], 30)!r})"
    return name


def _require_count(header: _Header, chosen: list[int], leaves: list[Leaf], subject: str) -> None:
    wanted = sum(leaf.size for leaf in leaves)
    if len(chosen) != wanted:
        # A cell that holds a whole list is the better thing to tell of.
        header.table.numbers([column for column in chosen[:1] if header.table.is_text(column)])
        raise RlzooError(
            f"{subject} {counted(len(chosen), 'column')} ({header.text(chosen) or 'none'}), but "
            f"the model takes {counted(wanted, 'value')}. {header.listing()} Choose "
            f"{wanted:,} with --columns."
        )


def _shared_out(chosen: list[int], leaves: list[Leaf]) -> dict[Leaf, list[int]]:
    columns = iter(chosen)
    return {leaf: list(itertools.islice(columns, leaf.size)) for leaf in leaves}


def _is_clock_name(name: str) -> bool:
    # pandas gives its index no name, and calls it `Unnamed: 0` once it has read it back.
    return not name or name.startswith("Unnamed: ") or says_only(name, CLOCK, CLOCK_QUALIFIERS)


def _clocks(header: _Header, chosen: list[int]) -> list[int]:
    """Those columns that are a time or an index, by their name or by their values."""
    table = header.table
    judged = chosen if len(table.columns[0]) > _LONG else [c for c in chosen if c == 0]
    rising = {column for column in judged if _rises_steadily(table, column)}
    # Where all rise alike, none stands out as the clock.
    if len(chosen) > 1 and rising and all(_rises_steadily(table, column) for column in chosen):
        rising = set()
    return [c for c in chosen if c in rising or _is_clock_name(header.names[c])]


def _rises_steadily(table: LogTable, column: int) -> bool:
    values = table.start_of(column, 1000)
    if len(values) < 3 or not np.isfinite(values).all() or values.min() < 0:
        return False
    steps = np.diff(values)
    usual, is_long = np.median(steps), len(steps) >= _LONG
    # Not all steps: a clock may skip, or start again with each episode.
    even = np.abs(steps - usual) < (0.25 if is_long else 0.01) * usual
    return bool(even.mean() >= 0.75 or (len(steps) >= 100 and (steps > 0).all()))


def _folded(name: str) -> str:
    return fold(name).replace(" ", "-").rstrip("-./[(")
