"""Tables for `--save`: Markdown and LaTeX to read, CSV to compute with."""

import csv
import io
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlzoo.cli.output import Output
from rlzoo.errors import RlzooError
from rlzoo.files import atomic_write, require_writable
from rlzoo.text import csv_cell, latex_cell, markdown_cell


@dataclass(frozen=True)
class Line:
    cells: Sequence[str]
    #: How far its first cell is indented.
    level: int = 0


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    #: The headers of the columns that hold figures.
    right: Collection[str]
    lines: Sequence[Line]
    #: For CSV: the same rows with plain numbers, under the keys that JSON has.
    fields: Sequence[str]
    records: Sequence[Sequence[object]]
    totals: Sequence[Line] = ()
    notes: Sequence[str] = ()


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise RlzooError(f"cannot save to {path}: the name must end in {', '.join(_WRITERS)}.")
    require_writable(path)


def save_table(out: Output, table: Table, paths: Sequence[Path]) -> None:
    for path in paths:
        with atomic_write(path) as scratch:
            scratch.write_bytes(_WRITERS[path.suffix.lower()](table).encode())
        out.message(f"saved {path}")


def markdown(table: Table) -> str:
    def row(line: Line) -> str:
        return f"| {'&emsp;' * line.level}{' | '.join(map(markdown_cell, line.cells))} |"

    rule = "|".join("--:" if header in table.right else "---" for header in table.headers)
    rows = [row(Line(table.headers)), f"|{rule}|", *map(row, (*table.lines, *table.totals))]
    return "\n\n".join(["\n".join(rows), *map(markdown_cell, table.notes)]) + "\n"


def _latex(table: Table) -> str:
    """A tabular for `\\input`, which needs no package."""

    def row(line: Line) -> str:
        return "\\quad " * line.level + " & ".join(map(latex_cell, line.cells)) + " \\\\"

    columns = "".join("r" if header in table.right else "l" for header in table.headers)
    text = [f"% {latex_cell(note)}" for note in table.notes]
    text += [f"\\begin{{tabular}}{{{columns}}}", "\\hline"]
    for lines in filter(None, ([Line(table.headers)], table.lines, table.totals)):
        text += [*map(row, lines), "\\hline"]
    return "\n".join([*text, "\\end{tabular}", ""])


def _csv(table: Table) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(csv_cell, row) for row in (table.fields, *table.records))
    return text.getvalue()


_WRITERS: dict[str, Callable[[Table], str]] = {".md": markdown, ".csv": _csv, ".tex": _latex}
