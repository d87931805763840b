"""Keeping float64 out of a graph, and uint8 out of all but a cast, as TensorRT needs."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from rlzoo.graph.operations import CASTS, MOVES

_ANY_DTYPE = ("Cast", "Shape", "Size")


def without_float64(model: ir.Model) -> None:
    """Make every value float32 that is float64, including the inputs and outputs."""
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Sub":
            _subtract_in_two_parts(node)
    for graph in model.graphs():
        made = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *made):
            if value.dtype == DataType.DOUBLE:
                value.dtype = DataType.FLOAT
            if value.const_value is not None and value.const_value.dtype == DataType.DOUBLE:
                value.const_value = ir.tensor(_narrowed(value.const_value.numpy()), name=value.name)
    for node in model.graph.all_nodes():
        for name, held in list(node.attributes.items()):
            if held.type == ir.AttributeType.TENSOR and held.value.dtype == DataType.DOUBLE:
                node.attributes[name] = ir.AttrTensor(
                    name, ir.tensor(_narrowed(held.value.numpy()))
                )
            elif name in ("to", "dtype") and held.value == DataType.DOUBLE:
                node.attributes[name] = ir.AttrInt64(name, DataType.FLOAT)


def _subtract_in_two_parts(node: ir.Node) -> None:
    """A mean that is large beside its std needs more digits than one float32 has."""
    x, subtracted = node.inputs
    mean = ir.convenience.get_const_tensor(subtracted) if subtracted else None
    if mean is None or mean.dtype != DataType.DOUBLE:
        return
    with np.errstate(all="ignore"):
        rest = np.nan_to_num(mean.numpy() - _narrowed(mean.numpy()), posinf=0, neginf=0)
    if rest.any():
        roughly = ir.node("Sub", [x, subtracted])
        constant = ir.node("Constant", [], {"value": ir.tensor(_narrowed(rest))})
        node.prepend([roughly, constant])
        node.replace_input_with(0, roughly.outputs[0])
        node.replace_input_with(1, constant.outputs[0])


def _narrowed(array: np.typing.NDArray[np.float64]) -> np.typing.NDArray[np.float32]:
    most = np.finfo(np.float32).max
    return np.array(np.where(np.isfinite(array), array.clip(-most, most), array), np.float32)


def cast_bytes_first(model: ir.Model) -> None:
    """Cast each uint8 input to float32, which holds it exactly, before anything moves it."""
    # The inputs as they were, since a cast that is dropped hands on floats that are meant as such.
    given = {node: node.inputs for node in model.graph.all_nodes()}
    # For each uint8 input, the float32 value that stands for it.
    floats = {
        x: _cast(x, DataType.FLOAT, model.graph[0])
        for x in model.graph.inputs
        if x.dtype == DataType.UINT8
    }
    # The results of moves, which held bytes and now hold floats.
    retyped: set[ir.Value] = set()
    for node, inputs in given.items():
        if not any(x in floats or x in retyped for x in inputs):
            continue
        is_output = any(result.is_graph_output() for result in node.outputs)
        moves = node.op_type in MOVES - CASTS or node.op_type == "Concat"
        if moves and not is_output:
            for position, x in enumerate(node.inputs[: None if node.op_type == "Concat" else 1]):
                if x is not None and x not in retyped:
                    node.replace_input_with(
                        position, floats.get(x) or _cast(x, DataType.FLOAT, node)
                    )
            for result in node.outputs:
                result.dtype = DataType.FLOAT
            retyped.update(node.outputs)
        elif node.op_type in _ANY_DTYPE and (x := node.inputs[0]) is not None:
            node.replace_input_with(0, floats.get(x, x))
            if node.attributes.get_int("to") == DataType.FLOAT and not is_output:
                node.outputs[0].replace_all_uses_with(floats.get(x, x))
        else:
            # Arithmetic on the bytes themselves wraps around, so it has to stay uint8.
            for position, x in enumerate(inputs):
                if x in retyped:
                    node.replace_input_with(position, _cast(x, DataType.UINT8, node))


def _cast(x: ir.Value, dtype: DataType, before: ir.Node) -> ir.Value:
    node = ir.node("Cast", [x], {"to": dtype})
    node.outputs[0].dtype = dtype
    before.prepend(node)
    return node.outputs[0]
