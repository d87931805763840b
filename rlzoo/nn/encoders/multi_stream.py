"""RLlib's multi-stream encoder: a network for each leaf, fused with skip connections."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.encoders import MultiStreamOptions
from rlzoo.errors import RlzooError
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.conv import plain_convs
from rlzoo.nn.encoders.encoder import Encoder, last_layer
from rlzoo.nn.encoders.images import image_stream
from rlzoo.nn.encoders.inputs import InputLayers
from rlzoo.nn.encoders.streams import streams_of
from rlzoo.nn.layers.dense import Stack, stack
from rlzoo.spaces.leaves import Leaf


def multi_stream_encoder(options: MultiStreamOptions, context: BuildContext) -> Encoder:
    inputs = InputLayers(options, context)
    leaves = context.leaves.items()
    others = [leaf for leaf, f in leaves if leaf not in inputs.images and not f.has_own_stream]
    hiddens = dict(zip(others, _stream_hiddens(options, len(others)), strict=True))

    def usual(leaf: Leaf) -> nn.Module:
        if leaf in inputs.images:
            return image_stream(leaf, plain_convs, options, inputs)
        flat = inputs.flat(leaf)
        own = options.for_dense_layers(hiddens=hiddens[leaf], activation=options.stream_activation)
        dense = stack(flat.width, own)
        return Stack.of([flat, *dense], dense.width)

    by_leaf = streams_of(options, inputs, usual)
    streams = list(by_leaf.values())
    return Encoder(by_leaf, streams, Fusion(sum(s.width for s in streams), options))


class Fusion(nn.ModuleList):
    """Dense blocks of which each after the first reads [the one before, the joined streams]."""

    def __init__(self, joined: int, options: MultiStreamOptions) -> None:
        blocks, features = [], joined
        for width in options.hiddens:
            own = options.for_dense_layers(
                hiddens=[width], bias=options.bias and options.fusion_bias
            )
            blocks.append(stack(features, own))
            features = width + joined
        if last := last_layer(features, options):
            blocks.append(last)
        super().__init__(blocks)
        self.width = blocks[-1].width if blocks else joined

    def forward(self, joined: Tensor) -> Tensor:
        x = joined
        for number, block in enumerate(self):
            x = block(torch.cat([x, joined], -1) if number else joined)
        return x


def _stream_hiddens(options: MultiStreamOptions, count: int) -> Iterator[Any]:
    given = options.stream_hiddens
    if not count or not given or isinstance(given[0], int):
        return iter([given] * count)
    if len(given) != count:
        raise RlzooError(
            f"encoder.stream_hiddens has {len(given)} lists, but {count} leaves are no images. "
            "Give one list for each, in sorted key order, or a single list for all."
        )
    return iter(given)
