"""What every built-in encoder is: a stream for each leaf, joined, then dense layers."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from rlzoo.catalog.options.encoders import EncoderOptions
from rlzoo.nn.encoders.inputs import Values
from rlzoo.nn.encoders.sets import SetStream
from rlzoo.nn.layers.activations import activation
from rlzoo.nn.layers.dense import Stack, stack
from rlzoo.nn.layers.init import initialised
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Inputs, join


class Encoder(nn.Module):
    """The observation's leaves, [..., *shape] each -> [..., width]."""

    def __init__(self, leaves: Iterable[Leaf], streams: Sequence[Any], dense: Any) -> None:
        super().__init__()
        self.leaves = list(leaves)
        #: The input of each stream, or the several of a set.
        self.keys: list[Any] = [
            stream.reads if isinstance(stream, SetStream) else leaf.key("obs")
            for leaf, stream in zip(self.leaves, streams, strict=True)
        ]
        # A list, since a ModuleDict rejects leaf names such as "type" or "a.b".
        self.streams = nn.ModuleList(streams)
        self.dense = dense if len(dense) else None
        self.width = dense.width
        self.joined_width = sum(stream.width for stream in streams)
        #: Whether the joined streams follow the `width` features, for a core that reads them too.
        self.appends_joined = False
        # The networks for sets end in a plain dense layer.
        of_sets = any(isinstance(stream, SetStream) for stream in streams)
        self.linear_parts = (f"dense.{len(dense) - 1}",) if of_sets else ()

    def forward(self, inputs: Inputs) -> Tensor:
        x = join(
            [
                stream(inputs[key]) if isinstance(key, str) else stream(*[inputs[k] for k in key])
                for key, stream in zip(self.keys, self.streams, strict=True)
            ]
        )
        features = x if self.dense is None else self.dense(x)
        return join([features, x]) if self.appends_joined else features

    def observe_inputs(self, inputs: Inputs) -> None:
        for key, stream in zip(self.keys, self.streams, strict=True):
            if isinstance(stream, SetStream):
                stream.observe(*[inputs[name] for name in key])
                continue
            for module in stream.modules():
                if isinstance(module, Values):
                    module.observe(inputs[key])


def joined_layers(streams: Sequence[Any], options: EncoderOptions) -> Stack:
    hidden = stack(sum(stream.width for stream in streams), options)
    last = last_layer(hidden.width, options)
    return Stack.of([*hidden, *last], last.width)


def last_layer(features: int, options: EncoderOptions) -> Stack:
    """The one more dense layer that `output_size` asks for, if it does."""
    if (width := options.output_size) is None:
        return Stack.of([], features)
    linear = nn.Linear(features, width, options.output_bias)
    initialised(linear, options.output_init, options.output_bias_init)
    norm = [nn.LayerNorm(width, options.norm_eps)] if options.output_norm else []
    return Stack.of([linear, *norm, *activation(options.output_activation)], width)
