"""A head that gives one action, as TD3's and DDPG's actors do."""

from torch import Tensor

from rlzoo.catalog.options.heads import (
    DeterministicOptions,
)
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import output
from rlzoo.nn.context import BuildContext
from rlzoo.nn.heads.head import Head
from rlzoo.nn.layers.activations import optional_activation
from rlzoo.nn.layers.dense import mlp
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32


class DeterministicHead(Head):
    """`mean` is the action in -1..1 units (Fujimoto et al., 2018), or in its own."""

    def __init__(self, features: int, options: DeterministicOptions, context: BuildContext) -> None:
        super().__init__()
        self.layout = ActionLayout(context.act_space, "rescaled" if options.rescale else "action")
        self.layout.require("bounded" if options.rescale else "continuous", context.name)
        self.exploration = options.noise
        self.outputs = [output("mean", self.layout.means)]
        self.layers = mlp(features, self.layout.means, options)
        self.scale = options.mean_scale
        # The usual tanh needs no layer.
        self.tanh = options.mean_activation == "tanh"
        self.activation = None if self.tanh else optional_activation(options.mean_activation)

    def forward(self, x: Tensor, mask: Tensor | None, inputs: Inputs) -> Tensors:
        mean = at_least_float32(self.layers(x))
        if self.tanh:
            mean = mean.tanh()
        elif self.activation is not None:
            mean = self.activation(mean)
        return {"mean": mean if self.scale == 1 else mean * self.scale}
