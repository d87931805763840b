"""The dense encoder: every leaf flattened and joined, then dense layers."""

from rlzoo.catalog.options.encoders import DenseOptions
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.encoder import Encoder, joined_layers
from rlzoo.nn.encoders.inputs import InputLayers
from rlzoo.nn.encoders.streams import streams_of


def dense_encoder(options: DenseOptions, context: BuildContext) -> Encoder:
    inputs = InputLayers(options, context)
    by_leaf = streams_of(options, inputs, inputs.flat)
    streams = list(by_leaf.values())
    return Encoder(by_leaf, streams, joined_layers(streams, options))
