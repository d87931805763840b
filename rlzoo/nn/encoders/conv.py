"""Plain conv encoders, as in DQN's Nature network and RLlib's VisionNetwork."""

from collections.abc import Sequence
from typing import Literal, TypedDict, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.errors import RlzooError
from rlzoo.nn.encoders.images import ConvStack, MapShape
from rlzoo.nn.layers.by_name import activation_layers, initialised
from rlzoo.nn.layers.filters import NATURE_FILTERS, Filter, padded


class ConvStyle(TypedDict, total=False):
    """The keywords of `conv_layers`, which the conv encoders pass on to it."""

    bias: bool
    init: str
    bias_init: str
    norm: Literal["channels", "map"] | None
    norm_eps: float


class ConvEncoder(ConvStack):
    """A conv, an activation and any pooling for each filter: [N, *image] -> [N, *shape]."""

    def __init__(
        self,
        image: MapShape,
        filters: Sequence[Filter],
        activation: str = "relu",
        **style: Unpack[ConvStyle],
    ) -> None:
        layers: list[nn.Module] = []
        shape = image
        for conv in filters:
            size = conv.output(shape[1:])
            if min(size) < 1:
                raise RlzooError(
                    f"the image {image}, as (channels, height, width), is too small for the "
                    f"filter {conv}, which gets a map of {shape[1]}x{shape[2]}."
                )
            layers += [*conv_layers(shape, conv, **style), *activation_layers(activation, axis=1)]
            if conv.pool:
                kernel, stride, padding = conv.pool
                layers.append(nn.MaxPool2d(kernel, stride, padding))
            shape = (conv.channels, *size)
        super().__init__(layers, shape)


class NatureEncoder(ConvEncoder):
    """DQN's three convs (Mnih et al., 2015): 32 8x8 by stride 4, 64 4x4 by 2, and 64 3x3 by 1.

    Floats [N, *image] -> the last feature map, [N, *shape]. `image` is (channels, height, width).

    >>> convs = NatureEncoder((4, 84, 84))
    >>> encoder = nn.Sequential(convs, nn.Flatten(), nn.Linear(convs.width, 512), nn.ReLU())
    >>> convs.shape, encoder(torch.rand(2, 4, 84, 84)).shape
    ((64, 7, 7), torch.Size([2, 512]))
    """

    FILTERS = padded(NATURE_FILTERS, "valid")

    def __init__(
        self, image: MapShape, activation: str = "relu", **style: Unpack[ConvStyle]
    ) -> None:
        super().__init__(image, self.FILTERS, activation, **style)


def conv_layers(
    shape: MapShape,
    conv: Filter,
    *,
    bias: bool = True,
    init: str = "default",
    bias_init: str = "default",
    norm: Literal["channels", "map"] | None = None,
    norm_eps: float = 1e-3,
) -> list[nn.Module]:
    """One conv on a map of `shape`, with a layer for any uneven padding and any layer norm."""
    channels, size = shape[0], shape[1:]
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
    layer = kind(channels, conv.channels, conv.kernel, conv.stride, inside, bias=bias)
    layers.append(initialised(layer, init, bias_init))
    if norm == "map":
        layers.append(nn.LayerNorm([conv.channels, *conv.convolved(size)], norm_eps))
    elif norm == "channels":
        layers.append(ChannelNorm(conv.channels, norm_eps))
    return layers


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
