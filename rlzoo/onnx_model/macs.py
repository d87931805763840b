"""Multiply-accumulates of one ONNX operation, from the shapes of its values."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import onnx.defs
import onnx_ir as ir

from rlzoo.graph.macs import einsum_macs
from rlzoo.onnx_model.graph import (
    STANDARD_DOMAINS,
    OnnxGraph,
    Shape,
    attribute,
    input_name,
    input_names,
    output_names,
)
from rlzoo.onnx_model.shapes import ValueShapes


@dataclass(frozen=True)
class Product:
    """An operation with products, and the places of its inputs."""

    count: Callable[[ir.Node, list[Shape], Shape], int]
    #: The data first. None for all inputs.
    factors: tuple[int, ...] | None = (0, 1)
    biases: tuple[int, ...] = ()


def _matmul(node: ir.Node, factors: list[Shape], out: Shape) -> int:
    return math.prod(out) * factors[0][-2 if attribute(node, "transA") else -1]


def _conv(node: ir.Node, factors: list[Shape], out: Shape) -> int:
    # A transposed conv spreads each input value over one filter; a plain one gathers each output.
    values = factors[0] if node.op_type == "ConvTranspose" else out
    return math.prod(values) * math.prod(factors[1][1:])


def _recurrent(node: ir.Node, factors: list[Shape], out: Shape) -> int:
    return math.prod(factors[0][:-1]) * sum(map(math.prod, factors[1:]))


def _einsum(node: ir.Node, factors: list[Shape], out: Shape) -> int:
    return einsum_macs(attribute(node, "equation"), factors)


def _attention(node: ir.Node, factors: list[Shape], out: Shape) -> int:
    query, key = factors
    if input_name(node, 4):
        raise LookupError("the keys of earlier steps add to it")
    return key[-2] * (math.prod(query) + math.prod(out))


# The fused and quantised ones are those that ONNX Runtime's own tools write.
PRODUCTS = {
    **dict.fromkeys(("MatMul", "MatMulInteger", "FusedMatMul"), Product(_matmul)),
    **dict.fromkeys(("Gemm", "FusedGemm"), Product(_matmul, biases=(2,))),
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv"), Product(_conv, biases=(2,))),
    "DeformConv": Product(_conv, biases=(3,)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), Product(_recurrent, (0, 1, 2), (3, 7))),
    "DynamicQuantizeLSTM": Product(_recurrent, (0, 1, 2), (3, 7)),
    "DynamicQuantizeMatMul": Product(_matmul, biases=(4,)),
    "MatMulIntegerToFloat": Product(_matmul, biases=(6,)),
    "CausalConvWithState": Product(_conv, biases=(2,)),
    "ConvInteger": Product(_conv),
    "QLinearMatMul": Product(_matmul, (0, 3)),
    "QGemm": Product(_matmul, (0, 3), (6,)),
    "QLinearConv": Product(_conv, (0, 3), (8,)),
    "Einsum": Product(_einsum, None),
    "Attention": Product(_attention),
}
# Up to this opset, each standard operator with products is named in this file. One that came later
# is known only if it is named.
_REVIEWED_OPSET = 26
_OTHER_PRODUCTS = ("DFT", "STFT", "Det", "AffineGrid", "GridSample")
_WITHOUT_PRODUCTS = (
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "SkipLayerNormalization"),
    *("Expm1", "GeGLU", "Log1p", "LogCumSumExp", "SwiGLU"),
)


def factors_of(node: ir.Node) -> list[str]:
    places = PRODUCTS[node.op_type].factors
    return input_names(node) if places is None else [input_name(node, place) for place in places]


def is_known(node: ir.Node) -> bool:
    """Whether it is clear what the operation does with its inputs."""
    named = node.op_type in PRODUCTS or node.op_type in _WITHOUT_PRODUCTS
    if node.domain in STANDARD_DOMAINS:
        return named or bool(onnx.defs.has(node.op_type, _REVIEWED_OPSET))
    # ONNX Runtime's own Attention takes other inputs than the standard one.
    return named and node.domain == "com.microsoft" and node.op_type != "Attention"


def count_macs(graph: OnnxGraph, node: ir.Node, measured: ValueShapes) -> int | None:
    """0 for an operation without products; None for one that cannot be counted."""
    if not is_known(node) or node.op_type in _OTHER_PRODUCTS:
        return None
    if node.op_type not in PRODUCTS:
        return 0
    names = [*factors_of(node), *output_names(node)[:1]]
    shapes = [shape for name in names if (shape := measured.shape(name)) is not None]
    # How often a branch or a loop's body runs is known only for a Scan.
    rounds = measured.rounds.get(names[-1]) if graph.is_nested(node) else 1
    if rounds is None or len(shapes) < len(names):
        return None
    try:
        return rounds * PRODUCTS[node.op_type].count(node, shapes[:-1], shapes[-1])
    except (LookupError, ValueError, AttributeError):
        return None
