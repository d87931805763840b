"""Convs, pools and norms. Convs and pools are written channels-last, between two transposes."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.graph import (
    Builder,
    Rule,
    dtype_of,
    inputs_of,
    operands,
    shape_of,
    unsupported,
)
from rlzoo.compiler.lowering.products import dense
from rlzoo.onnx_model.graph import attribute


def _channels_last(b: Builder, x: ir.Value) -> ir.Value:
    return b.transpose(x, [0, *range(2, len(shape_of(x))), 1])


def _channels_first(b: Builder, x: ir.Value) -> ir.Value:
    rank = len(shape_of(x))
    return b.transpose(x, [0, rank - 1, *range(1, rank - 1)])


def _stated_pads(node: ir.Node, kernel: Sequence[int]) -> list[int]:
    """Before each spatial axis, and then after each."""
    mode, axes = attribute(node, "auto_pad", "NOTSET"), len(kernel)
    if not mode.startswith("SAME"):
        return list(attribute(node, "pads", [0] * 2 * axes))
    totals = [max(total, 0) for total in _overhang(node, kernel)]
    before = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
    return [*before, *(total - first for total, first in zip(totals, before, strict=True))]


def _overhang(node: ir.Node, kernel: Sequence[int]) -> list[int]:
    """How much longer than the input each axis must be, for the last window to fit."""
    ones = [1] * len(kernel)
    sizes = shape_of(inputs_of(node)[0])[2:], shape_of(node.outputs[0])[2:]
    steps = attribute(node, "strides", ones), attribute(node, "dilations", ones)
    return [
        (positions - 1) * stride + (length - 1) * dilation + 1 - size
        for size, positions, stride, dilation, length in zip(*sizes, *steps, kernel, strict=True)
    ]


def _windows(
    b: Builder, node: ir.Node, x: ir.Value, kernel: Sequence[int], fill: float = 0.0
) -> ir.Value:
    """[N, *size, C] -> [N, *positions, *kernel, C]"""
    ones, before = [1] * len(kernel), _stated_pads(node, kernel)[: len(kernel)]
    after = [max(n - first, 0) for n, first in zip(_overhang(node, kernel), before, strict=True)]
    shape = [shape_of(x)[0], *shape_of(node.outputs[0])[2:], *kernel, shape_of(x)[-1]]
    return b.own(
        "Windows",
        [x],
        [(dtype_of(x), shape)],
        strides=attribute(node, "strides", ones),
        dilations=attribute(node, "dilations", ones),
        pads=[*before, *after],
        fill=fill,
    )[0]


def _conv(b: Builder, node: ir.Node) -> ir.Value:
    x, weight, bias = operands(node, 3)
    outputs, inputs, *kernel = shape_of(weight)
    windows, groups = _windows(b, node, _channels_last(b, x), kernel), attribute(node, "group", 1)
    weight = b.transpose(weight, [*range(2, 2 + len(kernel)), 1, 0])
    if groups == 1:
        y = dense(
            b, windows, b.reshape(weight, [math.prod(kernel) * inputs, outputs]), len(kernel) + 1
        )
    else:
        # [..., *kernel, inputs, groups, 1] times [*kernel, inputs, groups, outputs of a group]
        rank = len(shape_of(windows))
        split = b.reshape(windows, [*shape_of(windows)[:-1], groups, inputs, 1])
        split = b.transpose(split, [*range(rank - 1), rank, rank - 1, rank + 1])
        terms = b.op("Mul", split, b.reshape(weight, [*kernel, inputs, groups, outputs // groups]))
        y = b.reduce("Sum", terms, range(len(kernel) + 1, rank), keep=False)
        y = b.reshape(y, [*shape_of(y)[:-2], outputs])
    return _channels_first(b, y if bias is None else b.op("Add", y, bias))


def _conv_transpose(b: Builder, node: ir.Node) -> ir.Value:
    """A conv with the kernel turned round, on the input with zeros between its elements."""
    x, weight, bias = operands(node, 3)
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET" or attribute(node, "output_shape"):
        raise unsupported("ConvTranspose without its pads")
    inputs, each, *kernel = shape_of(weight)
    axes, groups, ones = len(kernel), attribute(node, "group", 1), [1] * len(kernel)
    dilations, pads = attribute(node, "dilations", ones), attribute(node, "pads", [0] * axes)
    for number, stride in enumerate(attribute(node, "strides", ones)):
        axis, shape = number + 2, shape_of(x)
        spaced = b.pad(b.reshape(x, [*shape[: axis + 1], 1, *shape[axis + 1 :]]), axis + 1, stride)
        x = b.reshape(spaced, [*shape[:axis], shape[axis] * stride, *shape[axis + 1 :]])
        reach = (kernel[number] - 1) * dilations[number]
        before = reach - pads[number]
        after = shape_of(node.outputs[0])[axis] + reach - before - shape_of(x)[axis]
        x = b.op("Pad", x, [before, after], None, [axis])
    spatial = list(range(2, 2 + axes))
    turned = b.op("Slice", weight, [-1] * axes, [-(2**62)] * axes, spatial, [-1] * axes)
    turned = b.reshape(turned, [groups, inputs // groups, each, *kernel])
    turned = b.transpose(turned, [0, 2, 1, *range(3, 3 + axes)])
    turned = b.reshape(turned, [groups * each, inputs // groups, *kernel])
    return b.op("Conv", x, turned, bias, group=groups, dilations=dilations)


def _pool(b: Builder, node: ir.Node) -> ir.Value | list[ir.Value]:
    x, kernel = _channels_last(b, inputs_of(node)[0]), attribute(node, "kernel_shape")
    axes = range(len(kernel) + 1, 2 * len(kernel) + 1)
    if node.op_type == "MaxPool":
        least = -math.inf if dtype_of(x).kind == "f" else float(np.iinfo(dtype_of(x)).min)
        windows = _windows(b, node, x, kernel, least)
        largest = _channels_first(b, b.reduce("Max", windows, axes, keep=False))
        return largest if len(node.outputs) == 1 else [largest, _places(b, node, windows)]
    total = b.reduce("Sum", _windows(b, node, x, kernel), axes, keep=False)
    return _channels_first(b, b.op("Div", total, _counts(node, kernel).astype(dtype_of(x))))


def _places(b: Builder, node: ir.Node, windows: ir.Value) -> ir.Value:
    """Where in the flattened input each window of a max pool has its largest value."""
    if attribute(node, "storage_order"):
        raise unsupported("MaxPool with its indices by columns")
    shape, kernel = shape_of(inputs_of(node)[0]), attribute(node, "kernel_shape")
    flat = b.constant(np.arange(math.prod(shape)).reshape(shape), np.int64)
    places = _windows(b, node, _channels_last(b, flat), kernel)
    by_tap = [*shape_of(windows)[: len(kernel) + 1], math.prod(kernel), shape[1]]
    best = b.op("ArgMax", b.reshape(windows, by_tap), axis=-2)
    picked = b.op("GatherElements", b.reshape(places, by_tap), best, axis=-2)
    return _channels_first(b, b.op("Squeeze", picked, [-2]))


def _counts(
    node: ir.Node, kernel: Sequence[int]
) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
    """[*positions, 1]: how many elements each window of an average pool divides by."""
    pads, ones = _stated_pads(node, kernel), [1] * len(kernel)
    counts = np.ones((), np.int64)
    for axis, size in enumerate(shape_of(inputs_of(node)[0])[2:]):
        starts = (
            np.arange(shape_of(node.outputs[0])[axis + 2]) * attribute(node, "strides", ones)[axis]
        )
        taps = np.arange(kernel[axis]) * attribute(node, "dilations", ones)[axis]
        places = starts[:, None] + taps - pads[axis]
        low, high = 0, size
        if attribute(node, "count_include_pad"):
            low, high = -pads[axis], size + pads[axis + len(kernel)]
        counts = np.multiply.outer(counts, ((low <= places) & (places < high)).sum(1))
    return counts[..., None] if np.ptp(counts) else np.asarray(counts.flat[0])


def _global_pool(b: Builder, node: ir.Node) -> ir.Value:
    x = inputs_of(node)[0]
    kind = "Max" if node.op_type == "GlobalMaxPool" else "Mean"
    return b.reduce(kind, x, range(2, len(shape_of(x))))


def _standardised(b: Builder, node: ir.Node, x: ir.Value, axes: range) -> ir.Value:
    centred = b.op("Sub", x, b.reduce("Mean", x, axes))
    variance = b.reduce("Mean", b.op("Mul", centred, centred), axes)
    return b.op("Mul", centred, _inverse_std(b, node, variance))


def _inverse_std(b: Builder, node: ir.Node, variance: ir.Value) -> ir.Value:
    return b.op("Div", 1, b.op("Sqrt", b.op("Add", variance, attribute(node, "epsilon", 1e-5))))


def _by_channel(b: Builder, values: ir.Value, like: ir.Value) -> ir.Value:
    return b.reshape(values, [*shape_of(values), *[1] * (len(shape_of(like)) - 2)])


def _layer_norm(b: Builder, node: ir.Node) -> ir.Value:
    if len(node.outputs) > 1:
        raise unsupported("LayerNormalization with its statistics")
    x, scale, bias = operands(node, 3)
    rank = len(shape_of(x))
    y = _standardised(b, node, x, range(attribute(node, "axis", -1) % rank, rank))
    y = b.op("Mul", y, scale)
    return y if bias is None else b.op("Add", y, bias)


def _instance_norm(b: Builder, node: ir.Node) -> ir.Value:
    x, scale, bias = operands(node, 3)
    y = _standardised(b, node, x, range(2, len(shape_of(x))))
    return b.op("Add", b.op("Mul", y, _by_channel(b, scale, x)), _by_channel(b, bias, x))


def _batch_norm(b: Builder, node: ir.Node) -> ir.Value:
    if attribute(node, "training_mode"):
        raise unsupported("BatchNormalization in train mode")
    x, scale, bias, mean, variance = operands(node, 5)
    factor = b.op("Mul", scale, _inverse_std(b, node, variance))
    y = b.op("Mul", b.op("Sub", x, _by_channel(b, mean, x)), _by_channel(b, factor, x))
    return b.op("Add", y, _by_channel(b, bias, x))


def _lp_norm(b: Builder, node: ir.Node) -> ir.Value:
    x = inputs_of(node)[0]
    norm = b.op(f"ReduceL{attribute(node, 'p', 2)}", x, [attribute(node, "axis", -1)])
    return b.op("Where", b.op("Equal", norm, 0), x, b.op("Div", x, norm))


RULES: dict[str, Rule] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "GlobalMaxPool": _global_pool,
    "GlobalAveragePool": _global_pool,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "LpNormalization": _lp_norm,
}
