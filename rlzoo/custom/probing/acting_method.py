"""Choosing the method that acts, among those that a user's network has."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torch import nn

from rlzoo.custom.calling.call import Call, resolve
from rlzoo.custom.calling.holder import owner
from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.probing.call_search import Found, Unusable, find_call
from rlzoo.custom.probing.confirmation import policy_of, with_all_its_memory
from rlzoo.custom.probing.host_draws import holds_generator, without_exploration
from rlzoo.custom.probing.interpretation import ACTING_METHOD, read
from rlzoo.custom.probing.recording import same
from rlzoo.custom.probing.signatures import Parameters, parameters_of
from rlzoo.custom.probing.subject import Subject, require_ordinary
from rlzoo.errors import MissingError, RlzooError, nearest

_METHODS = (
    *("forward", "get_action_and_value", "step", "act", "get_action", "select_action"),
    *("choose_action", "sample", "sample_action", "take_action", "compute_action", "predict"),
    *("get_dist", "get_distribution", "act_inference", "pi", "policy", "actor", "evaluate"),
)
_LIKE_THOSE = re.compile(
    r"sample_(normal|policy)|(?!.*rand)(get|select|choose|sample|take|compute|predict|pick|greedy)"
    r"_?(\w+_)?[aA]ctions?"
)
# Where an agent usually keeps the network that acts.
_PARTS = (
    *("actor", "policy", "pi", "ac", "actor_critic", "policy_net", "actor_net", "actor_local"),
    *("q_net", "q_network", "qnetwork_local", "online_net", "eval_net", "net", "network", "model"),
)


def acting_reading(subject: Subject) -> Reading:
    """The reading of the method that shows most of the policy. Raises if none even runs."""
    readings: list[Reading] = []
    errors: list[RlzooError] = []
    unread: list[str] = []
    for path in _paths(subject):
        # The methods of a part are for agents whose own methods do not show the policy.
        top = max(readings, key=lambda reading: reading.certainty, default=None)
        if "." in path and top and top.certainty > Certainty.TENSORS and "." not in top.call.path:
            break
        try:
            readings.append(read_method(subject, path))
        except RlzooError as error:
            require_ordinary(error)
            errors.append(error)
            if isinstance(error, MissingError) or ACTING_METHOD.fullmatch(path):
                unread.append(str(error).partition("\n")[0])
        if readings and readings[-1].certainty == Certainty.SAMPLE:
            break
    # What the user can supply says most, and a `forward` that only raises says least.
    errors.sort(key=lambda e: (not isinstance(e, MissingError), "is not implemented" in str(e)))
    if not readings:
        raise errors[0] if errors else Unusable(_no_method(subject))
    best = max(readings, key=lambda reading: (reading.certainty, bool(reading.obstacle)))
    if best.certainty == Certainty.NONE:
        return replace(best, obstacle=best.obstacle or (str(errors[0]) if errors else ""))
    chosen = next(reading for reading in readings if _will_do(subject, reading, best))
    # A method that finishes the action may do more to it than the one that was read.
    unread[:0] = [
        r.obstacle or f"{r.call.path} makes its action in a way that rlzoo cannot follow"
        for r in readings
        if r.obstacle or (r.certainty == Certainty.NONE and ACTING_METHOD.fullmatch(r.call.path))
    ]
    if unread and (best.certainty < Certainty.ACTION or "." in chosen.call.path):
        path = chosen.call.path.removesuffix(".forward")
        note = f"It acts through {path}, and may differ from its own code: {unread[0].rstrip('.')}."
        return replace(chosen, assumptions=(*chosen.assumptions, note))
    return chosen


def read_method(subject: Subject, path: str) -> Reading:
    parameters = parameters_of(subject, path)
    start = Call(path, arguments=parameters.arguments(True))
    found = find_call(subject, start, parameters)
    on_host = found.trial.draws_on_host or holds_generator(subject.network)
    if on_host or any(found.trial.recorder.called("rand")):
        for greedy in without_exploration(subject.network, start, noise_too=on_host):
            with suppress(Unusable):
                quiet = _most_telling(subject, find_call(subject, greedy, parameters), parameters)
                if quiet.certainty >= Certainty.ACTION:
                    return with_all_its_memory(subject, quiet)
    return with_all_its_memory(subject, _most_telling(subject, found, parameters))


def _most_telling(subject: Subject, found: Found, parameters: Parameters) -> Reading:
    """Of its readings as it explores, as it does when told not to, and in train mode."""
    best, call = read(subject, found), found.trial.call
    others = []
    if parameters.switches:
        others.append(replace(call, arguments={**call.arguments, **parameters.arguments(False)}))
    if best.certainty >= Certainty.ACTION or call.path != "forward" or not subject.by_spaces:
        others.append(replace(call, samples_in_training=True))
    for other in others if best.certainty < Certainty.SAMPLE else ():
        trial = subject.attempt(other)
        if trial is None or (other.samples_in_training and not trial.recorder.draws_only_actions()):
            continue
        reading = read(subject, replace(found, trial=trial))
        best = reading if reading.certainty > best.certainty else best
    if best.certainty == Certainty.NONE and found.trial.recorder.draws_only_actions():
        # The tensors of a distribution that rlzoo cannot sample are outputs all the same.
        unsampled = replace(found, trial=subject.run(replace(call, samples_results=False)))
        return replace(read(subject, unsampled), certainty=Certainty.NONE, obstacle=best.obstacle)
    return best


def _paths(subject: Subject) -> Iterator[str]:
    network = subject.network
    if (named := subject.options.get("method")) is not None:
        if not has_method(network, str(named)):
            known = [name for name in dir(owner(network)) if has_method(network, name)]
            own = [name for name in known if not hasattr(nn.Module, name) or name == "forward"]
            hint = nearest(str(named), own)
            raise RlzooError(f"{subject.name} has no method or submodule {named!r}.{hint}")
        part = isinstance(resolve(network, str(named)), nn.Module) and named != "forward"
        paths = [f"{named}.{method}" for method in _METHODS] if part else [str(named)]
    else:
        # With --returns, the first method with that many results is the one.
        parts = [name for name, _ in network.named_children() if name in _PARTS]
        acts_itself = has_method(network, "forward") and subject.by_spaces
        alike = [name for name in dir(type(owner(network))) if _LIKE_THOSE.fullmatch(name)]
        paths = [name for name in dict.fromkeys((*_METHODS, *alike)) if name not in parts]
        for name in sorted(parts, key=_PARTS.index) if not acts_itself else ():
            paths += [f"{name}.{method}" for method in _METHODS]
    return (path for path in paths if has_method(network, path))


def has_method(network: nn.Module, path: str) -> bool:
    try:
        found = resolve(network, path)
    except AttributeError:
        return False
    if isinstance(found, nn.Module) and path.endswith("forward"):
        return getattr(found.forward, "__func__", None) is not nn.Module.forward
    return callable(found) or isinstance(found, nn.Module)


def _no_method(subject: Subject) -> str:
    return (
        f"{subject.name} has no forward, nor a method with a usual name such as act. "
        "Name the method or submodule that acts with --call."
    )


def _will_do(subject: Subject, reading: Reading, best: Reading) -> bool:
    """Whether a plainer method, usually `forward`, gives the policy that the best one shows."""
    if reading is best:
        return True
    alike = reading.stretch.units == best.stretch.units and reading.state_names == best.state_names
    alike = alike and reading.preparation == best.preparation
    assumes_more = reading.call.form.pixel_scale != best.call.form.pixel_scale
    if reading.certainty == Certainty.NONE or reading.taps or assumes_more or not alike:
        return False
    inputs = subject.inputs(subject.rows)
    (ours, action), (wanted, best_action) = (
        policy_of(subject, r, inputs, subject.memory(r.call, subject.rows, seed=None))
        for r in (reading, best)
    )
    if "value" in wanted and "value" not in ours:
        return False
    if "log_std" in wanted:
        return same(action, best_action) and same(
            ours.get("log_std", action[:0]), wanted["log_std"]
        )
    if "logits" in wanted:
        return "logits" in ours and same(
            ours["logits"].log_softmax(-1), wanted["logits"].log_softmax(-1)
        )
    # Few actions may tell two sets of scores apart.
    scores = [
        x.log_softmax(-1)
        for x in (ours.get("q", ours.get("logits")), wanted.get("q"))
        if x is not None
    ]
    if len(scores) == 2 and not same(scores[0], scores[1]):
        return False
    greedy_scores = "q" in wanted and "q" not in ours and reading.certainty == Certainty.TENSORS
    return same(action, best_action) and (subject.by_spaces or not greedy_scores)
