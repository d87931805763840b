"""Tables as files: Markdown and LaTeX to read, CSV to compute with."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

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
    fields: Sequence[str] = ()
    records: Sequence[Sequence[object]] = ()
    totals: Sequence[Line] = ()
    notes: Sequence[str] = ()
    #: What holds for every row, by name.
    caption: Mapping[str, str] = field(default_factory=dict)
    #: The headers of the results that the table is there to compare, which stay even if they tie.
    compared: Collection[str] = ()

    def condensed(self) -> "Table":
        """Without empty columns, and with what all of several rows share in the caption."""
        caption, kept = dict(self.caption), []
        for number, header in enumerate(self.headers):
            cells = {line.cells[number] for line in self.lines}
            has_total = any(line.cells[number] for line in self.totals)
            if has_total or len(cells) != 1:
                kept.append(number)
            elif cell := cells.pop():
                if len(self.lines) == 1 or header in self.compared:
                    kept.append(number)
                else:
                    caption[header] = cell

        def narrowed(lines: Sequence[Line]) -> list[Line]:
            return [Line([line.cells[number] for number in kept], line.level) for line in lines]

        return replace(
            self,
            headers=[self.headers[number] for number in kept],
            lines=narrowed(self.lines),
            totals=narrowed(self.totals),
            caption=caption,
        )

    def caption_text(self) -> str:
        return " ".join(f"{name}: {text.rstrip('.')}." for name, text in self.caption.items())


def markdown(table: Table) -> str:
    def row(line: Line) -> str:
        return f"| {'&emsp;' * line.level}{' | '.join(map(markdown_cell, line.cells))} |"

    table = table.condensed()
    rule = "|".join("--:" if header in table.right else "---" for header in table.headers)
    rows = [row(Line(table.headers)), f"|{rule}|", *map(row, (*table.lines, *table.totals))]
    paragraphs = map(_paragraph, filter(None, (table.caption_text(), *table.notes)))
    return "\n\n".join(["\n".join(rows), *paragraphs]) + "\n"


def _paragraph(text: str) -> str:
    """A sentence may begin with a user's name, which must start no heading or list."""
    return re.sub(r"^(\d+(?=[.)])|(?=[#+-]))", r"\1\\", markdown_cell(text))


def latex(table: Table) -> str:
    """A tabular for `\\input`, which needs no package."""

    def row(line: Line) -> str:
        return "\\quad " * line.level + " & ".join(map(latex_cell, line.cells)) + " \\\\"

    table = table.condensed()
    columns = "".join("r" if header in table.right else "l" for header in table.headers)
    text = [f"% {latex_cell(note)}" for note in table.notes]
    text += [f"\\begin{{tabular}}{{{columns}}}", "\\hline"]
    for lines in filter(None, ([Line(table.headers)], table.lines, table.totals)):
        text += [*map(row, lines), "\\hline"]
    text.append("\\end{tabular}")
    if table.caption:
        # Not \caption, which works only in a float and would be a second one in the user's own.
        text.append(f"\\par\\smallskip{{\\footnotesize {latex_cell(table.caption_text())}\\par}}")
    return "\n".join([*text, ""])


def csv_text(fields: Iterable[str], records: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(csv_cell, row) for row in (fields, *records))
    return text.getvalue()


FORMATS: dict[str, Callable[[Table], str]] = {
    ".md": markdown,
    ".csv": lambda table: csv_text(table.fields, table.records),
    ".tex": latex,
}
