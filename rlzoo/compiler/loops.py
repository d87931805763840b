"""The loops that compute a fused group of pointwise operators, or a reduction of one."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.c_text import c_type, index, literal, loops
from rlzoo.compiler.graph import constant_of, dtype_of, inputs_of
from rlzoo.compiler.operators import POINTWISE, POINTWISE_ON_INTEGERS
from rlzoo.compiler.target import Target
from rlzoo.compiler.views import View, merged_axes, row_major

# kernels/vector_math.h has these in forms that a compiler vectorises.
_VECTORISED = ("exp", "expm1", "tanh", "erf", "log", "log1p")
_OMP_NAMES = {"Add": "+", "Mul": "*", "Max": "max", "Min": "min"}
_SIMD = "#pragma omp simd"


def is_literal(value: ir.Value) -> bool:
    return (array := constant_of(value)) is not None and array.size == 1


@dataclass(frozen=True)
class Formula:
    """How one element of `result` follows from the elements of some arrays."""

    #: In order. With none, the result is one of the arrays, or a literal.
    nodes: Sequence[ir.Node]
    result: ir.Value
    #: Each broadcast to the result's shape. In the C they are called a0, a1 and so on.
    arrays: Mapping[ir.Value, View]

    def element(self, indices: Sequence[str], target: Target) -> tuple[list[str], str]:
        """Statements that read the arrays at these indices, and the name of what they compute."""
        names: dict[ir.Value, str] = {}
        lines: list[str] = []

        def define(value: ir.Value, text: str) -> None:
            names[value] = f"t{len(names)}"
            lines.append(f"const {c_type(dtype_of(value))} {names[value]} = {text};")

        def name(value: Any) -> str:
            if value not in names:
                define(value, literal(value.const_value.numpy().item(), dtype_of(value)))
            return names[value]

        for number, (value, place) in enumerate(zip(self.arrays, indices, strict=True)):
            define(value, f"a{number}[{place}]")
        for node in self.nodes:
            source, result = dtype_of(inputs_of(node)[-1]), node.outputs[0]
            arguments = [name(value) for value in node.inputs]
            if node.op_type == "Cast":
                define(result, _cast(arguments[0], source, dtype_of(result), target))
            else:
                define(result, _apply(node.op_type, arguments, source, target))
        return lines, name(self.result)


def pointwise(formula: Formula, out: View, target: Target) -> list[str]:
    views = [out, *formula.arrays.values()]
    lengths, strides = merged_axes(out.shape, [view.strides for view in views])
    counters = [f"i{axis}" for axis in range(len(lengths))]
    place, *places = (index(counters, own) for own in strides)
    lines, result = formula.element(places, target)
    return _nest(counters, lengths, [*lines, f"out[{place}] = {result};"], target)


def reduction(
    formula: Formula, shape: Sequence[int], axes: Sequence[int], kind: str, target: Target
) -> list[str]:
    """`kind` is the operator that combines two elements. The result goes to a contiguous `out`."""
    views, dtype = list(formula.arrays.values()), dtype_of(formula.result)

    def merged(chosen: Sequence[int]) -> tuple[list[int], list[list[int]]]:
        own = [[view.strides[axis] for axis in chosen] for view in views]
        return merged_axes([shape[axis] for axis in chosen], own)

    kept, kept_strides = merged([axis for axis in range(len(shape)) if axis not in axes])
    summed, summed_strides = merged(axes)
    outer, inner = ([f"{x}{n}" for n in range(len(of))] for x, of in (("i", kept), ("k", summed)))
    pairs = zip(kept_strides, summed_strides, strict=True)
    lines, term = formula.element([index([*outer, *inner], [*a, *b]) for a, b in pairs], target)
    out = f"out[{index(outer, row_major(kept))}]"
    start, name = literal(_neutral(kind, dtype), dtype), c_type(dtype)
    if not target.portable and _runs_along(kept, kept_strides) > _runs_along(
        summed, summed_strides
    ):
        # Neighbouring results read neighbouring elements, so they are computed side by side.
        update = [*lines, f"const {name} total = {out};"]
        update.append(f"{out} = {_apply(kind, ['total', term], dtype, target)};")
        body = _nest(outer[-1:], kept[-1:], [f"{out} = {start};"], target)
        body += loops(inner, summed, _nest(outer[-1:], kept[-1:], update, target))
        return loops(outer[:-1], kept[:-1], body)
    first, result, clause = [f"{name} total = {start};"], "total", ""
    update = [*lines, f"total = {_apply(kind, ['total', term], dtype, target)};"]
    if dtype == np.float32 and not target.portable:
        clause = f" reduction({_OMP_NAMES[kind]}:total)"
        if kind in ("Max", "Min"):
            # A vector's maximum drops NaN, so that is looked for apart.
            sign = ">" if kind == "Max" else "<"
            update[-1:] = [
                f"total = {term} {sign} total ? {term} : total;",
                f"lost |= {term} != {term};",
            ]
            first.append("int lost = 0;")
            result, clause = "lost ? NAN : total", f"{clause} reduction(|:lost)"
    summing = (
        _nest(inner, summed, update, target, clause) if clause else loops(inner, summed, update)
    )
    return loops(outer, kept, [*first, *summing, f"{out} = {result};"])


def _nest(
    counters: Sequence[str],
    lengths: Sequence[int],
    body: list[str],
    target: Target,
    clause: str = "",
) -> list[str]:
    """Loops whose innermost one is vectorised."""
    if target.portable or not counters:
        return loops(counters, lengths, body)
    innermost = [_SIMD + clause, *loops(counters[-1:], lengths[-1:], body)]
    return loops(counters[:-1], lengths[:-1], innermost)


def _runs_along(lengths: Sequence[int], strides: Sequence[Sequence[int]]) -> bool:
    """Whether the innermost of these loops is worth vectorising: each array is read in order."""
    return bool(lengths) and lengths[-1] >= 4 and all(own[-1] in (0, 1) for own in strides)


def _apply(op_type: str, arguments: Sequence[str], dtype: np.dtype[Any], target: Target) -> str:
    def function(found: re.Match[str]) -> str:
        if dtype == np.float64 or dtype.kind != "f":
            return found[1]
        own = found[1] in _VECTORISED and not target.portable
        return f"vector_{found[1]}f" if own else f"{found[1]}f"

    text = POINTWISE[op_type]
    if dtype.kind != "f":
        text = POINTWISE_ON_INTEGERS.get(op_type, text)
    return re.sub(r"@(\w+)", function, text).format(*arguments)


def _cast(x: str, source: np.dtype[Any], wanted: np.dtype[Any], target: Target) -> str:
    if wanted.kind == "b":
        return f"{x} != 0"
    if source.kind != "f" or wanted.kind == "f":
        return f"({c_type(wanted)}){x}"
    # C does not define what NaN or too large a number becomes. Narrow types wrap, as in torch.
    through = np.dtype(np.int32 if wanted.itemsize < 4 or wanted == np.int32 else np.int64)
    limit = literal(2.0 ** (8 * through.itemsize - 1), np.promote_types(source, np.float32))
    inside = f"(({x} >= -{limit}) & ({x} < {limit}))"
    if target.portable and source == np.float32 and through == np.int64:
        # In two halves, since libgcc's conversion goes through double.
        high = f"(uint32_t)(fabsf({x}) / 4294967296.0f)"
        size = f"((int64_t){high} << 32 | (uint32_t)(fabsf({x}) - {high} * 4294967296.0f))"
        return f"({c_type(wanted)})(fabsf({x}) < {limit} ? ({x} < 0 ? -1 : 1) * {size} : INT64_MIN)"
    return f"({c_type(wanted)})({c_type(through)})({inside} ? {x} : -{limit})"


def _neutral(kind: str, dtype: np.dtype[Any]) -> Any:
    if kind in ("Add", "Mul"):
        return int(kind == "Mul")
    if dtype.kind == "b":
        return kind == "Min"
    low, high = (
        (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return low if kind == "Max" else high
