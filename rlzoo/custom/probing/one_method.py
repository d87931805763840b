"""Reading one method of a user's network, called in the way that shows most of its policy."""

from contextlib import suppress
from dataclasses import replace

from torch import nn

from rlzoo.custom.calling.call import Call, resolve
from rlzoo.custom.calling.host_draws import holds_generator, without_exploration
from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.probing.call_search import Found, Unusable, find_call
from rlzoo.custom.probing.confirmation import with_all_its_memory
from rlzoo.custom.probing.further_arguments import ArgumentTrials
from rlzoo.custom.probing.interpretation import read
from rlzoo.custom.probing.signatures import Parameters, parameters_of
from rlzoo.custom.probing.subject import Subject, require_ordinary
from rlzoo.errors import RlzooError


def read_method(subject: Subject, path: str) -> Reading:
    parameters = parameters_of(subject, path)
    start = Call(path, arguments=parameters.arguments(True))
    try:
        found, reading = greedy_reading(subject, start, parameters)
    except RlzooError as error:
        require_ordinary(error)
        defaults = {name: x for name, x in parameters.noise.items() if x is not None}
        if not defaults:
            raise
        # It may have failed for want of an epsilon that keeps a division from failing.
        for name, default in defaults.items():
            start = start.with_constant(name, default)
        found, reading = greedy_reading(subject, start, parameters)
    reading = ArgumentTrials(subject, found, reading).tested(parameters)
    return with_all_its_memory(subject, reading)


def greedy_reading(subject: Subject, start: Call, parameters: Parameters) -> tuple[Found, Reading]:
    """With any exploration turned off that rlzoo could not replace."""
    found = find_call(subject, start, parameters)
    on_host = found.trial.draws_on_host or holds_generator(subject.network)
    if on_host or any(found.trial.recorder.called("rand")):
        for greedy in without_exploration(subject.network, start, noise_too=on_host):
            with suppress(Unusable):
                quiet = find_call(subject, greedy, parameters)
                reading = _most_telling(subject, quiet, parameters)
                if reading.certainty >= Certainty.ACTION:
                    return quiet, reading
    return found, _most_telling(subject, found, parameters)


def _most_telling(subject: Subject, found: Found, parameters: Parameters) -> Reading:
    """Of its readings as it explores, as it does when told not to, and in train mode."""
    best, call = read(subject, found), found.trial.call
    others = []
    if parameters.switches:
        others.append(replace(call, arguments={**call.arguments, **parameters.arguments(False)}))
    others.append(replace(call, samples_in_training=True))
    for other in others if best.certainty < Certainty.SAMPLE else ():
        trial = subject.attempt(other)
        if trial is None or (
            other.samples_in_training and not trial.recorder.samples_only_actions()
        ):
            continue
        reading = read(subject, replace(found, trial=trial))
        best = reading if reading.certainty > best.certainty else best
    if best.certainty == Certainty.NONE and found.trial.recorder.samples_only_actions():
        # The tensors of a distribution that rlzoo cannot sample are outputs all the same.
        unsampled = replace(found, trial=subject.run(replace(call, samples_results=False)))
        return read(subject, unsampled).refused(best.obstacle, conclusive=best.conclusive)
    return best


def has_method(network: nn.Module, path: str) -> bool:
    try:
        found = resolve(network, path)
    except AttributeError:
        return False
    if isinstance(found, nn.Module) and path.endswith("forward"):
        return getattr(found.forward, "__func__", None) is not nn.Module.forward
    return callable(found) or isinstance(found, nn.Module)
