"""Taking a graph down to an opset below torch's oldest, and to the oldest IR version.

ONNX's own version converter has no way down for LayerNormalization, Split, Pad and others.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, defs, helper

from rlzoo.errors import RlzooError
from rlzoo.runtime.export.portable.editing import Editor, attributes, graphs_in, replace

#: The oldest opset that torch's exporter writes by itself.
TORCH_OPSET = 18
_STANDARD = ("", "ai.onnx")
# Values that an attribute took on after it came, each with its first opset. A schema lists an
# attribute's values only in prose, so neither ONNX's checker nor ONNX Runtime refuses these.
_LATER_VALUES = {
    **dict.fromkeys(product(("ScatterElements", "ScatterND"), ["reduction"], ("max", "min")), 18),
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **dict.fromkeys(product(["GridSample"], ["mode"], ("linear", "cubic")), 20),
}
_REDUCTIONS = ("Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")


def lower_opset(model: onnx.ModelProto, opset: int) -> None:
    """Also for torch's oldest opset itself, in which its exporter writes some later forms."""
    editor = Editor(model)

    def rule(node: NodeProto) -> str | None:
        if node.domain not in _STANDARD:
            return None
        since, rewrite = _RULES.get(node.op_type, (0, None))
        if rewrite and opset < since and (result := rewrite(editor, node)):
            return result
        _fit_schema(editor, node, opset)
        return None

    editor.rewrite(rule)
    for imported in model.opset_import:
        if imported.domain in _STANDARD:
            imported.version = opset


def oldest_ir_version(model: onnx.ModelProto) -> None:
    graphs = list(graphs_in(model.graph))
    if not model.functions:
        used = {"", *(node.domain for graph in graphs for node in graph.node)}
        replace(model.opset_import, [entry for entry in model.opset_import if entry.domain in used])
    model.ir_version = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    for graph in graphs:
        # IR version 10 brought these. The exporter fills them with notes for itself.
        values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
        for part in (graph, *graph.node, *values):
            del part.metadata_props[:]


def _fit_schema(editor: Editor, node: NodeProto, opset: int) -> None:
    """Drop the attributes that came later and have their defaults. Refuse all else that did."""
    op = node.op_type
    versions = [v for v in range(opset, defs.onnx_opset_version() + 1) if defs.has(op, v)]
    current = defs.get_schema(op, max(versions[0], TORCH_OPSET))
    version = max(
        next(v for v in versions if _fits(editor, node, defs.get_schema(op, v), current)),
        *(_LATER_VALUES.get((op, a.name, a.s.decode()), opset) for a in node.attribute),
        opset,
    )
    if version > opset:
        raise RlzooError(f"its {op} needs opset {version}. Use --opset {version} or later.")
    known = defs.get_schema(op, opset).attributes
    replace(node.attribute, [a for a in node.attribute if a.name in known])


def _fits(editor: Editor, node: NodeProto, old: Any, current: Any) -> bool:
    if old.since_version == current.since_version:
        return True
    if node.op_type == "RoiAlign":
        # Its older form does not compute what the newer one does by default.
        return False
    for name, value in attributes(node).items():
        if name not in old.attributes:
            default = current.attributes[name].default_value if name in current.attributes else None
            if not (default and default.type and helper.get_attribute_value(default) == value):
                return False
    allowed = {rule.type_param_str: rule.allowed_type_strs for rule in old.type_constraints}
    for name, formal in zip(node.input, old.inputs, strict=False):
        if editor.dtype(name) and formal.type_str in allowed:
            held = f"tensor({TensorProto.DataType.Name(editor.dtype(name)).lower()})"
            if held not in allowed[formal.type_str]:
                return False
            if formal.is_homogeneous:
                # The other inputs of this type parameter must agree with it.
                allowed[formal.type_str] = [held]
    return bool(len(node.input) <= old.max_input)


def _drop(node: NodeProto, *names: str) -> None:
    replace(node.attribute, [a for a in node.attribute if a.name not in names])


def _reduction(editor: Editor, node: NodeProto) -> str | None:
    """The axes were an attribute."""
    axes = editor.value(node.input[1]) if node.input[1:] and node.input[1] else np.array([])
    if axes is None:
        return None
    if not axes.size and attributes(node).get("noop_with_empty_axes"):
        return None
    del node.input[1:]
    _drop(node, "noop_with_empty_axes")
    if axes.size:
        node.attribute.append(helper.make_attribute("axes", axes.ravel().tolist()))
    return None


def _split(editor: Editor, node: NodeProto) -> str | None:
    """Without sizes, the parts had to be equal."""
    settings, shape = attributes(node), editor.shape(node.input[0])
    if "num_outputs" in settings and shape and (length := shape[settings.get("axis", 0)]):
        size = -(-length // settings["num_outputs"])
        sizes = [min(size, length - start) for start in range(0, length, size)]
        node.input[1:] = [editor.constant(sizes)]
        _drop(node, "num_outputs")
    return None


def _pad(editor: Editor, node: NodeProto) -> str | None:
    """A circular padding puts the end of each axis before it, and its start after it."""
    x: str = node.input[0]
    pads, shape = editor.value(node.input[1]), editor.shape(x)
    if attributes(node).get("mode") != b"wrap" or pads is None or any(node.input[3:]):
        return None
    sides = pads.reshape(2, -1).T.tolist()
    sizes = [size or 0 for size in shape or [0] * len(sides)]
    if not all(0 <= pad <= size for both, size in zip(sides, sizes, strict=True) for pad in both):
        return None
    for axis, (before, after) in enumerate(sides):
        if before or after:
            size, along = sizes[axis], editor.constant([axis])
            parts = [
                editor.add("Slice", x, editor.constant([start]), editor.constant([end]), along)
                for start, end in ((size - before, size), (0, size), (0, after))
                if end > start
            ]
            x = editor.add("Concat", *parts, axis=axis)
    return x


def _shape(editor: Editor, node: NodeProto) -> str | None:
    if not (settings := attributes(node)):
        return None
    start, end = [settings.get("start", 0)], [settings.get("end", 2**31 - 1)]
    whole = editor.add("Shape", node.input[0])
    return editor.add("Slice", whole, editor.constant(start), editor.constant(end))


def _reshape(editor: Editor, node: NodeProto) -> str | None:
    """`allowzero` matters only to an empty tensor."""
    if 0 not in (editor.shape(node.output[0]) or ()):
        _drop(node, "allowzero")
    return None


def _layer_norm(editor: Editor, node: NodeProto) -> str | None:
    x, weight, *bias = filter(None, node.input)
    settings, shape = attributes(node), editor.shape(x)
    axis, half = settings.get("axis", -1), editor.dtype(x) == TensorProto.FLOAT16
    if axis >= 0 and shape is None:
        return None
    axes = list(range(axis if axis < 0 else axis - len(shape or ()), 0))
    x = editor.add("Cast", x, to=TensorProto.FLOAT) if half else x
    centred = editor.add("Sub", x, editor.add("ReduceMean", x, axes=axes))
    # With Pow, as runtimes expect it when they look for a layer norm to fuse.
    squares = editor.add("Pow", centred, editor.constant(2, TensorProto.FLOAT))
    epsilon = editor.constant(settings.get("epsilon", 1e-5), TensorProto.FLOAT)
    variance = editor.add("Add", editor.add("ReduceMean", squares, axes=axes), epsilon)
    y = editor.add("Div", centred, editor.add("Sqrt", variance))
    y = editor.add("Mul", editor.add("Cast", y, to=TensorProto.FLOAT16) if half else y, weight)
    return editor.add("Add", y, *bias) if bias else y


def _mish(editor: Editor, node: NodeProto) -> str | None:
    x = node.input[0]
    return editor.add("Mul", x, editor.add("Tanh", editor.add("Softplus", x)))


def _hard_swish(editor: Editor, node: NodeProto) -> str | None:
    x = node.input[0]
    return editor.add("Mul", x, editor.add("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _cast_like(editor: Editor, node: NodeProto) -> str | None:
    dtype = editor.dtype(node.input[1]) or editor.dtype(node.output[0])
    return editor.add("Cast", node.input[0], to=dtype) if dtype else None


def _triangle(editor: Editor, node: NodeProto) -> str | None:
    x, *offset = filter(None, node.input)
    rows, columns = (editor.shape(x) or [None, None])[-2:]
    if not rows or not columns or (k := editor.value(offset[0]) if offset else 0) is None:
        return None
    part = np.triu if attributes(node).get("upper", 1) else np.tril
    kept = editor.constant(part(np.ones((rows, columns)), np.ravel(k)[0]), TensorProto.BOOL)
    if editor.dtype(x) == TensorProto.BOOL:
        return editor.add("And", kept, x)
    return editor.add("Where", kept, x, editor.constant(0, editor.dtype(x)))


#: For each operator, the opset that brought its present form, and how to do without that.
_RULES: dict[str, tuple[int, Callable[[Editor, NodeProto], str | None] | None]] = {
    **{f"Reduce{name}": (18, _reduction) for name in _REDUCTIONS},
    "Pad": (19, _pad),
    "Split": (18, _split),
    "Mish": (18, _mish),
    "LayerNormalization": (17, _layer_norm),
    "Shape": (15, _shape),
    "CastLike": (15, _cast_like),
    "Reshape": (14, _reshape),
    "HardSwish": (14, _hard_swish),
    "Trilu": (14, _triangle),
}
