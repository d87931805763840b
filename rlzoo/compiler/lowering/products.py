"""Matrix products of every kind, as the one operator Dense, and determinants."""

import math
import string

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.graph import (
    Builder,
    Rule,
    dtype_of,
    inputs_of,
    operands,
    shape_of,
    size_of,
    unsupported,
)
from rlzoo.onnx_model.graph import attribute

#: A value, with a letter for each of its axes.
Term = tuple[ir.Value, str]


def dense(b: Builder, x: ir.Value, weight: ir.Value, depth_axes: int = 1) -> ir.Value:
    """[*batch, *rows, *depth] times [*batch, depth, width] -> [*batch, *rows, width]"""
    shape = [*shape_of(x)[:-depth_axes], shape_of(weight)[-1]]
    inputs = [x, weight, None, None]
    return b.own("Dense", inputs, [(dtype_of(x), shape)], depth_axes=depth_axes, relu=0)[0]


def _matmul(b: Builder, node: ir.Node) -> ir.Value:
    (x, weight), shape = operands(node, 2), shape_of(node.outputs[0])
    if not size_of(x):
        return b.constant(np.zeros(shape, dtype_of(x)))
    if len(shape_of(weight)) == 1:
        weight = b.reshape(weight, [size_of(weight), 1])
    if len(shape_of(x)) == 1:
        x = b.reshape(x, [1, size_of(x)])
    if math.prod(shape_of(weight)[:-2]) == 1:
        weight = b.reshape(weight, shape_of(weight)[-2:])
    else:
        batch = np.broadcast_shapes(shape_of(x)[:-2], shape_of(weight)[:-2])
        x, weight = (b.expand(side, [*batch, *shape_of(side)[-2:]]) for side in (x, weight))
    return b.reshape(dense(b, x, weight), shape)


def _gemm(b: Builder, node: ir.Node) -> ir.Value:
    x, weight, bias = operands(node, 3)
    x = b.transpose(x, [1, 0]) if attribute(node, "transA") else x
    weight = b.transpose(weight, [1, 0]) if attribute(node, "transB") else weight
    y = _scaled(b, b.op("MatMul", x, weight), attribute(node, "alpha", 1.0))
    return y if bias is None else b.op("Add", y, _scaled(b, bias, attribute(node, "beta", 1.0)))


def _scaled(b: Builder, x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else b.op("Mul", x, factor)


def _matmul_integer(b: Builder, node: ir.Node) -> ir.Value:
    x, weight, x_zero, weight_zero = operands(node, 4)
    if x_zero is not None and size_of(x_zero) > 1:
        raise unsupported("MatMulInteger with a zero point for each row")
    sides = [
        b.cast(side, np.int32)
        if zero is None
        else b.op("Sub", *(b.cast(v, np.int32) for v in (side, zero)))
        for side, zero in ((x, x_zero), (weight, weight_zero))
    ]
    return b.op("MatMul", *sides)


def _einsum(b: Builder, node: ir.Node) -> ir.Value:
    """Two terms at a time, each pair as a batched matrix product."""
    equation = attribute(node, "equation").replace(" ", "")
    left, arrow, wanted = equation.partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    if not arrow:
        once = sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        wanted = "".join(["..." if "..." in left else "", *once])
    shape = shape_of(node.outputs[0])
    wanted, sizes = _long_axes(wanted, shape, spare)
    terms = []
    for x, given in zip(inputs_of(node), left.split(","), strict=True):
        letters, lengths = _long_axes(given, shape_of(x), spare)
        terms.append(_without_repeats(b, b.reshape(x, [lengths[c] for c in letters]), letters))
        sizes |= lengths
    term, *rest = terms
    while rest:
        other = rest.pop(0)
        term = _product(b, term, other, wanted + "".join(t[1] for t in rest), sizes)
    result, letters = _summed(b, term, wanted)
    return b.reshape(b.transpose(result, [letters.index(c) for c in wanted]), shape)


def _long_axes(letters: str, shape: tuple[int, ...], spare: str) -> tuple[str, dict[str, int]]:
    """The letters and lengths of the axes longer than 1. Without the others, nothing broadcasts."""
    hidden = len(shape) - len(letters.replace("...", ""))
    pairs = zip(letters.replace("...", spare[:hidden][::-1]), shape, strict=True)
    long = [(letter, length) for letter, length in pairs if length != 1]
    return "".join(letter for letter, _ in long), dict(long)


def _without_repeats(b: Builder, x: ir.Value, letters: str) -> Term:
    """A letter that stands twice takes the diagonal."""
    unique = "".join(dict.fromkeys(letters))
    if unique == letters:
        return x, letters
    places = np.einsum(f"{letters}->{unique}", np.arange(size_of(x)).reshape(shape_of(x)))
    return b.op("Gather", b.reshape(x, [size_of(x)]), places), unique


def _summed(b: Builder, term: Term, kept: str) -> Term:
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in kept]
    return b.reduce("Sum", x, axes, keep=False), "".join(c for c in letters if c in kept)


def _product(b: Builder, first: Term, second: Term, kept: str, sizes: dict[str, int]) -> Term:
    first, second = _summed(b, first, kept + second[1]), _summed(b, second, kept + first[1])
    batch = "".join(c for c in first[1] if c in second[1] and c in kept)
    inner = "".join(c for c in first[1] if c in second[1] and c not in kept)
    rows, columns = ("".join(c for c in x[1] if c not in batch + inner) for x in (first, second))

    def lengths(*groups: str) -> list[int]:
        return [math.prod(sizes[c] for c in group) for group in groups]

    def matrices(term: Term, *groups: str) -> ir.Value:
        order = [term[1].index(c) for c in "".join(groups)]
        return b.reshape(b.transpose(term[0], order), lengths(*batch, *groups[1:]))

    product = b.op(
        "MatMul", matrices(first, batch, rows, inner), matrices(second, batch, inner, columns)
    )
    letters = batch + rows + columns
    return b.reshape(product, lengths(*letters)), letters


def _determinant(b: Builder, node: ir.Node) -> ir.Value:
    """Gaussian elimination. The row with the largest first entry swaps places with the top one."""
    x = inputs_of(node)[0]
    result = b.constant(1, dtype_of(x))
    for size in range(shape_of(x)[-1], 1, -1):
        place = b.op("ArgMax", b.op("Abs", b.narrow(x, -1, 0, 1)), axis=-2)
        chosen = b.op("Equal", place, np.arange(size)[:, None])
        row = b.reduce("Sum", b.op("Where", chosen, x, 0), [-2])
        pivot = b.narrow(row, -1, 0, 1)
        signed = b.op("Where", b.op("Equal", place, 0), pivot, b.op("Neg", pivot))
        result = b.op("Mul", result, signed)
        others = b.narrow(b.op("Where", chosen, b.narrow(x, -2, 0, 1), x), -2, 1, size - 1)
        divisor = b.op("Where", b.op("Equal", pivot, 0), 1, pivot)
        factors = b.op("Div", b.narrow(others, -1, 0, 1), divisor)
        x = b.narrow(b.op("Sub", others, b.op("Mul", factors, row)), -1, 1, size - 1)
    return b.reshape(b.op("Mul", result, x), shape_of(node.outputs[0]))


RULES: dict[str, Rule] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "MatMulInteger": _matmul_integer,
    "Einsum": _einsum,
    "Det": _determinant,
}
