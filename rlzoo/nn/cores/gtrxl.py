"""Gated Transformer-XL (Parisotto et al., 2020), as RLlib's GTrXLNet has it."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.nn.cores.core import Core, stacked, unstacked
from rlzoo.nn.layers.by_name import initialise
from rlzoo.torch_tools.tensors import Inputs, Tensors, cleared

# Steps attended at once. Every step has its own copy of a window, and the copies of a whole long
# sequence outgrow the caches and the allocator's pools.
_CHUNK = 64


def _linear(features: int, width: int, init: str) -> nn.Linear:
    layer = nn.Linear(features, width, bias=False)
    initialise(layer.weight, init)
    return layer


class Gate(nn.Module):
    """Merges a sublayer's output `y` into the stream `x` as a GRU would, with `x` as the state."""

    def __init__(self, size: int, bias: float, init: str) -> None:
        super().__init__()
        self.from_output = nn.Linear(size, 3 * size, bias=False)
        self.from_stream = nn.Linear(size, 2 * size, bias=False)
        self.from_kept = _linear(size, size, init)
        self.bias = nn.Parameter(torch.full((size,), bias))
        # They are five square matrices, joined for speed, and start as such.
        for fused in (self.from_output, self.from_stream):
            for square in fused.weight.data.split(size):
                initialise(square, init)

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

    def __init__(self, size: int, heads: int, head_size: int, memory: int, init: str) -> None:
        super().__init__()
        inner = heads * head_size
        self.heads = (heads, head_size)
        self.memory = memory
        self.norm = nn.LayerNorm(size)
        self.query = nn.Linear(size, inner, bias=False)
        self.key_value = nn.Linear(size, 2 * inner, bias=False)
        # RLlib initialises all three as one matrix, which sets Xavier's scale.
        joint = _linear(size, 3 * inner, init).weight.data
        self.query.weight.data, self.key_value.weight.data = (
            joint[:inner].clone(),
            joint[inner:].clone(),
        )
        self.position = _linear(size, inner, init)
        self.out = _linear(inner, size, init)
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
        queries = query.split(_CHUNK, 1)
        chunks = self._windows(entries, [piece.shape[1] for piece in queries])
        if current is not None:
            # A reset leaves zeros in the memory, and the steps that follow attend to those.
            blank = self.key_value(self.norm(history.new_zeros(history.shape[-1])))
            chunks = [
                torch.where(own.unsqueeze(-1), windows, blank)
                for own, windows in zip(current.split(_CHUNK, 1), chunks, strict=True)
            ]
        mixed = [self._attend(*pair, positions) for pair in zip(queries, chunks, strict=True)]
        return functional.relu(self.out(torch.cat(mixed, 1).flatten(-2)))

    def _windows(self, entries: Tensor, lengths: list[int]) -> list[Tensor]:
        """For each chunk of steps, [B, length, memory + 1, keys and values]."""
        if lengths == [1]:
            return [entries.unsqueeze(1)]
        # Split once: the backward of each overlapping slice would fill a whole sequence with zeros.
        seen, *pieces = entries.split([self.memory, *lengths], 1)
        chunks = []
        for piece in pieces:
            seen = torch.cat([seen[:, -self.memory :], piece], 1)
            chunks.append(seen.unfold(1, self.memory + 1, 1).transpose(2, 3))
        return chunks

    def _attend(self, query: Tensor, windows: Tensor, positions: Tensor) -> Tensor:
        keys, values = windows.unflatten(-1, (2, *self.heads)).unbind(3)
        scores = torch.einsum("bthd,btwhd->bthw", query + self.content_bias, keys)
        scores = scores + torch.einsum("bthd,whd->bthw", query + self.position_bias, positions)
        weights = (scores / math.sqrt(self.heads[1])).softmax(-1)
        return torch.einsum("bthw,btwhd->bthd", weights, values)


class GTrXLLayer(nn.Module):
    """Attention, then a feed-forward. A gate takes the place of each residual connection."""

    def __init__(
        self, attention: WindowAttention, size: int, hidden: int, gate_bias: float, init: str
    ) -> None:
        super().__init__()
        self.attention = attention
        self.attention_gate = Gate(size, gate_bias, init)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(size),
            _linear(size, hidden, init),
            nn.ReLU(),
            _linear(hidden, size, init),
            nn.ReLU(),
        )
        self.feedforward_gate = Gate(size, gate_bias, init)

    def forward(self, x: Tensor, history: Tensor, current: Tensor | None) -> Tensor:
        x = self.attention_gate(x, self.attention(history, current))
        return self.feedforward_gate(x, self.feedforward(x))  # type: ignore[no-any-return]


class GTrXLCore(Core):
    """A gated transformer over the last `memory` steps (Parisotto et al., 2020).

    [B, T, features] -> [B, T, size]. The hidden state is `memory`, [B, layers, memory, size]:
    each layer's last inputs, oldest first.

    >>> core = GTrXLCore(16, 64, layers=2, memory=20)
    >>> y, state = core(torch.randn(4, 10, 16), reset=torch.rand(4, 10) < 0.1)
    >>> y.shape, state["memory"].shape
    (torch.Size([4, 10, 64]), torch.Size([4, 2, 20, 64]))
    """

    def __init__(
        self,
        features: int,
        size: int = 64,
        layers: int = 1,
        *,
        heads: int = 2,
        head_size: int = 32,
        memory: int = 50,
        feedforward: int = 32,
        gate_bias: float = 2.0,
        init: str = "xavier_uniform",
    ) -> None:
        super().__init__()
        self.width = size
        self.window = memory
        self.shapes = {"memory": (layers, memory, size)}
        self.embed = _linear(features, size, init) if features != size else None
        self.layers = nn.ModuleList()
        for _ in range(layers):
            attention = WindowAttention(size, heads, head_size, memory, init)
            self.layers.append(GTrXLLayer(attention, size, feedforward, gate_bias, init))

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
