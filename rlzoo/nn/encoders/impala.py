"""IMPALA's residual encoder (Espeholt et al., 2018)."""

from torch import nn

from rlzoo.catalog.options.encoders import ImpalaOptions
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.nn.encoders.images import Convs, image_encoder, widened
from rlzoo.nn.layers.activations import activation
from rlzoo.nn.layers.conv import conv_layers
from rlzoo.nn.layers.dense import Residual
from rlzoo.nn.layers.filters import Filter
from rlzoo.spaces.images import Layout
from rlzoo.spaces.leaves import Leaf


def impala_encoder(options: ImpalaOptions, context: BuildContext) -> Encoder:
    return image_encoder(_stages, options, context)


def _stages(leaf: Leaf, layout: Layout, options: ImpalaOptions, context: BuildContext) -> Convs:
    """Each is a 3x3 conv, a max-pool that halves the map, and pre-activation residual blocks."""
    channels, size = layout.channels, (layout.height, layout.width)
    layers: list[nn.Module] = []
    for stage in options.channels:
        conv = Filter(widened(stage, options), (3, 3), (1, 1), 1)
        layers += [*conv_layers(channels, size, conv, options), nn.MaxPool2d(3, 2, 1)]
        channels, size = conv.channels, ((size[0] + 1) // 2, (size[1] + 1) // 2)
        for _ in range(options.stage_blocks):
            block: list[nn.Module] = []
            for _ in range(2):
                block += activation(options.activation, 1)
                block += conv_layers(channels, size, conv, options)
            layers.append(Residual(*block))
    return [*layers, *activation(options.activation, 1)], channels, size
