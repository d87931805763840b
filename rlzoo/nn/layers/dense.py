"""Stacks of layers that know their output width."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn


class FeatureModule(nn.Module):
    """A module that gives `width` features."""

    width: int

    if TYPE_CHECKING:

        def __call__(self, *inputs: Tensor | None) -> Tensor: ...


class Stack(nn.Sequential, FeatureModule):
    """Layers in a row: [..., features] -> [..., width]."""

    def __init__(self, layers: Sequence[nn.Module], width: int) -> None:
        super().__init__(*layers)
        self.width = width

    def __getitem__(self, index: Any) -> Any:
        layers = list(self)[index]
        return nn.Sequential(*layers) if isinstance(index, slice) else layers


class Residual(Stack):
    """Adds the output of its layers to their input."""

    def forward(self, input: Tensor) -> Tensor:
        x = input
        for layer in self:
            x = layer(x)
        return input + x


def unless_empty(stack: Stack) -> Stack | None:
    """None for an empty stack, which would cost a call on every step and a row in every summary."""
    return stack if len(stack) else None
