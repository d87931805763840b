"""The TorchScript files that rlzoo can rebuild, recognised by their formula.

They are the exports of legged_gym, Isaac Lab and rsl_rl, and a Sequential of torch's plain layers.
"""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rlzoo.catalog.options.calls import ACTIVATIONS
from rlzoo.catalog.options.types import LEAST_POSITIVE
from rlzoo.checkpoints.answers import Answers, LoadFlags, has_other_bounds
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.torch_files import is_torchscript
from rlzoo.checkpoints.frameworks.framework import Framework, rebuilt_from
from rlzoo.checkpoints.frameworks.torchscript.archive import ScriptArchive
from rlzoo.checkpoints.frameworks.torchscript.formula import (
    OBSERVATION,
    Expression,
    read_formula,
    unknown_code_error,
)
from rlzoo.checkpoints.policy.layers import Conv, Dense, Normaliser, Recurrent, SavedLayer
from rlzoo.checkpoints.policy.network import RAW_MEAN, Network
from rlzoo.errors import RebuildError
from rlzoo.questions import SamplingNote
from rlzoo.spaces.images import holds_pixels
from rlzoo.spaces.leaves import leaves_of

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
_OWN_EXPORT = (
    "rlzoo cannot read back the TorchScript that it exports, since it runs no code from a file. "
    "The export compared this file with its model. To compare later, use an .onnx or .safetensors "
    "export"
)


@dataclass
class ExportedNetwork:
    layers: list[SavedLayer] = field(default_factory=list)
    #: What the last layer gives: "plain", "logits", or twice the actions for the heads
    #: "stochastic", "squashed" and "beta".
    head: str = "plain"
    #: After the last layer.
    activation: str = "none"
    #: The least and the greatest action, if the code maps its output onto those.
    bounds: tuple[Any, Any] | None = None
    #: The buffers in which it keeps its hidden state.
    state: list[Tensor] = field(default_factory=list)


def recognise(result: Expression, writes: list[Expression]) -> ExportedNetwork:
    form = ExportedNetwork()
    term, steps = _take_head(result, form), []
    while term is not OBSERVATION:
        term, step = _step(term, writes)
        steps += [] if step is None else [step]
    for step in reversed(steps):
        _append(form.layers, step)
    # The zoo's encoders flatten after their convs. Anywhere else, flattening changes nothing.
    shaping = [step for step in steps if isinstance(step, Conv | Dense) or step == _FLATTEN]
    if any(isinstance(a, Dense) and isinstance(b, Conv) for a, b in pairwise(shaping)):
        raise RebuildError("a dense layer reads its convs with no Flatten between them")
    form.state = [write.args[0] for write in writes]
    if writes and not any(isinstance(layer, Recurrent) for layer in form.layers):
        raise unknown_code_error("changes one of its tensors")
    last = form.layers[-1] if form.layers else None
    if not isinstance(last, Dense) or (form.head != "plain" and last.activation != "none"):
        raise RebuildError("it does not end in a dense layer")
    form.layers[-1], form.activation = replace(last, activation=None), str(last.activation)
    return form


def _take_head(term: Expression, form: ExportedNetwork) -> Any:
    """Notes how the action is made from the last layer, and gives that layer's term."""
    match term:
        case Expression("softmax" | "log_softmax", (inner, -1 | 1), True):
            form.head = "logits"
            return inner
        case Expression(
            "add",
            (Tensor() as centre, Expression("mul", (Tensor() as radius, Expression("tanh", (x,))))),
        ):
            if inner := _first_half(x):
                form.head, form.bounds = "squashed", (centre - radius, centre + radius)
                return inner
        case Expression(
            "add",
            (
                Expression("mul", (Expression("div", (a, Expression("add", (again, b)))), width)),
                low,
            ),
        ):
            first, second = _concentration(a, 0), _concentration(b, 1)
            numbers = all(isinstance(x, int | float) for x in (width, low))
            if first and first is second and again is a and numbers:
                form.head, form.bounds = "beta", (low, low + width)
                return first
    if inner := _first_half(term):
        form.head = "stochastic"
    return inner or term


def _halved(term: Any) -> Expression | None:
    match term:
        case Expression("unflatten", (Expression() as inner, -1 | 1, [2, int()], *_)):
            return inner
    return None


def _first_half(term: Any) -> Expression | None:
    match term:
        case Expression("select", (halves, -2 | 1, 0)):
            return _halved(halves)
    return None


def _concentration(term: Any, which: int) -> Expression | None:
    """The term of which this is one half, after softplus + 1."""
    match term:
        case Expression(
            "add", (Expression("softplus", (Expression("item", (pair, place)), *settings)), 1)
        ):
            match pair:
                case Expression("unbind", (halves, -2)) if place == which and settings in (
                    [],
                    [1, 20],
                ):
                    return _halved(halves)
    return None


def _step(term: Any, writes: list[Expression]) -> tuple[Any, Any]:
    """The term that goes in, and the layer, activation or norm that is applied to it."""
    match term:
        case Expression("linear", (inner, Tensor() as weight, *bias)) if weight.dim() == 2:
            return inner, Dense(weight, _optional(bias), "none")
        case (
            Expression("conv2d", (inner, weight, bias, [rows, columns], [top, left], [1, 1]))
            | Expression("conv2d", (inner, weight, bias, [rows, columns], [top, left], [1, 1], 1))
            | Expression(
                "_convolution",
                (inner, weight, bias, [rows, columns], [top, left], [1, 1], False, _, 1, *_),
            )
        ) if top == left and isinstance(weight, Tensor):
            stride = rows if rows == columns else [rows, columns]
            return inner, Conv(weight, _optional([bias]), "none", stride, top)
        case Expression("layer_norm", (inner, [_], Tensor() as weight, Tensor() as bias, *rest)):
            if rest[:1] not in ([], [_NORM_EPS]):
                raise RebuildError(f"its layer norm has another epsilon than {_NORM_EPS}")
            return inner, (weight, bias)
        case Expression("div", (Expression("sub", (inner, Tensor() as mean)), divisor)):
            return inner, _normaliser(mean, divisor)
        case Expression("squeeze", (Expression("item", (Expression("cell") as cell, 0)), 0)):
            return _recurrent(cell, writes)
        case Expression("dropout" | "dropout_", (inner, _, False)):
            return inner, None
        case Expression("flatten", (inner, 1) | (inner, 1, -1), True):
            return inner, _FLATTEN
        case Expression(name, (inner, *arguments), True) if name.removesuffix("_") in _ACTIVATIONS:
            return inner, _activation(_ACTIVATIONS[name.removesuffix("_")], arguments)
    raise unknown_code_error(
        f"applies {term.name}" if isinstance(term, Expression) else "ignores the observation"
    )


def _optional(bias: list[Any]) -> Tensor | None:
    match bias:
        case [] | [None]:
            return None
        case [Tensor() as tensor]:
            return tensor
    raise unknown_code_error("computes a layer's bias")


def _activation(name: str, arguments: list[Any]) -> str:
    keys = _ARGUMENTS[name]
    # ELU's kernel takes two scales as well, and GELU's is given its one argument by name.
    given = [arg[1] if isinstance(arg, tuple) and name == "gelu" else arg for arg in arguments]
    plain = all(isinstance(arg, int | float | str) for arg in given)
    if not plain or any(extra != 1 for extra in given[len(keys) :]):
        raise unknown_code_error(f"applies {name} in an unusual way")
    listed = ", ".join(f"{key}={value!r}" for key, value in zip(keys, given, strict=False))
    return name if listed in ("", "alpha=1.0") else f"{name}({listed})"


def _normaliser(mean: Tensor, divisor: Any) -> Normaliser:
    match divisor:
        case Expression("add", (Tensor() as std, int() | float() as eps)):
            pass
        case Tensor() as std:
            eps = 0
        case _:
            raise unknown_code_error("normalises by another formula than (x - mean) / (std + eps)")
    if mean.shape != std.shape or mean.numel() not in mean.shape[-1:] or eps < 0 or (std < 0).any():
        raise unknown_code_error(
            "normalises by something other than a mean and a std for each entry"
        )
    return Normaliser(mean, torch.square(std.float()), eps or LEAST_POSITIVE, "std")


def _recurrent(cell: Expression, writes: list[Expression]) -> tuple[Any, Recurrent]:
    """One step of a cell whose state is kept in buffers from call to call."""
    given, cells, state = cell.args
    kept = set()
    for write in writes:
        match write.args:
            case (Tensor() as buffer, Expression("item", (source, place)), *_) if source is cell:
                kept.add((id(buffer), place))
    wanted = {(id(buffer), place) for place, buffer in enumerate(state, 1)}
    match given:
        case Expression("unsqueeze", (inner, 0)) if kept == wanted:
            if len(writes) == len(set(map(id, state))) == len(state):
                return inner, Recurrent(cells)
    raise unknown_code_error("does not carry its hidden state from call to call in the usual way")


def _append(layers: list[SavedLayer], step: Any) -> None:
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
        raise RebuildError(f"it applies {what} where the zoo's networks have no place for that")


def _read(contents: Contents, flags: LoadFlags) -> Checkpoint:
    archive = ScriptArchive.read(contents.path)
    tensors, count = archive.contents()
    checkpoint = Checkpoint(
        contents.path, f"TorchScript {archive.root.kind}", tensors, *count, exported=True
    )
    try:
        result, writes, checkpoint.only_samples = read_formula(archive)
        form = recognise(result, writes)
    except RebuildError as error:
        checkpoint.rebuild_error = str(error)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError):
        checkpoint.rebuild_error = str(unknown_code_error("is not written as torch writes it"))
    else:
        return rebuilt_from(checkpoint, lambda answers: _network(form, answers))
    if any(member.endswith("/extra/rlzoo.json") for member in contents.members):
        checkpoint.rebuild_error = _OWN_EXPORT
    return checkpoint


def _network(form: ExportedNetwork, answers: Answers) -> Network:
    if any(buffer.any() for buffer in form.state):
        answers.notes.append(
            "It was saved in mid-episode. Its hidden state starts at zero, as after a reset."
        )
    last = form.layers[-1]
    assert isinstance(last, Dense)
    act_space, options = _head(form, last.outputs, answers)
    if answers.obs is not None and any(map(holds_pixels, leaves_of(answers.obs))):
        about = "whether it takes pixels as 0..1 or as 0..255"
        options["encoder.scale"] = answers.setting("encoder.scale", about, 1 / 255, 1)
    return Network(form.layers, act_space, options=options, activation="none")


def _head(
    form: ExportedNetwork, outputs: int, answers: Answers
) -> tuple[Space[Any], dict[str, Any]]:
    if form.bounds is not None:
        low, high = (np.broadcast_to(np.ravel(bound), outputs // 2) for bound in form.bounds)
        if form.head == "squashed":
            answers.notes.append(
                SamplingNote("The limits of its std are not in the file; only sampling uses them.")
            )
        return answers.saved_box(low, high), {"head.kind": form.head}
    if form.head == "stochastic":
        answers.assume(
            "head.std_form",
            SamplingNote(
                "The half of its outputs that it drops is read as stds, which only sampling uses. "
                "For log-stds, --set head.std_form=log."
            ),
        )
        return answers.box(outputs // 2), {"head.std_form": "plain"}
    is_discrete = answers.act is not None and not isinstance(answers.act, spaces.Box)
    if form.head == "logits" or (is_discrete and form.activation == "none"):
        return answers.discrete(outputs), {}
    space = answers.box(outputs)
    options = RAW_MEAN | {"head.mean_activation": form.activation}
    if answers.act is None:
        note = "Its outputs are the action itself. --act gives bounds"
        if outputs > 1 and form.activation == "none":
            note += f", or says that they are the logits of discrete actions: --act {outputs}"
        answers.notes.append(f"{note}.")
    elif form.activation == "tanh" and has_other_bounds(space):
        about = "whether the -1..1 of its tanh stands for the action's bounds"
        options["head.rescale"] = answers.setting("head.rescale", about, True, False)
    return space, options


FRAMEWORK = Framework(
    "TorchScript", lambda contents: is_torchscript(contents.members), _read, is_export=True
)
