"""ONNX's RNN, GRU and LSTM, written out step by step."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.graph import (
    Builder,
    Rule,
    constant_of,
    dtype_of,
    operands,
    shape_of,
    unsupported,
)
from rlzoo.onnx_model.graph import attribute

_USUAL_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Its methods take the input's share of the gates, and the state."""

    b: Builder
    node: ir.Node
    weight: ir.Value
    bias: ir.Value | None
    activations: list[str]

    def rnn(self, from_x: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        total = self.b.op("Add", from_x, self._from_h(state[0]))
        return [self.b.op(self.activations[0], total)]

    def gru(self, from_x: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        op, (gate, squash), h = self.b.op, self.activations, state[0]
        *gates, new = zip(self._parts(from_x, 3), self._parts(self._from_h(h), 3), strict=True)
        keep, reset = (op(gate, op("Add", *pair)) for pair in gates)
        if attribute(self.node, "linear_before_reset"):
            recalled = op("Mul", reset, new[1])
        else:
            recalled = self._parts(self._from_h(op("Mul", reset, h)), 3)[2]
        candidate = op(squash, op("Add", new[0], recalled))
        return [op("Add", candidate, op("Mul", keep, op("Sub", h, candidate)))]

    def lstm(self, from_x: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        op, (gate, squash, squash_output), (h, c) = self.b.op, self.activations, state
        enter, leave, forget, new = self._parts(op("Add", from_x, self._from_h(h)), 4)
        c = op("Add", op("Mul", op(gate, forget), c), op("Mul", op(gate, enter), op(squash, new)))
        return [op("Mul", op(gate, leave), op(squash_output, c)), c]

    def _from_h(self, h: ir.Value) -> ir.Value:
        return self.b.op("Gemm", h, self.weight, self.bias, transB=1)

    def _parts(self, x: ir.Value, count: int) -> list[ir.Value]:
        return self.b.ops("Split", [x], {"axis": -1, "num_outputs": count}, count)


def _unrolled(b: Builder, node: ir.Node) -> list[ir.Value]:
    """Every step's output, then the last value of each part of the hidden state."""
    x, input_weights, weights, biases, lengths, *first = operands(node, 7)
    steps, batch, _ = shape_of(x)
    sides, width, size = shape_of(weights)
    _require_plain(node, lengths, steps)
    usual, parts = _USUAL_ACTIVATIONS[node.op_type], 2 if node.op_type == "LSTM" else 1
    activations = attribute(node, "activations", usual * sides)
    zeros = b.constant(np.zeros((sides, batch, size), dtype_of(x)))

    def entry(value: ir.Value, index: int) -> ir.Value:
        return b.reshape(b.narrow(value, 0, index, 1), shape_of(value)[1:])

    outputs, finals = [], []
    for side in range(sides):
        from_x = b.op("MatMul", x, b.transpose(entry(input_weights, side), [1, 0]))
        bias = None
        if biases is not None:
            from_x = b.op("Add", from_x, b.narrow(entry(biases, side), 0, 0, width))
            bias = b.narrow(entry(biases, side), 0, width, width)
        own = list(activations[side * len(usual) :][: len(usual)])
        cell: Callable[..., list[ir.Value]] = getattr(
            _Cell(b, node, entry(weights, side), bias, own), node.op_type.lower()
        )
        state, by_step = [entry(given or zeros, side) for given in first[:parts]], {}
        backwards = side == 1 or attribute(node, "direction") == "reverse"
        for step in reversed(range(steps)) if backwards else range(steps):
            state = cell(entry(from_x, step), state)
            by_step[step] = state[0]
        outputs.append(by_step)
        finals.append(state)
    every = b.op("Concat", *(by_step[t] for t in range(steps) for by_step in outputs), axis=0)
    lasts = (b.op("Concat", *part, axis=0) for part in zip(*finals, strict=True))
    results = [b.reshape(x, [sides, batch, size]) for x in lasts]
    return [b.reshape(every, [steps, sides, batch, size]), *results][: len(node.outputs)]


def _require_plain(node: ir.Node, lengths: ir.Value | None, steps: int) -> None:
    fixed = constant_of(lengths)
    if lengths is not None and (fixed is None or (fixed != steps).any()):
        raise unsupported(f"{node.op_type} on sequences of several lengths")
    settings = ("clip", "layout", "input_forget", "activation_alpha", "activation_beta")
    if operands(node, 8)[7] is not None or any(attribute(node, name) for name in settings):
        raise unsupported(f"{node.op_type} with peepholes, a clip or the batch first")


RULES: dict[str, Rule] = dict.fromkeys(_USUAL_ACTIVATIONS, _unrolled)
