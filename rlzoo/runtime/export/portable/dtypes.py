"""Keeping float64 out of a graph, and uint8 out of all but a cast, as TensorRT needs."""

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper

from rlzoo.runtime.export.portable.editing import Editor, graphs_in

# These only move the values of their first input, or for Concat of all.
_MOVES = (
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "Concat"),
)
_ANY_DTYPE = ("Cast", "Shape", "Size")


def without_float64(model: onnx.ModelProto) -> None:
    """Also in its inputs and outputs."""
    editor = Editor(model)

    def subtract_in_two_parts(node: NodeProto) -> str | None:
        # A mean that is large beside its std needs more digits than one float32 has.
        if node.op_type != "Sub" or editor.dtype(node.input[1]) != TensorProto.DOUBLE:
            return None
        if (mean := editor.value(node.input[1])) is None:
            return None
        rest = np.nan_to_num(mean - _narrowed(mean), posinf=0, neginf=0)
        if not rest.any():
            return None
        roughly = editor.add("Sub", *node.input)
        return editor.add("Sub", roughly, editor.constant(rest, TensorProto.FLOAT))

    with np.errstate(all="ignore"):
        editor.rewrite(subtract_in_two_parts)
    for graph in graphs_in(model.graph):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(a.t for a in attributes if a.HasField("t"))):
            if tensor.data_type == TensorProto.DOUBLE:
                narrow = _narrowed(numpy_helper.to_array(tensor))
                tensor.CopyFrom(numpy_helper.from_array(narrow, tensor.name))
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.DOUBLE:
                attribute.i = TensorProto.FLOAT
        for info in (*graph.input, *graph.output, *graph.value_info):
            if info.type.tensor_type.elem_type == TensorProto.DOUBLE:
                info.type.tensor_type.elem_type = TensorProto.FLOAT


def _narrowed(array: np.typing.NDArray[np.float64]) -> np.typing.NDArray[np.float32]:
    most = np.finfo(np.float32).max
    return np.array(np.where(np.isfinite(array), array.clip(-most, most), array), np.float32)


def cast_bytes_first(model: onnx.ModelProto) -> None:
    """Each uint8 input becomes float32, which holds it exactly, before anything moves it."""
    editor = Editor(model)
    ports = {port.name for port in model.graph.input}
    outputs = {port.name for port in model.graph.output}
    #: For a uint8 value, the float32 one that stands for it.
    floats: dict[str, str] = {}
    retyped: set[str] = set()

    def as_float(name: str) -> str:
        if name not in floats:
            floats[name] = editor.add("Cast", name, to=TensorProto.FLOAT)
        return floats[name]

    def rule(node: NodeProto) -> None:
        ours = [
            number
            for number, name in enumerate(node.input)
            if name in retyped or (name in ports and editor.dtype(name) == TensorProto.UINT8)
        ]
        if not ours:
            return
        if node.op_type in _MOVES and outputs.isdisjoint(node.output):
            for number in range(len(node.input) if node.op_type == "Concat" else 1):
                node.input[number] = as_float(node.input[number])
            floats.update({name: name for name in node.output})
            retyped.update(node.output)
        elif node.op_type in _ANY_DTYPE:
            node.input[0] = as_float(node.input[0])
        else:
            # Arithmetic on the bytes themselves wraps around, so it has to stay uint8.
            for number in (n for n in ours if node.input[n] in retyped):
                node.input[number] = editor.add("Cast", node.input[number], to=TensorProto.UINT8)

    editor.rewrite(rule)
    for graph in graphs_in(model.graph):
        for info in (info for info in graph.value_info if info.name in retyped):
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    _drop_idle_casts(model, {*floats.values()}, outputs)


def _drop_idle_casts(model: onnx.ModelProto, floats: set[str], outputs: set[str]) -> None:
    same: dict[str, str] = {}
    for node in model.graph.node:
        node.input[:] = [same.get(name, name) for name in node.input]
        to_float = node.op_type == "Cast" and any(
            a.name == "to" and a.i == TensorProto.FLOAT for a in node.attribute
        )
        if to_float and node.input[0] in floats and node.output[0] not in outputs:
            same[node.output[0]] = node.input[0]
