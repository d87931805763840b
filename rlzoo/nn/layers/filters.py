"""Conv geometry: padding, output sizes, and default filters fitted to an image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlzoo.errors import RlzooError

IntPair = tuple[int, int]

# Each filter is (channels, kernel, stride).
RLLIB_FILTERS = {
    (96, 96): ((16, 8, 4), (32, 4, 2), (256, 11, 2)),
    (84, 84): ((16, 8, 4), (32, 4, 2), (256, 11, 1)),
    (64, 64): ((16, 4, 2), (32, 4, 2), (64, 4, 2), (128, 4, 2)),
    (42, 42): ((16, 4, 2), (32, 4, 2), (256, 11, 1)),
    (10, 10): ((16, 5, 2), (32, 5, 2)),
}
NATURE_FILTERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_FOR_ANY_SIZE = {"nature": NATURE_FILTERS, "drq": ((32, 3, 2), (32, 3, 1), (32, 3, 1), (32, 3, 1))}
# Derived stacks shrink the map to this, as RLlib's own do, before one kernel covers it.
_LAST_MAP = 11


@dataclass(frozen=True)
class Filter:
    channels: int
    kernel: IntPair
    stride: IntPair
    padding: str | int
    #: The kernel, stride and padding of a max pooling after its activation, if it has one.
    pool: tuple[int, ...] = ()

    @classmethod
    def of(cls, row: Sequence[Any], padding: str | int) -> "Filter":
        kernel, stride = ((v, v) if isinstance(v, int) else (v[0], v[1]) for v in row[1:3])
        return cls(row[0], kernel, stride, padding)

    def pads(self, size: IntPair) -> tuple[IntPair, IntPair]:
        """Zeros before and after the rows, and before and after the columns."""
        rows, columns = (
            self._pad(*axis) for axis in zip(size, self.kernel, self.stride, strict=True)
        )
        return rows, columns

    def output(self, size: IntPair) -> IntPair:
        """The size after this filter and any pooling; below 1 where it does not fit."""
        size = self.convolved(size)
        if not self.pool or min(size) < 1:
            return size
        kernel, stride, padding = self.pool
        return Filter.of((self.channels, kernel, stride), padding).convolved(size)

    def convolved(self, size: IntPair) -> IntPair:
        """The size before any pooling."""
        axes = zip(size, self.pads(size), self.kernel, self.stride, strict=True)
        height, width = ((n + sum(pad) - k) // s + 1 for n, pad, k, s in axes)
        return height, width

    def row(self) -> list[Any]:
        """As encoder.filters takes it."""
        kernel, stride = (a if a == b else [a, b] for a, b in (self.kernel, self.stride))
        return [self.channels, kernel, stride, self.padding]

    def __str__(self) -> str:
        return str(self.row()).replace("'", "").replace(" ", "")

    def _pad(self, size: int, kernel: int, stride: int) -> IntPair:
        if self.padding == "same":
            # Clamped as in TensorFlow: a negative total would crop the image.
            total = max((-(-size // stride) - 1) * stride + kernel - size, 0)
            return total // 2, total - total // 2
        return (self.padding, self.padding) if isinstance(self.padding, int) else (0, 0)


def padded(rows: Sequence[Sequence[Any]], padding: str) -> list[Filter]:
    """Filters from rows; `padding` is for those that name none."""
    usual = [padding] * len(rows)
    if padding == "last-valid":
        usual = ["same"] * (len(rows) - 1) + ["valid"]
    return [
        Filter.of(row, row[3] if len(row) > 3 else pad)
        for row, pad in zip(rows, usual, strict=True)
    ]


def pooled(filters: Sequence[Filter], pools: Sequence[Sequence[int]] | None) -> list[Filter]:
    """The filters with one row of `encoder.pools` each."""
    if pools is None:
        return list(filters)
    if len(pools) != len(filters):
        raise RlzooError(
            f"encoder.pools needs a row for each of the {len(filters)} filters, with [] for none."
        )
    return [replace(conv, pool=tuple(pool)) for conv, pool in zip(filters, pools, strict=True)]


def sizes_through(filters: Sequence[Filter], size: IntPair) -> list[IntPair]:
    """The input size of each filter, then the last output; it stops where one does not fit."""
    sizes = [size]
    for conv in filters:
        if min(after := conv.output(sizes[-1])) < 1:
            break
        sizes.append(after)
    return sizes


def default_filters(preset: str, padding: str, size: IntPair) -> tuple[list[Filter], bool]:
    """The preset's filters for an image, and whether they had to be derived to fit it."""
    rows = RLLIB_FILTERS.get(size) if preset == "rllib" else _FOR_ANY_SIZE[preset]
    if rows is None:
        return _down_to_one_pixel(size, "valid" if padding == "valid" else "same"), True
    filters = padded(rows, padding)
    sizes = sizes_through(filters, size)
    if len(sizes) <= len(filters):
        return _shrunk(filters, size), True
    if preset == "rllib" and padding == "last-valid" and sizes[-1] != (1, 1):
        return [*filters[:-1], Filter(filters[-1].channels, sizes[-2], (1, 1), "valid")], True
    return filters, False


def _down_to_one_pixel(size: IntPair, padding: str) -> list[Filter]:
    filters: list[Filter] = []
    while max(size) > _LAST_MAP or not filters:
        strides = [4 if n >= 64 and not filters else 2 if n > _LAST_MAP else 1 for n in size]
        kernels = [2 * s if s > 1 else min(3, n) for n, s in zip(size, strides, strict=True)]
        filters.append(Filter.of((min(16 << len(filters), 128), kernels, strides), padding))
        size = filters[-1].output(size)
    return [*filters, Filter(256, size, (1, 1), "valid")]


def _shrunk(filters: Sequence[Filter], size: IntPair) -> list[Filter]:
    """The same channels with kernels of at most 3, for an image too small for the originals."""
    fitted = []
    for conv in filters:
        height, width = size
        kernel = (min(3, height), min(3, width))
        stride = (2 if height > 16 else 1, 2 if width > 16 else 1)
        fitted.append(replace(conv, kernel=kernel, stride=stride))
        size = fitted[-1].output(size)
    return fitted
