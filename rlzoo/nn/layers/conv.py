"""Conv stacks: [N, channels, height, width] -> a smaller map."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.catalog.options.encoders import ConvOptions, ImageOptions, ImpalaOptions
from rlzoo.errors import RlzooError, shorten
from rlzoo.nn.context import BuildContext
from rlzoo.nn.layers.dense import Residual, activation, initialised
from rlzoo.nn.layers.filters import Filter, Pair, default_filters, padded, sizes_through
from rlzoo.spaces.images import Layout

# The layers, and the channels and size of the map that they end in.
Convs = tuple[list[nn.Module], int, Pair]


class CoveringConv2d(nn.Conv2d):
    """A kernel as large as its input. As a matrix product it is many times faster on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        flat = functional.linear(input.flatten(1), self.weight.flatten(1), self.bias)
        return flat[:, :, None, None]


class SkippingConv2d(nn.Conv2d):
    """An unpadded 1x1 kernel with a stride.

    With few channels, the backward pass of torch 2.13's CPU kernel for it corrupts the heap.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().forward(input)
        rows, columns = self.stride
        return functional.conv2d(input[..., ::rows, ::columns], self.weight, self.bias)


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of each pixel."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def plain_convs(name: str, layout: Layout, options: ConvOptions, context: BuildContext) -> Convs:
    channels, size = layout.channels, (layout.height, layout.width)
    filters = _filters(name, size, options, context)
    filters = [replace(conv, channels=_widened(conv.channels, options)) for conv in filters]
    if context.final_width is not None:
        filters[-1] = replace(filters[-1], channels=context.final_width)
    layers = []
    for conv in filters:
        layers += [*_conv(channels, size, conv, options), *activation(options.activation, 1)]
        channels, size = conv.channels, conv.output(size)
    return layers, channels, size


def impala_convs(name: str, layout: Layout, options: ImpalaOptions, context: BuildContext) -> Convs:
    """Stages of conv, max-pool and pre-activation residual blocks (Espeholt et al., 2018)."""
    channels, size = layout.channels, (layout.height, layout.width)
    layers: list[nn.Module] = []
    for stage in options.channels:
        conv = Filter(_widened(stage, options), (3, 3), (1, 1), 1)
        layers += [*_conv(channels, size, conv, options), nn.MaxPool2d(3, 2, 1)]
        channels, size = conv.channels, ((size[0] + 1) // 2, (size[1] + 1) // 2)
        for _ in range(options.stage_blocks):
            block: list[nn.Module] = []
            for _ in range(2):
                block += [*activation(options.activation, 1), *_conv(channels, size, conv, options)]
            layers.append(Residual(*block))
    return [*layers, *activation(options.activation, 1)], channels, size


def _widened(channels: int, options: ImageOptions) -> int:
    return max(1, round(channels * options.width))


def _filters(name: str, size: Pair, options: ConvOptions, context: BuildContext) -> list[Filter]:
    rows = options.filters
    if rows is None:
        filters, derived = default_filters(options.preset, options.padding, size)
        context.decide("encoder.filters", [conv.row() for conv in filters])
        if derived:
            context.note(
                f"The default filters do not fit {name} ({size[0]}x{size[1]}), so these were "
                f"derived: [{', '.join(map(str, filters))}] (encoder.filters)."
            )
        return filters
    filters = padded(rows, options.padding if any(len(row) == 3 for row in rows) else "")
    sizes = sizes_through(filters, size)
    if len(sizes) <= len(filters):
        path = " -> ".join(f"{height}x{width}" for height, width in sizes)
        raise RlzooError(
            f"filter {len(sizes)} of encoder.filters, {filters[len(sizes) - 1]}, does not fit "
            f"{name}: its kernel is larger than the map ({shorten(path)}).\n"
            "Use a smaller kernel or same padding, or encoder.filters=auto to have them derived."
        )
    return filters


def _conv(channels: int, size: Pair, conv: Filter, options: ImageOptions) -> list[nn.Module]:
    """[explicit padding], the conv, [norm]. Symmetric padding happens inside the conv, for free."""
    (top, bottom), (left, right) = conv.pads(size)
    layers: list[nn.Module] = []
    inside = (top, left)
    if top != bottom or left != right:
        layers.append(nn.ZeroPad2d((left, right, top, bottom)))
        inside = (0, 0)
    kind: type[nn.Conv2d] = nn.Conv2d
    if conv.kernel == size and not bottom and not right:
        kind = CoveringConv2d
    elif conv.kernel == (1, 1) != conv.stride and inside == (0, 0):
        kind = SkippingConv2d
    layer = kind(channels, conv.channels, conv.kernel, conv.stride, inside, bias=options.bias)
    layers.append(initialised(layer, options.init, lambda: options.bias_init))
    return [*layers, ChannelNorm(conv.channels, options.norm_eps)] if options.norm else layers
