"""An ONNX graph with fixed shapes, in a form that is easy to rewrite and to cut in two."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from rlzoo.errors import RlzooError
from rlzoo.runtime.buffers import Array, Arrays

# The generator would give these the same numbers in every call.
_DRAWS = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(frozen=True)
class Value:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Graph:
    """Its values are renamed v0, v1 ..., so that no name from a user's code reaches the C.

    `inputs`, `weights` and `outputs` map the names that they had to those that they have.
    """

    def __init__(self, model: onnx.ModelProto, weights: Collection[str]) -> None:
        """The initialisers named in `weights` become inputs, and the others `constants`."""
        source = model.graph
        self._opsets, self._ir_version = list(model.opset_import), model.ir_version
        self._numbers = itertools.count()
        names = {"": ""}
        self.values: dict[str, Value] = {}
        self.constants: Arrays = {}
        self.weights: dict[str, str] = {}
        self.nodes: list[NodeProto] = []
        #: Bool values that are true throughout unless an index was out of range.
        self.guards: list[str] = []
        known = {v.name: _value(v) for v in (*source.value_info, *source.input, *source.output)}

        def renamed(name: str, value: Value | None, maker: str) -> str:
            if value is None:
                raise unsupported(f"{maker}, whose result has no fixed shape")
            names[name] = self._declare(value)
            return names[name]

        self.inputs = {v.name: renamed(v.name, known[v.name], v.name) for v in source.input}
        for tensor in source.initializer:
            if tensor.name in weights:
                value = Value(helper.tensor_dtype_to_np_dtype(tensor.data_type), (*tensor.dims,))
                self.weights[tensor.name] = renamed(tensor.name, value, tensor.name)
            else:
                names[tensor.name] = self.constant(numpy_helper.to_array(tensor))
        for node in source.node:
            if node.op_type.startswith(_DRAWS) or any(a.HasField("g") for a in node.attribute):
                raise unsupported(node.op_type)
            results = [n and renamed(n, known.get(n), node.op_type) for n in node.output]
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[results[0]] = numpy_helper.to_array(node.attribute[0].t)
                continue
            twin = helper.make_node(node.op_type, [names[n] for n in node.input], results)
            twin.domain = node.domain
            twin.attribute.extend(node.attribute)
            self.nodes.append(twin)
        # Each is then a value of its own, even one that is an input or is given twice.
        self.outputs = {
            v.name: self.add("Identity", [names[v.name]], self.shape(names[v.name]))
            for v in source.output
        }

    def shape(self, name: str) -> tuple[int, ...]:
        return self.values[name].shape

    def constant(self, array: Array) -> str:
        name = self._declare(Value(array.dtype, array.shape))
        self.constants[name] = array
        return name

    def add(
        self, op: str, inputs: list[str], shape: Iterable[int], dtype: Any = None, **attributes: Any
    ) -> str:
        """Append a node. Its result has the dtype of its first input, unless one is given."""
        dtype = self.values[inputs[0]].dtype if dtype is None else np.dtype(dtype)
        name = self._declare(Value(dtype, tuple(shape)))
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        if self.shape(name) == tuple(shape):
            return name
        if not shape:
            return self.add("Squeeze", [name], ())
        return self.add("Reshape", [name, self.constant(np.array(shape, np.int64))], shape)

    def transpose(self, name: str, order: Sequence[int]) -> str:
        if list(order) == sorted(order):
            return name
        return self.add("Transpose", [name], [self.shape(name)[i] for i in order], perm=order)

    def split(self, wanted: list[str]) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """What follows from the weights alone, and what is left to do at each step."""
        varying, nodes = set(self.inputs.values()), _needed(self.nodes, wanted)
        each_step = []
        for node in nodes:
            if not varying.isdisjoint(node.input) or node.output[0] in wanted:
                varying.update(node.output)
                each_step.append(node)
        read = {name for node in each_step for name in node.input}
        derived = [n for node in nodes for n in node.output if n in read - varying and n]
        return self._model(_needed(nodes, derived), derived), self._model(each_step, wanted)

    def _model(self, nodes: list[NodeProto], outputs: list[str]) -> onnx.ModelProto:
        made = [name for node in nodes for name in node.output if name]
        read = dict.fromkeys(name for node in nodes for name in node.input if name)
        for node in nodes:
            node.name = f"{node.op_type}_{next(filter(None, node.output))}"
        graph = helper.make_graph(
            nodes,
            "step",
            self._infos(n for n in read if n not in self.constants and n not in made),
            self._infos(outputs),
            [numpy_helper.from_array(self.constants[n], n) for n in read if n in self.constants],
            value_info=self._infos(name for name in made if name not in outputs),
        )
        return helper.make_model(graph, opset_imports=self._opsets, ir_version=self._ir_version)

    def _infos(self, names: Iterable[str]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(self.values[name].dtype), self.shape(name)
            )
            for name in names
        ]

    def _declare(self, value: Value) -> str:
        name = f"v{next(self._numbers)}"
        self.values[name] = value
        return name


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def unsupported(operation: str) -> RlzooError:
    return RlzooError(f"there is no C for the operation {operation}.")


def _value(info: onnx.ValueInfoProto) -> Value | None:
    tensor = info.type.tensor_type
    if not tensor.HasField("shape") or not all(d.HasField("dim_value") for d in tensor.shape.dim):
        return None
    shape = tuple(axis.dim_value for axis in tensor.shape.dim)
    return Value(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)


def _needed(nodes: list[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted.update(filter(None, node.input))
            kept.append(node)
    return kept[::-1]
