"""The heads of critics: V(s), and several estimates of Q(s, a)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rlzoo.contract.ports import output
from rlzoo.contract.returns import Bins, Quantiles
from rlzoo.nn.layers.dense import Stack
from rlzoo.torch_tools.tensors import Tensors, at_least_float32


class CriticHead(nn.Module):
    """Estimates the return as one number, or as the mean of a distribution over `returns`."""

    def __init__(self, name: str, returns: Bins | Quantiles | None, *shape: int) -> None:
        super().__init__()
        self.name, self.returns = name, returns
        self.outputs = [output(name, *shape, acting=False)]
        if returns is not None:
            for kind in ("logits", "atoms") if isinstance(returns, Bins) else ("quantiles",):
                self.outputs.append(output(f"{name}_{kind}", *shape, returns.count, acting=False))

    def estimates(self, last_layer: Tensor) -> Tensors:
        name, x = self.name, at_least_float32(last_layer)
        if self.returns is None:
            return {name: x.squeeze(-1)}
        if isinstance(self.returns, Quantiles):
            return {f"{name}_quantiles": x, name: x.mean(-1)}
        atoms = x.softmax(-1)
        return {name: self.returns.mean(atoms), f"{name}_logits": x, f"{name}_atoms": atoms}

    if TYPE_CHECKING:

        def __call__(self, x: Tensor, action: Tensor | None = None) -> Tensors: ...


class ValueHead(CriticHead):
    """V(s), by the MLP of `critic.hiddens` and a linear layer. Any action is joined to `x`."""

    def __init__(
        self, layers: Stack, returns: Bins | Quantiles | None, name: str = "value"
    ) -> None:
        super().__init__(name, returns)
        self.layers = layers

    def forward(self, x: Tensor, action: Tensor | None = None) -> Tensors:
        return self.estimates(self.layers(x if action is None else torch.cat([x, action], -1)))


class ActionValueHead(CriticHead):
    """Q(s, a) as [..., critics]: each critic is an MLP on the features and the action in -1..1."""

    def __init__(
        self,
        critics: Sequence[Stack],
        returns: Bins | Quantiles | None,
        projection: Stack | None = None,
    ) -> None:
        super().__init__("q", returns, len(critics))
        self.projection, self.critics = projection, nn.ModuleList(critics)

    def forward(self, x: Tensor, action: Tensor) -> Tensors:
        x = torch.cat([x if self.projection is None else self.projection(x), action], -1)
        return self.estimates(torch.stack([critic(x) for critic in self.critics], -2))
