"""Random network distillation."""

from torch import Tensor, nn

from rlzoo.catalog.options.families import RNDOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.contract.ports import Port, output
from rlzoo.contract.validation import require_dict
from rlzoo.models.curiosity import Curiosity
from rlzoo.nn.context import BuildContext, build_part
from rlzoo.nn.layers.dense import mlp
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32


class RND(Curiosity):
    """Rewards the error in predicting a frozen random network (Burda et al., 2019).

    It reads `next_obs`, the state that the action led to; without it, `obs`.
    """

    reads = ("next_obs",)
    optional_reads = ("obs", "next_obs")

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context)
        size = settings.group("", RNDOptions).feature_size

        def network(name: str) -> nn.Module:
            encoder = build_part(settings.groups["encoder"], context)
            return nn.Sequential(
                encoder, mlp(encoder.width, size, settings.group(name, OutputOptions))
            )

        self.predictor = network("predictor")
        self.target = network("target").requires_grad_(False)

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        seen = self._seen(inputs)
        errors = at_least_float32(self.predictor(seen) - self.target(seen)).square()
        return {"intrinsic_reward": 0.5 * errors.sum(-1), "loss": errors.mean(-1)}, {}

    def declare_outputs(self) -> list[Port]:
        return [output("intrinsic_reward"), output("loss", acting=False)]

    def update_statistics(self, inputs: Inputs) -> None:
        super().update_statistics(self._seen(require_dict(inputs)))

    def _seen(self, inputs: Inputs) -> Inputs:
        return self.following(inputs) or inputs
