"""The normalisers in a graph: what it subtracts from its inputs and divides them by."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from rlzoo.onnx_model.graph import (
    Array,
    OnnxGraph,
    input_name,
    input_names,
    output_names,
    source_names,
)
from rlzoo.torch_tools.statistics import MeanStd

_BEFORE_LAYERS = {"Sub", "Add", "Mul", "Div", "Clip", "Min", "Max", "Concat", "Slice", "Split"}


def graph_statistics(graph: OnnxGraph, constant: Callable[[str], Array]) -> Iterator[MeanStd]:
    """`constant` computes a value that does not depend on the inputs, as a flat array."""
    raw = {info.name for info in graph.inputs}
    for node in graph.nodes:
        data = [name for name in source_names(node) if name in graph.varying]
        if graph.is_nested(node) or not data or not raw.issuperset(data):
            continue
        if node.op_type in _BEFORE_LAYERS or graph.origin(output_names(node)[0]) in raw:
            raw.update(output_names(node))
        if node.op_type == "BatchNormalization":
            yield MeanStd(constant(input_name(node, 3)), np.sqrt(constant(input_name(node, 4))))
        elif node.op_type in ("Div", "Mul") and (factor := _fixed_operand(graph, node)):
            scale = np.abs(constant(factor))
            std = scale if node.op_type == "Div" else 1 / np.where(scale, scale, 1)
            shifts = [sign * constant(name) for sign, name in _subtracted(graph, data[0])]
            if all(shift.size in (1, std.size) or std.size == 1 for shift in shifts):
                yield MeanStd(*np.broadcast_arrays(sum(shifts, np.zeros(1)), std))


def _subtracted(graph: OnnxGraph, value: str) -> Iterator[tuple[int, str]]:
    """The constants that were subtracted (1) or added (-1) just before this value."""
    while (node := graph.makers.get(graph.origin(value))) and node.op_type in ("Sub", "Add"):
        if not (shift := _fixed_operand(graph, node)):
            return
        yield (1 if node.op_type == "Sub" else -1), shift
        value = next(name for name in input_names(node) if name != shift)


def _fixed_operand(graph: OnnxGraph, node: ir.Node) -> str | None:
    fixed = [name for name in input_names(node) if name not in graph.varying]
    return fixed[0] if len(fixed) == 1 else None
