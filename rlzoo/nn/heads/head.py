"""What all heads have in common, and the head for discrete actions."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import Port, output
from rlzoo.nn.layers.dense import Stack, unless_empty
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32


class Head(nn.Module):
    """[..., features] -> the outputs that choose an action, by name.

    `mask` is bool [..., logits], true where legal. `noise` may hold what `noise_shapes` names.
    """

    exploration = 0.0

    def __init__(self, layout: ActionLayout, outputs: list[Port]) -> None:
        super().__init__()
        self.layout, self.outputs = layout, outputs
        self.noise_shapes: dict[str, tuple[int, ...]] = {}

    if TYPE_CHECKING:

        def __call__(
            self, x: Tensor, mask: Tensor | None = None, noise: Inputs | None = None
        ) -> Tensors: ...


class LogitsHead(Head):
    """`head.kind = "stochastic"` on discrete actions: the MLP of `head.hiddens`, then logits."""

    def __init__(
        self, layout: ActionLayout, hidden: Stack, out: nn.Module, temperature: float
    ) -> None:
        super().__init__(layout, [output("logits", layout.logits)])
        self.hidden, self.out, self.temperature = unless_empty(hidden), out, temperature

    def forward(
        self, x: Tensor, mask: Tensor | None = None, noise: Inputs | None = None
    ) -> Tensors:
        logits = at_least_float32(self.out(x if self.hidden is None else self.hidden(x)))
        if self.temperature != 1:
            logits = logits / self.temperature
        return {"logits": self.layout.masked(logits, mask)}
