"""The normalisers in a graph: what it subtracts from its inputs and divides them by."""

from collections.abc import Callable, Iterator

import numpy as np

from rlzoo.onnx_model.graph import Array, Graph, Node
from rlzoo.torch_tools.statistics import MeanStd

_BEFORE_LAYERS = {"Sub", "Add", "Mul", "Div", "Clip", "Min", "Max", "Concat", "Slice", "Split"}


def graph_statistics(graph: Graph, constant: Callable[[str], Array]) -> Iterator[MeanStd]:
    """`constant` computes a value that does not depend on the inputs, as a flat array."""
    raw = {terminal.name for terminal in graph.inputs}
    for node in graph.nodes:
        data = [name for name in node.sources if name in graph.varying]
        if node.nested or not data or not raw.issuperset(data):
            continue
        if node.kind in _BEFORE_LAYERS or graph.origin(node.outputs[0]) in raw:
            raw.update(node.outputs)
        if node.kind == "BatchNormalization":
            yield MeanStd(constant(node.input(3)), np.sqrt(constant(node.input(4))))
        elif node.kind in ("Div", "Mul") and (factor := _fixed_operand(graph, node)):
            scale = np.abs(constant(factor))
            std = scale if node.kind == "Div" else 1 / np.where(scale, scale, 1)
            shifts = [sign * constant(name) for sign, name in _subtracted(graph, data[0])]
            if all(shift.size in (1, std.size) or std.size == 1 for shift in shifts):
                yield MeanStd(*np.broadcast_arrays(sum(shifts, np.zeros(1)), std))


def _subtracted(graph: Graph, value: str) -> Iterator[tuple[int, str]]:
    """The constants that were subtracted (1) or added (-1) just before this value."""
    while (node := graph.makers.get(graph.origin(value))) and node.kind in ("Sub", "Add"):
        if not (shift := _fixed_operand(graph, node)):
            return
        yield (1 if node.kind == "Sub" else -1), shift
        value = next(name for name in node.inputs if name != shift)


def _fixed_operand(graph: Graph, node: Node) -> str | None:
    fixed = [name for name in node.inputs if name not in graph.varying]
    return fixed[0] if len(fixed) == 1 else None
