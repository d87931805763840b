"""From one leaf of the observation, in its own dtype, to floats."""

from typing import Any

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.declaration import ObservationKey
from rlzoo.catalog.options.inputs import InputOptions
from rlzoo.contract.actions import discrete_spans, one_hot
from rlzoo.nn.context import BuildContext
from rlzoo.nn.layers.standardize import Moments, Standardize
from rlzoo.spaces.images import Layout
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Constant, Typed, cast, cleared, flatten_last


def keeps_statistics(module: nn.Module) -> bool:
    return any(isinstance(part, Moments) for part in module.modules())


class Values(Typed):
    """A Box or MultiBinary leaf as x * scale + offset, clipped before and standardised after."""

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

    def __init__(self, layout: Layout, *values: Any) -> None:
        super().__init__(*values)
        self.layout = layout

    def forward(self, x: Tensor) -> Tensor:
        if self.standardize is not None:
            return self.channels_last(self.read(x)).permute(0, 3, 1, 2)
        # Moving the pixels before the cast moves a quarter of the bytes.
        return self.read(self.channels_last(x)).permute(0, 3, 1, 2)

    def channels_last(self, x: Tensor) -> Tensor:
        return channels_last(x, self.layout)


def channels_last(x: Tensor, layout: Layout) -> Tensor:
    """[..., *shape] -> [N, height, width, channels]"""
    size = (layout.height, layout.width)
    if layout.order == "chw":
        x = x.reshape(-1, layout.channels, *size).permute(0, 2, 3, 1)
    elif layout.frames > 1:
        x = x.reshape(-1, layout.frames, *size, layout.colours).permute(0, 2, 3, 1, 4)
    return x.contiguous().view(-1, *size, layout.channels)


class OneHot(Typed):
    """[..., *shape] -> [..., choices]"""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.axes = len(leaf.shape)
        self.runs = discrete_spans(leaf)
        self.width = sum(run.width for run in self.runs)

    def forward(self, x: Tensor) -> Tensor:
        return one_hot(x, self.axes, self.runs, self.like.dtype)


class Embed(nn.Module):
    """[..., *shape] -> [..., entries * size]; each entry has its own rows of one table."""

    def __init__(self, leaf: Leaf, size: int) -> None:
        super().__init__()
        low, high = (bound.astype("int64").ravel() for bound in leaf.bounds)
        choices = high - low + 1
        self.axes = len(leaf.shape)
        self.low, self.high = Constant(low, "int64"), Constant(high, "int64")
        self.shift = Constant(choices.cumsum() - choices - low, "int64")
        self.table = nn.Embedding(int(choices.sum()), size)
        self.width = leaf.size * size

    def forward(self, x: Tensor) -> Tensor:
        x = flatten_last(x.long(), self.axes)
        outside = (x < self.low.on(x)) | (x > self.high.on(x))
        rows = cleared(x + self.shift.on(x), outside)
        return cleared(self.table(rows), outside).flatten(-2)


class InputLayers:
    """Makes the first layer of each leaf's stream, and notes what that does to the leaf."""

    def __init__(self, options: InputOptions, context: BuildContext) -> None:
        self.options, self.context = options, context
        inputs, leaf_of = context.inputs, {found: leaf for leaf, found in context.leaves.items()}
        self.images = {leaf_of[found] for found in options.images_among(inputs)}
        self.scaled = {leaf_of[found] for found in options.scaled_among(inputs)}
        self.standardised = {leaf_of[found] for found in options.standardised_among(inputs)}

    def flat(self, leaf: Leaf) -> Flat | OneHot | Embed:
        name, note = leaf.key("obs"), self.context.note
        if not leaf.categorical:
            flat = Flat(leaf, *self._scaling(leaf), self._standardize(leaf))
            if len(leaf.shape) > 1:
                note(f"{name} {leaf.shape} is flattened to {leaf.size:,} values.")
                self.context.read_with(leaf, shape=leaf.shape)
            return flat
        if (size := self.options.embedding) is not None:
            note(f"{name} is embedded, {size} wide for each entry.")
            return Embed(leaf, size)
        flags = OneHot(leaf)
        note(f"{name} becomes {flags.width:,} one-hot inputs.")
        return flags

    def values(self, leaf: Leaf) -> Values:
        return Values(leaf, *self._scaling(leaf), self._standardize(leaf))

    def pixels(self, leaf: Leaf, layout: Layout) -> Pixels:
        return Pixels(layout, leaf, *self._scaling(leaf), self._standardize(leaf))

    def _standardize(self, leaf: Leaf) -> Standardize | None:
        if leaf not in self.standardised:
            return None
        self.context.note(
            f"{leaf.key('obs')} is standardised by running statistics, which change only "
            "through model.update_statistics."
        )
        return Standardize(leaf.shape, self.options)

    def _scaling(self, leaf: Leaf) -> tuple[float | None, float, float]:
        options, context, found = self.options, self.context, self.context.leaves[leaf]
        scale, offset = 1.0, 0.0
        if leaf in self.scaled:
            usual = 1 / 255 if found.pixels else 1.0
            scale, offset = usual if options.scale is None else options.scale, options.offset
            context.decide("encoder.scale", scale)
            if note := _scaling_note(leaf, found, scale, offset):
                context.note(f"{leaf.key('obs')} {note}.")
        context.read_with(leaf, scale=scale, offset=offset)
        return options.clip if found.box else None, scale, offset


def _scaling_note(leaf: Leaf, found: ObservationKey, scale: float, offset: float) -> str | None:
    if scale != 1 or offset:
        factor = "/ 255" if scale == 1 / 255 else f"* {scale:g}"
        shift = f" {'+-'[offset < 0]} {abs(offset):g}" if offset else ""
        held = f"holds {leaf.dtype} pixels in 0..255, and " if found.pixels else ""
        return f"{held}is scaled in the network: x {factor}{shift} (encoder.scale)"
    if found.looks_like_image:
        reason = "encoder.scale is 1" if found.pixels else "its bounds are not 0..255"
        return f"is not scaled, since {reason}"
    if leaf.dtype == "uint8" and leaf.bounds[1].max() == 255:
        return "holds bytes but is no image, so it is not scaled (encoder.scale)"
    return None
