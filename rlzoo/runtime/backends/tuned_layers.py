"""Layers that stand in for others in a frozen Step: the same results, by a quicker way."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.nn.encoders.inputs import Pixels

# Left, right, top and bottom.
Pads = tuple[int, int, int, int]


class Derived(nn.Module):
    """Holds a rearranged copy of a conv's weight, which `refresh` brings up to date."""

    weight: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv
        self.register_buffer("weight", self.derive().clone(memory_format=torch.contiguous_format))

    def derive(self) -> Tensor:
        raise NotImplementedError


class PatchProduct(Derived):
    """A conv as one matrix product over its patches, for inputs of one shape.

    All its memory and views are made once. It returns the same tensor every time, which is
    sound within a Step, whose results are all computed from it. Given `pixels`, it takes the
    raw image: one copy casts and pads, and the scale goes into the weight.
    """

    def __init__(
        self, conv: nn.Conv2d, pads: Pads, shape: torch.Size, pixels: Pixels | None
    ) -> None:
        self.scale = pixels.scale if pixels else 1.0
        super().__init__(conv)
        self.pixels = pixels
        batch, channels, height, width = shape
        left, right, top, bottom = pads
        padded = torch.zeros(batch, top + height + bottom, left + width + right, channels)
        inside = padded[:, top : top + height, left : left + width]
        self.inside = inside if pixels else inside.permute(0, 3, 1, 2)
        windows = padded.unfold(1, conv.kernel_size[0], conv.stride[0])
        self.patches = windows.unfold(2, conv.kernel_size[1], conv.stride[1]).movedim(3, -1)
        self.copied = torch.empty(self.patches.shape)
        self.rows = self.copied.flatten(0, 2).flatten(1)
        self.columns = self.weight.T
        self.bias = torch.zeros(()) if conv.bias is None else conv.bias.data
        self.product = torch.empty(len(self.rows), conv.out_channels)
        self.result = self.product.view(*self.patches.shape[:3], -1).permute(0, 3, 1, 2)

    def derive(self) -> Tensor:
        return self.conv.weight.permute(0, 2, 3, 1).flatten(1) * self.scale

    def forward(self, x: Tensor) -> Tensor:
        self.inside.copy_(x if self.pixels is None else self.pixels.channels_last(x))
        self.copied.copy_(self.patches)
        torch.addmm(self.bias, self.rows, self.columns, out=self.product)
        return self.result


class RowStem(Derived):
    """Pixels and the first conv, reading each row of a channels-last image as one long channel.

    ONNX Runtime wants channels first, and this needs no transpose. The pixels' scale goes into
    the weight.
    """

    def __init__(self, pixels: Pixels, conv: nn.Conv2d, pads: Pads) -> None:
        self.scale = pixels.scale
        super().__init__(conv)
        layout, channels = pixels.layout, conv.in_channels
        self.size = (layout.height, layout.width * channels)
        self.pads = (pads[0] * channels, pads[1] * channels, *pads[2:])
        self.stride = (conv.stride[0], conv.stride[1] * channels)

    def derive(self) -> Tensor:
        return self.conv.weight.permute(0, 2, 3, 1).flatten(2).unsqueeze(1) * self.scale

    def forward(self, image: Tensor) -> Tensor:
        x = image.reshape(-1, 1, *self.size).float()
        x = functional.pad(x, self.pads) if any(self.pads) else x
        return functional.conv2d(x, self.weight, self.conv.bias, self.stride)


class Pointwise(nn.Linear):
    """A dense layer that runs a batch of one as a 1x1 conv, on the tensors of `linear`."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, input: Tensor) -> Tensor:
        if input.numel() != self.in_features:
            return super().forward(input)
        y = functional.conv2d(input.reshape(1, -1, 1, 1), self.weight[..., None, None], self.bias)
        return y.reshape(*input.shape[:-1], -1)


class ShortConv(nn.Module):
    """A 1-D conv that runs a few places as one matrix product, on the tensors of `conv`.

    oneDNN rearranges the weight in each call, which then takes longer than the arithmetic.
    """

    MOST_PLACES = 16

    def __init__(self, conv: nn.Conv1d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        if x.numel() > self.MOST_PLACES * conv.in_channels:
            return conv.forward(x)
        padded = functional.pad(x, [int(conv.padding[0])] * 2)
        patches = padded.unfold(-1, conv.kernel_size[0], conv.stride[0]).transpose(-3, -2)
        return functional.linear(patches.flatten(-2), conv.weight.flatten(1), conv.bias).mT


def plain_conv(conv: nn.Conv2d) -> nn.Conv2d:
    """torch's own conv on the tensors of an unpadded one that computes it some other way."""
    rows, columns = conv.kernel_size
    plain = nn.Conv2d(conv.in_channels, conv.out_channels, (rows, columns), device="meta")
    plain.weight, plain.bias, plain.stride = conv.weight, conv.bias, conv.stride
    return plain


class LayerChain(nn.Sequential):
    """Layers in a row, called as plain functions. None of them may have a hook.

    Calling a module checks for hooks, and each of its tensors is found only after a failed
    lookup. For a small layer that costs as much as the arithmetic.
    """

    def __init__(self, layers: Sequence[nn.Module], residual: bool) -> None:
        super().__init__(*layers)
        self.residual = residual
        self.functions = tuple(map(_as_function, layers))

    def __getitem__(self, index: Any) -> Any:
        return nn.Sequential(*self)[index]

    def forward(self, input: Tensor) -> Tensor:
        x = input
        for function in self.functions:
            x = function(x)
        return input + x if self.residual else x


def _as_function(layer: nn.Module) -> Callable[[Tensor], Tensor]:
    if type(layer) is nn.Linear:
        return partial(functional.linear, weight=layer.weight, bias=layer.bias)
    return layer.forward


class MishByExp(nn.Module):
    """x tanh(softplus(x)) with one exp. ONNX Runtime's Softplus takes a value at a time."""

    def forward(self, x: Tensor) -> Tensor:
        # From 20 on the factor is 1 in float32, and the square would soon overflow.
        grown = x.clamp(max=20).exp()
        top = grown * (grown + 2)
        return x * (top / (top + 2))
