"""Dense layers and stacks of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.catalog.options.calls import ACTIVATIONS, parse_call
from rlzoo.catalog.options.declaration import StackOptions
from rlzoo.catalog.options.heads import OutputOptions
from rlzoo.errors import RlzooError, first_line
from rlzoo.nn.layers.init import initialise

Layer = TypeVar("Layer", bound=nn.Linear | nn.Conv2d)
MakeLinear = Callable[[int, int, bool], nn.Linear]


def activation(spec: str, axis: int = -1) -> list[nn.Module]:
    """The activation as a list of one module, or of none. `axis` holds the features."""
    call = parse_call(spec, ACTIVATIONS)
    if call.name == "none":
        return []
    extra = {"dim": axis} if call.name in ("Softmax", "LogSoftmax", "Softmin") else {}
    try:
        module: nn.Module = getattr(nn, call.name)(**call.arguments, **extra)
        if call.arguments and torch.get_default_device().type != "meta":
            module.eval()(torch.zeros(1))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise RlzooError(f"the activation {spec} is not valid: {first_line(error)}") from error
    return [module.train()]


def initialised(layer: Layer, init: str, bias_init: Callable[[], str]) -> Layer:
    """`bias_init` is called only when there is a bias, so that the option counts as unread."""
    initialise(layer.weight, init)
    if layer.bias is not None:
        initialise(layer.bias, bias_init())
    return layer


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


class StackMaker:
    """Makes the layers that one group of options describes, reading an option only on use."""

    def __init__(self, options: StackOptions, linear: MakeLinear = nn.Linear) -> None:
        self.options = options
        self.make_linear = linear

    def init(self) -> str:
        return self.options.init

    def bias(self) -> bool:
        return self.options.bias

    def activation(self) -> list[nn.Module]:
        return activation(self.options.activation)

    def norm(self, width: int) -> nn.Module:
        return nn.LayerNorm(width, eps=self.options.norm_eps)

    def linear(self, features: int, width: int, init: str | None = None) -> nn.Linear:
        layer = self.make_linear(features, width, self.bias())
        return initialised(layer, init or self.init(), lambda: self.options.bias_init)

    def dense(self, features: int, width: int) -> list[nn.Module]:
        linear = self.linear(features, width)
        return [linear, *([self.norm(width)] if self.options.norm else []), *self.activation()]

    def simba(self, features: int, width: int) -> list[nn.Module]:
        """Pre-norm blocks, four times as wide inside (Lee et al., 2025)."""
        layers: list[nn.Module] = [self.linear(features, width)]
        for _ in range(self.options.blocks):
            grow = self.linear(width, 4 * width, "he_normal")
            shrink = self.linear(4 * width, width, "he_normal")
            layers.append(Residual(self.norm(width), grow, *self.activation(), shrink))
        return [*layers, self.norm(width)]

    def bro(self, features: int, width: int) -> list[nn.Module]:
        """Blocks with a norm after each dense layer (Nauman et al., 2024)."""
        layers = [self.linear(features, width), self.norm(width), *self.activation()]
        for _ in range(self.options.blocks):
            inner = [self.linear(width, width), self.norm(width), *self.activation()]
            layers.append(Residual(*inner, self.linear(width, width), self.norm(width)))
        return layers

    def stack(self, features: int, hiddens: Sequence[int] | None = None) -> Stack:
        layers: list[nn.Module] = []
        for width in self.options.hiddens if hiddens is None else hiddens:
            layers += getattr(self, self.options.block)(features, width)
            features = width
        return Stack.of(layers, features)


def projection(features: int, options: OutputOptions) -> Stack:
    """DrQ-v2's bottleneck, if the options ask for one."""
    if (width := options.projection) is None:
        return Stack.of([], features)
    return Stack.of(
        [StackMaker(options).linear(features, width), nn.LayerNorm(width), nn.Tanh()], width
    )


def output_layer(
    features: int,
    width: int,
    options: OutputOptions,
    linear: MakeLinear = nn.Linear,
    bias: bool = True,
) -> nn.Linear:
    layer = linear(features, width, bias)
    return initialised(layer, options.output_init, lambda: options.output_bias_init)


def hidden_layers(features: int, options: OutputOptions) -> Stack:
    """All that comes before the last layer of a head."""
    first = projection(features, options)
    rest = StackMaker(options).stack(first.width)
    return Stack.of([*first, *rest], rest.width)


def mlp(features: int, width: int, options: OutputOptions) -> Stack:
    hidden = hidden_layers(features, options)
    return Stack.of([*hidden, output_layer(hidden.width, width, options)], width)


def unless_empty(stack: Stack) -> Stack | None:
    """An empty stack would cost a call on every step and a row in every summary."""
    return stack if len(stack) else None


class NoisyLinear(nn.Linear):
    """A dense layer with learned, factorised Gaussian noise (Fortunato et al., 2018).

    `noise` is unit normal, [..., in + out]. Without it, the layer uses its means.
    """

    def __init__(self, features: int, width: int, bias: bool, std: float) -> None:
        super().__init__(features, width, bias)
        start = std / math.sqrt(features)
        self.weight_std = nn.Parameter(torch.full((width, features), start))
        self.bias_std = nn.Parameter(torch.full((width,), start)) if bias else None

    def forward(self, input: Tensor, noise: Tensor | None = None) -> Tensor:
        mean = functional.linear(input, self.weight, self.bias)
        if noise is None:
            return mean
        shaped = (noise.sign() * noise.abs().sqrt()).to(input.dtype)
        before, after = shaped.split([self.in_features, self.out_features], -1)
        # Scaling the input and the output gives each row its own noise with no matrix per row.
        spread: Tensor = functional.linear(input * before, self.weight_std, self.bias_std) * after
        return mean + spread
