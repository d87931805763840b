"""Reading one method of a user's network, called in the way that shows most of its policy."""

import inspect
from contextlib import suppress
from dataclasses import replace

from torch import nn

from rlzoo.custom.calling.call import MethodCall, resolve
from rlzoo.custom.calling.host_sampling import holds_generator, without_exploration
from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.probing.batches import batched_trial
from rlzoo.custom.probing.call_search import (
    UnusableMethodError,
    WorkingCall,
    find_call,
)
from rlzoo.custom.probing.confirmation import checked_over_steps
from rlzoo.custom.probing.further_arguments import ArgumentTrials
from rlzoo.custom.probing.interpretation import read
from rlzoo.custom.probing.prober import Prober, Trial, require_ordinary
from rlzoo.custom.probing.signatures import MethodParameters, function_at, parameters_of
from rlzoo.errors import RlzooError
from rlzoo.torch_tools.tensors import cloned

#: The option under `call.` that names what the observation goes through before the method.
ENCODED_BY = "encoded_by"


def read_method(prober: Prober, path: str) -> Reading:
    parameters = parameters_of(prober, path)
    start = MethodCall(path, arguments=parameters.arguments(True), encoder=_encoder(prober))
    try:
        found, reading = greedy_reading(prober, start, parameters)
    except RlzooError as error:
        require_ordinary(error)
        defaults = {name: x for name, x in parameters.noise.items() if x is not None}
        if not defaults:
            raise
        # It may have failed for want of an epsilon that keeps a division from failing.
        for name, default in defaults.items():
            start = start.with_constant(name, default)
        found, reading = greedy_reading(prober, start, parameters)
    reading = ArgumentTrials(prober, found, reading).tested(parameters)
    return checked_over_steps(prober, reading)


def _encoder(prober: Prober) -> str | None:
    if (name := prober.options.get(ENCODED_BY)) in (None, "none"):
        return None
    if not has_method(prober.network, str(name)):
        raise RlzooError(f"call.{ENCODED_BY}: {prober.name} has no method or submodule {name!r}.")
    return str(name)


def greedy_reading(
    prober: Prober, start: MethodCall, parameters: MethodParameters
) -> tuple[WorkingCall, Reading]:
    """Read the method with any exploration turned off that rlzoo could not replace."""
    found = find_call(prober, start, parameters)
    on_host = found.trial.samples_on_host or holds_generator(prober.network)
    if on_host or any(found.trial.recorder.called("rand")):
        for greedy in without_exploration(prober.network, start, noise_too=on_host):
            with suppress(UnusableMethodError):
                quiet = find_call(prober, greedy, parameters)
                reading = _most_complete(prober, quiet, parameters)
                if reading.certainty >= Certainty.ACTION:
                    return quiet, reading
    return found, _most_complete(prober, found, parameters)


def _most_complete(prober: Prober, found: WorkingCall, parameters: MethodParameters) -> Reading:
    """Read the method as it explores, as it acts greedily and in train mode, and keep the best."""
    best, call = read(prober, found), found.trial.call
    others = []
    if parameters.switches:
        others.append(replace(call, arguments={**call.arguments, **parameters.arguments(False)}))
    others.append(replace(call, samples_in_training=True))
    for other in others if best.certainty < Certainty.SAMPLE else ():
        trial = prober.attempt(other)
        if trial is None or (
            other.samples_in_training and not trial.recorder.samples_only_actions()
        ):
            continue
        reading = read(prober, replace(found, trial=trial))
        best = reading if reading.certainty > best.certainty else best
    if best.certainty == Certainty.NONE and found.trial.recorder.samples_only_actions():
        # The tensors of a distribution that rlzoo cannot sample are outputs all the same.
        unsampled = replace(found, trial=prober.run(replace(call, samples_results=False)))
        return read(prober, unsampled).refused(best.obstacle, conclusive=best.conclusive)
    return best


def has_method(network: nn.Module, path: str) -> bool:
    try:
        found = resolve(network, path)
    except AttributeError:
        return False
    if isinstance(found, nn.Module) and path.endswith("forward"):
        return getattr(found.forward, "__func__", None) is not nn.Module.forward
    return callable(found) or isinstance(found, nn.Module)


def batched_reading(prober: Prober, reading: Reading) -> Reading | None:
    """Read the method on a batch, even if it mixes the elements. None if it takes none."""
    if reading.call.batched:
        return reading
    try:
        if (trial := _on_a_batch(prober, reading)) is None:
            return None
        other = read(prober, WorkingCall(trial, tuple(reading.state_names)))
        with prober.undisturbed():
            inputs = cloned(prober.inputs(trial.batch_size))
            outputs, _ = other.run(prober.network, prober.spaces, inputs, trial.state)
    except RlzooError as error:
        require_ordinary(error)
        return None
    lost_its_policy = other.certainty == Certainty.NONE != reading.certainty
    is_batched = bool(outputs) and all(len(x) == trial.batch_size for x in outputs.values())
    return other if other.call.batched and is_batched and not lost_its_policy else None


def _on_a_batch(prober: Prober, reading: Reading) -> Trial | None:
    call = reading.call
    if any(slot.axis is None for slot in call.slots.values()):
        return None
    if call.form.leading == "nothing":
        call = replace(call, form=replace(call.form, leading="batch"))
    for candidate in (call, *_with_other_axes(prober, call)):
        if prober.attempt(candidate) and (trial := batched_trial(prober, candidate)):
            return trial
    trial = prober.attempt(replace(call, batched=True))
    if trial is None or not (call.form.numpy or trial.numbers):
        return trial
    # A method on arrays that runs on a bare observation is how a loop calls it, never a batch.
    bare = replace(call, form=replace(call.form, leading="nothing"))
    return None if prober.attempt(bare) else trial


def _with_other_axes(prober: Prober, call: MethodCall) -> list[MethodCall]:
    """Calls that pass -1 for an axis, as the caller of `pi(x, softmax_dim=0)` does for a batch."""
    try:
        parameters = inspect.signature(function_at(prober.network, call.path)).parameters
    except (ValueError, TypeError):
        return []
    axes = [name for name, p in parameters.items() if type(p.default) is int and p.default == 0]
    return [call.with_constant(name, -1) for name in axes if name not in call.arguments]
