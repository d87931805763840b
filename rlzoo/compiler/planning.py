"""Laying buffers out in work arrays, so that those which are never needed together share room."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlzoo.compiler.views import Buffer, View


@dataclass(frozen=True)
class Call:
    """A statement. `text` has a {} for the pointer to each view."""

    text: str
    views: Sequence[View] = ()
    #: 1 where a loop of rounds starts, and -1 where it ends.
    nesting: int = 0


def plan_buffers(
    calls: Sequence[Call], kept: Collection[Buffer], prefix: str, alignment: int
) -> dict[np.dtype[Any], int]:
    """Give an address to each buffer that has none, and return the length of each work array.

    Each dtype has its own array, `prefix` and its name, as C's aliasing rules ask. `kept` buffers
    last beyond the calls. `alignment` is in bytes.
    """
    spans = _lifetimes(calls, kept)
    placed: list[tuple[Buffer, int, int]] = []
    lengths: dict[np.dtype[Any], int] = {}
    for buffer in sorted(spans, key=lambda buffer: -buffer.size):
        unit = max(alignment // buffer.dtype.itemsize, 1)
        size, start = -(-buffer.size // unit) * unit, 0
        first, last = spans[buffer]
        taken = [
            (begin, end)
            for other, begin, end in placed
            if other.dtype == buffer.dtype and spans[other][0] <= last and first <= spans[other][1]
        ]
        for begin, end in sorted(taken):
            if start + size <= begin:
                break
            start = max(start, end)
        placed.append((buffer, start, start + size))
        lengths[buffer.dtype] = max(lengths.get(buffer.dtype, 0), start + size)
        array = f"{prefix}{buffer.dtype.name}"
        buffer.start, buffer.address = start, f"{array} + {start}" if start else array
    return lengths


def _lifetimes(calls: Sequence[Call], kept: Collection[Buffer]) -> dict[Buffer, tuple[int, int]]:
    """The first and the last call that needs each buffer."""
    spans: dict[Buffer, tuple[int, int]] = {}
    loop_start = 0
    for number, call in enumerate(calls):
        for buffer in (view.buffer for view in call.views if not view.buffer.address):
            first = spans.get(buffer, (number,))[0]
            spans[buffer] = first, len(calls) if buffer in kept else number
        if call.nesting > 0:
            loop_start = number
        elif call.nesting < 0:
            # Every round reads again what was there before the loop.
            spans |= {b: (a, number) for b, (a, z) in spans.items() if a < loop_start <= z < number}
    return spans
