"""Operators that the exporter's own ONNX gets wrong at values which a random check never meets."""

import math
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18

op: Any = opset18


def _atan2(y: Any, x: Any) -> Any:
    """Its own gives -pi for an angle of exactly pi, as of a pendulum that hangs at rest."""
    zero, pi = op.CastLike(0.0, x), op.CastLike(math.pi, x)

    def negative(value: Any) -> Any:
        return op.Or(op.Less(value, zero), op.Less(op.Reciprocal(value), zero))

    angle = op.Atan(op.Where(op.And(op.Equal(y, zero), op.Equal(x, zero)), zero, op.Div(y, x)))
    return op.Where(negative(x), op.Add(angle, op.Where(negative(y), op.Neg(pi), pi)), angle)


def _log_sigmoid(x: Any) -> Any:
    """Its own takes the log of a sigmoid that has become 0."""
    return op.Sub(op.Neg(op.Relu(op.Neg(x))), op.Softplus(op.Neg(op.Abs(x))))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.atan2.default: _atan2,
    torch.ops.aten.log_sigmoid.default: _log_sigmoid,
}
