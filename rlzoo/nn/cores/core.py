"""What all recurrent cores have in common."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from rlzoo.errors import RlzooError
from rlzoo.torch_tools.tensors import Inputs, Tensors, cleared, float_reference


class Core(nn.Module):
    """[B, T, features] -> [B, T, width], or [B, features] -> [B, width] for one step.

    The hidden state is a dict of batch-first tensors that goes in and comes out. It starts from
    zeros, and is zeroed again before each step at which `reset`, bool [B, T] or [B], is true.
    """

    width: int
    #: The shape of each entry of the hidden state, after the batch axis.
    shapes: dict[str, tuple[int, ...]]

    def initial_state(self, batch: int) -> Tensors:
        like = float_reference(self)
        return {name: like.new_zeros(batch, *shape) for name, shape in self.shapes.items()}

    def forward(
        self, x: Tensor, state: Inputs | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensors]:
        """Returns the outputs, and the hidden state after the last step."""
        if reset is not None and reset.dtype != torch.bool:
            raise RlzooError(
                f"reset must be a bool tensor that is true where an episode starts, not "
                f"{reset.dtype}. Pass done.bool(), or masks == 0."
            )
        if state is None:
            state = self.initial_state(len(x))
        if x.dim() == 2:
            return self.step(x, {name: cleared(value, reset) for name, value in state.items()})
        if x.shape[1] == 1:
            return self.step_by_step(x, state, reset)
        return self.sequence(x, state, reset)

    if TYPE_CHECKING:
        __call__ = forward

    def step(self, x: Tensor, state: Inputs) -> tuple[Tensor, Tensors]:
        raise NotImplementedError

    def sequence(self, x: Tensor, state: Inputs, reset: Tensor | None) -> tuple[Tensor, Tensors]:
        raise NotImplementedError

    def step_by_step(
        self, x: Tensor, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        outputs = []
        next_state = dict(state)
        for time, now in enumerate(x.unbind(1)):
            output, next_state = Core.forward(
                self, now, next_state, None if reset is None else reset[:, time]
            )
            outputs.append(output)
        return stacked(outputs), next_state


def stacked(parts: list[Tensor]) -> Tensor:
    """Stack along axis 1; a single part costs no copy."""
    return parts[0].unsqueeze(1) if len(parts) == 1 else torch.stack(parts, 1)


def unstacked(x: Tensor) -> tuple[Tensor, ...]:
    return (x.squeeze(1),) if x.shape[1] == 1 else x.unbind(1)
