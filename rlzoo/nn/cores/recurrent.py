"""LSTM and GRU: a cell for single steps and the fused kernel for sequences, on the same weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rlzoo.nn.cores.core import Core, stacked, unstacked
from rlzoo.nn.layers.by_name import initialise
from rlzoo.torch_tools.private import under_vmap
from rlzoo.torch_tools.tensors import Inputs, Tensors, cleared

# Past about this, the CPU kernel's workspace is too large for malloc to keep, and each call pays
# a quarter of its time in page faults.
_STATES_PER_CALL = 300_000
# A gate with this much added is exactly 0 or 1, also in float16.
SATURATED = 1e4
_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class RecurrentCore(Core):
    """Stacked cells. Each entry of the hidden state is [B, layers, size]."""

    cell: type[nn.LSTMCell] | type[nn.GRUCell]
    names: tuple[str, ...]

    def __init__(
        self,
        features: int,
        size: int = 256,
        layers: int = 1,
        *,
        bias: bool = True,
        init: str = "default",
        recurrent_init: str | None = None,
        bias_init: str = "default",
    ) -> None:
        super().__init__()
        self.width = size
        self.shapes = dict.fromkeys(self.names, (layers, size))
        # Cells rather than nn.LSTM, which torch.compile refuses even to look at.
        self.cells = nn.ModuleList()
        for layer in range(layers):
            cell = self.cell(size if layer else features, size, bias)
            initialise(cell.weight_ih, init)
            initialise(cell.weight_hh, recurrent_init or init)
            if bias:
                initialise(cell.bias_ih, bias_init)
                initialise(cell.bias_hh, bias_init)
            self.cells.append(cell)

    def step(self, x: Tensor, state: Inputs) -> tuple[Tensor, Tensors]:
        after = []
        by_layer = zip(*[unstacked(state[name]) for name in self.names], strict=True)
        for cell, before in zip(self.cells, by_layer, strict=True):
            if under_vmap():
                after.append(self.plain_step(cell, x, *before))
            else:
                after.append(cell(x, before) if len(before) > 1 else (cell(x, before[0]),))
            x = after[-1][0]
        return x, self._state(after)

    def sequence(self, x: Tensor, state: Inputs, reset: Tensor | None) -> tuple[Tensor, Tensors]:
        # Laying out episodes reads `reset` on the host, which these cannot do.
        if torch.compiler.is_compiling() or x.is_meta or under_vmap():
            return self.step_by_step(x, state, reset)
        first = None if reset is None else reset[:, 0]
        by_layer = zip(*[unstacked(cleared(state[n], first)) for n in self.names], strict=True)
        timeline = None
        if reset is not None:
            # The one wait for the device: the kernel's number of steps must be known on the host.
            most = reset[:, 1:].sum(1).max()
            inserted = int(torch.where(self._stays_finite(x, state), most, -most))
            if inserted < 0:
                return self.step_by_step(x, state, reset)
            timeline = Timeline(reset, inserted) if inserted else None
        after = []
        for cell, before in zip(self.cells, by_layer, strict=True):
            weights: list[Tensor] = [
                getattr(cell, name) for name in _WEIGHTS[: 4 if cell.bias else 2]
            ]
            if timeline is None:
                y, last = self._fused(x.transpose(0, 1), before, weights)
                x = y.transpose(0, 1).contiguous()
            else:
                weights[0] = torch.cat([weights[0], self.control_weights(cell)], 1)
                y, last = self._fused(timeline.spread(x), before, weights)
                x = timeline.gather(y)
            after.append((x[:, -1], *last[1:]))
        return x, self._state(after)

    @torch.no_grad()
    def _stays_finite(self, x: Tensor, state: Inputs) -> Tensor:
        """Whether no gate's sum can overflow: a closed gate multiplies by 0, and a NaN stays."""
        largest = torch.stack([value.abs().amax() for value in (x, *state.values())]).amax()
        gains = [weight.abs().sum(-1).amax() for weight in self.parameters() if weight.dim() == 2]
        return ((1 + largest) * torch.stack(gains).sum()).isfinite()

    def control_weights(self, cell: Any) -> Tensor:
        """[gates * size, 2]: the input weights of a Timeline's reset and hold controls."""
        raise NotImplementedError

    def plain_step(self, cell: Any, x: Tensor, *before: Tensor) -> tuple[Tensor, ...]:
        """What the cell computes, for `torch.vmap`, which has no rule for torch's own cells."""
        raise NotImplementedError

    def _state(self, layers: Sequence[Sequence[Tensor]]) -> Tensors:
        return {name: stacked([own[i] for own in layers]) for i, name in enumerate(self.names)}

    def _fused(
        self, x: Tensor, before: Sequence[Tensor], weights: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        kernel: Any = torch.lstm if len(before) > 1 else torch.gru
        hidden = [state[None].contiguous() for state in before]
        weights = packed_for_cudnn(weights) if x.is_cuda else weights
        # cuDNN keeps what backward needs only in train mode; without dropout it changes no value.
        settings = (len(weights) > 2, 1, 0.0, torch.is_grad_enabled(), False, False)
        outputs = []
        calls = -(-len(x) * hidden[0].numel() // _STATES_PER_CALL) if x.is_cpu else 1
        for part in x.chunk(calls):
            y, *hidden = kernel(part, hidden if len(hidden) > 1 else hidden[0], weights, *settings)
            outputs.append(y)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs), [h[0] for h in hidden]


class LSTMCore(RecurrentCore):
    """An LSTM that resets within a sequence (Hochreiter and Schmidhuber, 1997).

    [B, T, features] -> [B, T, size]. The hidden state is `h` and `c`, [B, layers, size] each.

    >>> core = LSTMCore(16, 64)
    >>> reset = torch.rand(4, 10) < 0.1  # true where an episode starts
    >>> y, state = core(torch.randn(4, 10, 16), core.initial_state(4), reset)
    >>> y.shape, state["c"].shape
    (torch.Size([4, 10, 64]), torch.Size([4, 1, 64]))
    """

    cell = nn.LSTMCell
    names = ("h", "c")

    def add_forget_bias(self, bias: float) -> None:
        """Raise the bias of each forget gate, so that the cells start by remembering."""
        for name, biases in self.cells.named_parameters():
            if name.endswith("bias_ih"):
                biases.data[self.width : 2 * self.width] += bias

    def control_weights(self, cell: Any) -> Tensor:
        # Both close the input gate. A reset closes the forget gate, so c = 0 and h = o * tanh(0).
        gates: Tensor = cell.weight_ih.new_zeros(4, self.width, 2)
        gates[:2].fill_(-SATURATED)
        gates[1, :, 1].fill_(SATURATED)
        return gates.flatten(0, 1)

    def plain_step(self, cell: Any, x: Tensor, *before: Tensor) -> tuple[Tensor, ...]:
        h, c = before
        gates = linear(x, cell.weight_ih, cell.bias_ih) + linear(h, cell.weight_hh, cell.bias_hh)
        enter, keep, candidate, show = gates.chunk(4, -1)
        c = keep.sigmoid() * c + enter.sigmoid() * candidate.tanh()
        return show.sigmoid() * c.tanh(), c


class GRUCore(RecurrentCore):
    """A GRU that resets within a sequence (Cho et al., 2014).

    [B, T, features] -> [B, T, size]. The hidden state is `h`, [B, layers, size].

    >>> core = GRUCore(16, 64)
    >>> y, state = core(torch.randn(4, 10, 16))
    >>> y, state = core(torch.randn(4, 16), state)  # one more step
    >>> y.shape
    torch.Size([4, 64])
    """

    cell = nn.GRUCell
    names = ("h",)

    def control_weights(self, cell: Any) -> Tensor:
        # A reset closes both gates and cancels the candidate's bias, so h = tanh(0). Nothing
        # needs holding, since the last state is read from the outputs.
        closed = cell.weight_ih.new_full((2 * self.width,), -SATURATED)
        cancel = -cell.bias_ih[2 * self.width :] if cell.bias else closed.new_zeros(self.width)
        clear = torch.cat([closed, cancel])
        return torch.stack([clear, torch.zeros_like(clear)], 1)

    def plain_step(self, cell: Any, x: Tensor, *before: Tensor) -> tuple[Tensor, ...]:
        (h,) = before
        x_read, x_keep, x_new = linear(x, cell.weight_ih, cell.bias_ih).chunk(3, -1)
        h_read, h_keep, h_new = linear(h, cell.weight_hh, cell.bias_hh).chunk(3, -1)
        candidate = (x_new + (x_read + h_read).sigmoid() * h_new).tanh()
        return (candidate + (x_keep + h_keep).sigmoid() * (h - candidate),)


def packed_for_cudnn(weights: list[Tensor]) -> list[Tensor]:
    """One layer's weights as views of one block of memory; given others, cuDNN copies and warns.

    Its block always ends in two bias vectors, so a cell without biases gets zeros.
    """
    zeros = weights[0].new_zeros(len(weights[0]))
    weights = [*weights, zeros, zeros][:4]
    parts = torch.cat([weight.flatten() for weight in weights]).split([w.numel() for w in weights])
    return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]


class Timeline:
    """Lays a batch with resets out for the fused kernel, which knows nothing of resets.

    Two extra inputs saturate a cell's gates: one step with the first set zeroes the hidden state,
    and steps with the second set hold it. Each reset becomes an inserted step, and sequences that
    end early hold their state, so one call of the kernel runs the whole batch.

    The caller handles resets at the first step. `most_inserted` is the largest number of later
    resets in one sequence.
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
