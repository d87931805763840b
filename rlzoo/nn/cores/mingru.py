"""minGRU (Feng et al., 2024)."""

import math

import torch
from torch import Tensor, nn

from rlzoo.nn.cores.core import Core, stacked, unstacked
from rlzoo.nn.layers.by_name import initialise
from rlzoo.torch_tools.tensors import Inputs, Tensors, cleared


class MinGRULayer(nn.Module):
    """h = (1 - gate) * h + gate * candidate, where neither depends on h."""

    def __init__(self, features: int, inner: int, size: int, span: int | None, init: str) -> None:
        super().__init__()
        self.candidate_and_gate = nn.Linear(features, 2 * inner, bias=span is not None)
        self.out = nn.Linear(inner, size, bias=False) if inner != size else None
        for weight in self.parameters():
            if weight.dim() == 2:
                initialise(weight, init)
        if span is not None:
            # A unit remembers for about 1 / gate steps, so the gates start at many time scales.
            spans = torch.logspace(1, math.log2(span), inner, base=2)
            self.candidate_and_gate.bias.data[inner:] = -(spans - 1).log()

    def forward(self, x: Tensor, h: Tensor, reset: Tensor | None) -> tuple[Tensor, Tensor]:
        raw, logit = self.candidate_and_gate(x).chunk(2, -1)
        gate = logit.sigmoid()
        new = gate * torch.where(raw >= 0, raw + 0.5, raw.sigmoid())
        if x.dim() == 2:
            output = h = (1 - gate) * h + new
        else:
            output = _scan(1 - gate, new, h, reset)
            h = output[:, -1]
        return output if self.out is None else self.out(output), h


class MinGRUCore(Core):
    """A GRU whose gates ignore the hidden state, so it runs in parallel (Feng et al., 2024).

    [B, T, features] -> [B, T, size]. The hidden state is `h`, [B, layers, size * expansion].

    It has no biases, so an input of zeros halves the hidden state whatever the weights are. `span`
    adds them, set so that the units start by remembering from 2 to `span` steps.

    >>> core = MinGRUCore(16, 64)
    >>> y, state = core(torch.randn(4, 100, 16), reset=torch.rand(4, 100) < 0.1)
    >>> y.shape
    torch.Size([4, 100, 64])
    """

    def __init__(
        self,
        features: int,
        size: int = 256,
        layers: int = 1,
        *,
        expansion: float = 1.0,
        span: int | None = None,
        init: str = "default",
    ) -> None:
        super().__init__()
        inner = max(1, int(size * expansion))
        self.width = size
        self.shapes = {"h": (layers, inner)}
        self.layers = nn.ModuleList(
            MinGRULayer(size if layer else features, inner, size, span, init)
            for layer in range(layers)
        )

    def step(self, x: Tensor, state: Inputs) -> tuple[Tensor, Tensors]:
        return self.sequence(x, state, None)

    def sequence(self, x: Tensor, state: Inputs, reset: Tensor | None) -> tuple[Tensor, Tensors]:
        after = []
        for layer, before in zip(self.layers, unstacked(state["h"]), strict=True):
            x, h = layer(x, before, reset)
            after.append(h)
        return x, {"h": stacked(after)}


def _scan(keep: Tensor, new: Tensor, start: Tensor, reset: Tensor | None) -> Tensor:
    """h[t] = keep[t] * h[t - 1] + new[t] along axis 1, in log2(T) rounds; `reset` clears h[t - 1].

    The paper's scan works on logarithms, which cannot take a reset or a zero state. This one
    merges neighbouring steps, solves that half as long problem, and fills in the rest. Resets
    mask rather than multiply by 0, which would let a NaN through.
    """
    time = new.shape[1]
    if time == 1:
        return keep * cleared(start.unsqueeze(1), reset) + new
    (keep_a, keep_b), (new_a, new_b) = _pairs(keep), _pairs(new)
    reset_a = reset_b = either = None
    if reset is not None:
        reset_a, reset_b = _pairs(reset)
        either = reset_a | reset_b
    merged = cleared(keep_a, reset_b) * keep_b, keep_b * cleared(new_a, reset_b) + new_b
    second = _scan(*merged, start, either)
    first = keep_a * cleared(torch.cat([start.unsqueeze(1), second[:, :-1]], 1), reset_a) + new_a
    h = torch.stack([first, second], 2).flatten(1, 2)
    if time % 2 == 0:
        return h
    last = _scan(keep[:, -1:], new[:, -1:], h[:, -1], None if reset is None else reset[:, -1:])
    return torch.cat([h, last], 1)


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    """The even steps and the odd ones, without a last step that has no partner."""
    pairs = x.shape[1] // 2
    return torch.unflatten(x[:, : 2 * pairs], 1, (pairs, 2)).unbind(2)
