"""Multiply-accumulates of one torch call, from the shapes of its arguments. Biases do not count."""

import math
import re
from collections.abc import Callable, Sequence

from torch import Tensor

from rlzoo.graph.calls import TorchCall
from rlzoo.graph.operations import CONVS


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _product(position: int, name: str) -> Callable[[TorchCall], int]:
    """Each output value sums over the last axis of this argument."""
    return lambda call: call.out.numel() * math.prod(call.arg(position, name).shape[-1:])


def _conv(call: TorchCall) -> int:
    transposed = "transpose" in call.name or (
        call.name == "convolution" and call.arg(6, "transposed")
    )
    # A transposed conv spreads each input value over one filter; a plain one gathers each output.
    values: int = (call.arg(0, "input") if transposed else call.out).numel()
    return values * math.prod(call.arg(1, "weight").shape[1:])


def _recurrent(call: TorchCall) -> int:
    """Every weight matrix, of every layer and direction, meets every row of the input once."""
    given = (*call.args, *call.kwargs.values())
    weights = next(arg for arg in reversed(given) if isinstance(arg, list | tuple))
    return _rows(call.arg(0, "input")) * sum(w.numel() for w in weights if w.dim() == 2)


def _cell(call: TorchCall) -> int:
    weights: int = call.arg(2, "w_ih").numel() + call.arg(3, "w_hh").numel()
    return _rows(call.arg(0, "input")) * weights


def _attention(call: TorchCall) -> int:
    query, keys = call.arg(0, "query"), call.arg(1, "key").shape[-2]
    return int(_rows(call.out) * keys * (query.shape[-1] + call.out.shape[-1]))


def _multi_head(call: TorchCall) -> int:
    query, key, value = call.arg(0, "query"), call.arg(1, "key"), call.arg(2, "value")
    if call.name == "native_multi_head_attention":
        keys = key.shape[1]
    else:
        extra_keys = [call.arg(7, "bias_k") is not None, bool(call.arg(9, "add_zero_attn"))]
        keys = key.shape[0] + extra_keys.count(True)
    projections = (2 * query.numel() + key.numel() + value.numel()) * query.shape[-1]
    return int(projections + 2 * query.numel() * keys)


def _encoder_layer(call: TorchCall) -> int:
    x = call.arg(0, "src")
    weights = sum(
        arg.numel() for arg in call.args[1:19] if isinstance(arg, Tensor) and arg.dim() == 2
    )
    return int(_rows(x) * weights + 2 * x.numel() * x.shape[1])


def _tensordot(call: TorchCall) -> int:
    # |a| |b| = |out| k², where k is the size that is summed over.
    return math.isqrt(call.arg(0, "a").numel() * call.arg(1, "b").numel() * call.out.numel())


def _einsum(call: TorchCall) -> int | None:
    equation, *operands = call.args
    if not isinstance(equation, str):
        return None
    operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
    return einsum_macs(equation, [x.shape for x in operands])


_COUNTERS: dict[str, Callable[[TorchCall], int | None]] = {
    **dict.fromkeys(
        ("linear", "matmul", "mm", "bmm", "mv", "dot", "vdot", "inner"), _product(0, "input")
    ),
    **dict.fromkeys(("linalg_matmul", "imatmul"), _product(0, "input")),
    **dict.fromkeys((*CONVS, "convolution"), _conv),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    **dict.fromkeys(("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"), _cell),
    **dict.fromkeys(("multi_head_attention_forward", "native_multi_head_attention"), _multi_head),
    **dict.fromkeys(("outer", "ger", "addr", "kron"), lambda call: call.out.numel()),
    # Dynamic quantisation packs a weight into an object, but the shapes around it tell its size.
    **dict.fromkeys(
        (
            f"quantized::linear{relu}_dynamic{half}"
            for relu in ("", "_relu")
            for half in ("", "_fp16")
        ),
        _product(0, "X"),
    ),
    "mkldnn_rnn_layer": lambda call: _rows(call.args[0]) * sum(w.numel() for w in call.args[1:3]),
    "rmatmul": _product(1, "other"),
    "addmm": _product(1, "mat1"),
    "addmv": _product(1, "mat"),
    "baddbmm": _product(1, "batch1"),
    "addbmm": lambda call: call.arg(1, "batch1").numel() * call.out.shape[-1],
    "bilinear": lambda call: _rows(call.out) * call.arg(2, "weight").numel(),
    "scaled_dot_product_attention": _attention,
    "transformer_encoder_layer_fwd": _encoder_layer,
    "tensordot": _tensordot,
    "einsum": _einsum,
}

# Torch functions with products inside that have no formula here.
_OTHER_PRODUCTS = re.compile(
    r"linalg_(?!.*norm|diagonal)|fft|stft|mm$|matmul|conv(?!ert)|attention|rnn|lstm|gru|(?<!bi)linear$"
    r"|dot$|^[cp]dist|matrix_|(^|_)solve|cholesky|inverse|^(svd|qr|lu|det|logdet|slogdet|cov|corrcoef)$"
    r"|affine_grid|cosine_similarity|pairwise_distance|^(numpy|array)$"
)


def count_macs(call: TorchCall) -> int | None:
    """Returns 0 for a call without products, and None for one that cannot be counted."""
    if call.name in _COUNTERS and (call.from_torch or "::" in call.name):
        return _COUNTERS[call.name](call)
    return 0 if call.from_torch and not _OTHER_PRODUCTS.search(call.name) else None


def einsum_macs(equation: str, shapes: Sequence[Sequence[int]]) -> int:
    """The MACs with the operands contracted from left to right, as without opt_einsum."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_axes(term, shape) for term, shape in zip(left.split(","), shapes, strict=True)]
    kept = set(right) if arrow else {letter for letter in left if left.count(letter) == 1}
    kept |= {
        axis for term in terms for axis in term if axis[0] == "." and ("." in right or not arrow)
    }
    total, current = 0, terms[0]
    for number, term in enumerate(terms[1:], 2):
        needed = kept.union(*terms[number:])
        axes = {
            axis: max(current.get(axis, 1), term.get(axis, 1))
            for axis in current | term
            if axis in needed or (axis in current and axis in term)
        }
        total += math.prod(axes.values())
        current = {axis: size for axis, size in axes.items() if axis in needed}
    return total


def _axes(term: str, shape: Sequence[int]) -> dict[str, int]:
    before, _, after = term.partition("...")
    hidden = len(shape) - len(before) - len(after)
    names = [*before, *(f".{hidden - i}" for i in range(hidden)), *after]
    return dict(zip(names, shape, strict=True))
