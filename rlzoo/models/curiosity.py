"""What models of intrinsic reward share. They keep the contract, but choose no action."""

from collections.abc import Mapping

from rlzoo.contract.model import Model
from rlzoo.nn.context import BuildContext
from rlzoo.torch_tools.tensors import Inputs


class Curiosity(Model):
    acts = False

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context.obs_space, context.act_space)
        self.obs_leaves = [leaf for leaf in self.obs_leaves if not leaf.is_mask]

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "curiosity", "target": "target"}

    def following(self, inputs: Inputs) -> Inputs:
        """`next_obs` under the names that an encoder reads."""
        names = {leaf.key("obs"): leaf.key("next_obs") for leaf in self.obs_leaves}
        return {name: inputs[given] for name, given in names.items() if given in inputs}
