"""What all cores (memories) have in common."""

import torch
from torch import Tensor, nn

from rlzoo.torch_tools.tensors import Inputs, Tensors, cleared


class Core(nn.Module):
    """[B, features] -> [B, width] for one step, or [B, T, features] -> [B, T, width].

    `shapes` gives each state entry's shape after the batch axis. Episodes start from zeros.
    """

    width: int
    shapes: dict[str, tuple[int, ...]]

    def forward(self, x: Tensor, state: Inputs, reset: Tensor | None) -> tuple[Tensor, Tensors]:
        if x.dim() == 2:
            return self.step(x, {name: cleared(value, reset) for name, value in state.items()})
        if x.shape[1] == 1:
            return self.step_by_step(x, state, reset)
        return self.sequence(x, state, reset)

    def step(self, x: Tensor, state: Inputs) -> tuple[Tensor, Tensors]:
        raise NotImplementedError

    def sequence(self, x: Tensor, state: Inputs, reset: Tensor | None) -> tuple[Tensor, Tensors]:
        raise NotImplementedError

    def step_by_step(
        self, x: Tensor, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        outputs = []
        after = dict(state)
        for time, now in enumerate(x.unbind(1)):
            output, after = Core.forward(
                self, now, after, None if reset is None else reset[:, time]
            )
            outputs.append(output)
        return stacked(outputs), after


def stacked(parts: list[Tensor]) -> Tensor:
    """Stack along axis 1; a single part costs no copy."""
    return parts[0].unsqueeze(1) if len(parts) == 1 else torch.stack(parts, 1)


def unstacked(x: Tensor) -> tuple[Tensor, ...]:
    return (x.squeeze(1),) if x.shape[1] == 1 else x.unbind(1)
