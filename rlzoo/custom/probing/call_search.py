"""Finding out, by trying, how one method of a user's network wants to be called."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from rlzoo.custom.calling.attributes import attributes
from rlzoo.custom.calling.call import Argument, Call
from rlzoo.custom.calling.observation_forms import Form, forms
from rlzoo.custom.probing import memory
from rlzoo.custom.probing.recording import OBS, same
from rlzoo.custom.probing.signatures import Parameters
from rlzoo.custom.probing.subject import Subject, Trial, require_ordinary
from rlzoo.errors import MissingError, RlzooError
from rlzoo.graph.calls import operands
from rlzoo.graph.nodes import Node
from rlzoo.questions import Question
from rlzoo.spaces.images import guess_order, holds_pixels

# Scaled or standardised pixels stay far below this, and random raw ones far above.
_RAW_PIXEL = 32
_CONVS = ("conv2d", "conv3d")


class Unusable(RlzooError):
    """A method runs or not, but rlzoo cannot supply what it needs."""


@dataclass(frozen=True)
class Found:
    trial: Trial
    #: The slots whose values matter. A network that is recurrent only by option ignores them.
    carried: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    questions: tuple[Question, ...] = ()


def find_call(
    subject: Subject,
    start: Call,
    parameters: Parameters,
    prefix: str = "",
    pixel_scale: float | None = None,
) -> Found:
    """`start` completed so that it runs. `prefix` goes before the names of memory in attributes."""
    for name in parameters.optional if not parameters.memory else ():
        if found := _with_optional_memory(subject, start, parameters, name, prefix, pixel_scale):
            return found
    plain = start.path == "forward" and not parameters.memory and not subject.recurrent
    if plain and (trial := subject.attempt(replace(start, batched=True))):
        # The usual module. If it mixes the rows of a batch, that is a fault for `check` to show.
        kept = (
            memory.with_attributes(subject, subject.run(start), prefix) if trial.changed else start
        )
        if not kept.slots and any(len(n.value) == trial.rows for n in _with_axes(trial)):
            return _scaled(subject, Found(_logging(trial)), pixel_scale)
    trial = _first_that_runs(subject, start, parameters)
    given = list(trial.call.slots)
    carried = given if given and memory.depends_on(subject, trial.call, given) else []
    call = memory.with_attributes(subject, trial, prefix)
    carried += list(call.slots)[len(given) :]
    _require_zero_start(subject, trial.call, call, parameters)
    trial = batched_trial(subject, call) or subject.run(call)
    return _scaled(subject, Found(_logging(trial), tuple(carried)), pixel_scale)


def _with_optional_memory(
    subject: Subject,
    start: Call,
    parameters: Parameters,
    name: str,
    prefix: str,
    pixel_scale: float | None,
) -> Found | None:
    """The call, if one of its results is the next value of this optional argument."""
    taking = replace(parameters, memory={name: True})
    try:
        found = find_call(subject, start, taking, prefix, pixel_scale)
    except RlzooError as error:
        require_ordinary(error)
        return None
    trial = found.trial
    after = memory.next_memory(trial, None) or {}
    keys = [key for key in after.values() if isinstance(key, str)]
    if name not in trial.call.arguments or not 0 < len(keys) < len(trial.tensors):
        return None
    again = subject.run(trial.call, None, subject.memory(trial.call, trial.rows, seed=1))
    recurs = not any(same(trial.tensors[key].value, again.tensors[key].value) for key in keys)
    return found if recurs else None


def _first_that_runs(subject: Subject, start: Call, parameters: Parameters) -> Trial:
    if parameters.unknown and not (
        subject.recurrent or "state" in str(subject.options.get("returns"))
    ):
        raise _needs(start, parameters.unknown)
    errors: list[RlzooError] = []
    # The likeliest memories in every form, before the others in any.
    calls = [
        _with_memory(subject, replace(start, form=f), parameters)
        for f in forms(subject.spaces.leaves, _key_looked_up(subject, start, parameters))
    ]
    for count, of_one_form in itertools.product((2, None), calls):
        for call in itertools.islice(of_one_form, count):
            form = call.form
            try:
                trial = subject.run(call)
            except RlzooError as error:
                require_ordinary(error)
                if "raise NotImplementedError" in str(error):
                    raise Unusable(
                        f"{start.path} is not implemented. Name the method that acts with --call."
                    ) from None
                errors.append(error)
                continue
            if trial.recorder.entries and not form.numpy:
                # It builds its own tensor from what it is given, so it was written for arrays.
                trial = subject.attempt(replace(call, form=replace(form, numpy=True))) or trial
            if not _softmax_over_the_batch(trial):
                return trial
    if missing := [error for error in errors if isinstance(error, MissingError)]:
        raise missing[0]
    needed = [name for name, optional in parameters.memory.items() if not optional]
    if parameters.unknown and len(parameters.unknown) < len(parameters.memory):
        raise _needs(start, parameters.unknown)
    if needed and not subject.recurrent:
        raise _needs(start, needed)
    raise errors[0] if errors else Unusable(f"{start.path} takes a softmax across the batch.")


def _key_looked_up(subject: Subject, start: Call, parameters: Parameters) -> str | None:
    """The key that the code looks up, if it takes a lone observation in a dict."""
    if subject.spaces.leaves[0].path:
        return None
    for name in (name for name, optional in parameters.memory.items() if not optional):
        start = start.with_constant(name, None)
    try:
        subject.run(replace(start, form=Form(key="")))
    except RlzooError as error:
        require_ordinary(error)
        if isinstance(cause := error.__cause__, KeyError):
            return next((key for key in cause.args if isinstance(key, str)), None)
    return None


def _needs(call: Call, names: list[str]) -> Unusable:
    flags = " ".join(f"--set call.{name}=VALUE" for name in names)
    return Unusable(
        f"{call.path} needs {', '.join(names)}, which no space tells. Add {flags} or, if that is "
        "its memory, mark the next one as state in --returns."
    )


def _with_memory(subject: Subject, call: Call, parameters: Parameters) -> Iterator[Call]:
    if any(argument.kind == "memory" for argument in call.arguments.values()):
        yield call
        return
    names, optional = list(parameters.memory), all(parameters.memory.values())
    without = subject.attempt(call) if optional else None
    if names or (subject.recurrent and without is None and call.path == "forward"):
        for example in memory.examples(subject, without and without.result):
            if taking := memory.with_argument(call, names, example):
                if any(x.any() for x in operands(example) if not x.is_meta) and not without:
                    raise Unusable(f"the memory of {call.path} does not start at zero.")
                if not without or memory.depends_on(subject, taking, list(taking.slots)):
                    yield from _flag_shapes(taking) if names else [call, taking]
    if optional:
        yield call


def _flag_shapes(call: Call) -> Iterator[Call]:
    """`done` and `masks` come as [B] or as [B, 1]."""
    yield call
    other = {
        name: Argument("filled", (argument.value[0], () if argument.value[1] else (1,)))
        for name, argument in call.arguments.items()
        if argument.kind == "filled" and not isinstance(argument.value[0], bool)
    }
    if other:
        yield replace(call, arguments={**call.arguments, **other})


def _softmax_over_the_batch(trial: Trial) -> bool:
    """The sign of code for one observation: softmax(dim=0) makes all ones of a batch of one."""
    nodes = (node for node in trial.recorder.called("softmax") if not node.value.is_meta)
    return any(node.value.numel() > 1 and bool((node.value == 1).all()) for node in nodes)


def _require_zero_start(subject: Subject, bare: Call, call: Call, parameters: Parameters) -> None:
    """A reset gives the code zeros, so those must be what it starts from when given nothing."""
    optional = [name for name, has_default in parameters.memory.items() if has_default]
    fresh = replace(bare, arguments={n: a for n, a in bare.arguments.items() if n not in optional})
    held = attributes(subject.network)
    unset = [key for key in call.attributes if held.get(key, 0) is None]
    if not ((optional or unset) and call.slots):
        return
    kept = {key: nesting for key, nesting in call.attributes.items() if key not in unset}
    fresh = replace(fresh, slots=call.slots, attributes=kept)
    zeros = subject.memory(call, 1, seed=None)
    trials = subject.run(fresh, None, zeros), subject.run(call, None, zeros)
    if not all(map(same, trials[0].evidence(), trials[1].evidence())):
        raise Unusable(
            f"{call.path} starts from a memory of its own that is not zero. Subclass rlzoo.Model "
            "to state it."
        )


def batched_trial(subject: Subject, call: Call) -> Trial | None:
    """A trial on many rows, if the code then gives what it gives for each row alone."""
    if call.form.leading == "nothing" or any(s.axis is None for s in call.slots.values()):
        return None
    inputs, state = subject.inputs(subject.rows), subject.memory(call, subject.rows)
    first = {name: replace(s, axis=0) for name, s in call.slots.items() if s.shape[:2] == (1, 1)}
    for slots in (call.slots, *([{**call.slots, **first}] if first else [])):
        whole = subject.attempt(replace(call, slots=slots, batched=True), inputs, state)
        if whole and all(_agrees(subject, whole, call, row) for row in (0, subject.rows - 1)):
            return whole
    return None


def _agrees(subject: Subject, whole: Trial, call: Call, row: int) -> bool:
    given = subject.inputs(subject.rows), subject.memory(call, subject.rows)
    alone = subject.run(call, *({n: x[row : row + 1] for n, x in part.items()} for part in given))
    # One choice for all the rows is an argmax over the whole batch.
    results = {key: node.value for key, node in whole.tensors.items() if OBS in node.origins}
    choices = [x for x in (results | whole.numbers).values() if not x.is_floating_point()]
    if choices and all(x.numel() == 1 for x in choices):
        return False
    compared = 0
    for many, one in itertools.zip_longest(whole.evidence(), alone.evidence()):
        if many is None or one is None:
            return False
        if many.numel() == whole.rows * one.numel():
            axes = [axis for axis, size in enumerate(many.shape) if size == whole.rows]
            rows = [many.reshape(whole.rows, -1)[row], *(many.select(axis, row) for axis in axes)]
            if not any(same(found, one) for found in rows):
                return False
            compared += 1
    return compared > 0


def _scaled(subject: Subject, found: Found, scale: float | None) -> Found:
    """With pixels in 0..1, where the code seems to expect that of its caller."""
    call, scale = found.trial.call, subject.options.get("pixel_scale", scale)
    images = list(filter(holds_pixels, subject.spaces.leaves))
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
    form: Form = replace(call.form, pixel_scale=scale)
    return replace(found, trial=subject.run(replace(call, form=form)))


def _reads_raw_pixels(trial: Trial, *layers: str) -> bool:
    parameters = trial.recorder.parameters
    seen = [layer.sources[0] for layer in trial.recorder.called(*layers)]
    first = [x.value for x in seen if OBS in x.origins and parameters.isdisjoint(x.origins)]
    return any(not x.is_meta and bool(torch.amax(x.abs()) > _RAW_PIXEL) for x in first)


def _logging(trial: Trial) -> Trial:
    return replace(trial, call=replace(trial.call, logs=trial.grown))


def _with_axes(trial: Trial) -> Iterator[Node]:
    return (node for node in trial.tensors.values() if node.value.dim())
