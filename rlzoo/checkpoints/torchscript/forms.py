"""The formulas that rlzoo knows, as layers in a row.

They are the exports of legged_gym, Isaac Lab and rsl_rl, and a Sequential of torch's plain layers.
"""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rlzoo.catalog.options.calls import ACTIVATIONS
from rlzoo.checkpoints.frameworks.layers import Conv, Dense, Layer, Normaliser, Recurrent
from rlzoo.checkpoints.torchscript.formula import OBSERVATION, Term, unknown
from rlzoo.errors import Obstacle

# Each kernel, and the name of the layer that takes the same arguments.
_ACTIVATIONS = {
    **{name: name for name in ("relu", "elu", "selu", "celu", "gelu", "silu", "mish", "tanh")},
    **{name: name for name in ("sigmoid", "softplus", "hardtanh", "hardswish", "hardsigmoid")},
    "leaky_relu": "leakyrelu",
    "log_sigmoid": "logsigmoid",
}
_ARGUMENTS = {name.lower(): arguments for name, arguments in ACTIVATIONS.items()}
_FLATTEN = "flatten"
_NORM_EPS = 1e-5
# The zoo's normaliser needs one above zero. This one changes no float32 that could be a std.
_NO_EPS = 1e-30


@dataclass
class Form:
    layers: list[Layer] = field(default_factory=list)
    #: What the last layer gives: "plain", "logits", or twice the actions for the heads
    #: "stochastic", "squashed" and "beta".
    head: str = "plain"
    #: After the last layer.
    activation: str = "none"
    #: The least and the greatest action, if the code maps its output onto those.
    bounds: tuple[Any, Any] | None = None
    #: The buffers in which it keeps its memory.
    memory: list[Tensor] = field(default_factory=list)


def recognise(result: Term, writes: list[Term]) -> Form:
    form = Form()
    term, steps = _take_head(result, form), []
    while term is not OBSERVATION:
        term, step = _step(term, writes)
        steps += [] if step is None else [step]
    for step in reversed(steps):
        _append(form.layers, step)
    # The zoo's encoders flatten after their convs. Anywhere else, flattening changes nothing.
    shaping = [step for step in steps if isinstance(step, Conv | Dense) or step == _FLATTEN]
    if any(isinstance(a, Dense) and isinstance(b, Conv) for a, b in pairwise(shaping)):
        raise Obstacle("a dense layer reads its convs with no Flatten between them")
    form.memory = [write.args[0] for write in writes]
    if writes and not any(isinstance(layer, Recurrent) for layer in form.layers):
        raise unknown("changes one of its tensors")
    last = form.layers[-1] if form.layers else None
    if not isinstance(last, Dense) or (form.head != "plain" and last.activation != "none"):
        raise Obstacle("it does not end in a dense layer")
    form.layers[-1], form.activation = replace(last, activation=None), str(last.activation)
    return form


def _take_head(term: Term, form: Form) -> Any:
    """Notes how the action is made from the last layer, and gives that layer's term."""
    match term:
        case Term("softmax" | "log_softmax", (inner, -1 | 1), True):
            form.head = "logits"
            return inner
        case Term(
            "add", (Tensor() as centre, Term("mul", (Tensor() as radius, Term("tanh", (x,)))))
        ):
            if inner := _first_half(x):
                form.head, form.bounds = "squashed", (centre - radius, centre + radius)
                return inner
        case Term("add", (Term("mul", (Term("div", (a, Term("add", (again, b)))), width)), low)):
            first, second = _concentration(a, 0), _concentration(b, 1)
            numbers = all(isinstance(x, int | float) for x in (width, low))
            if first and first is second and again is a and numbers:
                form.head, form.bounds = "beta", (low, low + width)
                return first
    if inner := _first_half(term):
        form.head = "stochastic"
    return inner or term


def _halved(term: Any) -> Term | None:
    match term:
        case Term("unflatten", (Term() as inner, -1 | 1, [2, int()], *_)):
            return inner
    return None


def _first_half(term: Any) -> Term | None:
    match term:
        case Term("select", (halves, -2 | 1, 0)):
            return _halved(halves)
    return None


def _concentration(term: Any, which: int) -> Term | None:
    """The term of which this is one half, after softplus + 1."""
    match term:
        case Term("add", (Term("softplus", (Term("item", (pair, place)), *settings)), 1)):
            match pair:
                case Term("unbind", (halves, -2)) if place == which and settings in ([], [1, 20]):
                    return _halved(halves)
    return None


def _step(term: Any, writes: list[Term]) -> tuple[Any, Any]:
    """The term that goes in, and the layer, activation or norm that is applied to it."""
    match term:
        case Term("linear", (inner, Tensor() as weight, *bias)) if weight.dim() == 2:
            return inner, Dense(weight, _optional(bias), "none")
        case (
            Term("conv2d", (inner, weight, bias, [rows, columns], [top, left], [1, 1]))
            | Term("conv2d", (inner, weight, bias, [rows, columns], [top, left], [1, 1], 1))
            | Term(
                "_convolution",
                (inner, weight, bias, [rows, columns], [top, left], [1, 1], False, _, 1, *_),
            )
        ) if top == left and isinstance(weight, Tensor):
            stride = rows if rows == columns else [rows, columns]
            return inner, Conv(weight, _optional([bias]), "none", stride, top)
        case Term("layer_norm", (inner, [_], Tensor() as weight, Tensor() as bias, *rest)):
            if rest[:1] not in ([], [_NORM_EPS]):
                raise Obstacle(f"its layer norm has another epsilon than {_NORM_EPS}")
            return inner, (weight, bias)
        case Term("div", (Term("sub", (inner, Tensor() as mean)), divisor)):
            return inner, _normaliser(mean, divisor)
        case Term("squeeze", (Term("item", (Term("cell") as cell, 0)), 0)):
            return _memory(cell, writes)
        case Term("dropout" | "dropout_", (inner, _, False)):
            return inner, None
        case Term("flatten", (inner, 1) | (inner, 1, -1), True):
            return inner, _FLATTEN
        case Term(name, (inner, *arguments), True) if name.removesuffix("_") in _ACTIVATIONS:
            return inner, _activation(_ACTIVATIONS[name.removesuffix("_")], arguments)
    raise unknown(f"applies {term.name}" if isinstance(term, Term) else "ignores the observation")


def _optional(bias: list[Any]) -> Tensor | None:
    match bias:
        case [] | [None]:
            return None
        case [Tensor() as tensor]:
            return tensor
    raise unknown("computes a layer's bias")


def _activation(name: str, arguments: list[Any]) -> str:
    keys = _ARGUMENTS[name]
    # ELU's kernel takes two scales as well, and GELU's is given its one argument by name.
    given = [arg[1] if isinstance(arg, tuple) and name == "gelu" else arg for arg in arguments]
    plain = all(isinstance(arg, int | float | str) for arg in given)
    if not plain or any(extra != 1 for extra in given[len(keys) :]):
        raise unknown(f"applies {name} in an unusual way")
    listed = ", ".join(f"{key}={value!r}" for key, value in zip(keys, given, strict=False))
    return name if listed in ("", "alpha=1.0") else f"{name}({listed})"


def _normaliser(mean: Tensor, divisor: Any) -> Normaliser:
    match divisor:
        case Term("add", (Tensor() as std, int() | float() as eps)):
            pass
        case Tensor() as std:
            eps = 0
        case _:
            raise unknown("normalises by another formula than (x - mean) / (std + eps)")
    if mean.shape != std.shape or mean.numel() not in mean.shape[-1:] or eps < 0 or (std < 0).any():
        raise unknown("normalises by something other than a mean and a std for each entry")
    return Normaliser(mean, torch.square(std.float()), eps or _NO_EPS, "std")


def _memory(cell: Term, writes: list[Term]) -> tuple[Any, Recurrent]:
    """One step of a cell whose state is kept in buffers from call to call."""
    given, cells, state = cell.args
    kept = set()
    for write in writes:
        match write.args:
            case (Tensor() as buffer, Term("item", (source, place)), *_) if source is cell:
                kept.add((id(buffer), place))
    wanted = {(id(buffer), place) for place, buffer in enumerate(state, 1)}
    match given:
        case Term("unsqueeze", (inner, 0)) if kept == wanted:
            if len(writes) == len(set(map(id, state))) == len(state):
                return inner, Recurrent(cells)
    raise unknown("does not carry its memory from one call to the next in the usual way")


def _append(layers: list[Layer], step: Any) -> None:
    last = layers[-1] if layers else None
    if not isinstance(step, str | tuple):
        layers.append(step)
    elif step == _FLATTEN:
        pass
    elif isinstance(step, str) and isinstance(last, Dense | Conv) and last.activation == "none":
        layers[-1] = replace(last, activation=step)
    elif isinstance(step, tuple) and isinstance(last, Dense) and not last.norm:
        layers[-1] = replace(last, norm=step, norm_after=last.activation != "none")
    else:
        what = "a layer norm" if isinstance(step, tuple) else step
        raise Obstacle(f"it applies {what} where the zoo's networks have no place for that")
