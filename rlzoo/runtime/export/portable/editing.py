"""Replacing the nodes of an ONNX graph, one at a time."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, helper, numpy_helper


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """Itself, then its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def attributes(node: NodeProto) -> dict[str, Any]:
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}


class Editor:
    """What is known of each value, and the nodes that take the place of the one at hand."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        graphs = list(graphs_in(model.graph))
        infos = (v for g in graphs for v in (*g.value_info, *g.input, *g.output))
        self._types = {info.name: info.type.tensor_type for info in infos}
        self._tensors = {tensor.name: tensor for g in graphs for tensor in g.initializer}
        nodes = [node for graph in graphs for node in graph.node]
        self._constants = {node.output[0]: node for node in nodes if node.op_type == "Constant"}
        taken = {*self._types, *self._tensors, *(name for n in nodes for name in n.output)}
        self._free = (name for n in itertools.count() if (name := f"edit_{n}") not in taken)
        self._nodes: list[NodeProto] = []

    def rewrite(self, rule: Callable[[NodeProto], str | None]) -> None:
        """A rule adds nodes. It gives the value that replaces the node's result, or None to keep
        the node, which it may have changed.
        """
        self._rewrite(self.model.graph, rule)

    def _rewrite(self, graph: GraphProto, rule: Callable[[NodeProto], str | None]) -> None:
        nodes: list[NodeProto] = []
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self._rewrite(attribute.g, rule)
            self._nodes = nodes
            if (result := rule(node)) is None:
                nodes.append(node)
            elif nodes and nodes[-1].output[:] == [result] and result.startswith("edit_"):
                nodes[-1].output[0] = node.output[0]
            else:
                nodes.append(helper.make_node("Identity", [result], node.output[:1]))
        replace(graph.node, nodes)

    def add(self, op: str, *inputs: str, **settings: Any) -> str:
        name = next(self._free)
        self._nodes.append(helper.make_node(op, inputs, [name], name, **settings))
        return name

    def constant(self, value: Any, dtype: int = onnx.TensorProto.INT64) -> str:
        name, array = next(self._free), np.array(value, helper.tensor_dtype_to_np_dtype(dtype))
        self._tensors[name] = numpy_helper.from_array(array, name)
        self.model.graph.initializer.append(self._tensors[name])
        return name

    def value(self, name: str) -> Any:
        """As an array, or None if it is no constant."""
        if name in self._tensors:
            return numpy_helper.to_array(self._tensors[name])
        if name not in self._constants:
            return None
        (held,) = attributes(self._constants[name]).values()
        return numpy_helper.to_array(held) if isinstance(held, onnx.TensorProto) else np.array(held)

    def dtype(self, name: str) -> int:
        """0 if it is not known."""
        if name in self._tensors:
            return int(self._tensors[name].data_type)
        return int(self._types[name].elem_type) if name in self._types else 0

    def shape(self, name: str) -> list[int | None] | None:
        if name in self._tensors:
            return list(self._tensors[name].dims)
        if name not in self._types or not self._types[name].HasField("shape"):
            return None
        axes = self._types[name].shape.dim
        return [axis.dim_value if axis.HasField("dim_value") else None for axis in axes]


def replace(field: Any, messages: list[Any]) -> None:
    """The messages may be some of those that the repeated field holds now."""
    count = len(field)
    field.extend(messages)
    del field[:count]


def prune(model: onnx.ModelProto) -> None:
    """Drop whatever no output needs. The inputs stay."""
    graph, kept = model.graph, []
    wanted = {port.name for port in graph.output}
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            inner = (g for a in node.attribute if a.HasField("g") for g in graphs_in(a.g))
            wanted.update(filter(None, node.input))
            wanted.update(name for g in inner for n in g.node for name in n.input)
            kept.append(node)
    replace(graph.node, kept[::-1])
    for field in (graph.initializer, graph.value_info):
        for number in reversed(range(len(field))):
            if field[number].name not in wanted:
                del field[number]
