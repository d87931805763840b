"""The last few steps, side by side."""

import torch
from torch import Tensor

from rlzoo.torch_tools.tensors import Inputs, Tensors, Typed, cast, join


class Window(Typed):
    """[B, T, features] or [B, features] -> [..., length * features], the oldest step first.

    The first step of an episode stands in for those before it.
    """

    def __init__(self, length: int, features: int) -> None:
        super().__init__()
        self.past, self.features, self.width = length - 1, features, length * features

    def initial_state(self, batch: int) -> Tensors:
        if not self.past:
            return {}
        window = self.like.new_zeros(batch, self.past, self.features)
        return {"window": window, "started": self.like.new_zeros(batch)}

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
