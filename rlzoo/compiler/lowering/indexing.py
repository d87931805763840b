"""Operators that move, repeat or pick elements."""

import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.graph import (
    Builder,
    Rule,
    attributes_of,
    constant_of,
    dtype_of,
    inputs_of,
    made_by,
    numbers,
    operands,
    shape_of,
    size_of,
    unsupported,
)
from rlzoo.compiler.views import row_major
from rlzoo.onnx_model.graph import attribute


def _reshape(b: Builder, node: ir.Node) -> ir.Value | None:
    x, shape = inputs_of(node)[0], shape_of(node.outputs[0])
    if earlier := made_by(x, "Reshape"):
        return b.reshape(inputs_of(earlier)[0], shape)
    return None if node.op_type == "Reshape" and shape_of(x) != shape else b.reshape(x, shape)


def _transpose(b: Builder, node: ir.Node) -> ir.Value | None:
    x = inputs_of(node)[0]
    if (order := attribute(node, "perm")) is None:
        return b.transpose(x, range(len(shape_of(x)))[::-1])
    if earlier := made_by(x, "Transpose"):
        return b.transpose(inputs_of(earlier)[0], [attribute(earlier, "perm")[i] for i in order])
    return x if list(order) == sorted(order) else None


def _slice(b: Builder, node: ir.Node) -> ir.Value | None:
    x, forwards = inputs_of(node)[0], min(numbers(node, 4) or [1]) > 0
    return x if forwards and shape_of(x) == shape_of(node.outputs[0]) else None


def _shape(b: Builder, node: ir.Node) -> ir.Value:
    shape = shape_of(inputs_of(node)[0])
    if node.op_type == "Size":
        return b.constant(math.prod(shape), np.int64)
    return b.constant(shape[attribute(node, "start") : attribute(node, "end")], np.int64)


def _filled(b: Builder, node: ir.Node) -> ir.Value:
    given = attribute(node, "value")
    element = np.float32(0) if given is None else given.numpy().reshape(())
    return b.expand(b.constant(element), shape_of(node.outputs[0]))


def _split(b: Builder, node: ir.Node) -> list[ir.Value]:
    x, axis = inputs_of(node)[0], attribute(node, "axis", 0)
    lengths = [shape_of(part)[axis] for part in node.outputs]
    starts = itertools.accumulate(lengths, initial=0)
    return [b.narrow(x, axis, start, n) for start, n in zip(starts, lengths, strict=False)]


def _concat(b: Builder, node: ir.Node) -> ir.Value | None:
    parts = [part for part in inputs_of(node) if size_of(part)]
    if len(parts) == 1:
        return parts[0]
    return None if len(parts) == len(node.inputs) else b.op("Concat", *parts, **attributes_of(node))


def _tile(b: Builder, node: ir.Node) -> ir.Value:
    x = inputs_of(node)[0]
    pairs = list(zip(numbers(node, 1) or (), shape_of(x), strict=True))
    spread = b.reshape(x, [n for _, length in pairs for n in (1, length)])
    return b.reshape(b.expand(spread, [*itertools.chain(*pairs)]), shape_of(node.outputs[0]))


def _pad(b: Builder, node: ir.Node) -> ir.Value:
    x, fill, pads = inputs_of(node)[0], operands(node, 3)[2], numbers(node, 1) or []
    axes, mode = numbers(node, 3) or range(len(shape_of(x))), attribute(node, "mode", "constant")
    fill = b.constant(0, dtype_of(x)) if fill is None else b.reshape(fill, ())
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        shape = list(shape_of(x))
        # A negative pad cuts.
        kept = shape[axis] + min(before, 0) + min(after, 0)
        x, ends = b.narrow(x, axis, max(-before, 0), kept), (max(before, 0), max(after, 0))
        if mode != "constant":
            x = b.op("Gather", x, np.pad(np.arange(kept), ends, mode), axis=axis)
            continue
        borders = []
        for shape[axis] in ends:
            borders.append(b.expand(fill, shape))
        x = b.op("Concat", borders[0], x, borders[1], axis=axis)
    return x


def _in_range(b: Builder, indices: ir.Value, lengths: int | list[int]) -> ir.Value:
    """From 0 up. An index can come from an observation, so one out of range moves inside."""
    indices = b.cast(indices, np.int64)
    limit = np.array(lengths, np.int64)
    inside = b.op("Clip", indices, -limit, limit - 1) if limit.ndim == 0 else None
    inside = inside or b.op("Min", b.op("Max", indices, -limit), limit - 1)
    b.guards.append(b.op("Equal", inside, indices))
    result = b.op("Where", b.op("Less", inside, 0), b.op("Add", inside, limit), inside)
    result.meta["in_range"] = True
    return result


def _gather(b: Builder, node: ir.Node) -> ir.Value | None:
    (x, indices), shape = operands(node, 2), shape_of(node.outputs[0])
    axis = attribute(node, "axis", 0) % len(shape_of(x))
    if indices.meta.get("in_range"):
        return None
    indices = _in_range(b, indices, shape_of(x)[axis])
    if (fixed := constant_of(indices)) is not None and (np.diff(fixed.ravel()) == 1).all():
        return b.reshape(b.narrow(x, axis, int(fixed.flat[0]), fixed.size), shape)
    return b.op("Gather", x, indices, axis=axis)


def _flat_indices(b: Builder, node: ir.Node) -> ir.Value:
    """For the Elements and ND operators: the flat position in the data of each element."""
    x, indices = operands(node, 2)
    shape, picked = shape_of(x), shape_of(indices)
    strides = list(row_major(shape))
    if node.op_type.endswith("Elements"):
        axis = attribute(node, "axis", 0) % len(shape)
        along = b.op("Mul", _in_range(b, indices, shape[axis]), strides[axis])
        grids = enumerate(np.indices(picked, sparse=True))
        start = sum((grid * strides[i] for i, grid in grids if i != axis), np.zeros((), np.int64))
        flat = b.op("Add", along, np.asarray(start))
    else:
        first = attribute(node, "batch_dims", 0)
        last = first + picked[-1]
        weighted = b.op("Mul", _in_range(b, indices, list(shape[first:last])), strides[first:last])
        batch = np.arange(math.prod(shape[:first])) * math.prod(shape[first:])
        start = batch.reshape(*shape[:first], *[1] * (len(picked) - first))
        flat = b.op("Add", b.reduce("Sum", weighted, [-1]), start)
        flat = b.op("Add", flat, np.arange(math.prod(shape[last:])))
    flat.meta["in_range"] = True
    return flat


def _gather_flat(b: Builder, node: ir.Node) -> ir.Value:
    x = inputs_of(node)[0]
    picked = b.op("Gather", b.reshape(x, [size_of(x)]), _flat_indices(b, node))
    return b.reshape(picked, shape_of(node.outputs[0]))


def _scatter(b: Builder, node: ir.Node) -> ir.Value:
    x, _, updates = inputs_of(node)
    if not size_of(updates):
        return x
    inputs, reduction = [x, _flat_indices(b, node), updates], attribute(node, "reduction", "none")
    if reduction == "mean":
        raise unsupported(f"{node.op_type} with a mean")
    return b.own("Scatter", inputs, [(dtype_of(x), shape_of(x))], reduction=reduction)[0]


def _one_hot(b: Builder, node: ir.Node) -> ir.Value:
    (indices, _, values), shape = operands(node, 3), shape_of(node.outputs[0])
    axis = attribute(node, "axis", -1) % len(shape)
    indices = b.reshape(b.cast(indices, np.int64), [*shape[:axis], 1, *shape[axis + 1 :]])
    classes = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))
    hit = b.op("Or", b.op("Equal", indices, classes), b.op("Equal", indices, classes - shape[axis]))
    return b.op("Where", hit, b.narrow(values, 0, 1, 1), b.narrow(values, 0, 0, 1))


def _hardmax(b: Builder, node: ir.Node) -> ir.Value:
    x, axis = inputs_of(node)[0], attribute(node, "axis", -1)
    best, values = b.op("ArgMax", x, axis=axis, keepdims=0), np.array([0, 1], dtype_of(x))
    hot = b.op("OneHot", best, np.array(shape_of(x)[axis]), values, axis=axis)
    # An action must never be chosen from NaN.
    return b.op("Where", b.op("IsNaN", x), x, hot)


def _eye(b: Builder, node: ir.Node) -> ir.Value:
    rows, columns = shape_of(result := node.outputs[0])
    return b.constant(np.eye(rows, columns, attribute(node, "k", 0)), dtype_of(result))


def _triangle(b: Builder, node: ir.Node) -> ir.Value:
    x, (diagonal,) = inputs_of(node)[0], numbers(node, 1) or [0]
    keep = np.triu if attribute(node, "upper", 1) else np.tril
    return b.op(
        "Where", keep(np.ones(shape_of(x)[-2:], bool), diagonal), x, np.zeros((), dtype_of(x))
    )


def _depth_to_space(b: Builder, node: ir.Node) -> ir.Value:
    x, block = inputs_of(node)[0], attribute(node, "blocksize")
    batch, channels, height, width = shape_of(x)
    if node.op_type == "SpaceToDepth":
        split = [channels, height // block, block, width // block, block]
        order = [0, 1, 3, 5, 2, 4] if attribute(node, "mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    elif attribute(node, "mode", "DCR") == "DCR":
        split, order = [block, block, channels // block**2, height, width], [0, 3, 4, 1, 5, 2]
    else:
        split, order = [channels // block**2, block, block, height, width], [0, 1, 4, 2, 5, 3]
    return b.reshape(b.transpose(b.reshape(x, [batch, *split]), order), shape_of(node.outputs[0]))


def _columns_to_image(b: Builder, node: ir.Node) -> ir.Value:
    """Each element is added where its window lay. That is found by folding an identity matrix."""
    (x, *sizes), shape = inputs_of(node), shape_of(node.outputs[0])
    taps, windows = shape_of(x)[1] // shape[1], shape_of(x)[2]
    identity = np.eye(taps * windows, dtype=dtype_of(x)).reshape(-1, taps, windows)
    matrix = b.reshape(b.op("Col2Im", identity, *sizes, **attributes_of(node)), [len(identity), -1])
    return b.reshape(b.op("MatMul", b.reshape(x, [*shape[:2], len(identity)]), matrix), shape)


#: A sequence is a Python list of values while the graph is lowered, and no part of the result.
ON_SEQUENCES = (
    *("SplitToSequence", "SequenceConstruct", "SequenceEmpty", "SequenceInsert", "SequenceAt"),
    "ConcatFromSequence",
)


def on_sequences(b: Builder, node: ir.Node, inputs: list[Any]) -> Any:
    kind, axis = node.op_type, attribute(node, "axis", 0)
    if kind in ("SequenceConstruct", "SequenceEmpty"):
        return inputs
    if kind == "ConcatFromSequence":
        stacked = attribute(node, "new_axis")
        parts = [b.op("Unsqueeze", x, [axis]) if stacked else x for x in inputs[0]]
        return b.op("Concat", *parts, axis=axis)
    given = inputs[2 if kind == "SequenceInsert" else 1 :]
    if (setting := constant_of(given[0]) if given else np.array(1)) is None:
        raise unsupported(f"{kind} with settings that depend on its input")
    if kind == "SequenceAt":
        return inputs[0][setting.item()]
    if kind == "SequenceInsert":
        place = setting.item() if given else len(inputs[0])
        return [*inputs[0][:place], inputs[1], *inputs[0][place:]]
    length = shape_of(inputs[0])[axis]
    ends = np.cumsum(setting) if setting.ndim else range(setting.item(), length, setting.item())
    edges = itertools.pairwise([0, *map(int, ends), *([] if setting.ndim else [length])])
    parts = [b.narrow(inputs[0], axis, start, end - start) for start, end in edges]
    keeps_axis = given or attribute(node, "keepdims", 1)
    return parts if keeps_axis else [b.op("Squeeze", x, [axis]) for x in parts]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    "Transpose": _transpose,
    "Slice": _slice,
    "Shape": _shape,
    "Size": _shape,
    "ConstantOfShape": _filled,
    "Split": _split,
    "Concat": _concat,
    "Tile": _tile,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": _gather_flat,
    "GatherND": _gather_flat,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "OneHot": _one_hot,
    "Hardmax": _hardmax,
    "EyeLike": _eye,
    "Trilu": _triangle,
    "Col2Im": _columns_to_image,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _depth_to_space,
}
