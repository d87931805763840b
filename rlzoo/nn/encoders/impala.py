"""IMPALA's residual encoder: `encoder.kind = "impala"`."""

from collections.abc import Sequence
from typing import Unpack

from torch import nn

from rlzoo.nn.encoders.conv import ConvStyle, conv_layers
from rlzoo.nn.encoders.images import ConvStack, MapShape
from rlzoo.nn.layers.by_name import activation_layers
from rlzoo.nn.layers.dense import Residual
from rlzoo.nn.layers.filters import Filter


class ImpalaEncoder(ConvStack):
    """Stages of a 3x3 conv, a max-pool and residual blocks (Espeholt et al., 2018).

    Floats [N, *image] -> the last feature map, [N, *shape]. `image` is (channels, height, width).

    >>> convs = ImpalaEncoder((3, 64, 64))
    >>> encoder = nn.Sequential(convs, nn.Flatten(), nn.Linear(convs.width, 256), nn.ReLU())
    >>> convs.shape, encoder(torch.rand(2, 3, 64, 64)).shape
    ((32, 8, 8), torch.Size([2, 256]))
    """

    def __init__(
        self,
        image: MapShape,
        channels: Sequence[int] = (16, 32, 32),
        blocks: int = 2,
        activation: str = "relu",
        **style: Unpack[ConvStyle],
    ) -> None:
        def conv3x3(shape: MapShape, out: int) -> list[nn.Module]:
            return conv_layers(shape, Filter(out, (3, 3), (1, 1), padding=1), **style)

        def relu() -> list[nn.Module]:
            return activation_layers(activation, axis=1)

        layers: list[nn.Module] = []
        shape = image
        for out in channels:
            layers += [*conv3x3(shape, out), nn.MaxPool2d(3, stride=2, padding=1)]
            shape = (out, (shape[1] + 1) // 2, (shape[2] + 1) // 2)
            for _ in range(blocks):
                block = [*relu(), *conv3x3(shape, out), *relu(), *conv3x3(shape, out)]
                layers.append(Residual(block, out))
        super().__init__([*layers, *relu()], shape)
