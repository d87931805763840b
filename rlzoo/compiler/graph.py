"""Building an onnx-ir graph in which every shape is known and every constant is folded.

Each pass writes a new graph through a `Builder`, node by node, with `rebuild`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from rlzoo.errors import RlzooError, first_line

Array = np.ndarray[Any, Any]
#: A value; a Python number, which takes the type of the values beside it; or a constant.
Operand = ir.Value | float | Sequence[int] | Array | None
#: Gives the values that replace a node's results, or None to keep the node.
Rule = Callable[["Builder", ir.Node], "ir.Value | Sequence[ir.Value] | None"]

#: The domain of the compiler's own operators.
OWN = "rlzoo"
# Shapes, axes and the like are never longer. Shape inference is shown only such constants.
_SHORT = 64
# These cost nothing as views, so they are folded only where the result is short.
_REPEATING = ("Expand", "Tile", "ConstantOfShape")


def shape_of(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None
    return value.shape.numpy()


def size_of(value: ir.Value) -> int:
    return math.prod(shape_of(value))


def dtype_of(value: ir.Value) -> np.dtype[Any]:
    assert value.dtype is not None
    return value.dtype.numpy()


def constant_of(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Those that are given."""
    return [value for value in node.inputs if value is not None]


def operands(node: ir.Node, count: int) -> list[Any]:
    """Its first `count` inputs, with None for those that are left out."""
    return [*node.inputs, *[None] * count][:count]


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: given.value for name, given in node.attributes.items()}


def numbers(node: ir.Node, position: int) -> list[Any] | None:
    """An input that must be constant, such as axes, as a flat list. None if it is left out."""
    if (value := operands(node, position + 1)[position]) is None:
        return None
    if (array := constant_of(value)) is None:
        raise unsupported(f"{node.op_type} with settings that depend on its input")
    return list(array.ravel().tolist())


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that gives this value, if it is one of these."""
    node = value.producer() if value else None
    return node if node is not None and node.op_type in op_types else None


def consumers(graph: ir.Graph) -> Mapping[ir.Value, list[ir.Node | None]]:
    """The nodes that read each value. None stands for the graph's caller."""
    found: dict[ir.Value, list[ir.Node | None]] = defaultdict(list)
    for node in graph:
        for value in dict.fromkeys(filter(None, node.inputs)):
            found[value].append(node)
    for value in graph.outputs:
        found[value].append(None)
    return found


def unsupported(operation: str) -> RlzooError:
    return RlzooError(f"there is no C for the operation {operation}.")


class Builder:
    """Appends nodes. Each is first folded if it can be, or else replaced by its rule."""

    def __init__(self, opset: int, rules: Mapping[str, Rule]) -> None:
        self.opset, self.rules = opset, rules
        #: Boolean values that are true throughout, unless an index was out of range.
        self.guards: list[ir.Value] = []
        self._nodes: list[ir.Node] = []
        self._numbers = itertools.count()

    def value(self, dtype: Any, shape: Iterable[int]) -> ir.Value:
        kind = ir.DataType.from_numpy(np.dtype(dtype))
        return ir.val(f"v{next(self._numbers)}", kind, [int(size) for size in shape])

    def constant(self, array: Any, dtype: Any = None, label: str = "") -> ir.Value:
        """`label` says in the C where it came from."""
        array = np.asarray(array, dtype)
        value = self.value(array.dtype, array.shape)
        value.const_value, value.doc_string = ir.Tensor(array), label
        return value

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """An ONNX operator with one result."""
        return self.ops(op_type, inputs, attributes)[0]

    def ops(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: Mapping[str, Any],
        results: int = 1,
    ) -> list[ir.Value]:
        """An ONNX operator with any number of results."""
        outputs = [ir.val(f"v{next(self._numbers)}") for _ in range(results)]
        node = ir.node(op_type, self._values(inputs), attributes, outputs=outputs)
        fixed = all(value is None or value.const_value is not None for value in node.inputs)
        if fixed and op_type not in _REPEATING:
            return self._folded(node)
        self._infer_types(node)
        if fixed and size_of(outputs[0]) <= _SHORT:
            return self._folded(node)
        if not any(map(size_of, outputs)):
            return [self.constant(np.zeros(shape_of(x), dtype_of(x))) for x in outputs]
        return self._replaced(node)

    def own(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        results: Sequence[tuple[Any, Iterable[int]]],
        **attributes: Any,
    ) -> list[ir.Value]:
        """One of the compiler's own operators, with the dtype and shape of each result."""
        outputs = [self.value(dtype, shape) for dtype, shape in results]
        return self._replaced(ir.node(op_type, inputs, attributes, domain=OWN, outputs=outputs))

    def again(
        self, node: ir.Node, inputs: Sequence[ir.Value | None], **changes: Any
    ) -> list[ir.Value]:
        """The same operation on other inputs. One of our own keeps the shapes of its results."""
        attributes = attributes_of(node) | changes
        if node.domain == OWN:
            results = [(dtype_of(value), shape_of(value)) for value in node.outputs]
            return self.own(node.op_type, inputs, results, **attributes)
        return self.ops(node.op_type, inputs, attributes, len(node.outputs))

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        return x if shape_of(x) == tuple(shape) else self.op("Reshape", x, shape, allowzero=1)

    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value:
        return x if list(order) == sorted(order) else self.op("Transpose", x, perm=list(order))

    def expand(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        return x if shape_of(x) == tuple(shape) else self.op("Expand", x, shape)

    def cast(self, x: ir.Value, dtype: Any) -> ir.Value:
        kind = ir.DataType.from_numpy(np.dtype(dtype))
        return x if x.dtype == kind else self.op("Cast", x, to=int(kind))

    def narrow(self, x: ir.Value, axis: int, start: int, length: int) -> ir.Value:
        return self.op("Slice", x, [start], [start + length], [axis])

    def pad(self, x: ir.Value, axis: int, multiple: int) -> ir.Value:
        """With zeros at the end of an axis, up to a multiple of this length."""
        missing = -shape_of(x)[axis] % multiple
        return self.op("Pad", x, [0, missing], None, [axis]) if missing else x

    def reduce(self, kind: str, x: ir.Value, axes: Iterable[int], keep: bool = True) -> ir.Value:
        """`kind` is Sum, Mean, Max or Min."""
        axes = list(axes)
        return self.op(f"Reduce{kind}", x, axes, keepdims=int(keep)) if axes else x

    def graph(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
        """With only the nodes that these outputs need."""
        needed, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(filter(None, node.inputs))
                nodes.append(node)
        return ir.Graph(inputs, outputs, nodes=nodes[::-1], opset_imports={"": self.opset})

    def one_node_model(self, node: ir.Node) -> onnx.ModelProto:
        given = dict.fromkeys(filter(None, node.inputs))
        graph = helper.make_graph(
            [ir.serde.serialize_node(node)],
            node.op_type,
            [helper.make_value_info(str(value.name), _type_of(value)) for value in given],
            [helper.make_empty_tensor_value_info(str(value.name)) for value in node.outputs],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)])

    def _values(self, inputs: Sequence[Operand]) -> list[ir.Value | None]:
        # In `Where(condition, x, 0)`, the number goes with x.
        values = [x for x in inputs if isinstance(x, ir.Value)]
        like = next((x for x in values if x.dtype != ir.DataType.BOOL), None)
        found: list[ir.Value | None] = []
        for x in inputs:
            if x is None or isinstance(x, ir.Value):
                found.append(x)
            elif isinstance(x, int | float):
                found.append(self.constant(x, like and dtype_of(like)))
            else:
                found.append(self.constant(x, None if isinstance(x, np.ndarray) else np.int64))
        return found

    def _replaced(self, node: ir.Node) -> list[ir.Value]:
        rule = self.rules.get(node.op_type)
        if (results := rule and rule(self, node)) is None:
            self._nodes.append(node)
            return list(node.outputs)
        return [results] if isinstance(results, ir.Value) else list(results)

    def _folded(self, node: ir.Node) -> list[ir.Value]:
        from onnx.reference import ReferenceEvaluator

        given = list(filter(None, node.inputs))
        feeds = {str(value.name): constant_of(value) for value in given}
        try:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(self.one_node_model(node)).run(None, feeds)
        except Exception as error:
            raise unsupported(f"{node.op_type} ({first_line(error)})") from error
        label = next(filter(None, (value.doc_string for value in given)), "")
        return [self.constant(result, label=label) for result in results]

    def _infer_types(self, node: ir.Node) -> None:
        given = list(filter(None, node.inputs))
        short = {
            str(value.name): numpy_helper.from_array(array)
            for value in given
            if (array := constant_of(value)) is not None and array.size <= _SHORT
        }
        try:
            found = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self.opset),
                ir.serde.serialize_node(node),
                {str(value.name): _type_of(value) for value in given},
                short,
                opset_imports=[helper.make_opsetid("", self.opset)],
            )
        except Exception as error:
            raise unsupported(f"{node.op_type} ({first_line(error)})") from error
        for value in node.outputs:
            kind = found.get(str(value.name), onnx.TypeProto()).tensor_type
            sizes = kind.shape.dim
            if not kind.HasField("shape") or not all(size.HasField("dim_value") for size in sizes):
                raise unsupported(f"{node.op_type}, whose result has no fixed shape")
            value.dtype = ir.DataType(kind.elem_type)
            value.shape = ir.Shape([size.dim_value for size in sizes])


def rebuild(graph: ir.Graph, builder: Builder, rule: Rule | None = None) -> ir.Graph:
    """The same graph, written anew. `rule` sees each old node, with its inputs already replaced."""
    new = {value: builder.value(dtype_of(value), shape_of(value)) for value in graph.inputs}
    for old, value in new.items():
        value.meta.update(old.meta)

    def translated(value: ir.Value) -> ir.Value:
        if value not in new:
            new[value] = builder.constant(constant_of(value), label=value.doc_string or "")
        return new[value]

    for node in graph:
        for position, given in enumerate(node.inputs):
            node.replace_input_with(position, given and translated(given))
        results = rule and rule(builder, node)
        if results is None:
            results = builder.again(node, node.inputs)
        results = [results] if isinstance(results, ir.Value) else results
        new.update(zip(node.outputs, results, strict=True))
    return builder.graph([new[x] for x in graph.inputs], [translated(x) for x in graph.outputs])


def _type_of(value: ir.Value) -> onnx.TypeProto:
    assert value.dtype is not None
    return helper.make_tensor_type_proto(int(value.dtype), shape_of(value))
