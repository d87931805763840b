"""Laying a batch with resets out for a fused recurrent kernel, which knows nothing of resets.

A cell can be steered through two extra inputs that saturate its gates. One step with the first
set clears the state exactly; steps with the second set hold it. So each reset becomes one
inserted step, rows that end early hold their state, and one call of the kernel runs everything.
"""

import torch
from torch import Tensor

#: A gate with this much added is exactly 0 or 1, also in float16.
SATURATED = 1e4


class Timeline:
    """Where the steps of [B, T] lie among the kernel's time-major [length, B] steps.

    Resets at the first step are left to the caller, who can clear the initial state.
    `most_inserted` is the largest number of later resets in one row.
    """

    def __init__(self, reset: Tensor, most_inserted: int) -> None:
        batch, time = reset.shape
        inserted = reset.clone()
        inserted[:, 0].fill_(False)
        slots = torch.arange(time, device=reset.device) + inserted.cumsum(1)
        self.length = time + most_inserted
        self.batch = batch
        self.index = (slots * batch + torch.arange(batch, device=reset.device)[:, None]).flatten()
        hold = torch.arange(self.length, device=reset.device)[:, None] > slots[:, -1]
        clear = (~hold).flatten().index_fill(0, self.index, False)
        self.controls = torch.stack([clear, hold.flatten()], -1)

    def spread(self, x: Tensor) -> Tensor:
        """[B, T, features] -> [length, B, features + 2], zero but for the controls elsewhere."""
        steps = x.new_zeros(self.length * self.batch, x.shape[-1])
        steps = steps.index_copy(0, self.index, x.flatten(0, 1))
        return torch.cat([steps, self.controls.to(x.dtype)], -1).view(self.length, self.batch, -1)

    def gather(self, y: Tensor) -> Tensor:
        """[length, B, width] -> [B, T, width]"""
        return y.flatten(0, 1).index_select(0, self.index).view(self.batch, -1, y.shape[-1])
