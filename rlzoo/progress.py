"""Saying what is going on during work that takes seconds."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rlzoo.text import printable


@contextmanager
def working(doing: str) -> Iterator[None]:
    """Show a line on a terminal for the length of the block, and nothing in a file or a pipe."""
    stream = sys.stderr
    if stream is None or not stream.isatty():
        yield
        return
    line = f"{printable(doing)[:75]} ..."
    print(line, end="\r", file=stream, flush=True)
    try:
        yield
    finally:
        print(" " * len(line), end="\r", file=stream, flush=True)
