"""minGRU (Feng et al., 2024)."""

import torch
from torch import Tensor, nn

from rlzoo.catalog.core_options import MinGRUOptions
from rlzoo.nn.core import Core, stacked, unstacked
from rlzoo.nn.init import initialise
from rlzoo.nn.tensors import Inputs, Tensors, cleared


class MinGRULayer(nn.Module):
    """h = (1 - gate) * h + gate * candidate, where neither depends on h."""

    def __init__(self, features: int, inner: int, options: MinGRUOptions) -> None:
        super().__init__()
        self.candidate_and_gate = nn.Linear(features, 2 * inner, bias=False)
        self.out = nn.Linear(inner, options.size, bias=False) if inner != options.size else None
        for weight in self.parameters():
            initialise(weight, options.init)

    def forward(self, x: Tensor, h: Tensor, reset: Tensor | None) -> tuple[Tensor, Tensor]:
        raw, logit = self.candidate_and_gate(x).chunk(2, -1)
        gate = logit.sigmoid()
        new = gate * torch.where(raw >= 0, raw + 0.5, raw.sigmoid())
        if x.dim() == 2:
            output = h = (1 - gate) * h + new
        else:
            h = cleared(h, None if reset is None else reset[:, 0])
            output = _scan(cleared(1 - gate, reset), new, h)
            h = output[:, -1]
        return output if self.out is None else self.out(output), h


class MinGRUCore(Core):
    """The state `h` is [B, layers, size * expansion]."""

    def __init__(self, features: int, options: MinGRUOptions) -> None:
        super().__init__()
        inner = max(1, int(options.size * options.expansion))
        self.width = options.size
        self.shapes = {"h": (options.layers, inner)}
        self.layers = nn.ModuleList(
            MinGRULayer(options.size if layer else features, inner, options)
            for layer in range(options.layers)
        )

    def step(self, x: Tensor, state: Inputs) -> tuple[Tensor, Tensors]:
        return self.sequence(x, state, None)

    def sequence(self, x: Tensor, state: Inputs, reset: Tensor | None) -> tuple[Tensor, Tensors]:
        after = []
        for layer, before in zip(self.layers, unstacked(state["h"]), strict=True):
            x, h = layer(x, before, reset)
            after.append(h)
        return x, {"h": stacked(after)}


def _scan(keep: Tensor, new: Tensor, start: Tensor) -> Tensor:
    """h[t] = keep[t] * h[t - 1] + new[t] along axis 1, in log2(T) rounds.

    The paper's scan works on logarithms, which cannot take a reset (keep = 0) or a zero state.
    This one merges neighbouring steps, solves that half as long problem, and fills in the rest.
    """
    time = new.shape[1]
    if time == 1:
        return keep * start.unsqueeze(1) + new
    pairs = time // 2
    keep_a, keep_b = keep[:, : 2 * pairs].unflatten(1, (pairs, 2)).unbind(2)
    new_a, new_b = new[:, : 2 * pairs].unflatten(1, (pairs, 2)).unbind(2)
    second = _scan(keep_a * keep_b, keep_b * new_a + new_b, start)
    first = keep_a * torch.cat([start.unsqueeze(1), second[:, :-1]], 1) + new_a
    h = torch.stack([first, second], 2).flatten(1, 2)
    return torch.cat([h, keep[:, -1:] * h[:, -1:] + new[:, -1:]], 1) if time % 2 else h
