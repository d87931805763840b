"""Finding out by trial how one method of a user's network must be called."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from rlzoo.custom.calling.attributes import attributes
from rlzoo.custom.calling.call import MethodArgument, MethodCall
from rlzoo.custom.calling.observation_forms import ObservationForm, forms
from rlzoo.custom.probing import hidden_state
from rlzoo.custom.probing.batches import batched_trial, mixes_elements, one_at_a_time
from rlzoo.custom.probing.prober import Prober, Trial, require_ordinary
from rlzoo.custom.probing.recording import OBS, same
from rlzoo.custom.probing.signatures import MethodParameters
from rlzoo.errors import MissingError, RlzooError
from rlzoo.graph.calls import operands
from rlzoo.graph.nodes import Node
from rlzoo.questions import Question
from rlzoo.spaces.images import RAW_PIXEL, guess_order, holds_pixels

_CONVS = ("conv2d", "conv3d")
#: The option under `call.` that, if true, gives `forward` a batch although it mixes the elements.
BATCHED = "batched"


class UnusableMethodError(RlzooError):
    """rlzoo cannot supply what a method needs, or cannot use what it returns."""


@dataclass(frozen=True)
class WorkingCall:
    """A trial that ran, with what had to be assumed for it."""

    trial: Trial
    #: The slots whose values matter. A network that is recurrent only by option ignores them.
    carried: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    questions: tuple[Question, ...] = ()


def find_call(
    prober: Prober,
    start: MethodCall,
    parameters: MethodParameters,
    prefix: str = "",
    pixel_scale: float | None = None,
) -> WorkingCall:
    """Complete `start` so that it runs. `prefix` goes before the names of state in attributes."""
    for name in parameters.optional if not parameters.state else ():
        if found := _with_optional_state(prober, start, parameters, name, prefix, pixel_scale):
            return found
    plain = start.path == "forward" and not parameters.state and not prober.recurrent
    if plain and (trial := prober.attempt(replace(start, batched=True))):
        # The usual module.
        kept = (
            hidden_state.with_attributes(prober, prober.run(start), prefix)
            if trial.changed
            else start
        )
        if not kept.slots and any(len(n.value) == trial.batch_size for n in _with_axes(trial)):
            if prober.options.get(BATCHED) is not True and mixes_elements(prober, trial):
                trial = one_at_a_time(prober, start)
            return _scaled(prober, WorkingCall(_logging(trial)), pixel_scale)
    trial = _first_that_runs(prober, start, parameters)
    given = list(trial.call.slots)
    carried = given if given and hidden_state.depends_on(prober, trial.call, given) else []
    call = hidden_state.with_attributes(prober, trial, prefix)
    carried += list(call.slots)[len(given) :]
    _require_zero_start(prober, trial.call, call, parameters)
    trial = batched_trial(prober, call) or prober.run(call)
    return _scaled(prober, WorkingCall(_logging(trial), tuple(carried)), pixel_scale)


def _with_optional_state(
    prober: Prober,
    start: MethodCall,
    parameters: MethodParameters,
    name: str,
    prefix: str,
    pixel_scale: float | None,
) -> WorkingCall | None:
    """The call with this optional argument as its state, if a result is its next value."""
    taking = replace(parameters, state={name: True})
    try:
        found = find_call(prober, start, taking, prefix, pixel_scale)
    except RlzooError as error:
        require_ordinary(error)
        return None
    trial = found.trial
    after = hidden_state.next_state(trial, None) or {}
    keys = [key for key in after.values() if isinstance(key, str)]
    if name not in trial.call.arguments or not 0 < len(keys) < len(trial.tensors):
        return None
    again = prober.run(trial.call, None, prober.example_state(trial.call, trial.batch_size, seed=1))
    recurs = not any(same(trial.tensors[key].value, again.tensors[key].value) for key in keys)
    return found if recurs else None


def _first_that_runs(prober: Prober, start: MethodCall, parameters: MethodParameters) -> Trial:
    if parameters.unknown and not (
        prober.recurrent or "state" in str(prober.options.get("returns"))
    ):
        raise _needs(start, parameters.unknown)
    errors: list[RlzooError] = []
    # The likeliest hidden states in every form, before the others in any.
    calls = [
        _with_state(prober, replace(start, form=f), parameters)
        for f in forms(prober.spaces.leaves, _key_looked_up(prober, start, parameters))
    ]
    for count, of_one_form in itertools.product((2, None), calls):
        for call in itertools.islice(of_one_form, count):
            form = call.form
            try:
                trial = prober.run(call)
            except RlzooError as error:
                require_ordinary(error)
                if "raise NotImplementedError" in str(error):
                    raise UnusableMethodError(
                        f"{start.path} is not implemented. Name the method that acts with --call."
                    ) from None
                errors.append(error)
                continue
            if trial.recorder.entries and not form.numpy:
                # It builds its own tensor from what it is given, so it was written for arrays.
                trial = prober.attempt(replace(call, form=replace(form, numpy=True))) or trial
            if not _softmax_over_the_batch(trial):
                return trial
    if missing := [error for error in errors if isinstance(error, MissingError)]:
        raise missing[0]
    needed = [name for name, optional in parameters.state.items() if not optional]
    if parameters.unknown and len(parameters.unknown) < len(parameters.state):
        raise _needs(start, parameters.unknown)
    if needed and not prober.recurrent:
        raise _needs(start, needed)
    raise (
        errors[0]
        if errors
        else UnusableMethodError(f"{start.path} takes a softmax across the batch.")
    )


def _key_looked_up(prober: Prober, start: MethodCall, parameters: MethodParameters) -> str | None:
    """The key that the code looks up, if it takes a lone observation in a dict."""
    if prober.spaces.leaves[0].path:
        return None
    for name in (name for name, optional in parameters.state.items() if not optional):
        start = start.with_constant(name, None)
    try:
        prober.run(replace(start, form=ObservationForm(key="")))
    except RlzooError as error:
        require_ordinary(error)
        if isinstance(cause := error.__cause__, KeyError):
            return next((key for key in cause.args if isinstance(key, str)), None)
    return None


def _needs(call: MethodCall, names: list[str]) -> UnusableMethodError:
    flags = " ".join(f"--set call.{name}=VALUE" for name in names)
    return UnusableMethodError(
        f"{call.path} needs {', '.join(names)}, which no space tells. Add {flags} or, if that is "
        "its hidden state, mark the next one as state in --returns."
    )


def _with_state(
    prober: Prober, call: MethodCall, parameters: MethodParameters
) -> Iterator[MethodCall]:
    if any(argument.kind == "state" for argument in call.arguments.values()):
        yield call
        return
    names, optional = list(parameters.state), all(parameters.state.values())
    without = prober.attempt(call) if optional else None
    if names or (prober.recurrent and without is None and call.path == "forward"):
        for example in hidden_state.examples(prober, without and without.result):
            if taking := hidden_state.with_argument(call, names, example):
                if any(x.any() for x in operands(example) if not x.is_meta) and not without:
                    raise UnusableMethodError(
                        f"the hidden state of {call.path} does not start at zero."
                    )
                if not without or hidden_state.depends_on(prober, taking, list(taking.slots)):
                    yield from _flag_shapes(taking) if names else [call, taking]
    if optional:
        yield call


def _flag_shapes(call: MethodCall) -> Iterator[MethodCall]:
    """`done` and `masks` come as [B] or as [B, 1]."""
    yield call
    other = {
        name: MethodArgument("filled", (argument.value[0], () if argument.value[1] else (1,)))
        for name, argument in call.arguments.items()
        if argument.kind == "filled" and not isinstance(argument.value[0], bool)
    }
    if other:
        yield replace(call, arguments={**call.arguments, **other})


def _softmax_over_the_batch(trial: Trial) -> bool:
    """The sign of code for one observation: softmax(dim=0) makes all ones of a batch of one."""
    nodes = (node for node in trial.recorder.called("softmax") if not node.value.is_meta)
    return any(node.value.numel() > 1 and bool((node.value == 1).all()) for node in nodes)


def _require_zero_start(
    prober: Prober, bare: MethodCall, call: MethodCall, parameters: MethodParameters
) -> None:
    """Refuse code that does not start from zeros when given no state, since a reset gives zeros."""
    optional = [name for name, has_default in parameters.state.items() if has_default]
    fresh = replace(bare, arguments={n: a for n, a in bare.arguments.items() if n not in optional})
    held = attributes(prober.network)
    unset = [key for key in call.attributes if held.get(key, 0) is None]
    if not ((optional or unset) and call.slots):
        return
    kept = {key: nesting for key, nesting in call.attributes.items() if key not in unset}
    fresh = replace(fresh, slots=call.slots, attributes=kept)
    zeros = prober.example_state(call, 1, seed=None)
    trials = prober.run(fresh, None, zeros), prober.run(call, None, zeros)
    if not all(map(same, trials[0].evidence(), trials[1].evidence())):
        raise UnusableMethodError(
            f"{call.path} starts from a hidden state of its own that is not zero. Subclass "
            "rlzoo.Model to state it."
        )


def _scaled(prober: Prober, found: WorkingCall, scale: float | None) -> WorkingCall:
    """Scale pixels to 0..1 if the code seems to expect that of its caller."""
    call, scale = found.trial.call, prober.options.get("pixel_scale", scale)
    images = list(filter(holds_pixels, prober.spaces.leaves))
    if scale is None and images and _reads_raw_pixels(found.trial, *_CONVS, "linear"):
        about = "the factor on its pixels, which its code does not scale (1 leaves them 0..255)"
        found = replace(found, questions=(Question(about, "call.pixel_scale", (1, "1/255")),))
        if _reads_raw_pixels(found.trial, *_CONVS):
            # Code that takes them channels-last takes them straight from the environment.
            raw = not call.form.turned and guess_order(images[0].shape) == "hwc"
            scale, given, other = (1, "as 0..255", "1/255") if raw else (1 / 255, "as 0..1", "1")
            note = (
                f"It does not scale pixels itself, and gets them {given}, as such code usually "
                f"does. --set call.pixel_scale={other} overrides."
            )
            found = replace(found, assumptions=(note,))
    if scale in (None, 1):
        return found
    form: ObservationForm = replace(call.form, pixel_scale=scale)
    return replace(found, trial=prober.run(replace(call, form=form)))


def _reads_raw_pixels(trial: Trial, *layers: str) -> bool:
    parameters = trial.recorder.parameters
    seen = [layer.sources[0] for layer in trial.recorder.called(*layers)]
    first = [x.value for x in seen if OBS in x.origins and parameters.isdisjoint(x.origins)]
    return any(not x.is_meta and bool(torch.amax(x.abs()) > RAW_PIXEL) for x in first)


def _logging(trial: Trial) -> Trial:
    return replace(trial, call=replace(trial.call, logs=trial.grown))


def _with_axes(trial: Trial) -> Iterator[Node]:
    return (node for node in trial.tensors.values() if node.value.dim())
