"""The dense encoder: every leaf flattened and joined, then dense layers."""

from rlzoo.catalog.options.encoders import DenseOptions
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.encoder import Encoder, joined_layers
from rlzoo.nn.encoders.inputs import InputLayers


def dense_encoder(options: DenseOptions, context: BuildContext) -> Encoder:
    streams = list(map(InputLayers(options, context).flat, context.read))
    return Encoder(context.read, streams, joined_layers(streams, options))
