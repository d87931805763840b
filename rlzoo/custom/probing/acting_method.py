"""Choosing the method that acts, among those that a user's network has."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import nn

from rlzoo.custom.calling.call import MethodCall, resolve
from rlzoo.custom.calling.holder import owner
from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.probing.bounds import tanh_onto_bounds
from rlzoo.custom.probing.call_search import UnusableMethodError
from rlzoo.custom.probing.callers import changing_callers
from rlzoo.custom.probing.confirmation import act_alike, may_differ_later, policy_of
from rlzoo.custom.probing.critics import is_critic_name
from rlzoo.custom.probing.one_method import has_method, read_method
from rlzoo.custom.probing.prober import Prober, require_ordinary
from rlzoo.custom.probing.recording import same
from rlzoo.custom.probing.signatures import ACTING_METHOD, function_at, takes_an_argument
from rlzoo.custom.probing.watching import watched
from rlzoo.errors import MissingError, RlzooError, nearest
from rlzoo.questions import Question

_METHODS = (
    *("forward", "get_action_and_value", "step", "act", "get_action", "select_action"),
    *("choose_action", "sample", "sample_action", "take_action", "compute_action", "predict"),
    *("get_dist", "get_distribution", "act_inference", "pi", "policy", "actor", "evaluate"),
)
_LIKE_THOSE = re.compile(
    r"sample_(normal|policy)|(?!.*rand)(get|select|choose|sample|take|compute|predict|pick|greedy)"
    r"_?(\w+_)?[aA]ctions?"
)
# These are compared with the method that was chosen. Trying every method could save or train.
_ALSO_ACTING = re.compile(r"act_\w+|explore|exploit|infer(ence)?|deploy|(explor\w+|noisy)_action")
# Where an agent usually keeps the network that acts.
_PARTS = (
    *("actor", "policy", "pi", "ac", "actor_critic", "policy_net", "actor_net", "actor_local"),
    *("q_net", "q_network", "qnetwork_local", "online_net", "eval_net", "net", "network", "model"),
)


def acting_reading(prober: Prober) -> Reading:
    """The reading of the method to act by. Raises if no method even runs."""
    readings, errors = usual_readings(prober, read_method)
    # What the user can supply says most, and a `forward` that only raises says least.
    ranked = sorted(errors.values(), key=lambda e: (not isinstance(e, MissingError), _is_stub(e)))
    if not readings:
        raise ranked[0] if ranked else UnusableMethodError(_no_method(prober))
    best = max(readings, key=lambda reading: (reading.certainty, bool(reading.obstacle)))
    if best.certainty == Certainty.NONE:
        return replace(best, obstacle=best.obstacle or (str(ranked[0]) if ranked else ""))
    others = _other_methods(prober, best, readings, errors)
    best = among_rivals(prober, best, others)
    callers = changing_callers(prober, best, [*readings, *others])
    chosen = next(r for r in (*readings, best) if _can_stand_for(prober, r, best))
    # A method that finishes the action may do more to it than the one that was read.
    unread = [r for r in others if _is_unread(r) and not r.explores and finishes(prober, r, best)]
    if best.certainty < Certainty.ACTION or "." in chosen.call.path:
        unread += [*filter(_is_unread, readings), *_failed(prober, errors)]
    if unread:
        chosen = _standing_in(chosen, unread)
    elif callers:
        path = chosen.call.path
        fact = f"{' and '.join(callers)} may go on to change the action of {path}"
        chosen = chosen.assuming(
            f"It acts through {path}, and {fact}. --call overrides.",
            Question(f"which method acts ({fact})", "call", (*callers, path)),
        )
    return tanh_onto_bounds(prober, chosen)


def usual_readings(
    prober: Prober, read: Callable[[Prober, str], Reading]
) -> tuple[list[Reading], dict[str, RlzooError]]:
    """Read the methods with usual names, until one shows the whole policy.

    Returns their readings, and the error of each method that did not run.
    """
    readings: list[Reading] = []
    errors: dict[str, RlzooError] = {}
    for path in _paths(prober):
        # The methods of a part are for agents whose own methods do not show the policy.
        top = max(readings, key=lambda reading: reading.certainty, default=None)
        if "." in path and top and top.certainty > Certainty.TENSORS and "." not in top.call.path:
            break
        try:
            readings.append(read(prober, path))
        except RlzooError as error:
            require_ordinary(error)
            errors[path] = error
        if readings and readings[-1].certainty == Certainty.SAMPLE:
            break
    return readings, errors


def _other_methods(
    prober: Prober, best: Reading, readings: list[Reading], errors: dict[str, RlzooError]
) -> list[Reading]:
    """The other methods of the same object that may be the one that its user acts by."""
    options = prober.options
    if "returns" in options or options.get("method") == best.call.path:
        return []
    part, dot, _ = best.call.path.rpartition(".")
    holder = resolve(prober.network, part) if part else owner(prober.network)
    names = [name for name in dir(type(holder)) if _ALSO_ACTING.fullmatch(name)]
    names += filter(_LIKE_THOSE.fullmatch, dir(type(holder)))
    names[:0] = filter(ACTING_METHOD.fullmatch, _METHODS)
    found = [r for r in readings if r is not best and r.call.path.rpartition(".")[0] == part]
    tried = {*errors, *(reading.call.path for reading in readings)}
    for path in dict.fromkeys(part + dot + name for name in names):
        if path not in tried and has_method(prober.network, path):
            try:
                found.append(read_method(prober, path))
            except RlzooError as error:
                require_ordinary(error)
    return found


def _is_stub(error: RlzooError) -> bool:
    return "is not implemented" in str(error)


def _is_unread(reading: Reading) -> bool:
    """Whether it seems to act, in a way that rlzoo could not read."""
    by_name = reading.certainty == Certainty.NONE and ACTING_METHOD.fullmatch(reading.call.path)
    return bool(reading.obstacle or by_name)


def _failed(prober: Prober, errors: dict[str, RlzooError]) -> Iterator[Reading]:
    """The methods that seem to act and that no call could run, each with its failure."""
    for path, error in errors.items():
        written = path == "forward" and not _is_stub(error)
        written = written and takes_an_argument(prober.network, path)
        if written or isinstance(error, MissingError) or ACTING_METHOD.fullmatch(path):
            yield Reading(MethodCall(path), {}, obstacle=str(error).partition("\n")[0])


def _standing_in(chosen: Reading, unread: list[Reading]) -> Reading:
    """Let a method that was read act in place of one that could not be, with a question."""
    # A network's `forward` is the network, so no part of it can be taken for the whole.
    conclusive = [r for r in unread if r.conclusive or r.call.path == "forward"]
    other = (conclusive or unread)[0]
    unfollowed = f"{other.call.path} makes its action in a way that rlzoo cannot follow"
    reason, path = (other.obstacle or unfollowed).rstrip("."), chosen.call.path
    if not any(r.call.path.startswith(path.removesuffix("forward")) for r in unread):
        path = path.removesuffix(".forward")
    if conclusive:
        return chosen.refused(f"{reason}. If {path} alone is the policy, give --call {path}")
    return chosen.assuming(
        f"It acts through {path}, and may differ from its own code: {reason}.",
        Question(f"whether {path} alone gives its action ({reason})", "call", (path, "METHOD")),
    )


def _paths(prober: Prober) -> Iterator[str]:
    network = prober.network
    if (named := prober.options.get("method")) is not None:
        if not has_method(network, str(named)):
            known = [name for name in dir(owner(network)) if has_method(network, name)]
            own = [name for name in known if not hasattr(nn.Module, name) or name == "forward"]
            hint = nearest(str(named), own)
            raise RlzooError(f"{prober.name} has no method or submodule {named!r}.{hint}")
        part = isinstance(resolve(network, str(named)), nn.Module) and "forward" not in str(
            named
        ).split(".")
        paths = [f"{named}.{method}" for method in _METHODS] if part else [str(named)]
    else:
        # With --returns, the first method with that many results is the one.
        parts = [name for name, _ in network.named_children() if name in _PARTS]
        alike = [name for name in dir(type(owner(network))) if _LIKE_THOSE.fullmatch(name)]
        paths = [name for name in dict.fromkeys((*_METHODS, *alike)) if name not in parts]
        for name in sorted(parts, key=_PARTS.index):
            paths += [f"{name}.{method}" for method in _METHODS]
    return (path for path in paths if has_method(network, path))


def _no_method(prober: Prober) -> str:
    return (
        f"{prober.name} has no forward, nor a method with a usual name such as act. "
        "Name the method or submodule that acts with --call."
    )


def _can_stand_for(prober: Prober, reading: Reading, best: Reading) -> bool:
    """Whether a plainer method, usually `forward`, can stand for the one that shows most."""
    return reading is best or (
        set(reading.questions) == set(best.questions)
        and reading.ends_in_tanh == best.ends_in_tanh
        and not may_differ_later(prober, reading, best)
        and gives_the_same_policy(prober, reading, best)
        and act_alike(prober, reading, best)
    )


def gives_the_same_policy(prober: Prober, reading: Reading, best: Reading) -> bool:
    """Whether, on usual observations, a method's own results give all that `best` shows."""
    alike = (
        reading.transform.units == best.transform.units and reading.state_names == best.state_names
    )
    alike = alike and reading.preparation == best.preparation
    assumes_more = reading.call.form.pixel_scale != best.call.form.pixel_scale
    if reading.certainty == Certainty.NONE or reading.locations or assumes_more or not alike:
        return False
    inputs = prober.inputs(prober.batch_size)
    (ours, action), (wanted, best_action) = (
        policy_of(prober, r, inputs, prober.example_state(r.call, prober.batch_size, seed=None))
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
    return same(action, best_action) and not greedy_scores


def among_rivals(prober: Prober, best: Reading, others: list[Reading]) -> Reading:
    """Choose among methods that act. Ask if two differ and neither calls the other."""
    differing: list[Reading] = []
    for other in others:
        if other.certainty < Certainty.ACTION or _is_no_policy(other, best):
            continue
        adds_noise = other.certainty == Certainty.SAMPLE and best.certainty < Certainty.SAMPLE
        if act_alike(prober, best, other) and not may_differ_later(prober, best, other):
            best = other if adds_noise else best
        elif finishes(prober, other, best) and other.deciding <= best.deciding and not adds_noise:
            best = other
        elif not finishes(prober, best, other):
            differing.append(other)
    if not differing:
        return best
    # What is deployed does not sample, and has a name that comes later among the usual ones.
    rivals = [*reversed(differing), best]
    rivals.sort(key=lambda reading: reading.certainty == Certainty.SAMPLE)
    paths = tuple(reading.call.path for reading in rivals)
    fact = f"{' and '.join(paths)} give different actions"
    return rivals[0].assuming(
        f"{fact}, and it acts through the first. --call overrides.",
        Question(f"which method acts ({fact})", "call", paths),
    )


def finishes(prober: Prober, outer: Reading, inner: Reading) -> bool:
    """Whether one method calls the other on the way to its own result."""
    function = inspect.unwrap(function_at(prober.network, inner.call.path))
    return getattr(function, "__code__", None) in watched(prober, outer.call).functions


def _is_no_policy(other: Reading, best: Reading) -> bool:
    """Whether the method gives a value or a random action, which can look like a policy."""
    own = other.deciding - best.deciding
    in_critic = (is_critic_name(name) for name in own)
    in_value = "value" in best.sources and own <= best.parameters
    return (in_value or all(in_critic)) if own else not other.deciding
