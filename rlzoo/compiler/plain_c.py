"""The choices for plain C, which runs on microcontrollers: few instructions, and little code."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.graph import (
    Array,
    Builder,
    constant_of,
    dtype_of,
    inputs_of,
    shape_of,
    size_of,
)

# The outputs that kernels/dense.h and kernels/dense_int8.h compute together.
_PANEL = 8
_SMALL_NETWORK = 4096
# With fewer steps than this, rounding an input would lose as much as rounding the weights did.
_LEAST_INPUT_STEPS = 2048
_NEUTRAL = {"Add": 0, "Mul": 1}


def is_small(graph: ir.Graph) -> bool:
    """Whether it has so few products that the size of its code matters more than its speed."""
    layers = (node for node in graph if node.op_type == "Dense")
    products = (size_of(x.outputs[0]) * shape_of(inputs_of(x)[1])[-2] for x in layers)
    return sum(products) <= _SMALL_NETWORK


@dataclass(frozen=True)
class Packed:
    """A layer's weights, in the order in which its kernel reads them."""

    kernel: str
    weight: Array
    #: For dense_int8: the largest whole input with which no sum overflows.
    most: int = 0


def packed(weight: Array, *, small: bool) -> Packed:
    """`weight` is [depth, width], in float32 or int8."""
    if small:
        return Packed("dense_small", weight.T.ravel())
    width = weight.shape[1]
    panels = [weight[:, first : first + _PANEL].ravel() for first in range(0, width, _PANEL)]
    in_panels = np.concatenate([*panels, np.zeros(-width % _PANEL, weight.dtype)])
    if weight.dtype != np.int8:
        return Packed("dense", in_panels)
    heaviest = int(np.abs(weight).sum(0, dtype=np.int64).max(initial=1))
    # Scaling in float32 may overshoot by one, for whole numbers up to 2^22.
    most = min((2**31 - 1) // heaviest - 1, 2**22)
    if most < _LEAST_INPUT_STEPS:
        return packed(weight, small=True)
    return Packed("dense_int8", in_panels, most)


def cheaper(b: Builder, node: ir.Node, *, small: bool) -> ir.Value | None:
    """A pointwise operator in a form that takes fewer instructions or constants, if it has one."""
    kind, result = node.op_type, node.outputs[0]
    if dtype_of(result) != np.float32:
        return None
    if kind == "Tanh" and not small:
        return b.own("RationalTanh", node.inputs, [(np.float32, shape_of(result))])[0]
    if kind not in ("Add", "Mul", "Max", "Min"):
        return None
    x, other = sorted(inputs_of(node), key=lambda value: constant_of(value) is not None)
    values = constant_of(other)
    if values is None or np.isnan(values).any() or shape_of(x) != shape_of(result):
        return None
    if (values == values.flat[0]).all():
        if values.flat[0] == _NEUTRAL.get(kind):
            return x
        other = b.constant(values.flat[0])
    if kind in _NEUTRAL:
        return b.op(kind, x, other)
    # Where the limit is a number, one comparison keeps NaN.
    return b.op("Where", b.op("Less" if kind == "Max" else "Greater", x, other), other, x)
