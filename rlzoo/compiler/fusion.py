"""Fusing into a Dense what follows it: scales, biases, a residual and a ReLU.

Other pointwise operators are fused with each other, and into reductions, in scheduling.py.
"""

import onnx_ir as ir

from rlzoo.compiler.graph import (
    Builder,
    consumers,
    dtype_of,
    inputs_of,
    made_by,
    operands,
    rebuild,
    shape_of,
    size_of,
)
from rlzoo.compiler.lowering.table import RULES
from rlzoo.onnx_model.graph import attribute


def is_fixed(value: ir.Value) -> bool:
    """Whether it follows from constants and weights alone, and so is the same at every step."""
    if "fixed" not in value.meta:
        if (node := value.producer()) is None:
            value.meta["fixed"] = value.const_value is not None or "weight" in value.meta
        else:
            inputs = inputs_of(node)
            value.meta["fixed"] = node.op_type != "Enter" and all(map(is_fixed, inputs))
    return bool(value.meta["fixed"])


def with_epilogues(graph: ir.Graph, *, residuals: bool) -> ir.Graph:
    readers = consumers(graph)
    # For each node, the positions of those inputs that nothing else reads.
    private = {
        node: [
            n
            for n, x in enumerate(node.inputs)
            if x and node.inputs.count(x) == 1 == len(readers[x])
        ]
        for node in graph
    }
    fused: set[ir.Value] = set()

    def rule(b: Builder, node: ir.Node) -> ir.Value | None:
        for value in inputs_of(node):
            # In order, so that this never has far to look back.
            is_fixed(value)
        for position in reversed(private[node]):
            given = node.inputs[position]
            dense = made_by(given, "Dense") if given in fused else None
            if dense and not attribute(dense, "relu"):
                result = _absorb(b, dense, node, position, residuals)
                if result is not None:
                    fused.add(result)
                    return result
        if node.op_type != "Dense":
            return None
        (copy,) = b.again(node, node.inputs)
        fused.add(copy)
        return copy

    return rebuild(graph, Builder(graph.opset_imports[""], RULES), rule)


def _absorb(
    b: Builder, dense: ir.Node, node: ir.Node, position: int, residuals: bool
) -> ir.Value | None:
    """The Dense with `node` applied to its result, which is that node's input at `position`."""
    (x, weight, bias, residual), result = operands(dense, 4), dense.outputs[0]
    kind, shape = node.op_type, shape_of(result)
    if dtype_of(result) != "float32" or shape != shape_of(node.outputs[0]):
        return None
    if kind == "Relu":
        return b.again(dense, dense.inputs, relu=1)[0]
    if kind not in ("Add", "Sub", "Mul") or (kind == "Sub" and position == 1):
        return None
    other = operands(node, 2)[1 - position]
    if size_of(other) in (1, *shape[-1:]) and size_of(other) == [1, *shape_of(other)][-1]:
        other = b.expand(b.reshape(other, [size_of(other)]), shape[-1:])
        if kind == "Add" and bias is None:
            bias = other
        elif kind != "Mul" and is_fixed(other) and (bias is None or is_fixed(bias)):
            bias = b.op(kind, 0 if bias is None else bias, other)
        elif kind == "Mul" and residual is None and is_fixed(other) and is_fixed(weight):
            weight, bias = b.op("Mul", weight, other), bias and b.op("Mul", bias, other)
        else:
            return None
    elif kind == "Add" and residuals and residual is None and shape_of(other) == shape:
        residual = other
    else:
        return None
    return b.again(dense, [x, weight, bias, residual])[0]
