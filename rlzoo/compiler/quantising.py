"""Rounding weights and activations to 8 bits."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.graph import (
    Array,
    Builder,
    constant_of,
    dtype_of,
    inputs_of,
    shape_of,
)
from rlzoo.compiler.lowering.table import LEAST_OPSET
from rlzoo.compiler.operators import VIEWS
from rlzoo.onnx_model.graph import attribute

# Keeps a scale from being zero, where all the values are.
_TINY = 1e-30
# An input gets a scale of its own if its weights are this much smaller than another input's.
_UNLIKE = 8
# In steps of the rounding. float32's own error is about this at the last step.
_EXACT = 3e-5


@dataclass(frozen=True)
class Rounded:
    """A weight [depth, width] as `steps * scale`, for an input multiplied by `equaliser`."""

    #: Whole numbers from -127 to 127, still as floats.
    steps: ir.Value
    #: [width]
    scale: ir.Value
    #: [depth], or None where the inputs need none.
    equaliser: ir.Value | None = None


def rounded_weight(b: Builder, weight: ir.Value, *, equalise: bool) -> Rounded:
    """With a scale for each output. To `equalise` also gives each input a power of two.

    An input in the thousands has tiny weights beside those of an input in the tenths, and they
    would all round to zero. A weight that is rounded already stays as it is.
    """
    plain = _rounded(b, weight)
    if equalise:
        rests = b.op("Abs", b.op("Sub", b.op("Div", weight, plain.scale), plain.steps))
        is_exact = b.op("Less", b.reduce("Max", rests, [0, 1]), _EXACT)
        sizes = b.op("Max", b.reduce("Max", b.op("Abs", weight), [1]), _TINY)
        ratios = b.op("Div", b.reduce("Max", sizes, [0]), sizes)
        octaves = b.op("Floor", b.op("Div", b.op("Log", ratios), float(np.log(2))))
        stays = b.op("Or", b.op("Less", ratios, _UNLIKE), is_exact)
        factors = b.op("Where", stays, 1, b.op("Pow", 0.5, b.op("Min", octaves, 60)))
        if (known := constant_of(factors)) is None or (known != 1).any():
            equaliser = b.reshape(factors, shape_of(weight)[:1])
            return replace(_rounded(b, b.op("Div", weight, factors)), equaliser=equaliser)
    return plain


def _rounded(b: Builder, weight: ir.Value) -> Rounded:
    largest = b.reduce("Max", b.op("Abs", weight), [0], keep=False)
    scale = b.op("Div", b.op("Max", largest, _TINY), 127)
    return Rounded(b.op("Round", b.op("Div", weight, scale)), scale)


def rounded_array(weight: Array, *, outputs_first: bool) -> list[Array]:
    """A dense layer's or a conv's weight as int8, and then the scales to multiply it by."""
    b = Builder(LEAST_OPSET, {})
    matrix = weight.reshape(len(weight), -1).T if outputs_first else weight
    rounded = rounded_weight(b, b.constant(matrix), equalise=weight.ndim == 2)
    steps, scale, equaliser = map(constant_of, (rounded.steps, rounded.scale, rounded.equaliser))
    assert steps is not None and scale is not None
    parts = [steps.astype(np.int8), scale[None]]
    if equaliser is not None:
        parts.append(equaliser[:, None])
    if weight.ndim > 2:
        return [parts[0].T.reshape(weight.shape), scale.reshape(-1, *[1] * (weight.ndim - 1))]
    return [np.ascontiguousarray(part.T) if outputs_first else part for part in parts]


def rounded_activations(
    b: Builder, x: ir.Value, axes: range, most: int
) -> tuple[ir.Value, ir.Value]:
    """Values that are never negative as bytes up to `most`, and the scale that they share along
    these axes. It is found anew in each call, so no row depends on another, and NaN reaches it.
    """
    scale = b.op("Div", b.op("Max", b.reduce("Max", x, axes), _TINY), most)
    steps = b.op("Add", b.op("Mul", x, b.op("Div", 1, scale)), 0.5)
    return b.cast(steps, np.uint8), scale


def never_negative(value: ir.Value, depth: int = 12) -> bool:
    """Whether the graph shows that, as after a ReLU or for scaled pixels."""
    if (fixed := constant_of(value)) is not None:
        return bool((fixed >= 0).all())
    if dtype_of(value).kind in "ub":
        return True
    if (node := value.producer()) is None or not depth:
        return False
    if node.op_type == "Relu" or attribute(node, "relu"):
        return True
    if node.op_type in (*VIEWS, "Cast", "ReduceMax", "ReduceSum"):
        return never_negative(inputs_of(node)[0], depth - 1)
    inputs = inputs_of(node)
    keeps = node.op_type in ("Add", "Mul", "Div", "Concat")
    return keeps and all(never_negative(x, depth - 1) for x in inputs)


def follows_a_layer(value: ir.Value) -> bool:
    """Whether any of it has passed a layer. What has not is still in the observation's units."""
    if "follows_a_layer" not in value.meta:
        node = value.producer()
        inputs = list(inputs_of(node)) if node else []
        combine = all if node and node.op_type == "Concat" else any
        found = node is not None and (
            node.op_type in ("Dense", "SparseDense", "Winograd")
            or combine(map(follows_a_layer, inputs))
        )
        value.meta["follows_a_layer"] = found
    return bool(value.meta["follows_a_layer"])
