"""Saying what is going on during work that takes seconds."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rlzoo.text import printable

_ERASE = "\r\x1b[K"
#: What is going on, innermost last, each with the terminal that shows it.
_doing: list[tuple[str, TextIO]] = []
_shown_on: list[TextIO] = []


@contextmanager
def working(doing: str) -> Iterator[None]:
    """Show a line on a terminal for the length of the block, and nothing in a file or a pipe."""
    # A block inside another may run while stderr is captured.
    stream = _doing[-1][1] if _doing else sys.stderr
    if stream is None or not stream.isatty():
        yield
        return
    _doing.append((doing, stream))
    show_status()
    try:
        yield
    finally:
        _doing.pop()
        show_status()


def show_status() -> None:
    """Draw the line of the innermost `working`, if there is one."""
    hide_status()
    for doing, stream in _doing[-1:]:
        room = shutil.get_terminal_size().columns - 6
        with suppress(OSError):
            # The line may hold a progress bar, which draws itself again at its next update.
            print(f"{_ERASE}{printable(doing)[:room]} ... ", end="", file=stream, flush=True)
            _shown_on.append(stream)


def hide_status() -> None:
    """Erase that line, so that something else can be printed."""
    while _shown_on:
        with suppress(OSError):
            print(_ERASE, end="", file=_shown_on.pop(), flush=True)
