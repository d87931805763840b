"""Cores whose hidden state is a window of the last few steps."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlzoo.torch_tools.tensors import Inputs, Tensors, cast, cleared, join

_ONE_MORE = (0, 0, 0, 1)


class ObservationWindow(nn.Module):
    """[B, T, features] or [B, features] -> [..., length * features], the oldest step first.

    The first step of an episode stands in for those before it.
    """

    def __init__(self, length: int, features: int) -> None:
        super().__init__()
        self.past, self.width = length - 1, length * features
        #: The shape of each entry of the hidden state, after the batch axis.
        self.shapes = {"window": (self.past, features), "started": ()} if self.past else {}

    def forward(self, x: Tensor, state: Inputs, reset: Tensor | None) -> tuple[Tensor, Tensors]:
        if not self.past:
            return x, {}
        steps = x if x.dim() == 3 else x.unsqueeze(1)
        first = (state["started"] < 0.5).unsqueeze(1)
        if steps.shape[1] > 1:
            first = torch.cat([first, first.new_zeros(steps.shape[0], steps.shape[1] - 1)], 1)
        if reset is not None:
            first = first | reset.reshape(first.shape)
        # Each lag is the one before it a step later, unless an episode starts there.
        lags, window = [steps], cast(state["window"], x.dtype)
        for place in reversed(range(self.past)):
            earlier = window[:, place : place + 1]
            if steps.shape[1] > 1:
                earlier = torch.cat([earlier, lags[0][:, :-1]], 1)
            lags.insert(0, torch.where(first.unsqueeze(-1), steps, earlier))
        window = torch.stack([lag[:, -1] for lag in lags[1:]], 1)
        after = {"window": window, "started": torch.ones_like(state["started"])}
        return join(lags).reshape(*x.shape[:-1], self.width), after


class TemporalEnsemble(nn.Module):
    """The mean of all predictions for this step, the i-th oldest weighted by exp(-decay * i).

    [B, T, horizon, entries] or [B, horizon, entries] -> [..., 1, entries] (Zhao et al., 2023)

    The hidden state has the mean so far for each coming step, and the share that this will keep
    against the next prediction. Both start at zero.
    """

    def __init__(self, horizon: int, entries: int, decay: float) -> None:
        super().__init__()
        self.ratio = math.exp(-decay)
        #: The shape of each entry of the hidden state, after the batch axis.
        self.shapes = {"planned": (horizon - 1, entries), "planned_share": (horizon - 1, 1)}

    def forward(
        self, chunks: Tensor, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        steps = chunks if chunks.dim() == 4 else chunks.unsqueeze(1)
        resets = None if reset is None else reset.reshape(steps.shape[:2])
        after, actions = {name: cast(state[name], chunks.dtype) for name in self.shapes}, []
        for now in range(steps.shape[1]):
            # The last step of the horizon has no earlier prediction.
            planned, share = (
                nn.functional.pad(cleared(x, None if resets is None else resets[:, now]), _ONE_MORE)
                for x in after.values()
            )
            planned = share * planned + (1 - share) * steps[:, now]
            share = 1 / (1 + (1 - share) * self.ratio)
            actions.append(planned[:, :1])
            after = {"planned": planned[:, 1:], "planned_share": share[:, 1:]}
        return torch.stack(actions, 1) if chunks.dim() == 4 else actions[0], after


class Trajectory(NamedTuple):
    """[N, steps, ...] each."""

    returns: Tensor
    features: Tensor
    actions: Tensor
    #: The place of each step in its episode. What lies before the episode has a negative one.
    steps: Tensor


class TrajectoryWindow(nn.Module):
    """For each of [B, T] steps, the `length` steps that end in it: B * T Trajectories in a batch.

    The hidden state holds the last window, where each step has the action that came before it. It
    also holds the number of steps in the episode so far, and the sum of their rewards.
    """

    #: The hidden-state entries that would stop growing in half precision.
    SUMS = ("step", "earned")

    def __init__(self, length: int, features: int, actions: int) -> None:
        super().__init__()
        self.length = length
        self.widths = {"returns": 1, "features": features, "actions": actions}
        #: The shape of each entry of the hidden state, after the batch axis.
        self.shapes: dict[str, tuple[int, ...]] = {n: (length, w) for n, w in self.widths.items()}
        self.shapes |= dict.fromkeys(self.SUMS, ())

    def extra_repr(self) -> str:
        return f"{self.length} steps"

    def forward(
        self, given: Inputs, state: Inputs, reset: Tensor | None, scale: float
    ) -> tuple[Trajectory, Tensors]:
        """`given` has `target`, `reward`, `features`, the `previous` action and the `action`."""
        step, earned = steps_and_rewards(given["reward"], state["step"], state["earned"], reset)
        features = given["features"]
        returns = ((given["target"] - earned) / scale).to(features.dtype).unsqueeze(-1)
        previous = cleared(given["previous"], step < 1)
        steps = step.long().unsqueeze(-1) + torch.arange(1 - self.length, 1, device=step.device)
        windows = {
            name: cleared(self._windows(state[name], new), steps < 0)
            for name, new in zip(self.widths, (returns, features, previous), strict=True)
        }
        after = {name: x[:, -1] for name, x in windows.items()}
        after |= {"step": step[:, -1] + 1, "earned": earned[:, -1]}
        windows["actions"] = torch.cat(
            [windows["actions"][:, :, 1:], given["action"][:, :, None]], 2
        )
        return Trajectory(*(x.flatten(0, 1) for x in (*windows.values(), steps))), after

    def _windows(self, last: Tensor, new: Tensor) -> Tensor:
        """[B, length, width], [B, T, width] -> [B, T, length, width]"""
        history = torch.cat([last[:, 1:], new], 1)
        if new.shape[1] == 1:
            return history.unsqueeze(1)
        return history.unfold(1, self.length, 1).transpose(2, 3)


def steps_and_rewards(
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
