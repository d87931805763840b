"""From one leaf of the observation, in its own dtype, to floats."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.encoders import InputOptions
from rlzoo.contract.choices import one_hot, runs_of
from rlzoo.nn.context import BuildContext
from rlzoo.spaces.images import Layout, holds_pixels, is_image
from rlzoo.spaces.leaves import Leaf, named_leaves
from rlzoo.torch_tools.tensors import Constant, Typed, cast, cleared, flatten_last


class Standardize(nn.Module):
    """(x - mean) / std by running statistics, which only `update` changes."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...], options: InputOptions) -> None:
        super().__init__()
        self.clip = options.normalize_clip
        self.eps = options.normalize_eps
        dtype = torch.float64 if options.normalize_double else None
        self.register_buffer("mean", torch.zeros(shape, dtype=dtype))
        self.register_buffer("var", torch.ones(shape, dtype=dtype))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        # The floor is for the ONNX exporter, which drops the addition of a tiny epsilon.
        floor = max(self.eps, torch.finfo(x.dtype).tiny)
        x = (x - self.mean) * (self.var + self.eps).clamp(min=floor).rsqrt()
        return x if self.clip is None else x.clamp(-self.clip, self.clip)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Statistics follow the model's device, but a variance would not fit its half precision."""

        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return tensor.to(result.device) if result.dtype.itemsize < 4 else result

        return super()._apply(moved, recurse)  # type: ignore[no-any-return, no-untyped-call]

    @torch.no_grad()
    def update(self, x: Tensor) -> None:
        """Merge the moments of these rows with those so far (Chan et al., 1979)."""
        rows = x.reshape(-1, *self.mean.shape)
        share = len(rows) / (self.count + len(rows))
        shift = rows.mean(0) - self.mean
        self.var.lerp_(rows.var(0, correction=0), share).add_(shift * shift * share * (1 - share))
        self.mean.add_(shift * share)
        self.count.add_(len(rows))


def keeps_statistics(module: nn.Module) -> bool:
    return any(isinstance(part, Standardize) for part in module.modules())


class Values(Typed):
    """A Box or MultiBinary leaf as x * scale + offset, standardised if the options say so."""

    def __init__(self, leaf: Leaf, options: InputOptions, context: BuildContext) -> None:
        super().__init__()
        self.axes = len(leaf.shape)
        self.scale, self.offset = _scaling(leaf, options, context)
        self.standardize = (
            Standardize(leaf.shape, options) if _named(leaf, options, context) else None
        )
        if self.standardize is not None:
            context.note(
                f"{leaf.key('obs')} is standardised by running statistics, which change only "
                "through model.update_statistics."
            )

    def scaled(self, x: Tensor) -> Tensor:
        dtype = (self.like if self.standardize is None else self.standardize.mean).dtype
        if dtype.itemsize < 4 and x.dtype.itemsize > 1:
            # Raw values may not fit half precision, although scaled ones do.
            dtype = torch.float32
        copied = x.dtype != dtype
        x = cast(x, dtype)
        if self.scale != 1:
            # A second batch of float images costs about as much as the first conv on them.
            x = x.mul_(self.scale) if copied else x * self.scale
        return x + self.offset if self.offset else x

    def read(self, x: Tensor) -> Tensor:
        x = self.scaled(x)
        return cast(x if self.standardize is None else self.standardize(x), self.like.dtype)

    def observe(self, x: Tensor) -> None:
        if self.standardize is not None:
            self.standardize.update(self.scaled(x))


class Flat(Values):
    """[..., *shape] -> [..., size]"""

    def __init__(self, leaf: Leaf, options: InputOptions, context: BuildContext) -> None:
        super().__init__(leaf, options, context)
        self.width = leaf.size
        if len(leaf.shape) > 1:
            context.note(f"{leaf.key('obs')} {leaf.shape} is flattened to {leaf.size:,} values.")

    def forward(self, x: Tensor) -> Tensor:
        return flatten_last(self.read(x), self.axes)


class Pixels(Values):
    """[..., *shape] -> [N, channels, height, width], channels-last in memory."""

    def __init__(
        self, leaf: Leaf, layout: Layout, options: InputOptions, context: BuildContext
    ) -> None:
        super().__init__(leaf, options, context)
        self.layout = layout

    def forward(self, x: Tensor) -> Tensor:
        if self.standardize is not None:
            return self.channels_last(self.read(x)).permute(0, 3, 1, 2)
        # Moving the pixels before the cast moves a quarter of the bytes.
        return self.read(self.channels_last(x)).permute(0, 3, 1, 2)

    def channels_last(self, x: Tensor) -> Tensor:
        """[..., *shape] -> [N, height, width, channels]"""
        layout = self.layout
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
        self.runs = runs_of(leaf)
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


def flat_reader(leaf: Leaf, options: InputOptions, context: BuildContext) -> Flat | OneHot | Embed:
    if not leaf.categorical:
        return Flat(leaf, options, context)
    if options.embedding is not None:
        context.note(f"{leaf.key('obs')} is embedded, {options.embedding} wide for each entry.")
        return Embed(leaf, options.embedding)
    reader = OneHot(leaf)
    context.note(f"{leaf.key('obs')} becomes {reader.width:,} one-hot inputs.")
    return reader


def _named(leaf: Leaf, options: InputOptions, context: BuildContext) -> bool:
    if not leaf.continuous:
        return False
    if isinstance(options.normalize, bool):
        return options.normalize
    return leaf in named_leaves("encoder.normalize", options.normalize, _boxes(context))


def _boxes(context: BuildContext) -> list[Leaf]:
    return [leaf for leaf in context.leaves if leaf.continuous]


def _scaling(leaf: Leaf, options: InputOptions, context: BuildContext) -> tuple[float, float]:
    if not leaf.continuous:
        return 1.0, 0.0
    images = context.images or list(filter(is_image, context.leaves))
    pixels = holds_pixels(leaf)
    if options.scaled is not None:
        if leaf not in named_leaves("encoder.scaled", options.scaled, _boxes(context)):
            return 1.0, 0.0
    elif images and leaf not in images and not pixels:
        return 1.0, 0.0
    scale = options.scale if options.scale is not None else 1 / 255 if pixels else 1.0
    context.decide("encoder.scale", scale)
    name = leaf.key("obs")
    if scale != 1 or options.offset:
        factor = "/ 255" if scale == 1 / 255 else f"* {scale:g}"
        shift = f" {'+-'[options.offset < 0]} {abs(options.offset):g}" if options.offset else ""
        held = f"holds {leaf.dtype} pixels in 0..255, and " if pixels else ""
        context.note(f"{name} {held}is scaled in the network: x {factor}{shift} (encoder.scale).")
    elif leaf.dtype == "uint8" and not is_image(leaf) and leaf.bounds[1].max() == 255:
        context.note(f"{name} holds bytes but is no image, so it is not scaled (encoder.scale).")
    elif is_image(leaf):
        reason = "encoder.scale is 1" if pixels else "its bounds are not 0..255"
        context.note(f"{name} is not scaled, since {reason}.")
    return scale, options.offset
