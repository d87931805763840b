"""The stream of an image: its pixels as floats, convs, and the last map as a vector."""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from rlzoo.nn.layers.dense import FeatureModule, Stack

#: Channels, height and width.
MapShape = tuple[int, int, int]


class ConvStack(Stack):
    """Layers that end in a feature map of `shape`, which has `width` values."""

    def __init__(self, layers: Sequence[nn.Module], shape: MapShape) -> None:
        super().__init__(layers, math.prod(shape))
        self.shape = shape


class ImageStream(FeatureModule):
    """[..., *image] -> [..., width]. `pixels` divides bytes by 255 and puts the channels first."""

    def __init__(
        self,
        pixels: FeatureModule,
        axes: int,
        convs: ConvStack,
        flatten: Literal["hwc", "chw", "mean", "max"],
        dense: Stack,
    ) -> None:
        super().__init__()
        self.pixels, self.convs, self.dense = pixels, convs, dense if len(dense) else None
        self.axes, self.order, self.width = axes, flatten, dense.width

    def forward(self, image: Tensor) -> Tensor:
        x = self.convs(self.pixels(image))
        if self.order == "mean":
            x = x.mean((2, 3))
        elif self.order == "max":
            x = x.amax((2, 3))
        else:
            x = (x.permute(0, 2, 3, 1) if self.order == "hwc" else x).flatten(1)
        if image.dim() != self.axes + 1:
            x = x.unflatten(0, image.shape[: -self.axes])
        return x if self.dense is None else self.dense(x)
