"""Stacks of dense layers from their options: `hiddens`, `activation`, `block` and the rest."""

from collections.abc import Callable, Sequence

from torch import nn

from rlzoo.catalog.options.stacks import OutputOptions, StackOptions
from rlzoo.nn.layers.by_name import activation_layers, initialised
from rlzoo.nn.layers.dense import Stack
from rlzoo.nn.layers.residual import BROBlock, SimBaBlock
from rlzoo.nn.layers.sphere import SphereBlock, SphereEmbedding, SphereOutput
from rlzoo.nn.layers.statistics import BatchRenorm

#: Builds a linear layer from its two widths and whether it has a bias.
MakeLinear = Callable[[int, int, bool], nn.Linear]


def mlp(features: int, width: int, options: OutputOptions) -> Stack:
    """The hidden layers, then a last layer with `width` outputs."""
    hidden = hidden_layers(features, options)
    return Stack([*hidden, output_layer(hidden.width, [width], options)], width)


def hidden_layers(features: int, options: OutputOptions) -> Stack:
    """All that comes before the last layer of a head."""
    first = projection(features, options)
    rest = stack(first.width, options)
    return Stack([*first, *rest], rest.width)


def projection(features: int, options: OutputOptions) -> Stack:
    """DrQ-v2's bottleneck, if the options ask for one."""
    if (width := options.projection) is None:
        return Stack([], features)
    linear = initialised(nn.Linear(features, width, options.bias), options.init, options.bias_init)
    return Stack([linear, nn.LayerNorm(width), nn.Tanh()], width)


def output_layer(features: int, widths: Sequence[int], options: OutputOptions) -> nn.Module:
    """A linear layer for outputs of these widths, side by side. SimbaV2 computes each apart."""
    init, bias, bias_init = options.output_init, options.output_bias, options.output_bias_init
    if options.is_on_sphere():
        return SphereOutput(features, widths, init, bias, bias_init)
    return initialised(nn.Linear(features, sum(widths), bias), init, bias_init)


def stack(features: int, options: StackOptions, linear: MakeLinear = nn.Linear) -> Stack:
    """For each of `hiddens`, a linear layer and an activation, or what `block` names."""
    layers: list[nn.Module] = []
    if options.hiddens and options.block == "renorm":
        layers.append(BatchRenorm(features, options.norm_eps))
    for width in options.hiddens:
        if options.block == "simba-v2":
            layers += _sphere_layers(features, width, options)
        else:
            first = linear(features, width, options.bias)
            layers.append(initialised(first, options.init, options.bias_init))
            layers += _AFTER_LINEAR[options.block](width, options)
        features = width
    return Stack(layers, features)


def _plain(width: int, options: StackOptions) -> list[nn.Module]:
    norm = [nn.LayerNorm(width, options.norm_eps)] if options.norm else []
    activation = activation_layers(options.activation)
    return [*activation, *norm] if options.norm_after else [*norm, *activation]


def _simba(width: int, options: StackOptions) -> list[nn.Module]:
    blocks = [
        SimBaBlock(
            width,
            activation=options.activation,
            norm_eps=options.norm_eps,
            bias=options.bias,
            bias_init=options.bias_init,
        )
        for _ in range(options.blocks)
    ]
    return [*blocks, nn.LayerNorm(width, options.norm_eps)]


def _bro(width: int, options: StackOptions) -> list[nn.Module]:
    blocks = [
        BROBlock(
            width,
            activation=options.activation,
            norm_eps=options.norm_eps,
            bias=options.bias,
            init=options.init,
            bias_init=options.bias_init,
        )
        for _ in range(options.blocks)
    ]
    return [nn.LayerNorm(width, options.norm_eps), *activation_layers(options.activation), *blocks]


def _renorm(width: int, options: StackOptions) -> list[nn.Module]:
    """CrossQ has a norm after each activation, and one on the input (Bhatt et al., 2024)."""
    return [*activation_layers(options.activation), BatchRenorm(width, options.norm_eps)]


_AFTER_LINEAR = {"dense": _plain, "simba": _simba, "bro": _bro, "renorm": _renorm}


def _sphere_layers(features: int, width: int, options: StackOptions) -> list[nn.Module]:
    layers: list[nn.Module] = [SphereEmbedding(features, width, options.init)]
    for _ in range(options.blocks):
        activation = activation_layers(options.activation)
        layers.append(SphereBlock(width, options.blocks, activation, options.init))
    return layers
