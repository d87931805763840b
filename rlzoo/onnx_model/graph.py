"""An ONNX graph as nodes in order, with the questions that are asked of it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rlzoo.errors import RlzooError, shorten
from rlzoo.onnx_model.files import subgraphs

Array = np.ndarray[Any, Any]
Arrays = dict[str, Array]
Shape = tuple[int, ...]

#: These keep the values of their first input, in their order.
RESHAPING = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "CastLike"}
)
#: These only move or repeat the values of their first input.
MOVING = RESHAPING | {"Transpose", "Slice", "Split", "Gather", "Expand", "Tile", "Dropout"}
NORMAL_DRAWS = frozenset({"RandomNormal", "RandomNormalLike"})
DRAWS = NORMAL_DRAWS | {"RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
# How many of their inputs these take values from. The others only give a shape or a type.
_VALUE_INPUTS = {"Shape": 0, "Size": 0, "RandomNormalLike": 0, "RandomUniformLike": 0}
_VALUE_INPUTS |= dict.fromkeys(("Expand", "Reshape", "CastLike"), 1)


@dataclass(frozen=True)
class Terminal:
    """An input or output as the file declares it. Text stands for a size that is free."""

    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | str, ...]


class Node:
    def __init__(self, proto: onnx.NodeProto, *, nested: bool) -> None:
        self.proto = proto
        self.kind: str = proto.op_type
        self.inputs: list[str] = list(proto.input)
        self.outputs = [name for name in proto.output if name]
        #: Whether it lies in a branch or in a loop's body.
        self.nested = nested
        results = [value.name for graph in subgraphs(proto) for value in graph.output]
        #: The values that its results are computed from.
        self.sources = [n for n in (*self.inputs[: _VALUE_INPUTS.get(self.kind)], *results) if n]
        #: Those, and all else that must be there for it to run.
        self.needs = [name for name in (*self.inputs, *results) if name]

    def setting(self, name: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name)
        return next(found, default)

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""


class Graph:
    """The nodes of branches and loop bodies are listed too, before the node that holds them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.constants: Arrays = {}
        # What the file gives a loop's body on each turn.
        self._handed: set[str] = set()
        self.nodes = _in_order(list(self._collect(model.graph, nested=False)))
        self.inputs = [_terminal(v) for v in model.graph.input if v.name not in self.constants]
        self.outputs = list({v.name: _terminal(v) for v in model.graph.output}.values())
        self.makers = {name: node for node in self.nodes for name in node.outputs}
        self.users: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in node.sources:
                self.users[name].append(node)
        given = self._handed | {terminal.name for terminal in self.inputs}
        needed = {name for node in self.nodes for name in node.needs}
        needed |= {terminal.name for terminal in self.outputs}
        # Protobuf hands over bytes where a text is no UTF-8.
        texts = (*needed, *self.makers, *given, *(node.kind for node in self.nodes))
        sizes = (size for terminal in (*self.inputs, *self.outputs) for size in terminal.dims)
        if any(isinstance(text, bytes) for text in (*texts, *sizes)):
            raise RlzooError("it is damaged: one of its names is not text.")
        if missing := needed - given - self.makers.keys() - self.constants.keys():
            raise RlzooError(f"it is damaged: nothing in it gives {shorten(min(missing))!r}.")
        drawn = (name for node in self.nodes if node.kind in DRAWS for name in node.outputs)
        #: The values that can differ from one call to the next.
        self.varying = self.downstream([*given, *drawn])

    def upstream(
        self, values: Iterable[str], *, to_run: bool = False, given: Collection[str] = ()
    ) -> list[Node]:
        """The nodes that these values are computed by, in order. `given` values need none."""
        wanted, found = set(values), []
        for node in reversed(self.nodes):
            if any(name in wanted and name not in given for name in node.outputs):
                found.append(node)
                wanted.update(node.needs if to_run else node.sources)
        return found[::-1]

    def downstream(self, values: Iterable[str]) -> set[str]:
        """These values and all that are computed from them."""
        found = set(values)
        for node in self.nodes:
            if not found.isdisjoint(node.sources):
                found.update(node.outputs)
        return found

    def origin(self, value: str, through: Collection[str] = RESHAPING) -> str:
        """The value that this one is made from by nothing but those operations."""
        while (node := self.makers.get(value)) and node.kind in through and node.input(0):
            value = node.input(0)
        return value

    def kind_of(self, value: str) -> str:
        """The operation that makes a value; empty for an input or an initialiser."""
        return self.makers[value].kind if value in self.makers else ""

    def part(self, inputs: Iterable[Terminal], outputs: Iterable[str]) -> onnx.ModelProto:
        """A model of what these outputs need. An input takes the place of any node that made it.

        The shapes that the file records are left out: they are often for one batch size only.
        """
        outputs, given = list(dict.fromkeys(outputs)), {t.name: t for t in inputs}
        nodes = self.upstream(outputs, to_run=True, given=given)
        read = {*outputs, *(name for node in nodes for name in node.needs)}
        whole = self.model
        # Before version 4, each initialiser had to be an input too.
        part = onnx.ModelProto(ir_version=max(whole.ir_version, 4), opset_import=whole.opset_import)
        graph = part.graph
        graph.name = "part"
        graph.node.extend(node.proto for node in nodes if not node.nested)
        graph.initializer.extend(x for x in whole.graph.initializer if x.name in read)
        graph.sparse_initializer.extend(whole.graph.sparse_initializer)
        for name, terminal in given.items():
            kind = helper.np_dtype_to_tensor_dtype(terminal.dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, terminal.dims))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return part

    def _collect(self, graph: onnx.GraphProto, *, nested: bool) -> Iterator[Node]:
        for tensor in graph.initializer:
            self.constants[tensor.name] = numpy_helper.to_array(tensor)
        for sparse in graph.sparse_initializer:
            self.constants[sparse.values.name] = numpy_helper.to_array(sparse.values)
        for proto in graph.node:
            for inner in subgraphs(proto):
                self._handed.update(value.name for value in inner.input)
                yield from self._collect(inner, nested=True)
            node = Node(proto, nested=nested)
            if node.kind == "Constant":
                value = helper.get_attribute_value(proto.attribute[0])
                is_tensor = isinstance(value, onnx.TensorProto)
                array = numpy_helper.to_array(value) if is_tensor else np.asarray(value)
                self.constants[node.outputs[0]] = array
            yield node


def _in_order(nodes: list[Node]) -> list[Node]:
    """The standard asks for this order, but ONNX Runtime does not, so edited files may lack it."""
    places = {name: place for place, node in enumerate(nodes) for name in node.outputs}
    before = {i: [places[n] for n in node.needs if n in places] for i, node in enumerate(nodes)}
    # Two branches may use one name, each for a value of its own.
    if all(nodes[j].nested or j < i for i, earlier in before.items() for j in earlier):
        return nodes
    try:
        return [nodes[place] for place in TopologicalSorter(before).static_order()]
    except CycleError:
        raise RlzooError("it is damaged: its operations form a circle.") from None


def _terminal(value: onnx.ValueInfoProto) -> Terminal:
    tensor = value.type.tensor_type
    dims = (d.dim_value if _is_fixed(d) else d.dim_param or "?" for d in tensor.shape.dim)
    # Sequences and maps have no element type here.
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else object
    return Terminal(value.name, np.dtype(dtype), tuple(dims))


def _is_fixed(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0
