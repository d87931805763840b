"""Taking a graph down to an opset below torch's oldest, and to the oldest IR version.

ONNX's own version converter has no way down for LayerNormalization, Split, Pad and others.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import defs, helper
from onnx_ir import DataType
from onnx_ir.passes import common as passes

from rlzoo.errors import RlzooError
from rlzoo.onnx_model.graph import STANDARD_DOMAINS, attribute

#: The oldest opset that torch's exporter writes by itself.
TORCH_OPSET = 18
# Values that an attribute took on after it came, each with its first opset. A schema lists an
# attribute's values only in prose, so neither ONNX's checker nor ONNX Runtime refuses these.
_LATER_VALUES = {
    **dict.fromkeys(product(("ScatterElements", "ScatterND"), ["reduction"], ("max", "min")), 18),
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **dict.fromkeys(product(["GridSample"], ["mode"], ("linear", "cubic")), 20),
}
_REDUCTIONS = ("Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")


def lower_opset(model: ir.Model, opset: int) -> None:
    """This is needed for TORCH_OPSET too, in which torch's exporter writes some later forms."""
    for node in list(model.graph.all_nodes()):
        if node.domain not in STANDARD_DOMAINS:
            continue
        since, rewrite = _REWRITES.get(node.op_type, (0, None))
        if rewrite and opset < since and (result := rewrite(node)):
            assert node.graph is not None
            ir.convenience.replace_nodes_and_values(
                node.graph, node, [node], [], node.outputs[:1], [result]
            )
        else:
            _fit_schema(node, opset)
    for domain in model.opset_imports.keys() & STANDARD_DOMAINS:
        model.opset_imports[domain] = opset


def tidy(model: ir.Model) -> None:
    """Drop whatever no output needs, and give each new value a name of its own."""
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def oldest_ir_version(model: ir.Model) -> None:
    passes.RemoveUnusedOpsetsPass()(model)
    opsets = [helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    model.ir_version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    # IR version 10 brought these. The exporter fills them with notes for itself.
    for graph in model.graphs():
        made = (value for node in graph for value in node.outputs)
        for part in (graph, *graph, *graph.inputs, *graph.initializers.values(), *made):
            part.metadata_props.clear()


def _fit_schema(node: ir.Node, opset: int) -> None:
    """Drop the attributes that came later and have their defaults. Refuse all else that did."""
    op = node.op_type
    versions = [v for v in range(opset, defs.onnx_opset_version() + 1) if defs.has(op, v)]
    current = defs.get_schema(op, max(versions[0], TORCH_OPSET))
    texts = (held for held in node.attributes.values() if held.type == ir.AttributeType.STRING)
    version = max(
        next(v for v in versions if _fits(node, defs.get_schema(op, v), current)),
        *(_LATER_VALUES.get((op, held.name, held.value), opset) for held in texts),
        opset,
    )
    if version > opset:
        raise RlzooError(f"its {op} needs opset {version}. Use --opset {version} or later.")
    for name in node.attributes.keys() - defs.get_schema(op, opset).attributes.keys():
        del node.attributes[name]


def _fits(node: ir.Node, old: Any, current: Any) -> bool:
    if old.since_version == current.since_version:
        return True
    if node.op_type == "RoiAlign":
        # Its older form does not compute what the newer one does by default.
        return False
    for name in node.attributes.keys() - old.attributes.keys():
        default = current.attributes[name].default_value if name in current.attributes else None
        if not (default and default.type):
            return False
        if ir.serde.deserialize_attribute(default).value != attribute(node, name):
            return False
    allowed = {rule.type_param_str: rule.allowed_type_strs for rule in old.type_constraints}
    for value, formal in zip(node.inputs, old.inputs, strict=False):
        if value and value.dtype and formal.type_str in allowed:
            held = f"tensor({value.dtype.name.lower()})"
            if held not in allowed[formal.type_str]:
                return False
            if formal.is_homogeneous:
                # The other inputs of this type parameter must agree with it.
                allowed[formal.type_str] = [held]
    return bool(len(node.inputs) <= old.max_input)


# A rewrite returns the value that replaces the node's result, or None to keep the node, which it
# may have changed.


def _op(before: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
    """Insert a node ahead of `before`, and return its result."""
    node = ir.node(op_type, inputs, attributes)
    before.prepend(node)
    return node.outputs[0]


def _constant(before: ir.Node, value: Any, dtype: DataType = DataType.INT64) -> ir.Value:
    return _op(before, "Constant", value=ir.tensor(np.array(value, dtype.numpy())))


def _constant_input(node: ir.Node, position: int, if_absent: Any = None) -> Any:
    """That input as an array, or None if it is no constant."""
    if position >= len(node.inputs) or (value := node.inputs[position]) is None:
        return if_absent
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _sizes(value: ir.Value | None) -> list[int | None]:
    """The shape, with None for a free axis. It is empty if the rank is not known."""
    return [size if isinstance(size, int) else None for size in (value and value.shape) or ()]


def _reduction(node: ir.Node) -> None:
    """The axes were an attribute."""
    axes = _constant_input(node, 1, if_absent=np.array([]))
    if axes is None or (not axes.size and attribute(node, "noop_with_empty_axes")):
        return
    node.resize_inputs(1)
    node.attributes.pop("noop_with_empty_axes", None)
    if axes.size:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes.ravel().tolist())


def _split(node: ir.Node) -> None:
    """Without sizes, the parts had to be equal."""
    parts, shape = attribute(node, "num_outputs"), _sizes(node.inputs[0])
    if parts and shape and (length := shape[attribute(node, "axis", 0)]):
        size = -(-length // parts)
        sizes = [min(size, length - start) for start in range(0, length, size)]
        node.resize_inputs(2)
        node.replace_input_with(1, _constant(node, sizes))
        del node.attributes["num_outputs"]


def _pad(node: ir.Node) -> ir.Value | None:
    """A circular padding puts the end of each axis before it, and its start after it."""
    x, pads = node.inputs[0], _constant_input(node, 1)
    if attribute(node, "mode") != "wrap" or pads is None or any(node.inputs[3:]):
        return None
    sides = pads.reshape(2, -1).T.tolist()
    sizes = [size or 0 for size in _sizes(x) or [0] * len(sides)]
    if not all(0 <= pad <= size for both, size in zip(sides, sizes, strict=True) for pad in both):
        return None
    if not pads.any():
        return _op(node, "Identity", x)
    for axis, (before, after) in enumerate(sides):
        if before or after:
            size, along = sizes[axis], _constant(node, [axis])
            parts = [
                _op(node, "Slice", x, _constant(node, [start]), _constant(node, [end]), along)
                for start, end in ((size - before, size), (0, size), (0, after))
                if end > start
            ]
            x = _op(node, "Concat", *parts, axis=axis)
    return x


def _shape(node: ir.Node) -> ir.Value | None:
    if not node.attributes:
        return None
    start, end = [attribute(node, "start", 0)], [attribute(node, "end", 2**31 - 1)]
    whole = _op(node, "Shape", node.inputs[0])
    return _op(node, "Slice", whole, _constant(node, start), _constant(node, end))


def _reshape(node: ir.Node) -> None:
    """`allowzero` matters only to an empty tensor."""
    if 0 not in _sizes(node.outputs[0]):
        node.attributes.pop("allowzero", None)


def _layer_norm(node: ir.Node) -> ir.Value | None:
    x, weight, *bias = filter(None, node.inputs)
    axis, rank, half = attribute(node, "axis", -1), len(_sizes(x)), x.dtype == DataType.FLOAT16
    if axis >= 0 and not rank:
        return None
    axes = list(range(axis if axis < 0 else axis - rank, 0))
    x = _op(node, "Cast", x, to=DataType.FLOAT) if half else x
    centred = _op(node, "Sub", x, _op(node, "ReduceMean", x, axes=axes))
    # With Pow, as runtimes expect it when they look for a layer norm to fuse.
    squares = _op(node, "Pow", centred, _constant(node, 2, DataType.FLOAT))
    epsilon = _constant(node, attribute(node, "epsilon", 1e-5), DataType.FLOAT)
    variance = _op(node, "Add", _op(node, "ReduceMean", squares, axes=axes), epsilon)
    y = _op(node, "Div", centred, _op(node, "Sqrt", variance))
    y = _op(node, "Mul", _op(node, "Cast", y, to=DataType.FLOAT16) if half else y, weight)
    return _op(node, "Add", y, *bias) if bias else y


def _mish(node: ir.Node) -> ir.Value:
    x = node.inputs[0]
    return _op(node, "Mul", x, _op(node, "Tanh", _op(node, "Softplus", x)))


def _hard_swish(node: ir.Node) -> ir.Value:
    x = node.inputs[0]
    return _op(node, "Mul", x, _op(node, "HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _cast_like(node: ir.Node) -> ir.Value | None:
    x, like = filter(None, node.inputs)
    dtype = like.dtype or node.outputs[0].dtype
    return _op(node, "Cast", x, to=dtype) if dtype else None


def _triangle(node: ir.Node) -> ir.Value | None:
    x, *_ = filter(None, node.inputs)
    rows, columns = (_sizes(x) or [None, None])[-2:]
    if not (rows and columns and x.dtype) or (k := _constant_input(node, 1, if_absent=0)) is None:
        return None
    part = np.triu if attribute(node, "upper", 1) else np.tril
    kept = _constant(node, part(np.ones((rows, columns)), np.ravel(k)[0]), DataType.BOOL)
    if x.dtype == DataType.BOOL:
        return _op(node, "And", kept, x)
    return _op(node, "Where", kept, x, _constant(node, 0, x.dtype))


#: For each operator, the opset that brought its present form, and how to do without that.
_REWRITES: dict[str, tuple[int, Callable[[ir.Node], ir.Value | None] | None]] = {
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
