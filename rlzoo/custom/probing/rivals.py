"""A network with several methods that each give an action, such as `act` and `act_inference`."""

import inspect

from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.probing.confirmation import act_alike, may_part_later
from rlzoo.custom.probing.critics import is_critic_name
from rlzoo.custom.probing.signatures import function_at
from rlzoo.custom.probing.subject import Subject
from rlzoo.custom.probing.watching import watched
from rlzoo.questions import Question


def among_rivals(subject: Subject, best: Reading, others: list[Reading]) -> Reading:
    """The method to act by. If two act differently and neither builds on the other, it asks."""
    differing: list[Reading] = []
    for other in others:
        if other.certainty < Certainty.ACTION or _is_no_policy(other, best):
            continue
        adds_noise = other.certainty == Certainty.SAMPLE and best.certainty < Certainty.SAMPLE
        if act_alike(subject, best, other) and not may_part_later(subject, best, other):
            best = other if adds_noise else best
        elif finishes(subject, other, best) and other.deciding <= best.deciding and not adds_noise:
            best = other
        elif not finishes(subject, best, other):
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


def finishes(subject: Subject, outer: Reading, inner: Reading) -> bool:
    """Whether one method calls the other on the way to its own result."""
    function = inspect.unwrap(function_at(subject.network, inner.call.path))
    return getattr(function, "__code__", None) in watched(subject, outer.call).functions


def _is_no_policy(other: Reading, best: Reading) -> bool:
    """A value has the shape of one continuous action, and a random action needs no weights."""
    own = other.deciding - best.deciding
    in_critic = (is_critic_name(name) for name in own)
    in_value = "value" in best.sources and own <= best.parameters
    return (in_value or all(in_critic)) if own else not other.deciding
