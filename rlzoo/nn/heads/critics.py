"""The last layers of critics."""

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.heads import ActionValueOptions, ValueOptions
from rlzoo.contract.action_features import ActionFeatures
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import Port, Role, output
from rlzoo.nn.context import BuildContext
from rlzoo.nn.layers.dense import mlp, output_layer, projection, stack, unless_empty
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32


class CriticHead(nn.Module):
    """[..., features] -> estimates of the return."""

    reads: tuple[Role, ...] = ()
    outputs: list[Port]

    def can_run(self, inputs: Inputs) -> bool:
        return True


class ValueHead(CriticHead):
    def __init__(self, features: int, options: ValueOptions, context: BuildContext) -> None:
        super().__init__()
        self.layers = mlp(features, 1, options)
        self.outputs = [output("value", acting=False)]

    def forward(self, x: Tensor, inputs: Inputs) -> Tensors:
        return {"value": at_least_float32(self.layers(x)).squeeze(-1)}


class ActionValueHead(CriticHead):
    """`q` is [..., critics]; with quantiles, it is the mean of `q_quantiles`."""

    reads = ("action",)

    def __init__(self, features: int, options: ActionValueOptions, context: BuildContext) -> None:
        super().__init__()
        self.action = ActionFeatures(ActionLayout(context.act_space), "action")
        first = projection(features, options)
        self.projection = unless_empty(first)
        self.critics = nn.ModuleList()
        for _ in range(options.count):
            hidden = stack(first.width + self.action.width, options)
            last = output_layer(hidden.width, options.quantiles, options)
            self.critics.append(nn.Sequential(*hidden, last))
        self.outputs = [output("q", options.count, acting=False)]
        if options.quantiles > 1:
            shape = (options.count, options.quantiles)
            self.outputs.append(output("q_quantiles", *shape, acting=False))

    def can_run(self, inputs: Inputs) -> bool:
        return self.action.given(inputs)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensors:
        x = x if self.projection is None else self.projection(x)
        x = torch.cat([x, self.action(inputs, x.dtype)], -1)
        quantiles = at_least_float32(torch.stack([critic(x) for critic in self.critics], -2))
        if quantiles.shape[-1] == 1:
            return {"q": quantiles.squeeze(-1)}
        return {"q_quantiles": quantiles, "q": quantiles.mean(-1)}
