"""Saying how a user's network was read, so that a wrong reading can be seen and overridden."""

from collections.abc import Iterator

import numpy as np

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.model import Model
from rlzoo.custom.calling.attributes import dotted
from rlzoo.custom.calling.observation_forms import ObservationForm
from rlzoo.custom.calling.reading import ActionTransform, Reading
from rlzoo.torch_tools.sizes import count_parameters


def describe_readings(model: Model, readings: list[Reading], outputs: list[str]) -> Iterator[str]:
    acting, *critics = readings
    call = acting.call
    called = " and ".join(_called(reading) for reading in critics)
    yield (
        f"It {'acts through' if model.acts else 'is run by'} {_called(acting)}"
        + (f", and its critics are run by {called}" if critics else "")
        + f". What it computes is read as {', '.join(outputs) or 'nothing'}"
        f"{_transform_text(acting.transform)}. --call and --returns override."
    )
    if not model.acts:
        yield f"It cannot act: {model.obstacle}"
    if model.acts and acting.untraceable:
        yield f"{acting.untraceable}, so it acts on the eager back end, and cannot be exported."
    if model.acts and acting.quiets_noise:
        yield "The noise inside its network is replaced by its mean."
    if str(call.form) != str(ObservationForm()) or not call.batched:
        yield f"It gets observations {'' if call.batched else 'one at a time, '}as {call.form}."
    if names := acting.state_names:
        held = list(map(dotted, call.attributes))
        held += [name for name, argument in call.arguments.items() if argument.kind == "state"]
        yield (
            f"Its hidden state ({', '.join(held) or 'beside the observation'}) is carried as "
            f"{', '.join(names)}, and cleared at a reset."
        )
    yield from describe_parts(model)


def describe_parts(model: Model) -> Iterator[str]:
    if copies := model.target_networks:
        count = sum(count_parameters(model.get_submodule(name)) for name in copies)
        yield f"The copies {_listed(copies)} ({count:,} parameters) are not counted."
    if model.idle_parts and model.idle_parts != ("module",):
        yield f"No call runs {_listed(model.idle_parts)}, so the MACs leave that out."


def why_it_cannot_act(reading: Reading, layout: ActionLayout) -> str:
    if reading.obstacle:
        return reading.obstacle.rstrip(".") + "."
    logits, means = layout.logits, layout.means
    widths = f"{logits + means} or {logits + 2 * means}" if means else logits
    return (
        f"that needs a tensor of [batch, {widths}] for these actions, a distribution, or an action "
        "sampled from one. --call names another method, and --returns says what its results are."
    )


def _called(reading: Reading) -> str:
    call = reading.call
    given = [f"{call.encoder}(obs)" if call.encoder else "obs"]
    for name, argument in call.arguments.items():
        given.append(f"{name}={argument.value!r}" if argument.kind == "constant" else name)
    held = ", ".join(f"{dotted(key)}={value:g}" for key, value in call.settings.items())
    return f"{call.path.removesuffix('.forward')}({', '.join(given)})" + (held and f" with {held}")


def _transform_text(transform: ActionTransform) -> str:
    sample = {"action": "x", "squashed": "tanh(x)", "beta": "x"}[transform.units]
    text = f"{_figures(transform.scale)} * {sample}" if np.any(transform.scale != 1) else sample
    text += f" + {_figures(transform.shift)}" if np.any(transform.shift) else ""
    if text == "x" and transform.units == "action":
        return ""
    return f"; the action is {text}, for a {'Beta' if transform.units == 'beta' else 'normal'} x"


def _figures(values: object) -> str:
    figures = [f"{value:g}" for value in np.ravel(values)]  # type: ignore[call-overload]
    return figures[0] if len(set(figures)) == 1 else f"[{', '.join(figures)}]"


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(name.removeprefix("module.") for name in names)
