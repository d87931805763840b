"""Where a value's elements lie: in which buffer, from which offset, and with which strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np


@dataclass(eq=False)
class Buffer:
    dtype: np.dtype[Any]
    size: int
    #: C for its address. One in a work array has none until the buffers are planned.
    address: str = ""
    #: Where it lies in its work array.
    start: int = 0


@dataclass(frozen=True)
class View:
    """Strides and offsets count elements."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    #: Inside a loop, how far it moves on with each round.
    per_round: int = 0

    @classmethod
    def of(cls, buffer: Buffer, shape: Sequence[int]) -> Self:
        """All of a buffer, row-major."""
        return cls(buffer, tuple(shape), row_major(shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return all(length == 1 or stride == usual for length, stride, usual in axes)

    @property
    def pointer(self) -> str:
        terms = [self.buffer.address, str(self.offset) if self.offset else ""]
        terms.append(f"{self.per_round} * round" if self.per_round else "")
        return " + ".join(filter(None, terms))

    def transposed(self, order: Sequence[int]) -> Self:
        shape, strides = (tuple(x[axis] for axis in order) for x in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def sliced(self, axis: int, start: int, length: int, step: int = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis], strides[axis] = length, strides[axis] * step if length > 1 else 0
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def broadcast(self, shape: Sequence[int]) -> Self:
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=tuple(shape), strides=(*[0] * (len(shape) - len(own)), *own))

    def windows(self, shape: Sequence[int], steps: Sequence[int], dilations: Sequence[int]) -> Self:
        """[N, *size, C] -> [N, *positions, *kernel, C]"""
        first, *spatial, last = self.strides
        moves = (
            s * n for factors in (steps, dilations) for s, n in zip(spatial, factors, strict=True)
        )
        return replace(self, shape=tuple(shape), strides=(first, *moves, last))

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """None if no strides give that shape, so that the elements must be copied."""
        lengths, (run_strides,) = merged_axes(self.shape, [self.strides])
        runs, strides = list(zip(lengths, run_strides, strict=True)), []
        left = stride = 1
        for length in reversed(shape):
            if left == 1 and length > 1:
                left, stride = runs.pop()
            if left % length:
                return None
            strides.append(stride)
            left, stride = left // length, stride * length
        return replace(self, shape=tuple(shape), strides=tuple(strides[::-1]))


def merged_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """The fewest loops that visit the same elements of several arrays, and each array's strides."""
    lengths: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        pairs = list(zip(merged, strides, strict=True))
        if lengths and all(before[-1] == own[axis] * length for before, own in pairs):
            lengths[-1] *= length
            for before, own in pairs:
                before[-1] = own[axis]
        else:
            lengths.append(length)
            for before, own in pairs:
                before.append(own[axis])
    return lengths, merged


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
