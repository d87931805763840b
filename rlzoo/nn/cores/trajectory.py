"""The recent steps of an episode, as a return-conditioned policy reads them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlzoo.torch_tools.tensors import Inputs, Tensors, cleared


class Trajectory(NamedTuple):
    """[N, steps, ...] each."""

    returns: Tensor
    features: Tensor
    actions: Tensor
    #: The place of each step in its episode. What lies before the episode has a negative one.
    steps: Tensor


class Window(nn.Module):
    """For each of [B, T] steps, the `length` steps that end in it: a Trajectory of B * T rows.

    Its state is the last window, in which each step has the action that came before it, with the
    count of the episode's steps and the sum of its rewards.
    """

    #: The state entries that would stop growing in half precision.
    SUMS = ("step", "earned")

    def __init__(self, length: int, features: int, actions: int) -> None:
        super().__init__()
        self.length = length
        self.widths = {"returns": 1, "features": features, "actions": actions}

    def extra_repr(self) -> str:
        return f"{self.length} steps"

    def initial_state(self, batch: int, like: Tensor) -> Tensors:
        wide = torch.promote_types(like.dtype, torch.float32)
        rows = {n: like.new_zeros(batch, self.length, width) for n, width in self.widths.items()}
        return rows | {name: like.new_zeros(batch, dtype=wide) for name in self.SUMS}

    def forward(
        self, given: Inputs, state: Inputs, reset: Tensor | None, scale: float
    ) -> tuple[Trajectory, Tensors]:
        """`given` has `target`, `reward`, `features`, the `previous` action and the `action`."""
        step, earned = counted(given["reward"], state["step"], state["earned"], reset)
        features = given["features"]
        returns = ((given["target"] - earned) / scale).to(features.dtype).unsqueeze(-1)
        previous = cleared(given["previous"], step < 1)
        steps = step.long().unsqueeze(-1) + torch.arange(1 - self.length, 1, device=step.device)
        windows = {
            name: cleared(self._windows(state[name], rows), steps < 0)
            for name, rows in zip(self.widths, (returns, features, previous), strict=True)
        }
        after = {name: x[:, -1] for name, x in windows.items()}
        after |= {"step": step[:, -1] + 1, "earned": earned[:, -1]}
        windows["actions"] = torch.cat(
            [windows["actions"][:, :, 1:], given["action"][:, :, None]], 2
        )
        return Trajectory(*(x.flatten(0, 1) for x in (*windows.values(), steps))), after

    def _windows(self, last: Tensor, rows: Tensor) -> Tensor:
        """[B, length, width], [B, T, width] -> [B, T, length, width]"""
        history = torch.cat([last[:, 1:], rows], 1)
        if rows.shape[1] == 1:
            return history.unsqueeze(1)
        return history.unfold(1, self.length, 1).transpose(2, 3)


def counted(
    reward: Tensor, step: Tensor, earned: Tensor, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    """[B, T] each: the place of each step in its episode, and the rewards that came up to it."""
    steps, sums = [], []
    for now in range(reward.shape[1]):
        step = cleared(step + 1 if now else step, None if reset is None else reset[:, now])
        # The reward that comes with a first observation belongs to the episode before.
        earned = cleared(earned + reward[:, now].to(earned.dtype), step < 1)
        steps.append(step)
        sums.append(earned)
    return torch.stack(steps, 1), torch.stack(sums, 1)
