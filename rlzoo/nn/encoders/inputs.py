"""The first layer of a stream, which turns one observation key from its own dtype into floats."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlzoo.contract.actions import discrete_spans, one_hot
from rlzoo.nn.layers.dense import FeatureModule
from rlzoo.nn.layers.statistics import Standardize
from rlzoo.spaces.images import ImageLayout
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Constant, Typed, cast, cleared, flatten_last


class Values(Typed, FeatureModule):
    """A Box or MultiBinary value as x * scale + offset, clipped before and standardised after."""

    def __init__(
        self,
        leaf: Leaf,
        clip: float | None,
        scale: float,
        offset: float,
        standardize: Standardize | None,
    ) -> None:
        super().__init__()
        self.axes = len(leaf.shape)
        self.width = leaf.size
        self.clip, self.scale, self.offset = clip, scale, offset
        self.standardize = standardize

    def scaled(self, x: Tensor) -> Tensor:
        dtype = (self.like if self.standardize is None else self.standardize.mean).dtype
        if dtype.itemsize < 4 and x.dtype.itemsize > 1:
            # Raw values may not fit half precision, although scaled ones do.
            dtype = torch.float32
        copied = x.dtype != dtype
        x = cast(x, dtype)
        if self.clip is not None:
            x = x.clamp(-self.clip, self.clip)
        if self.scale != 1:
            # A second batch of float images costs about as much as the first conv on them.
            x = x.mul_(self.scale) if copied else x * self.scale
        return x + self.offset if self.offset else x

    def read(self, x: Tensor) -> Tensor:
        x = self.scaled(x)
        return cast(x if self.standardize is None else self.standardize(x), self.like.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.read(x)

    def observe(self, x: Tensor) -> None:
        if self.standardize is not None:
            self.standardize.update(self.scaled(x))


class Flat(Values):
    """[..., *shape] -> [..., size]"""

    def forward(self, x: Tensor) -> Tensor:
        return flatten_last(self.read(x), self.axes)


class Pixels(Values):
    """[..., *shape] -> [N, channels, height, width], channels-last in memory."""

    def __init__(
        self,
        leaf: Leaf,
        layout: ImageLayout,
        clip: float | None,
        scale: float,
        offset: float,
        standardize: Standardize | None,
    ) -> None:
        super().__init__(leaf, clip, scale, offset, standardize)
        self.layout = layout

    def forward(self, x: Tensor) -> Tensor:
        if self.standardize is not None:
            return self.channels_last(self.read(x)).permute(0, 3, 1, 2)
        # Moving the pixels before the cast moves a quarter of the bytes.
        return self.read(self.channels_last(x)).permute(0, 3, 1, 2)

    def channels_last(self, x: Tensor) -> Tensor:
        return channels_last(x, self.layout)


class Colours(Pixels):
    """Pixels whose statistics have one value for each channel."""

    def forward(self, x: Tensor) -> Tensor:
        return self.read(self.channels_last(x)).permute(0, 3, 1, 2)

    def observe(self, x: Tensor) -> None:
        super().observe(self.channels_last(x))


def channels_last(x: Tensor, layout: ImageLayout) -> Tensor:
    """[..., *shape] -> [N, height, width, channels]"""
    size = (layout.height, layout.width)
    if layout.order == "chw":
        x = x.reshape(-1, layout.channels, *size).permute(0, 2, 3, 1)
    elif layout.frames > 1:
        x = x.reshape(-1, layout.frames, *size, layout.colours).permute(0, 2, 3, 1, 4)
    return x.contiguous().view(-1, *size, layout.channels)


class OneHot(Typed, FeatureModule):
    """[..., *shape] -> [..., width]. A value that is out of range is encoded as all zeros."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.axes = len(leaf.shape)
        self.spans = discrete_spans(leaf)
        self.width = sum(span.width for span in self.spans)

    def forward(self, x: Tensor) -> Tensor:
        return one_hot(x, self.axes, self.spans, self.like.dtype)


class Embed(FeatureModule):
    """[..., *shape] -> [..., entries * size]; each entry has its own rows of one table."""

    def __init__(self, leaf: Leaf, size: int) -> None:
        super().__init__()
        low, high = (bound.astype("int64").ravel() for bound in leaf.bounds)
        sizes = high - low + 1
        self.axes = len(leaf.shape)
        self.low, self.high = Constant(low, "int64"), Constant(high, "int64")
        self.shift = Constant(sizes.cumsum() - sizes - low, "int64")
        self.table = nn.Embedding(int(sizes.sum()), size)
        self.width = leaf.size * size

    def forward(self, x: Tensor) -> Tensor:
        x = flatten_last(x.long(), self.axes)
        outside = (x < self.low.on(x)) | (x > self.high.on(x))
        rows = cleared(x + self.shift.on(x), outside)
        return cleared(self.table(rows), outside).flatten(-2)


def update_statistics(stream: nn.Module, values: Sequence[Tensor]) -> None:
    """Pass the raw inputs of a stream to its outermost layers that have an `observe` method."""
    if callable(observe := getattr(stream, "observe", None)):
        observe(*values)
    else:
        for layer in stream.children():
            update_statistics(layer, values)
