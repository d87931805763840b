"""Resizing and sampling images, and the Fourier transform."""

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.graph import (
    Builder,
    Rule,
    attribute,
    attributes_of,
    dtype_of,
    inputs_of,
    numbers,
    shape_of,
    unsupported,
)


def _resize(b: Builder, node: ir.Node) -> ir.Value:
    """Each axis in turn, by the matrix that results from resizing an identity matrix."""
    x, shape, settings = inputs_of(node)[0], shape_of(node.outputs[0]), attributes_of(node)
    if settings.pop("keep_aspect_ratio_policy", "stretch") != "stretch" or numbers(node, 1):
        raise unsupported("Resize of a region")
    axes = [axis % len(shape) for axis in settings.pop("axes", range(len(shape)))]
    scales = dict(zip(axes, numbers(node, 2) or (), strict=False))
    for axis in axes:
        old, new = shape_of(x)[axis], shape[axis]
        if old == new and scales.get(axis, 1) == 1:
            continue
        target = [np.array([1, scales[axis]], np.float32)] if scales else [None, [old, new]]
        matrix = b.op("Resize", np.eye(old, dtype=np.float32), None, *target, **settings)
        if settings.get("mode", "nearest") == "nearest":
            x = b.op("Gather", x, b.op("ArgMax", matrix, keepdims=0), axis=axis)
            continue
        order = list(range(len(shape)))
        order[axis], order[-1] = order[-1], order[axis]
        x = b.transpose(b.op("MatMul", b.transpose(x, order), b.cast(matrix, dtype_of(x))), order)
    return x


def _grid_sample(b: Builder, node: ir.Node) -> ir.Value:
    (image, grid), mode = inputs_of(node), attribute(node, "mode", "linear")
    padding = attribute(node, "padding_mode", "zeros")
    if len(shape_of(image)) != 4 or mode == "cubic" or padding == "reflection":
        raise unsupported("GridSample in 3D, bicubic or with reflection")
    batch, channels, height, width = shape_of(image)
    points = b.reshape(grid, [batch, 1, -1, 2])

    def taps(axis: int, size: int) -> list[tuple[ir.Value, ir.Value]]:
        """The neighbours along one axis, each as its index and its weight."""
        place = b.reshape(b.narrow(points, 3, axis, 1), shape_of(points)[:3])
        scale = (size - 1) / 2 if attribute(node, "align_corners") else size / 2
        place = b.op("Add", b.op("Mul", place, scale), (size - 1) / 2)
        place = b.op("Clip", place, 0, size - 1) if padding == "border" else place
        nearest = b.op("Round" if mode == "nearest" else "Floor", place)
        found = []
        for neighbour in [nearest] if mode == "nearest" else [nearest, b.op("Add", nearest, 1)]:
            inside = b.op("Clip", neighbour, 0, size - 1)
            weight = b.cast(b.op("Equal", inside, neighbour), dtype_of(image))
            if mode != "nearest":
                distance = b.op("Abs", b.op("Sub", place, neighbour))
                weight = b.op("Mul", weight, b.op("Sub", 1, distance))
            found.append((b.cast(inside, np.int64), weight))
        return found

    pixels, terms = b.reshape(image, [batch, channels, height * width]), []
    for row, row_weight in taps(1, height):
        for column, column_weight in taps(0, width):
            places = b.op("Add", b.op("Mul", row, width), column)
            places = b.expand(places, [batch, channels, shape_of(points)[2]])
            picked = b.op("GatherElements", pixels, places, axis=2)
            terms.append(b.op("Mul", picked, b.op("Mul", row_weight, column_weight)))
    return b.reshape(b.op("Sum", *terms), shape_of(node.outputs[0]))


def _fourier(b: Builder, node: ir.Node) -> ir.Value:
    """A product with the matrix that results from transforming an identity matrix."""
    x, result = inputs_of(node)[0], shape_of(node.outputs[0])
    rank, (axis,) = len(result), numbers(node, 2) or [-2]
    axis %= rank
    order = [*(other for other in range(rank - 1) if other != axis), axis, rank - 1]
    *others, length, parts = shape_of(x := b.transpose(x, order))
    identity = np.eye(length * parts, dtype=dtype_of(x)).reshape(-1, length, parts)
    settings = [node.inputs[1] if len(node.inputs) > 1 else None, np.array(1, np.int64)]
    matrix = b.op("DFT", identity, *settings, **attributes_of(node))
    y = b.op("MatMul", b.reshape(x, [*others, -1]), b.reshape(matrix, [length * parts, -1]))
    return b.transpose(b.reshape(y, [result[i] for i in order]), np.argsort(order).tolist())


RULES: dict[str, Rule] = {"Resize": _resize, "GridSample": _grid_sample, "DFT": _fourier}
