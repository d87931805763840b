"""Gated Transformer-XL (Parisotto et al., 2020), as RLlib's GTrXLNet has it."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.catalog.options.cores import GTrXLOptions
from rlzoo.nn.context import BuildContext
from rlzoo.nn.cores.core import Core, stacked, unstacked
from rlzoo.nn.layers.init import initialise
from rlzoo.torch_tools.tensors import Inputs, Tensors, cleared

# Steps attended at once. Every step has its own copy of a window, and the copies of a whole long
# sequence outgrow the caches and the allocator's pools.
STRETCH = 64


def _linear(features: int, width: int, options: GTrXLOptions) -> nn.Linear:
    layer = nn.Linear(features, width, bias=False)
    initialise(layer.weight, options.init)
    return layer


class Gate(nn.Module):
    """Merges a sublayer's output `y` into the stream `x` as a GRU would, with `x` as the state."""

    def __init__(self, options: GTrXLOptions) -> None:
        super().__init__()
        size = options.size
        self.from_output = nn.Linear(size, 3 * size, bias=False)
        self.from_stream = nn.Linear(size, 2 * size, bias=False)
        self.from_kept = _linear(size, size, options)
        self.bias = nn.Parameter(torch.full((size,), options.gate_bias))
        # They are five square matrices, joined for speed, and start as such.
        for fused in (self.from_output, self.from_stream):
            for square in fused.weight.data.split(size):
                initialise(square, options.init)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        y_keep, y_update, y_new = self.from_output(y).chunk(3, -1)
        x_keep, x_update = self.from_stream(x).chunk(2, -1)
        update = (y_update + x_update - self.bias).sigmoid()
        new = (y_new + self.from_kept(x * (y_keep + x_keep).sigmoid())).tanh()
        return x + update * (new - x)  # type: ignore[no-any-return]


class WindowAttention(nn.Module):
    """Each step attends to itself and the `memory` steps before, by relative position.

    [B, memory + T, size] -> [B, T, size]
    """

    sinusoids: Tensor

    def __init__(self, options: GTrXLOptions) -> None:
        super().__init__()
        size, inner = options.size, options.heads * options.head_size
        self.heads = (options.heads, options.head_size)
        self.memory = options.memory
        self.norm = nn.LayerNorm(size)
        self.query = nn.Linear(size, inner, bias=False)
        self.key_value = nn.Linear(size, 2 * inner, bias=False)
        # The reference draws all three as one matrix, which sets Xavier's scale.
        joint = _linear(size, 3 * inner, options).weight.data
        self.query.weight.data, self.key_value.weight.data = (
            joint[:inner].clone(),
            joint[inner:].clone(),
        )
        self.position = _linear(size, inner, options)
        self.out = _linear(inner, size, options)
        self.content_bias = nn.Parameter(torch.zeros(self.heads))
        self.position_bias = nn.Parameter(torch.zeros(self.heads))
        initialise(self.content_bias, "xavier_uniform")
        initialise(self.position_bias, "xavier_uniform")
        self.register_buffer("sinusoids", _sinusoids(self.memory + 1, size), persistent=False)

    def forward(self, history: Tensor, current: Tensor | None) -> Tensor:
        """`current` is bool [B, T, memory + 1]: which entries of each window are this episode's."""
        normed = self.norm(history)
        query = self.query(normed[:, self.memory :]).unflatten(-1, self.heads)
        entries = self.key_value(normed)
        positions = self.position(self.sinusoids).unflatten(-1, self.heads)
        queries = query.split(STRETCH, 1)
        stretches = self._windows(entries, [piece.shape[1] for piece in queries])
        if current is not None:
            # A reset leaves zeros in the memory, and the steps that follow attend to those.
            blank = self.key_value(self.norm(history.new_zeros(history.shape[-1])))
            stretches = [
                torch.where(own.unsqueeze(-1), windows, blank)
                for own, windows in zip(current.split(STRETCH, 1), stretches, strict=True)
            ]
        mixed = [self._attend(*pair, positions) for pair in zip(queries, stretches, strict=True)]
        return functional.relu(self.out(torch.cat(mixed, 1).flatten(-2)))

    def _windows(self, entries: Tensor, lengths: list[int]) -> list[Tensor]:
        """For each stretch of steps, [B, length, memory + 1, keys and values]."""
        if lengths == [1]:
            return [entries.unsqueeze(1)]
        # Split once: the backward of each overlapping slice would fill a whole sequence with zeros.
        seen, *pieces = entries.split([self.memory, *lengths], 1)
        stretches = []
        for piece in pieces:
            seen = torch.cat([seen[:, -self.memory :], piece], 1)
            stretches.append(seen.unfold(1, self.memory + 1, 1).transpose(2, 3))
        return stretches

    def _attend(self, query: Tensor, windows: Tensor, positions: Tensor) -> Tensor:
        keys, values = windows.unflatten(-1, (2, *self.heads)).unbind(3)
        scores = torch.einsum("bthd,btwhd->bthw", query + self.content_bias, keys)
        scores = scores + torch.einsum("bthd,whd->bthw", query + self.position_bias, positions)
        weights = (scores / math.sqrt(self.heads[1])).softmax(-1)
        return torch.einsum("bthw,btwhd->bthd", weights, values)


class GTrXLLayer(nn.Module):
    def __init__(self, options: GTrXLOptions) -> None:
        super().__init__()
        size, hidden = options.size, options.feedforward
        self.attention = WindowAttention(options)
        self.attention_gate = Gate(options)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(size),
            _linear(size, hidden, options),
            nn.ReLU(),
            _linear(hidden, size, options),
            nn.ReLU(),
        )
        self.feedforward_gate = Gate(options)

    def forward(self, x: Tensor, history: Tensor, current: Tensor | None) -> Tensor:
        x = self.attention_gate(x, self.attention(history, current))
        return self.feedforward_gate(x, self.feedforward(x))  # type: ignore[no-any-return]


class GTrXLCore(Core):
    """The state `memory` is [B, layers, memory, size]: each layer's last inputs, oldest first."""

    def __init__(self, features: int, options: GTrXLOptions, context: BuildContext) -> None:
        super().__init__()
        self.width = options.size
        self.window = options.memory
        self.shapes = {"memory": (options.layers, options.memory, options.size)}
        self.embed = _linear(features, options.size, options) if features != options.size else None
        self.layers = nn.ModuleList(GTrXLLayer(options) for _ in range(options.layers))

    def step(self, x: Tensor, state: Inputs) -> tuple[Tensor, Tensors]:
        x, after = self.sequence(x.unsqueeze(1), state, None)
        return x.squeeze(1), after

    def sequence(self, x: Tensor, state: Inputs, reset: Tensor | None) -> tuple[Tensor, Tensors]:
        x = x if self.embed is None else self.embed(x)
        current = None
        if reset is not None:
            episode = functional.pad(reset.long().cumsum(1), (self.window, 0))
            current = episode.unfold(1, self.window + 1, 1) == episode[:, self.window :, None]
        stale = None if current is None else ~current[:, -1, 1:]
        after = []
        for layer, memory in zip(self.layers, unstacked(state["memory"]), strict=True):
            history = torch.cat([memory, x], 1)
            after.append(cleared(history[:, -self.window :], stale))
            x = layer(x, history, current)
        return x, {"memory": stacked(after)}


def _sinusoids(length: int, size: int) -> Tensor:
    """Sines then cosines of the distances length - 1, ..., 0."""
    table = torch.empty(length, size)
    if not table.is_meta:
        angles = np.outer(np.arange(length)[::-1], 10_000 ** -(np.arange(0, size, 2) / size))
        table.copy_(torch.from_numpy(np.hstack([np.sin(angles), np.cos(angles)])[:, :size]))
    return table
