"""What all heads have in common."""

from torch import Tensor, nn

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import Port
from rlzoo.torch_tools.tensors import Inputs, Tensors


class Head(nn.Module):
    """[..., features] -> the outputs that choose an action. `mask` is bool [..., logits]."""

    layout: ActionLayout
    outputs: list[Port]
    exploration = 0.0

    def forward(self, x: Tensor, mask: Tensor | None, inputs: Inputs) -> Tensors:
        raise NotImplementedError

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        return {}
