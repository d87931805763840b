"""A head whose actions follow a Beta distribution over their bounds."""

from torch import Tensor
from torch.nn import functional

from rlzoo.catalog.options.heads import BetaOptions
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import output
from rlzoo.nn.context import BuildContext
from rlzoo.nn.heads.head import Head
from rlzoo.nn.layers.dense import mlp
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, join


class BetaHead(Head):
    """`mean` and `log_std` are the distribution's own, in the action's units (Chou et al., 2017).

    The last layer gives all the alphas, then all the betas, each before softplus + 1.
    """

    def __init__(self, features: int, options: BetaOptions, context: BuildContext) -> None:
        super().__init__()
        self.layout = ActionLayout(context.act_space, "beta")
        self.layout.require("bounded", context.name)
        self.outputs = [output(name, self.layout.means) for name in ("mean", "log_std")]
        self.layers = mlp(features, 2 * self.layout.means, options)

    def forward(self, x: Tensor, mask: Tensor | None, inputs: Inputs) -> Tensors:
        alpha, beta = (functional.softplus(at_least_float32(self.layers(x))) + 1).chunk(2, -1)
        total, boxes = alpha + beta, self.layout.boxes
        centre = join([box.centre.on(total) for box in boxes])
        radius = join([box.radius.on(total) for box in boxes])
        std = 2 * radius * (alpha * beta / (total + 1)).sqrt() / total
        return {"mean": centre + radius * (alpha - beta) / total, "log_std": std.log()}
