"""The C that calls a function in kernels/, for each operator that is more than a loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import onnx_ir as ir

from rlzoo.compiler.c_text import c_type, index, loops
from rlzoo.compiler.graph import (
    dtype_of,
    inputs_of,
    numbers,
    operands,
    shape_of,
    size_of,
)
from rlzoo.compiler.target import Target
from rlzoo.compiler.views import View, merged_axes
from rlzoo.onnx_model.graph import attribute

_PRECISIONS = {"float32": "FLOAT32", "uint16": "BFLOAT16", "uint8": "INT8"}
_COMBINATIONS = {"none": "=", "add": "+", "mul": "*", "max": ">", "min": "<"}


class ValueViews(Protocol):
    """Where the values of a graph lie."""

    target: Target

    def view(self, value: ir.Value) -> View: ...

    def contiguous(self, value: ir.Value) -> View:
        """Its view, after a copy if that is not row-major."""

    def result(self, value: ir.Value) -> View:
        """Where to write it."""


@dataclass(frozen=True)
class Body:
    """The body of a function. Its parameters are named by `reads` and `writes`."""

    lines: list[str]
    reads: dict[str, View]
    writes: dict[str, View]
    #: The files in kernels/ that it needs, each with the type that stands for its ELEMENT.
    needs: list[tuple[str, str]] = field(default_factory=list)


def _dense(node: ir.Node, values: ValueViews) -> Body:
    x, weight, bias, residual, scale, x_scale = operands(node, 6)
    optional = {"bias": bias, "residual": residual, "scale": scale, "x_scale": x_scale}
    reads = {"weight": values.contiguous(weight)}
    reads |= {name: values.contiguous(value) for name, value in optional.items() if value}
    given = {name: name if name in reads else "NULL" for name in optional}
    out, batch_axes = values.result(node.outputs[0]), attribute(node, "batch_axes", 0)
    first_depth = len(shape_of(x)) - attribute(node, "depth_axes")

    def layout(view: View) -> tuple[list[int], list[list[int]], list[int], list[int]]:
        """The rows' loops, with their strides in the input and the result; then the depth's."""
        own = slice(batch_axes, first_depth)
        rows = merged_axes(view.shape[own], [view.strides[own], out.strides[own]])
        lengths, (strides,) = merged_axes(view.shape[first_depth:], [view.strides[first_depth:]])
        return *rows, lengths or [1], strides or [1]

    rows, strides, depth, depth_strides = layout(view := values.view(x))
    group = 4 // view.dtype.itemsize
    if len(rows) > 3 or len(depth) > 2 or depth_strides[-1] != 1 or depth[-1] % group:
        rows, strides, depth, depth_strides = layout(view := values.contiguous(x))
    reads["x"], width, relu = view, out.shape[-1], attribute(node, "relu")
    runs, run_stride = (depth[0], depth_strides[0]) if len(depth) == 2 else (1, 0)
    if values.target.portable:
        counters = [f"i{axis}" for axis in range(len(rows))]
        source, place = (
            _moved(name, counters, own) for name, own in zip(("x", "out"), strides, strict=True)
        )
        kernel = attribute(node, "kernel")
        scaling = {
            "dense": "",
            "dense_int8": f"{attribute(node, 'most')}, scale, ",
            "dense_small": f"{given['scale']}, ",
        }
        call = (
            f"{kernel}({source}, {runs}, {run_stride}, {depth[-1]}, weight, {scaling[kernel]}"
            f"{given['bias']}, {place}, {width}, {relu});"
        )
        needs = [(f"{kernel}.h", c_type(dtype_of(weight)))]
        return Body(loops(counters, rows, [call]), reads, {"out": out}, needs)

    def three(numbers: list[int], filler: int) -> str:
        return "{" + ", ".join(map(str, [filler] * (3 - len(numbers)) + numbers)) + "}"

    per_scale = math.prod(rows) // size_of(x_scale) if x_scale else 1
    lines = [
        "static const dense_shape shape = {",
        f"    .rows = {three(rows, 1)}, .x_strides = {three(strides[0], 0)}, "
        f".out_strides = {three(strides[1], 0)},",
        f"    .runs = {runs}, .run_stride = {run_stride}, .run_length = {depth[-1]}, "
        f".width = {width}, .rows_per_scale = {per_scale}, .relu = {relu},",
    ]
    # Where a window's lines lie end to end, they have become one run.
    if (down := attribute(node, "lines")) and down[1] == runs:
        axes = (", ".join(map(str, axis)) for axis in (down, attribute(node, "pixels")))
        lines.append("    .lines = {{{}}}, .pixels = {{{}}}".format(*axes))
    lines.append("};")
    counters = [f"i{axis}" for axis in range(batch_axes)]
    at = {
        n: _moved(n, counters, v.strides[:batch_axes])
        for n, v in (reads | {"out": out}).items()
        if n in ("x", "weight", "residual", "out")
    }
    height, vectors = attribute(node, "tile")
    call = (
        f"dense_in_tiles(&shape, {_PRECISIONS[view.dtype.name]}, {height}, {vectors}, {at['x']}, "
        f"{at['weight']}, {given['scale']}, {given['x_scale']}, {given['bias']}, "
        f"{at.get('residual', 'NULL')}, {at['out']});"
    )
    lines += loops(counters, out.shape[:batch_axes], [call])
    return Body(lines, reads, {"out": out}, [("tiles.h", "")])


def _moved(name: str, counters: list[str], strides: list[int] | tuple[int, ...]) -> str:
    return f"{name} + {index(counters, strides)}" if any(strides) else name


def _layer_arrays(node: ir.Node, values: ValueViews) -> tuple[dict[str, View], str]:
    """The input, weight, bias and residual that a layer has, and all four as arguments."""
    named = dict(zip(("x", "weight", "bias", "residual"), operands(node, 4), strict=True))
    reads = {name: values.contiguous(value) for name, value in named.items() if value}
    return reads, ", ".join(name if name in reads else "NULL" for name in named)


def _sparse_dense(node: ir.Node, values: ValueViews) -> Body:
    reads, arrays = _layer_arrays(node, values)
    writes = dict(zip(("out", "nonzero", "sums"), map(values.result, node.outputs), strict=True))
    sizes = f"{reads['x'].size}, {writes['out'].size}, {attribute(node, 'relu')}"
    call = f"dense_skipping_zeros({sizes}, {arrays}, nonzero, sums, out);"
    return Body([call], reads, writes, [("tiles.h", ""), ("sparse.h", "")])


def _winograd(node: ir.Node, values: ValueViews) -> Body:
    reads, arrays = _layer_arrays(node, values)
    out, scratch = map(values.result, node.outputs)
    images, height, width, channels = reads["x"].shape
    _, out_height, out_width, filters = out.shape
    (top, left, *_), tile = attribute(node, "pads"), attribute(node, "tile")
    lines = [
        "static const winograd_shape shape = {",
        f"    .images = {images}, .height = {height}, .width = {width}, .channels = {channels},",
        f"    .out_height = {out_height}, .out_width = {out_width}, .filters = {filters},",
        f"    .top = {top}, .left = {left}, .group = {attribute(node, 'group')}, "
        f".rectify = {attribute(node, 'rectify')}, .relu = {attribute(node, 'relu')}",
        "};",
        f"winograd(&shape, {tile[0]}, {tile[1]}, {arrays}, scratch, out);",
    ]
    needs = [("tiles.h", ""), ("winograd.h", "")]
    return Body(lines, reads, {"out": out, "scratch": scratch}, needs)


def _along_axis(name: str, node: ir.Node, values: ValueViews, axis: int, *settings: int) -> Body:
    """For the kernels that see their input as [outer, length, inner]."""
    x = values.contiguous(inputs_of(node)[0])
    axis, element = axis % len(x.shape), c_type(x.dtype)
    reads = {"x": x}
    if name == "gather":
        reads["indices"] = values.contiguous(operands(node, 2)[1])
    writes = dict(zip(("out", "places"), map(values.result, node.outputs), strict=False))
    sizes = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]), *settings)
    arguments = ", ".join([*map(str, sizes), *reads, *writes])
    return Body([f"{name}_{element}({arguments});"], reads, writes, [(f"{name}.h", element)])


def _gather(node: ir.Node, values: ValueViews) -> Body:
    count = size_of(operands(node, 2)[1])
    return _along_axis("gather", node, values, attribute(node, "axis", 0), count)


def _arg_extreme(node: ir.Node, values: ValueViews) -> Body:
    settings = int(node.op_type == "ArgMax"), attribute(node, "select_last_index", 0)
    return _along_axis("arg_extreme", node, values, attribute(node, "axis", 0), *settings)


def _top_k(node: ir.Node, values: ValueViews) -> Body:
    axis = attribute(node, "axis", -1)
    count, largest = shape_of(node.outputs[0])[axis], attribute(node, "largest", 1)
    return _along_axis("top_k", node, values, axis, count, largest)


def _cumulative_sum(node: ir.Node, values: ValueViews) -> Body:
    (axis,) = numbers(node, 1) or [0]
    settings = attribute(node, "exclusive", 0), attribute(node, "reverse", 0)
    return _along_axis("cumulative_sum", node, values, axis, *settings)


def _scatter(node: ir.Node, values: ValueViews) -> Body:
    reads = dict(
        zip(("x", "indices", "updates"), map(values.contiguous, operands(node, 3)), strict=True)
    )
    element, how = c_type(reads["x"].dtype), _COMBINATIONS[attribute(node, "reduction")]
    sizes = f"{reads['x'].size}, {reads['updates'].size}, '{how}'"
    call = f"scatter_{element}({sizes}, x, indices, updates, out);"
    return Body([call], reads, {"out": values.result(node.outputs[0])}, [("scatter.h", element)])


BODIES: dict[str, Callable[[ir.Node, ValueViews], Body]] = {
    "Dense": _dense,
    "SparseDense": _sparse_dense,
    "Winograd": _winograd,
    "Gather": _gather,
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "TopK": _top_k,
    "CumSum": _cumulative_sum,
    "Scatter": _scatter,
}
