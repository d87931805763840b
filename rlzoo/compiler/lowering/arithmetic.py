"""Pointwise operators and reductions."""

import functools
import math

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.graph import (
    Builder,
    Rule,
    constant_of,
    dtype_of,
    inputs_of,
    numbers,
    operands,
    shape_of,
    size_of,
    unsupported,
)
from rlzoo.onnx_model.graph import attribute


def reduced_axes(node: ir.Node) -> list[int]:
    """Those of any of ONNX's Reduce operators, in order."""
    rank = len(shape_of(inputs_of(node)[0]))
    if axes := numbers(node, 1):
        return sorted(axis % rank for axis in axes)
    return [] if attribute(node, "noop_with_empty_axes") else list(range(rank))


def _of_many(b: Builder, node: ir.Node) -> ir.Value | None:
    """Max, Min, Sum and Mean take any number of operands."""
    pair = node.op_type if node.op_type in ("Max", "Min") else "Add"
    if pair == node.op_type and len(node.inputs) == 2:
        return node.inputs[0] if node.inputs[0] is node.inputs[1] else None
    total: ir.Value = functools.reduce(functools.partial(b.op, pair), inputs_of(node))
    return b.op("Div", total, len(node.inputs)) if node.op_type == "Mean" else total


def _clip(b: Builder, node: ir.Node) -> ir.Value:
    x, low, high = operands(node, 3)
    x = x if low is None else b.op("Max", x, low)
    return x if high is None else b.op("Min", x, high)


def _cast(b: Builder, node: ir.Node) -> ir.Value | None:
    x = inputs_of(node)[0]
    return x if x.dtype == node.outputs[0].dtype else None


def _dropout(b: Builder, node: ir.Node) -> list[ir.Value]:
    """Outside training, its mask keeps everything."""
    if any(numbers(node, 2) or ()):
        raise unsupported("Dropout in train mode")
    x = inputs_of(node)[0]
    return [x, b.expand(b.constant(True), shape_of(x))][: len(node.outputs)]


def _pow(b: Builder, node: ir.Node) -> ir.Value | None:
    x, exponent = inputs_of(node)
    fixed = constant_of(exponent)
    if fixed is not None and fixed.size == 1 and shape_of(x) == shape_of(node.outputs[0]):
        if (power := fixed.item()) in (1, 2, 3, 4):
            return functools.reduce(functools.partial(b.op, "Mul"), [x] * int(power))
        if power == 0.5:
            return b.op("Sqrt", x)
    if dtype_of(x).kind == "f":
        return None if exponent.dtype == x.dtype else b.op("Pow", x, b.cast(exponent, dtype_of(x)))
    if dtype_of(exponent).kind == "f":
        return b.cast(b.op("Pow", b.cast(x, dtype_of(exponent)), exponent), dtype_of(x))
    return _whole_power(b, x, b.cast(exponent, np.int64))


def _whole_power(b: Builder, x: ir.Value, exponent: ir.Value) -> ir.Value:
    """By squaring, which is exact without float64. It is unsigned, so that an overflow wraps."""
    # From 64 on only -1, 0 and 1 have a power that fits, and it depends on the parity alone.
    parity = b.op("BitwiseAnd", exponent, 1)
    bits = b.op("Min", b.op("Abs", exponent), b.op("Add", parity, 62))
    square, result = b.cast(x, np.uint64), b.constant(1, np.uint64)
    for bit in range(6):
        is_clear = b.op("Equal", b.op("BitwiseAnd", bits, 2**bit), 0)
        result = b.op("Where", is_clear, result, b.op("Mul", result, square))
        square = b.op("Mul", square, square)
    is_fraction = b.op("And", b.op("Less", exponent, 0), b.op("Greater", b.op("Abs", x), 1))
    return b.op("Where", is_fraction, 0, b.cast(result, dtype_of(x)))


def _mod(b: Builder, node: ir.Node) -> ir.Value | None:
    """C's remainder has the sign of the dividend, and Python's that of the divisor."""
    if attribute(node, "fmod"):
        return None
    x, divisor = operands(node, 2)
    rest = b.op("Mod", x, divisor, fmod=1)
    unlike = b.op("Less", b.op("Mul", b.op("Sign", rest), b.op("Sign", divisor)), 0)
    return b.op("Where", unlike, b.op("Add", rest, divisor), rest)


def _own_pointwise(b: Builder, op_type: str, like: ir.Value, *inputs: ir.Value) -> ir.Value:
    return b.own(op_type, inputs, [(dtype_of(like), shape_of(like))])[0]


def _shift(b: Builder, node: ir.Node) -> ir.Value:
    kind = "ShiftLeft" if attribute(node, "direction") == "LEFT" else "ShiftRight"
    return _own_pointwise(b, kind, node.outputs[0], *operands(node, 2))


def _is_inf(b: Builder, node: ir.Node) -> ir.Value:
    x = inputs_of(node)[0]
    high = math.inf if attribute(node, "detect_positive", 1) else math.nan
    low = -math.inf if attribute(node, "detect_negative", 1) else math.nan
    return b.op("Or", b.op("Equal", x, high), b.op("Equal", x, low))


def _elu(b: Builder, node: ir.Node) -> ir.Value:
    x = inputs_of(node)[0]
    below = _own_pointwise(b, "Expm1", x, x)
    if (alpha := attribute(node, "alpha", 1.0)) != 1:
        below = b.op("Mul", below, alpha)
    return b.op("Where", b.op("Greater", x, 0), x, below)


def _mish(b: Builder, node: ir.Node) -> ir.Value:
    """x tanh(softplus(x)) with one exponential. From 20 on, the tanh is 1."""
    x = inputs_of(node)[0]
    grown = b.op("Exp", b.op("Min", x, 20))
    n = b.op("Mul", grown, b.op("Add", grown, 2))
    return b.op("Mul", x, b.op("Div", n, b.op("Add", n, 2)))


def _softmax(b: Builder, node: ir.Node) -> ir.Value:
    x, axes = inputs_of(node)[0], [attribute(node, "axis", -1)]
    shifted = b.op("Sub", x, b.reduce("Max", x, axes))
    grown = b.op("Exp", shifted)
    total = b.reduce("Sum", grown, axes)
    if node.op_type == "LogSoftmax":
        return b.op("Sub", shifted, b.op("Log", total))
    return b.op("Mul", grown, b.op("Div", 1, total))


def _reduction(b: Builder, node: ir.Node) -> ir.Value | None:
    x, result = inputs_of(node)[0], node.outputs[0]
    return b.reshape(x, shape_of(result)) if size_of(x) == size_of(result) else None


def _from_sums(b: Builder, node: ir.Node) -> ir.Value:
    """The reductions that are a function of the sum of a function."""
    x, axes, kind = inputs_of(node)[0], reduced_axes(node), node.op_type.removeprefix("Reduce")
    if kind == "Mean":
        total = b.reduce("Sum", x, axes)
        result = b.op("Div", total, size_of(x) // size_of(total))
    elif kind == "L1":
        result = b.reduce("Sum", b.op("Abs", x), axes)
    elif kind in ("SumSquare", "L2"):
        result = b.reduce("Sum", b.op("Mul", x, x), axes)
        result = b.op("Sqrt", result) if kind == "L2" else result
    elif kind == "LogSum":
        result = b.op("Log", b.reduce("Sum", x, axes))
    else:
        # The shift is kept finite, so that a row of -inf gives -inf and not NaN.
        largest = float(np.finfo(dtype_of(x)).max)
        most = b.op("Clip", b.reduce("Max", x, axes), -largest, largest)
        total = b.reduce("Sum", b.op("Exp", b.op("Sub", x, most)), axes)
        result = b.op("Add", b.op("Log", total), most)
    return b.reshape(result, shape_of(node.outputs[0]))


def _per_channel(b: Builder, node: ir.Node, value: ir.Value) -> ir.Value:
    """A quantisation scale or zero point, shaped to broadcast along its axis."""
    rank = len(shape_of(node.outputs[0]))
    after = rank - 1 - attribute(node, "axis", 1) % rank if size_of(value) > 1 else 0
    return b.reshape(value, [size_of(value), *[1] * after] if size_of(value) > 1 else [])


def _quantize(b: Builder, node: ir.Node) -> ir.Value:
    (x, scale, zero), dtype = operands(node, 3), dtype_of(node.outputs[0])
    steps = b.op("Round", b.op("Div", x, _per_channel(b, node, scale)))
    if zero is not None:
        steps = b.op("Add", steps, b.cast(_per_channel(b, node, zero), dtype_of(x)))
    return b.cast(b.op("Clip", steps, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)), dtype)


def _dequantize(b: Builder, node: ir.Node) -> ir.Value:
    x, scale, zero = operands(node, 3)
    x = b.cast(x, dtype_of(scale))
    if zero is not None:
        x = b.op("Sub", x, b.cast(_per_channel(b, node, zero), dtype_of(scale)))
    return b.op("Mul", x, _per_channel(b, node, scale))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Max", "Min", "Sum", "Mean"), _of_many),
    "Identity": lambda b, node: node.inputs[0],
    "Dropout": _dropout,
    "Clip": _clip,
    "Cast": _cast,
    "CastLike": lambda b, node: b.cast(inputs_of(node)[0], dtype_of(node.outputs[0])),
    "Reciprocal": lambda b, node: b.op("Div", 1, node.inputs[0]),
    "Pow": _pow,
    "Mod": _mod,
    "BitShift": _shift,
    "IsInf": _is_inf,
    "Elu": _elu,
    "Mish": _mish,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    **dict.fromkeys(("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"), _reduction),
    **dict.fromkeys(("ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"), _from_sums),
    **dict.fromkeys(("ReduceLogSum", "ReduceLogSumExp"), _from_sums),
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
}
