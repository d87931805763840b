"""Printing. Results go to stdout and all else to stderr. A user's text is never markup."""

import dataclasses
import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlzoo.progress import hide_status, show_status
from rlzoo.text import printable

Cell = str | tuple[str, str]
_UNBROKEN = re.compile(r'(?:--[\w-]+ )?(?:"[^"]{1,60}"\S*|`[^`]{1,36}`\S*|\S+)')


@dataclass(frozen=True)
class Column:
    """Only a column that `wraps` gives way in a narrow terminal, and only between words."""

    header: str
    right: bool = False
    wraps: bool = False


class _Console(Console):
    def print(self, *objects: Any, **settings: Any) -> None:
        hide_status()
        super().print(*objects, **settings)

    def on_broken_pipe(self) -> None:
        # Rich would exit with 1, which here means a failed check.
        raise BrokenPipeError


class Output:
    def __init__(self, stdout: TextIO, as_json: bool) -> None:
        self.as_json = as_json
        #: Keys for the JSON document that do not depend on the command.
        self.besides: dict[str, Any] = {}
        #: Every note and warning so far, for a command to put in its JSON.
        self.told: list[str] = []
        self._stdout = stdout
        self._results = _Console(file=stdout, highlight=False)
        self._messages = _Console(file=sys.stderr, highlight=False)

    def json(self, document: Mapping[str, Any]) -> None:
        """Whatever was said on stderr as a note or a warning joins the document's own notes."""
        notes = list(dict.fromkeys([*document.get("notes", ()), *self.told]))
        whole = _jsonable({"schema": 1, **document, **self.besides})
        if notes:
            whole["notes"] = notes
        self.raw(json.dumps(whole, indent=2) + "\n")

    def raw(self, text: str) -> None:
        hide_status()
        self._stdout.write(text)

    def line(self, text: str = "", style: str = "") -> None:
        """Never wrapped, so that it can be copied."""
        self._results.print(_text((text, style)), soft_wrap=True)

    def heading(self, text: str) -> None:
        self.line()
        self.line(text, "bold")

    def paragraph(self, text: str, prefix: str = "", style: str = "") -> None:
        """Wrapped between words, with `prefix` as a hanging indent."""
        for line in _wrapped(text, max(self._results.width, 40), prefix, " " * len(prefix)):
            self.line(line, style)

    def facts(self, facts: Mapping[str, str]) -> None:
        """Wrapped on a terminal. In a file or a pipe, each fact stays on one line."""
        width = max(map(len, facts)) + 2
        room = max(self._results.width - width, 30)
        for name, value in facts.items():
            lines = [value]
            if self._results.is_terminal and cell_len(value) > room:
                lines = _wrapped(printable(value), room)
            for number, line in enumerate(lines):
                label = ("" if number else name).ljust(width)
                self._results.print(_text((label, "bold")), _text(line), sep="", soft_wrap=True)

    def table(self, columns: Sequence[Column], rows: Sequence[Sequence[Cell]]) -> None:
        """A table that grows past the terminal rather than cut a number or a name."""
        cells = [
            [_text(cell, c.wraps) for cell, c in zip(row, columns, strict=True)] for row in rows
        ]
        least, most = [], []
        for number, column in enumerate(columns):
            texts = [column.header, *(row[number].plain for row in cells)]
            most.append(max(map(cell_len, texts)))
            words = (cell_len(word) for text in texts for word in text.split())
            least.append(max(min(24, most[-1]), *words, 0) if column.wraps else most[-1])
        gap = 2 if sum(least) + 2 * (len(columns) - 1) <= self._results.width else 1
        room = max(self._results.width - sum(least) - gap * (len(columns) - 1), 0)
        table = Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="bold")
        table.show_header = any(column.header for column in columns)
        total = gap * (len(columns) - 1)
        for column, width, wanted in zip(columns, least, most, strict=True):
            extra = min(room, wanted - width)
            room, total = room - extra, total + width + extra
            justify: Any = "right" if column.right else "left"
            table.add_column(_text(column.header), justify=justify, width=width + extra)
        for row in cells:
            table.add_row(*row)
        options = self._results.options.update(width=total)
        for segments in self._results.render_lines(table, options, pad=False):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            self._results.print(line, soft_wrap=True)

    def figures(
        self, columns: Sequence[Column], rows: Sequence[Sequence[Cell]], names: int = 1
    ) -> None:
        """A table that goes on below if it is too wide, with its first `names` columns again."""
        widths = [
            max(_text(cell).cell_len for cell in (column.header, *(row[n] for row in rows))) + 1
            for n, column in enumerate(columns)
        ]
        room = self._results.width + 1
        fitting = max(sum(total <= room for total in itertools.accumulate(widths)), names + 1)
        self.table(columns[:fitting], [row[:fitting] for row in rows])
        if fitting < len(columns):
            self.line()
            rest = [[*row[:names], *row[fitting:]] for row in rows]
            self.figures([*columns[:names], *columns[fitting:]], rest, names)

    def message(self, text: str, label: str = "", style: str = "") -> None:
        """Wrapped on a terminal. In a log, each of its lines stays whole."""
        prefix = f"{label}: " if label else ""
        if self._messages.is_terminal:
            text = _wrapped_message(prefix + text, max(self._messages.width, 40)).removeprefix(
                prefix
            )
        parts = _text((prefix, style)), _text(text, multiline=True)
        self._messages.print(*parts, sep="", soft_wrap=True)

    def note(self, text: str) -> None:
        self._tell(text, "note", "yellow")

    def warn(self, text: str) -> None:
        self._tell(text, "warning", "bold yellow")

    def _tell(self, text: str, label: str, style: str) -> None:
        """Once, however many of a command's models it is true of."""
        if text not in self.told:
            self.told.append(text)
            self.message(text, label, style)
            show_status()

    @contextmanager
    def progress(self) -> Iterator[Callable[[int, int, str], None]]:
        """Yields update(done, total, label). It draws only then, so that it disturbs no timing."""
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = (
            BarColumn(20),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        hidden = not self._messages.is_terminal
        bar = Progress(
            *columns, console=self._messages, transient=True, auto_refresh=False, disable=hidden
        )
        task = bar.add_task("")
        hide_status()
        bar.start()
        try:
            yield lambda done, total, label: bar.update(
                task, completed=done, total=total, description=printable(label), refresh=True
            )
        finally:
            # A terminal that has hung up must not keep the results from being saved.
            with suppress(OSError):
                bar.stop()


def shape_text(shape: Sequence[int | str] | None) -> str:
    return "" if shape is None else "x".join(map(str, shape)) or "-"


def bound_text(bounds: Mapping[str, str], figure: str) -> str:
    """What goes before a figure that is not exact."""
    words = {"lower": "at least ", "upper": "at most ", "assumed": "perhaps ", None: ""}
    return words[bounds.get(figure)]


def share_text(part: float, whole: float) -> str:
    return "" if not part else "<1%" if part < 0.005 * whole else f"{part / whole:.0%}"


def value_text(value: Any) -> str:
    """An option's value as --set takes it."""
    if isinstance(value, list):
        return f"[{','.join(map(value_text, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    text = f"{value:g}" if isinstance(value, float) else "unset" if value is None else str(value)
    return re.sub(r"(\.\d{4})\d+\)", r"\1)", text).replace(", ", ",")


def _wrapped(text: str, width: int, indent: str = "", hanging: str = "") -> list[str]:
    """Lines that are broken between words. A flag and its value stay together."""
    first, *rest = _UNBROKEN.findall(text) or [""]
    lines = [indent + first]
    for word in rest:
        if cell_len(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(hanging + word)
    return lines


def _wrapped_message(text: str, width: int) -> str:
    lines = []
    has_list = "\n " in text
    for line in text.split("\n"):
        indent = line[: len(line) - len(line.lstrip())]
        # Above a list, the indented rest of a sentence would look like one of its items.
        lines += _wrapped(line, width, indent, "" if has_list and not indent else f"{indent}  ")
    return "\n".join(lines)


def _text(cell: Cell, multiline: bool = False) -> Text:
    content, style = (cell, "") if isinstance(cell, str) else cell
    return Text(printable(content, keep="\n" if multiline else ""), style)


def _jsonable(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
