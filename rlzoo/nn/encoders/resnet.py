"""A ResNet for cameras, and the layers around it: `encoder.kind = "resnet"`."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.nn.encoders.images import ConvStack, MapShape
from rlzoo.nn.layers.statistics import RunningStatistics
from rlzoo.torch_tools.tensors import cast

ConvNorm = Literal["group", "batch", "frozen"]
#: The channels in each group of a group norm.
GROUP = 16


class ResNet(ConvStack):
    """A stem, and stages of basic blocks that each halve the map (He et al., 2016).

    Floats [N, *image] -> the last feature map, [N, *shape]. The defaults are ResNet-18's.
    """

    def __init__(
        self,
        image: MapShape,
        channels: Sequence[int] = (64, 128, 256, 512),
        blocks: Sequence[int] = (2, 2, 2, 2),
        norm: ConvNorm = "group",
    ) -> None:
        width = channels[0]
        layers = [*_conv_and_norm(image[0], width, 7, 2, norm), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        for stage, (out, count) in enumerate(zip(channels, blocks, strict=True)):
            first = BasicBlock(width, out, 2 if stage else 1, norm)
            others = (BasicBlock(out, out, 1, norm) for _ in range(count - 1))
            layers.append(nn.Sequential(first, *others))
            width = out
        super().__init__(layers, self.map_shape(image, channels))

    @staticmethod
    def map_shape(image: MapShape, channels: Sequence[int]) -> MapShape:
        stride = 2 ** (len(channels) + 1)
        return channels[-1], -(-image[1] // stride), -(-image[2] // stride)


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int, norm: ConvNorm) -> None:
        super().__init__()
        self.first = nn.Sequential(*_conv_and_norm(in_channels, width, 3, stride, norm), nn.ReLU())
        self.second = nn.Sequential(*_conv_and_norm(width, width, 3, 1, norm))
        self.shortcut = None
        if stride > 1 or in_channels != width:
            self.shortcut = nn.Sequential(*_conv_and_norm(in_channels, width, 1, stride, norm))

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        return torch.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class FixedBatchNorm(RunningStatistics):
    """A batch norm that keeps its statistics in train mode too. Its gain and bias may be fixed."""

    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int, trained: bool) -> None:
        super().__init__((channels,))
        for name, values in (("weight", torch.ones(channels)), ("bias", torch.zeros(channels))):
            if trained:
                self.register_parameter(name, nn.Parameter(values))
            else:
                self.register_buffer(name, values)

    def forward(self, x: Tensor) -> Tensor:
        wide, weight, bias = (cast(t, self.mean.dtype) for t in (x, self.weight, self.bias))
        return cast(functional.batch_norm(wide, self.mean, self.var, weight, bias), x.dtype)


def _conv_and_norm(
    in_channels: int, width: int, kernel: int, stride: int, norm: ConvNorm
) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, width, kernel, stride, kernel // 2, bias=False)
    if norm == "group":
        return [conv, nn.GroupNorm(width // GROUP, width)]
    return [conv, FixedBatchNorm(width, trained=norm == "batch")]


class Resize(nn.Module):
    """[N, channels, rows, columns] -> [N, channels, *size], bilinear and without aliasing."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        # torch has no such kernel for half precision on the CPU.
        resized = functional.interpolate(x.float(), self.size, mode="bilinear", antialias=True)
        return cast(resized, x.dtype)


class CentreCrop(nn.Module):
    """[N, channels, *before] -> [N, channels, *size]. An odd margin splits as in torchvision."""

    def __init__(self, before: tuple[int, int], size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size
        self.top, self.left = (round((a - b) / 2) for a, b in zip(before, size, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.top : self.top + self.size[0], self.left : self.left + self.size[1]]


class SpatialSoftmax(nn.Module):
    """Where each map's mass lies, as x and y in -1..1 (Finn et al., 2016).

    [N, maps, rows, columns] -> [N, 2 * maps, 1, 1]
    """

    grid: Tensor

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        x, y = np.meshgrid(np.linspace(-1, 1, columns), np.linspace(-1, 1, rows))
        self.register_buffer("grid", torch.tensor(np.stack([x.ravel(), y.ravel()], 1)).float())

    def forward(self, maps: Tensor) -> Tensor:
        points = maps.flatten(2).softmax(-1) @ self.grid
        return points.flatten(1)[:, :, None, None]
