"""Giving a whole batch to a method that rlzoo calls with one observation at a time."""

import inspect
from dataclasses import replace

from rlzoo.custom.calling.call import Call
from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.probing.call_search import Found, batched_trial
from rlzoo.custom.probing.interpretation import read
from rlzoo.custom.probing.signatures import function_at
from rlzoo.custom.probing.subject import Subject, Trial, require_ordinary
from rlzoo.errors import RlzooError


def batched_reading(subject: Subject, reading: Reading) -> Reading | None:
    """Its reading on a batch, even if that mixes the rows. None if it takes no batch."""
    if reading.call.batched:
        return reading
    try:
        if (trial := _on_a_batch(subject, reading)) is None:
            return None
        other = read(subject, Found(trial, tuple(reading.state_names)))
        with subject.undisturbed():
            inputs = {name: x.clone() for name, x in subject.inputs(trial.rows).items()}
            outputs, _ = other.run(subject.network, subject.spaces, inputs, trial.state)
    except RlzooError as error:
        require_ordinary(error)
        return None
    lost_its_policy = other.certainty == Certainty.NONE != reading.certainty
    has_rows = bool(outputs) and all(len(x) == trial.rows for x in outputs.values())
    return other if other.call.batched and has_rows and not lost_its_policy else None


def _on_a_batch(subject: Subject, reading: Reading) -> Trial | None:
    call = reading.call
    if any(slot.axis is None for slot in call.slots.values()):
        return None
    if call.form.leading == "nothing":
        call = replace(call, form=replace(call.form, leading="batch"))
    for candidate in (call, *_with_other_axes(subject, call)):
        if subject.attempt(candidate) and (trial := batched_trial(subject, candidate)):
            return trial
    trial = subject.attempt(replace(call, batched=True))
    if trial is None or not (call.form.numpy or trial.numbers):
        return trial
    # A method on arrays that runs on a bare observation is how a loop calls it, never a batch.
    bare = replace(call, form=replace(call.form, leading="nothing"))
    return None if subject.attempt(bare) else trial


def _with_other_axes(subject: Subject, call: Call) -> list[Call]:
    """Such as `pi(x, softmax_dim=0)`, whose caller names the axis when it passes a batch."""
    try:
        parameters = inspect.signature(function_at(subject.network, call.path)).parameters
    except (ValueError, TypeError):
        return []
    axes = [name for name, p in parameters.items() if type(p.default) is int and p.default == 0]
    return [call.with_constant(name, -1) for name in axes if name not in call.arguments]
