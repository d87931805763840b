"""Resizing and sampling images, and the Fourier transform."""

import itertools

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.graph import (
    Builder,
    Rule,
    attributes_of,
    dtype_of,
    inputs_of,
    numbers,
    shape_of,
    unsupported,
)
from rlzoo.onnx_model.graph import attribute

# Keys's cubic kernel, with a = -0.75.
_NEAR, _FAR = (1.25, -2.25, 0, 1), (-0.75, 3.75, -6, 3)
#: For each neighbour's offset, its weight as a polynomial of its distance, highest power first.
_WEIGHTS: dict[str, dict[int, tuple[float, ...]]] = {
    "nearest": {0: (1,)},
    "linear": {0: (-1, 1), 1: (-1, 1)},
    "cubic": {-1: _FAR, 0: _NEAR, 1: _NEAR, 2: _FAR},
}


def _resize(b: Builder, node: ir.Node) -> ir.Value:
    """Each axis in turn, by the matrix that results from resizing an identity matrix."""
    x, shape, settings = inputs_of(node)[0], shape_of(node.outputs[0]), attributes_of(node)
    crops = settings.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or settings.pop("keep_aspect_ratio_policy", "stretch") != "stretch":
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
    """A weighted sum over each point's neighbours."""
    image, grid = inputs_of(node)
    batch, channels, *sizes = shape_of(image)
    points = b.reshape(grid, [batch, 1, -1, len(sizes)])
    # A point's coordinates come in the opposite order to the image's axes.
    along_axes = [
        _neighbours(b, node, b.op("Gather", points, np.array(-1 - axis), axis=3), size)
        for axis, size in enumerate(sizes)
    ]
    pixels, terms = b.reshape(image, [batch, channels, -1]), []
    for (place, weight), *others in itertools.product(*along_axes):
        for (index, factor), size in zip(others, sizes[1:], strict=True):
            place = b.op("Add", b.op("Mul", place, size), index)
            weight = b.op("Mul", weight, factor)
        place = b.expand(place, [batch, channels, shape_of(points)[2]])
        terms.append(b.op("Mul", b.op("GatherElements", pixels, place, axis=2), weight))
    return b.reshape(b.op("Sum", *terms), shape_of(node.outputs[0]))


def _neighbours(
    b: Builder, node: ir.Node, coordinate: ir.Value, size: int
) -> list[tuple[ir.Value, ir.Value]]:
    """Along one axis, each as its index and its weight. -1 and 1 are the ends of the axis."""
    mode, padding = attribute(node, "mode", "linear"), attribute(node, "padding_mode", "zeros")
    span = size - 1 if attribute(node, "align_corners") else size
    middle = (size - 1) / 2

    def padded(place: ir.Value) -> ir.Value:
        if padding == "reflection" and span:
            beyond = b.op("Abs", b.op("Sub", place, middle - span / 2))
            back = b.op("Abs", b.op("Sub", b.op("Mod", beyond, 2 * span, fmod=1), span))
            place = b.op("Sub", middle + span / 2, back)
        return place if padding == "zeros" else b.op("Clip", place, 0, size - 1)

    place = b.op("Add", b.op("Mul", coordinate, span / 2), middle)
    # As in torch, a bicubic sample stays where it is, and only its neighbours move inside.
    place = place if mode == "cubic" else padded(place)
    nearest, found = b.op("Round" if mode == "nearest" else "Floor", place), []
    for offset, (highest, *lower) in _WEIGHTS[mode].items():
        neighbour = b.op("Add", nearest, offset)
        distance = b.op("Abs", b.op("Sub", place, neighbour))
        neighbour = padded(neighbour) if mode == "cubic" else neighbour
        inside = b.op("Clip", neighbour, 0, size - 1)
        weight = b.constant(highest, dtype_of(place))
        for coefficient in lower:
            weight = b.op("Add", b.op("Mul", weight, distance), coefficient)
        weight = b.op("Mul", weight, b.cast(b.op("Equal", inside, neighbour), dtype_of(place)))
        found.append((b.cast(inside, np.int64), weight))
    return found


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
