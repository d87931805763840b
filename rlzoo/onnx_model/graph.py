"""An ONNX graph in onnx-ir, and the questions that rlzoo asks of it.

Values go by their names, as they do in ONNX Runtime.
"""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from rlzoo.errors import RlzooError, first_line, shorten
from rlzoo.graph.nodes import reachable
from rlzoo.graph.operations import (
    IGNORE_FIRST_VALUES,
    KEEP_ORDER,
    MOVES,
    READ_ONLY_FIRST_VALUES,
    SAMPLES,
)
from rlzoo.torch_tools.tensors import Arrays

Shape = tuple[int, ...]

STANDARD_DOMAINS = ("", "ai.onnx")
#: In an exported graph, Dropout passes its input on too.
MOVING = MOVES | {"Dropout"}

# It would print warnings about a damaged file, which rlzoo reports in its own error.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class TensorInfo:
    """The name, dtype and shape of a value. Text in `dims` stands for a size that is free."""

    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | str, ...]


class OnnxGraph:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto = proto
        # onnx-ir has no sparse tensors. For counting, the values that they list will do.
        self._sparse = {tensor.values.name: tensor for tensor in proto.graph.sparse_initializer}
        proto.graph.initializer.extend(tensor.values for tensor in self._sparse.values())
        self.model = ir.serde.deserialize_model(proto)
        self.metadata = self.model.metadata_props
        main = self.model.graph
        try:
            # The standard asks for this order, but ONNX Runtime does not, so a file may lack it.
            main.sort()
        except ValueError:
            raise RlzooError("it is damaged: its operations form a circle.") from None
        #: The nodes of branches and loop bodies are here too, before the node that holds them.
        self.nodes = list(_with_nested(main))
        self.constants = _constants(self.model, self.nodes)
        self.inputs = [_info(value) for value in main.inputs if value.name not in self.constants]
        self.outputs = list({value.name: _info(value) for value in main.outputs}.values())
        self.makers = {name: node for node in self.nodes for name in output_names(node)}
        self.users: dict[str, list[ir.Node]] = defaultdict(list)
        for node in self.nodes:
            for name in source_names(node):
                self.users[name].append(node)
        given = {name for graph in self.model.graphs() for name in _names(graph.inputs)}
        given -= self.constants.keys()
        self._require_whole(given)
        sampled = (name for name, node in self.makers.items() if node.op_type in SAMPLES)
        #: The values that can differ from one call to the next.
        self.varying = self.downstream([*given, *sampled])

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would follow the chain of nodes until it runs out of stack.
        return OnnxGraph, (self.proto,)

    def upstream(
        self, values: Iterable[str], *, to_run: bool = False, given: Collection[str] = ()
    ) -> list[ir.Node]:
        """The nodes that compute these values, in order. The values in `given` need no node.

        With `to_run`, that includes the nodes which only supply a shape or a type.
        """

        def makers_of(names: Iterable[str]) -> list[ir.Node]:
            return [self.makers[n] for n in names if n in self.makers and n not in given]

        read_by = _needed_names if to_run else source_names
        found = reachable(makers_of(values), lambda node: makers_of(read_by(node)))
        return [node for node in self.nodes if node in found]

    def downstream(self, values: Iterable[str]) -> set[str]:
        """These values and all that are computed from them."""
        return reachable(
            values, lambda name: (x for user in self.users[name] for x in output_names(user))
        )

    def origin(self, value: str, through: Collection[str] = KEEP_ORDER) -> str:
        """The value that this one is made from by nothing but the operations in `through`."""
        while self.op_type(value) in through and (first := input_name(self.makers[value], 0)):
            value = first
        return value

    def op_type(self, value: str) -> str:
        """The operation that makes a value. It is empty for an input or an initialiser."""
        return self.makers[value].op_type if value in self.makers else ""

    def is_nested(self, node: ir.Node) -> bool:
        """Whether the node lies in a branch or in a loop's body."""
        return node.graph is not self.model.graph

    def part(self, inputs: Iterable[TensorInfo], outputs: Iterable[str]) -> onnx.ModelProto:
        """A model of what these outputs need. An input takes the place of any node that made it.

        The shapes that the file records are left out, since they are often for one batch size.
        """
        outputs, given = list(dict.fromkeys(outputs)), {info.name: info for info in inputs}
        nodes = self.upstream(outputs, to_run=True, given=given)
        read = {*outputs, *(name for node in nodes for name in _needed_names(node))}
        read -= self._sparse.keys()
        whole = self.proto
        # Before version 4, each initialiser had to be an input too.
        part = onnx.ModelProto(ir_version=max(whole.ir_version, 4), opset_import=whole.opset_import)
        graph = part.graph
        graph.name = "part"
        graph.node.extend(ir.serde.serialize_node(n) for n in nodes if not self.is_nested(n))
        graph.initializer.extend(x for x in whole.graph.initializer if x.name in read)
        graph.sparse_initializer.extend(self._sparse.values())
        for name, info in given.items():
            dtype = helper.np_dtype_to_tensor_dtype(info.dtype)
            graph.input.append(helper.make_tensor_value_info(name, dtype, info.dims))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return part

    def _require_whole(self, given: set[str]) -> None:
        needed = {name for node in self.nodes for name in _needed_names(node)}
        needed |= {info.name for info in self.outputs}
        # Protobuf hands over bytes where a text is no UTF-8.
        texts = (*needed, *self.makers, *given, *(node.op_type for node in self.nodes))
        sizes = (size for info in (*self.inputs, *self.outputs) for size in info.dims)
        if any(isinstance(text, bytes) for text in (*texts, *sizes)):
            raise RlzooError("it is damaged: one of its names is not text.")
        if missing := needed - given - self.makers.keys() - self.constants.keys():
            raise RlzooError(f"it is damaged: nothing in it gives {shorten(min(missing))!r}.")


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def standard_opset(model: onnx.ModelProto) -> onnx.OperatorSetIdProto:
    standard = (entry for entry in model.opset_import if entry.domain in STANDARD_DOMAINS)
    found: onnx.OperatorSetIdProto = next(standard)
    return found


def upgraded(model: onnx.ModelProto, least: int) -> onnx.ModelProto:
    """The model in this opset, unless its own is that or a later one."""
    if (opset := standard_opset(model).version) >= least:
        return model
    try:
        return onnx.version_converter.convert_version(model, least)
    except Exception as error:
        raise RlzooError(f"its opset {opset} cannot be upgraded: {first_line(error)}") from error


def input_names(node: ir.Node) -> list[str]:
    """An optional input that is left out has an empty name."""
    return ["" if value is None else str(value.name) for value in node.inputs]


def input_name(node: ir.Node, position: int) -> str:
    return input_names(node)[position] if position < len(node.inputs) else ""


def output_names(node: ir.Node) -> list[str]:
    return _names(node.outputs)


def source_names(node: ir.Node) -> list[str]:
    """The values that go into the node's results, without those that give a shape or a type."""
    if node.op_type in IGNORE_FIRST_VALUES:
        return []
    if node.op_type in READ_ONLY_FIRST_VALUES:
        return _names(node.inputs[:1])
    return _needed_names(node)


def _needed_names(node: ir.Node) -> list[str]:
    """The node's inputs, and the results of its branches or its body."""
    return _names([*node.inputs, *(value for body in _bodies(node) for value in body.outputs)])


def _names(values: Iterable[ir.Value | None]) -> list[str]:
    return [value.name for value in values if value is not None and value.name]


def _bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for held in node.attributes.values():
        if held.type == ir.AttributeType.GRAPH:
            yield held.as_graph()
        elif held.type == ir.AttributeType.GRAPHS:
            yield from held.as_graphs()


def _with_nested(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        for body in _bodies(node):
            yield from _with_nested(body)
        yield node


def _constants(model: ir.Model, nodes: list[ir.Node]) -> Arrays:
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    values += [node.outputs[0] for node in nodes if node.op_type == "Constant"]
    tensors = {str(value.name): ir.convenience.get_const_tensor(value) for value in values}
    return {name: tensor.numpy() for name, tensor in tensors.items() if tensor is not None}


def _info(value: ir.Value) -> TensorInfo:
    # Sequences and maps are no arrays of numbers.
    if not isinstance(value.type, ir.TensorType) or not value.type.dtype:
        return TensorInfo(value.name or "", np.dtype(object), ())
    dims = [size if isinstance(size, int) else size.value or "?" for size in value.shape or ()]
    dims = ["?" if isinstance(size, int) and size < 0 else size for size in dims]
    return TensorInfo(value.name or "", value.type.dtype.numpy(), tuple(dims))
