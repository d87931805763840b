"""Dense layers and stacks of them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from rlzoo.catalog.options.stacks import OutputOptions, StackOptions
from rlzoo.nn.layers.activations import activation
from rlzoo.nn.layers.init import initialised
from rlzoo.nn.layers.renorm import BatchRenorm
from rlzoo.nn.layers.sphere import SphereBlock, SphereEmbedding, SphereOutput

MakeLinear = Callable[[int, int, bool], nn.Linear]


class Stack(nn.Sequential):
    """Layers in a row that end `width` wide: [..., features] -> [..., width]."""

    width: int

    @classmethod
    def of(cls, layers: Sequence[nn.Module], width: int) -> "Stack":
        stack = cls(*layers)
        stack.width = width
        return stack

    def __getitem__(self, index: Any) -> Any:
        layers = list(self)[index]
        return nn.Sequential(*layers) if isinstance(index, slice) else layers


class Residual(nn.Sequential):
    """Its input plus what its layers make of it."""

    def forward(self, input: Tensor) -> Tensor:
        x = input
        for layer in self:
            x = layer(x)
        return input + x


def stack(features: int, options: StackOptions, linear: MakeLinear = nn.Linear) -> Stack:
    """A block of the options' kind for each of their `hiddens`."""
    layers: list[nn.Module] = []
    if options.hiddens and options.block == "renorm":
        layers.append(BatchRenorm(features, options.norm_eps))
    for width in options.hiddens:
        layers += _BLOCKS[options.block](features, width, options, linear)
        features = width
    return Stack.of(layers, features)


def _plain(features: int, width: int, options: StackOptions, linear: MakeLinear) -> list[nn.Module]:
    norm = [nn.LayerNorm(width, options.norm_eps)] if options.norm else []
    active = activation(options.activation)
    rest = [*active, *norm] if options.norm_after else [*norm, *active]
    return [_dense(features, width, options, linear), *rest]


def _simba(features: int, width: int, options: StackOptions, linear: MakeLinear) -> list[nn.Module]:
    """Pre-norm blocks, four times as wide inside (Lee et al., 2025)."""
    layers: list[nn.Module] = [_dense(features, width, options, linear)]
    inner = options.model_copy(update={"init": "he_normal"})
    for _ in range(options.blocks):
        grow = _dense(width, 4 * width, inner, linear)
        shrink = _dense(4 * width, width, inner, linear)
        norm = nn.LayerNorm(width, options.norm_eps)
        layers.append(Residual(norm, grow, *activation(options.activation), shrink))
    return [*layers, nn.LayerNorm(width, options.norm_eps)]


def _bro(features: int, width: int, options: StackOptions, linear: MakeLinear) -> list[nn.Module]:
    """Blocks with a norm after each dense layer (Nauman et al., 2024)."""

    def normed(features: int) -> list[nn.Module]:
        return [_dense(features, width, options, linear), nn.LayerNorm(width, options.norm_eps)]

    layers = [*normed(features), *activation(options.activation)]
    for _ in range(options.blocks):
        layers.append(Residual(*normed(width), *activation(options.activation), *normed(width)))
    return layers


def _renorm(
    features: int, width: int, options: StackOptions, linear: MakeLinear
) -> list[nn.Module]:
    """A norm after each activation; `stack` adds one on the input (Bhatt et al., 2024)."""
    dense = _dense(features, width, options, linear)
    return [dense, *activation(options.activation), BatchRenorm(width, options.norm_eps)]


def _sphere(
    features: int, width: int, options: StackOptions, linear: MakeLinear
) -> list[nn.Module]:
    layers: list[nn.Module] = [SphereEmbedding(features, width, options.init)]
    for _ in range(options.blocks):
        layers.append(
            SphereBlock(width, options.blocks, activation(options.activation), options.init)
        )
    return layers


_BLOCKS = {"dense": _plain, "simba": _simba, "simba-v2": _sphere, "bro": _bro, "renorm": _renorm}


def _dense(features: int, width: int, options: StackOptions, linear: MakeLinear) -> nn.Linear:
    return initialised(linear(features, width, options.bias), options.init, options.bias_init)


def projection(features: int, options: OutputOptions) -> Stack:
    """DrQ-v2's bottleneck, if the options ask for one."""
    if (width := options.projection) is None:
        return Stack.of([], features)
    return Stack.of(
        [_dense(features, width, options, nn.Linear), nn.LayerNorm(width), nn.Tanh()], width
    )


def output_layer(features: int, width: int | Sequence[int], options: OutputOptions) -> nn.Module:
    """Several widths are the parts of one output, which SimbaV2 computes apart."""
    widths = [width] if isinstance(width, int) else width
    if options.is_on_sphere():
        return SphereOutput(features, widths, options)
    linear = nn.Linear(features, sum(widths), options.output_bias)
    return initialised(linear, options.output_init, options.output_bias_init)


def hidden_layers(features: int, options: OutputOptions) -> Stack:
    """All that comes before the last layer of a head."""
    first = projection(features, options)
    rest = stack(first.width, options)
    return Stack.of([*first, *rest], rest.width)


def mlp(features: int, width: int, options: OutputOptions) -> Stack:
    hidden = hidden_layers(features, options)
    return Stack.of([*hidden, output_layer(hidden.width, width, options)], width)


def unless_empty(stack: Stack) -> Stack | None:
    """An empty stack would cost a call on every step and a row in every summary."""
    return stack if len(stack) else None
