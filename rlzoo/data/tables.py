"""A table of cells, and reading one from a CSV file as people save it."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlzoo import limits, memory
from rlzoo.errors import RlzooError, shorten
from rlzoo.files import read_text, require_file
from rlzoo.text import counted

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
# Where a line has several, the earlier one separates: cells may hold decimal commas and spaces.
_SEPARATORS = "\t;, "
# Python's objects for the cells take about so many times the bytes of their text.
_COPIES = 16
_FLAGS = {"true": "1", "false": "0"}
_MISSING = ("", "none", "null", "na", "n/a")
_SUMMARIES = ("total", "sum", "mean", "average", "median", "std", "min", "max")
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")
_SMALLER = "Save fewer rows, or an .npy file, which may have any size."


@dataclass(frozen=True)
class LogTable:
    """Columns of equal length. A cell is converted to a number only if its column is read."""

    source: str
    #: Without a header, the positions: "0", "1" and so on.
    names: list[str]
    columns: Sequence[Sequence[Any]]
    has_header: bool
    #: The line of each row, in a file that has lines.
    lines: Sequence[int] | None = None

    def is_text(self, column: int) -> bool:
        """Whether it holds words or dates, and no number at all."""
        cells = self.columns[column]
        return any(cells) and not any(map(is_number, cells))

    def start_of(self, column: int, rows: int) -> np.ndarray:
        """The first cells of a column, with NaN for those that are not numbers."""
        return np.array(list(map(_number, self.columns[column][:rows])), np.float64)

    def numbers(self, chosen: Sequence[int]) -> np.ndarray:
        """These columns as [rows, columns]."""
        with suppress(ValueError, TypeError, OverflowError):
            if all(_is_plain(self.columns[column]) for column in chosen):
                return np.array([self.columns[column] for column in chosen], np.float64).T
        values = np.array([self._respelt(column) for column in chosen]).T
        self._require_one_decimal_mark(chosen)
        return values

    def _respelt(self, column: int) -> list[float]:
        values = list(map(_number, self.columns[column]))
        if None in values:
            row = values.index(None)
            if self.columns[column][row] in ("", None):
                raise RlzooError(f"{self._place(row, column)} is empty. Fill it, or drop the row.")
            raise RlzooError(
                f"{self._holding(row, column)}, which is not a number. Give each cell one plain "
                "number, or choose other columns with --columns."
            )
        return values  # type: ignore[return-value]

    def _require_one_decimal_mark(self, chosen: Sequence[int]) -> None:
        """Raise where a comma or a point may also stand between thousands."""
        comma = point = None
        is_decimal = False
        for column in chosen:
            for row, cell in enumerate(self.columns[column]):
                if isinstance(cell, str) and "," in cell:
                    comma = comma or (row, column)
                    is_decimal = is_decimal or not _THOUSANDS.fullmatch(cell)
                elif isinstance(cell, str) and "." in cell:
                    point = point or (row, column)
        if comma and (point or not is_decimal):
            unclear = point if point and is_decimal else comma
            raise RlzooError(
                f"{self._holding(*unclear)}, whose mark may stand before decimals or between "
                "thousands. Save all numbers with a decimal point, and no other mark."
            )

    def _holding(self, row: int, column: int) -> str:
        return f"{self._place(row, column)} holds {shorten(self.columns[column][row], 40)!r}"

    def _place(self, row: int, column: int) -> str:
        where = f"line {self.lines[row]:,}" if self.lines else f"row {row}"
        return f"{self.source}, {where}: column {shorten(self.names[column], 40) or column}"


def _is_plain(cells: Sequence[Any]) -> bool:
    """NumPy would read None as NaN, and 1_0 as ten."""
    if isinstance(cells, np.ndarray):
        return cells.dtype.kind in "biuf"
    return None not in cells and "_" not in "".join([x for x in cells if isinstance(x, str)])


def is_number(cell: Any) -> bool:
    return _number(cell) is not None


def _number(cell: Any) -> float | None:
    if isinstance(cell, str):
        if "_" in cell:
            return None
        cell = _FLAGS.get(cell.strip().lower(), cell).replace(",", ".").replace("\u2212", "-")
    try:
        return float(cell)
    except (ValueError, TypeError, OverflowError):
        return None


def read_table(path: Path) -> LogTable:
    lines, rows = _rows(path)
    # A title, a comment or Excel's `sep=;` may stand above the table.
    first = next((n for n, row in enumerate(rows) if not _is_remark(row, rows[-1])), 0)
    if first and (header := _header_in_comment(rows[first - 1], rows[first])):
        first -= 1
        rows[first] = header
    names, below = _names(rows[first]), rows[first + 1] if first + 1 < len(rows) else []
    if _is_header(names, below, counting_from=1) and any(map(is_number, names)):
        raise RlzooError(
            f"{path}: line {lines[first]:,} counts from 1, so it may be a header or a step. Give "
            "the columns names with letters, or write the step's numbers with a decimal point."
        )
    has_header = _is_header(names, below)
    start = first + 1 if has_header else first
    if start == len(rows):
        raise RlzooError(f"{path} has no rows of numbers.")
    width = len(names) if has_header else min(max(map(_width, rows)), len(rows[first]))
    for line, row in zip(lines[start:], rows[start:], strict=True):
        if not _width(row) <= width <= len(row):
            raise RlzooError(
                f"{path}: line {line:,} has {counted(_width(row), 'cell')}, but line "
                f"{lines[first]:,} has {width:,}. Delete what is cut short or no part of the "
                "table. Numbers with decimal commas need semicolons between them, or quotes."
            )
    if has_header and start + 1 < len(rows) and _is_units(rows[start], rows[start + 1]):
        raise RlzooError(
            f"{path}: line {lines[start]:,} seems to hold units, and no step. Delete it."
        )
    commented = [lines[n] for n in range(start, len(rows)) if rows[n][0].startswith("#")]
    if 0 < len(commented) < len(rows) - start:
        raise RlzooError(
            f"{path}: line {commented[0]:,} starts with #, so it may be a comment or a step. "
            "Delete the line, or mend its first cell."
        )
    if rows[-1][0].strip().lower() in _SUMMARIES:
        raise RlzooError(
            f"{path}: line {lines[-1]:,} sums up the others, and is no step. Delete it."
        )
    columns = list(zip(*rows[start:], strict=False))[:width]
    names = names if has_header else list(map(str, range(width)))
    return LogTable(str(path), names, columns, has_header, lines[start:])


def _rows(path: Path) -> tuple[list[int], list[list[str]]]:
    """The rows that hold anything, and the line of each."""
    text = log_text(path)
    limits.within(text.count("\n"), limits.LOG_LINES, f"the number of lines in {path}")
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    # The sample is no title, nor a line that was cut short. Its space serves a single column.
    sample = max(text.rstrip().rsplit("\n", 2)[-2:], key=len)[:1000] + " "
    lines, rows = [], []
    try:
        separator = sniffer.sniff(sample, _SEPARATORS).delimiter
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for row in filter(_width, reader):
            limits.within(len(row), limits.LOG_COLUMNS, "the number of columns in the data")
            lines.append(reader.line_num)
            rows.append(row)
    except csv.Error as error:
        raise RlzooError(f"cannot read {path} as a table: {error}.") from None
    if not rows:
        raise RlzooError(f"{path} has no rows.")
    return lines, rows


def _width(row: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def _is_remark(row: list[str], last: list[str]) -> bool:
    return row[0].startswith("#") or (_width(row) == 1 < _width(last) and not is_number(row[0]))


def _names(row: list[str]) -> list[str]:
    return [cell.strip().lstrip("#%").strip() for cell in row[: _width(row)]]


def _header_in_comment(comment: list[str], below: list[str]) -> list[str] | None:
    """The header as np.savetxt writes it. Between spaces, its # is a cell of its own."""
    if comment[0] == "#" and _width(comment) == _width(below) + 1:
        comment = comment[1:]
    fits = _width(comment) == _width(below) and any(map(is_number, below))
    return comment if fits and _is_header(_names(comment), below) else None


def _is_header(row: list[str], below: list[str], counting_from: int = 0) -> bool:
    numbers = [cell for cell in row if is_number(cell)]
    if numbers != [str(counting_from + n) for n in range(len(numbers))]:
        return False
    # pandas names the columns of an array 0, 1, 2 and so on.
    over_fractions = len(numbers) > 1 and any("." in cell or "," in cell for cell in below)
    over_number = any(not is_number(a) and is_number(b) for a, b in zip(row, below, strict=False))
    return not numbers or over_fractions or over_number


def _is_units(row: list[str], below: list[str]) -> bool:
    """Words over numbers, beside the 1 that stands for no unit and could pass for a value."""
    numbers = {cell.strip() for cell in row if is_number(cell)}
    words = (a for a, b in zip(row, below, strict=False) if is_number(b) and not is_number(a))
    return numbers == {"1"} and any(word.strip().lower() not in _MISSING for word in words)


def log_text(path: Path) -> str:
    try:
        require_file(path, limits.LOG_BYTES)
    except RlzooError as error:
        raise RlzooError(f"{error} {_SMALLER}") from None
    memory.require(_COPIES * path.stat().st_size, str(path), _SMALLER)
    return read_text(path, limits.LOG_BYTES)
