"""The distribution of a policy that gives actions and no density."""

from typing import NoReturn

from torch import Tensor

from rlzoo.contract.action_distribution import ActionDistribution, ByLeaf
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import CHUNK
from rlzoo.errors import RlzooError
from rlzoo.torch_tools.tensors import Inputs


class ImplicitDistribution(ActionDistribution):
    """Any chance lay in the network's noise inputs, so a sample is the action that it gave."""

    def __init__(self, layout: ActionLayout, outputs: Inputs, name: str) -> None:
        if CHUNK in outputs:
            layout.require("continuous", f"{name}, which gives an {CHUNK},")
            if "mean" not in outputs:
                outputs = {"mean": outputs[CHUNK][..., 0, :]}
        super().__init__(layout, outputs)
        self.name = name

    def sample_leaves(self, gumbel: Tensor | None, normal: Tensor | None) -> ByLeaf:
        return self.mode_leaves()

    def log_prob_of_leaves(self, action: ByLeaf, normal: Tensor | None = None) -> NoReturn:
        raise no_density(self.name, "log-probability")

    def entropy(self) -> NoReturn:
        raise no_density(self.name, "entropy")

    def kl(self, other: ActionDistribution) -> NoReturn:
        raise no_density(self.name, "KL divergence")


def no_density(name: str, wanted: str, advice: str = "") -> RlzooError:
    return RlzooError(
        f"{name} has no {wanted}: it gives actions, and no density over them. "
        + (advice or "Train it by a loss on its outputs, or choose a model with a distribution.")
    )
