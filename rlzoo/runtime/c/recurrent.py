"""ONNX's LSTM and GRU, as torch exports them, written out step by step.

The generator refuses a GRU that names its direction, and its gates do not vectorise.
"""

from functools import partial

import numpy as np
from onnx import NodeProto

from rlzoo.runtime.c.graph import Graph, attribute

_MOST_STEPS = 64


def unrolled(graph: Graph, node: NodeProto) -> list[str] | None:
    """Its results: every step's output, then the last value of each part of the state."""
    x, w, r, bias, lengths, *first = [*node.input, *[""] * 8][:7]
    steps, batch, _ = graph.shape(x)
    direction = attribute(node, "direction", b"forward")
    as_in_torch = node.op_type == "LSTM" or attribute(node, "linear_before_reset")
    if lengths or steps > _MOST_STEPS or not as_in_torch:
        if direction == b"forward":
            kept = [given for given in node.attribute if given.name != "direction"]
            del node.attribute[:]
            node.attribute.extend(kept)
        return None
    cell, parts = (_lstm, 2) if node.op_type == "LSTM" else (_gru, 1)
    sides, width, size = graph.shape(r)
    zeros = graph.constant(np.zeros((batch, size), graph.values[x].dtype))
    outputs, last = [], []
    for side in range(sides):
        pick = partial(_entry, graph, side)
        biases = [[half] for half in _parts(graph, pick(bias), 2)] if bias else [[], []]
        weights = [[pick(matrix), *b] for matrix, b in zip((w, r), biases, strict=True)]
        state = [pick(given) if given else zeros for given in first[:parts]]
        by_step = {}
        for step in range(steps)[:: -1 if side or direction == b"reverse" else 1]:
            from_x, from_h = (
                graph.add("Gemm", [value, *layer], (batch, width), transB=1)
                for value, layer in zip((_entry(graph, step, x), state[0]), weights, strict=True)
            )
            state = cell(graph, from_x, from_h, state)
            by_step[step] = state[0]
        outputs.append(by_step)
        last.append(state)
    every = _stacked(graph, [by_step[step] for step in range(steps) for by_step in outputs])
    finals = [_stacked(graph, list(part)) for part in zip(*last, strict=True)]
    return [graph.reshape(every, (steps, sides, batch, size)), *finals]


def _lstm(graph: Graph, from_x: str, from_h: str, state: list[str]) -> list[str]:
    op = partial(_pointwise, graph)
    enter, leave, forget, new = _parts(graph, op("Add", from_x, from_h), 4)
    kept = op("Mul", op("Sigmoid", forget), state[1])
    c = op("Add", kept, op("Mul", op("Sigmoid", enter), op("Tanh", new)))
    return [op("Mul", op("Sigmoid", leave), op("Tanh", c)), c]


def _gru(graph: Graph, from_x: str, from_h: str, state: list[str]) -> list[str]:
    op = partial(_pointwise, graph)
    *gates, new = zip(_parts(graph, from_x, 3), _parts(graph, from_h, 3), strict=True)
    keep, reset = (op("Sigmoid", op("Add", *pair)) for pair in gates)
    candidate = op("Tanh", op("Add", new[0], op("Mul", reset, new[1])))
    return [op("Add", candidate, op("Mul", keep, op("Sub", state[0], candidate)))]


def _pointwise(graph: Graph, op: str, *inputs: str) -> str:
    return graph.add(op, list(inputs), graph.shape(inputs[0]))


def _entry(graph: Graph, index: int, name: str) -> str:
    """Along the first axis."""
    count, *shape = graph.shape(name)
    if count == 1:
        return graph.reshape(name, shape)
    return graph.add("Gather", [name, graph.constant(np.array(index, np.int64))], shape)


def _parts(graph: Graph, name: str, count: int) -> list[str]:
    """Equal ones, of the last axis."""
    *leading, width = graph.shape(name)
    size = width // count
    bounds = [graph.constant(np.array([i * size], np.int64)) for i in range(count + 1)]
    axes = graph.constant(np.array([len(leading)], np.int64))
    return [
        graph.add("Slice", [name, *bounds[i : i + 2], axes], (*leading, size)) for i in range(count)
    ]


def _stacked(graph: Graph, names: list[str]) -> str:
    shape = graph.shape(names[0])
    rows = [graph.reshape(name, (1, *shape)) for name in names]
    return rows[0] if len(rows) == 1 else graph.add("Concat", rows, (len(rows), *shape), axis=0)
