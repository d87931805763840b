"""Conv layers: [N, channels, height, width] -> another map."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.catalog.options.stacks import StackOptions
from rlzoo.nn.layers.filters import Filter, Pair
from rlzoo.nn.layers.init import initialised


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


def conv_layers(
    channels: int, size: Pair, conv: Filter, options: StackOptions, norm_over: str = "channels"
) -> list[nn.Module]:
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
    layers.append(initialised(layer, options.init, options.bias_init))
    if options.norm and norm_over == "map":
        layers.append(nn.LayerNorm([conv.channels, *conv.output(size)], options.norm_eps))
    elif options.norm:
        layers.append(ChannelNorm(conv.channels, options.norm_eps))
    return layers
