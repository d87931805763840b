"""Another library's network as options and weights of a zoo model."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rlzoo.errors import Obstacle, RlzooError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import leaves_of, size_of
from rlzoo.torch_tools.tensors import Tensors


@dataclass
class Translation:
    """A checkpoint in rlzoo's terms.

    `parts` maps a submodule's name to the values of its parameters, in their order. `named`
    holds tensors that go by their full name.
    """

    options: dict[str, Any]
    parts: dict[str, list[Tensor]] = field(default_factory=dict)
    named: Tensors = field(default_factory=dict)
    factory: str = "policy"
    inference_only: bool = False
    #: Whether the file holds networks that the model leaves out.
    partial: bool = False
    #: One call from before it was saved, for a user's own code.
    sample: Tensors = field(default_factory=dict)

    def state_dict_for(self, model: nn.Module) -> Tensors:
        """A state dict for `model`, with every tensor on both sides accounted for."""
        weights = dict(self.named)
        names = [name for name, _ in model.named_parameters()]
        for part, tensors in self.parts.items():
            own = [name for name in names if f"{name}.".startswith(f"{part}.")]
            if len(own) != len(tensors):
                raise RlzooError(
                    f"its {part} has {len(tensors)} tensors, where the network has {len(own)}"
                )
            weights |= zip(own, tensors, strict=True)
        wanted = model.state_dict()
        for name in (*wanted, *weights):
            shapes = [tuple(d[name].shape) if name in d else "absent" for d in (weights, wanted)]
            if shapes[0] != shapes[1]:
                raise RlzooError(
                    f"{shorten(name)} is {shapes[0]} in the file and {shapes[1]} in the network"
                )
        return weights


class UnclaimedTensors:
    """A foreign state dict from which tensors are taken, so that any left over are noticed."""

    def __init__(self, tensors: Tensors) -> None:
        self.left = dict(tensors)

    def has(self, prefix: str) -> bool:
        return any(f"{name}.".startswith(f"{prefix}.") for name in self.left)

    def take(self, *prefixes: str) -> list[Tensor]:
        """The tensors under each prefix, in their order."""
        names = [n for prefix in prefixes for n in self.left if f"{n}.".startswith(f"{prefix}.")]
        return [self.left.pop(name) for name in names]

    def require_empty(self) -> None:
        if self.left:
            raise Obstacle(f"rlzoo has no place for its tensor {shorten(next(iter(self.left)))}")


def widths(tensors: Iterable[Tensor]) -> list[int]:
    """The output width of each dense layer among these tensors."""
    return [len(tensor) for tensor in tensors if tensor.dim() == 2]


def stacked_layers(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    """Two dense layers on one input as a single layer."""
    return [torch.cat(pair) for pair in zip(first, second, strict=True)]


def rows_by_role(actions: Space[Any]) -> Tensor:
    """From a last layer that goes leaf by leaf to all logits, all means, then all log-stds."""
    roles = [
        torch.full((size_of(leaf.space),), role)
        for leaf in leaves_of(actions)
        for role in ((1, 2) if leaf.continuous else (0,))
    ]
    return torch.cat(roles).argsort(stable=True)


def require_zero_based(*spaces: Space[Any], library: str) -> None:
    for leaf in (leaf for space in spaces for leaf in leaves_of(space)):
        if not leaf.readable:
            raise Obstacle(f"its spaces hold {describe(leaf.space)}, which rlzoo cannot read")
        if leaf.categorical and leaf.bounds[0].any():
            raise Obstacle(f"{library} ignores the `start` of {shorten(describe(leaf.space))}")
