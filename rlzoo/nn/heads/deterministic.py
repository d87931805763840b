"""A head that gives one action, as TD3's and DDPG's actors do."""

from torch import Tensor

from rlzoo.catalog.options.heads import (
    DeterministicOptions,
)
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import output
from rlzoo.nn.context import BuildContext
from rlzoo.nn.heads.head import Head
from rlzoo.nn.layers.dense import mlp
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32


class DeterministicHead(Head):
    """`mean` is the action in -1..1 units (Fujimoto et al., 2018)."""

    def __init__(self, features: int, options: DeterministicOptions, context: BuildContext) -> None:
        super().__init__()
        self.layout = ActionLayout(context.act_space, "rescaled")
        self.layout.require("bounded", context.name)
        self.exploration = options.noise
        self.outputs = [output("mean", self.layout.means)]
        self.layers = mlp(features, self.layout.means, options)

    def forward(self, x: Tensor, mask: Tensor | None, inputs: Inputs) -> Tensors:
        return {"mean": at_least_float32(self.layers(x)).tanh()}
