"""Actions that the code leaves in a range of their own, which may stand for the space's bounds."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlzoo.custom.calling.reading import SPREADS, Certainty, Reading, Stretch
from rlzoo.custom.probing.recording import before_reshaping
from rlzoo.custom.probing.returned_actions import Policy, followed_by
from rlzoo.custom.probing.subject import Subject, Trial
from rlzoo.errors import RlzooError
from rlzoo.graph.nodes import Node
from rlzoo.questions import Question

RESCALE = "call.rescale"


def beta_onto_bounds(subject: Subject, policy: Policy) -> Policy:
    """A Beta's 0..1 stands for the bounds."""
    bounds = _bounds_other_than(subject, 0, 1)
    if policy.stretch.units != "beta" or _is_scaled(policy.stretch) or bounds is None:
        return policy
    low, high = bounds
    note = "Its Beta distribution lies in 0..1, and is stretched over the action's bounds."
    stretch = Stretch("beta", high - low, low)
    return replace(policy, stretch=stretch, action=None, assumptions=(note,))


def ends_in_tanh(subject: Subject, trial: Trial, policy: Policy) -> bool:
    """Whether every action lies in -1..1. A normal sample around a tanh does not."""
    layout, roles = subject.spaces.layout, policy.roles
    if layout.logits or _is_scaled(policy.stretch):
        return False
    if policy.stretch.units == "squashed":
        return True
    (part, *_) = roles.get("mean") or roles.get("policy") or [None]
    node = trial.tensors.get(part, part)
    if not isinstance(node, Node) or not roles.keys().isdisjoint(SPREADS):
        return False
    return before_reshaping(node).name == "tanh" and node.value.numel() == trial.rows * layout.means


def tanh_onto_bounds(subject: Subject, reading: Reading) -> Reading:
    """A tanh's -1..1 stands for the bounds only if the user says so."""
    bounds, rescale = _bounds_other_than(subject, -1, 1), subject.options.get("rescale")
    if not reading.ends_in_tanh or reading.certainty == Certainty.NONE or bounds is None:
        return reading
    if rescale is None:
        return reading.assuming(
            "Its actions stay within -1..1, whatever the bounds. If your loop rescales them, "
            f"give --set {RESCALE}=true.",
            Question("whether its tanh's -1..1 is mapped onto the bounds", RESCALE, (True, False)),
        )
    if not isinstance(rescale, bool):
        raise RlzooError(f"{RESCALE} must be true or false, not {rescale!r}.")
    low, high = bounds
    onto = Stretch("action", (high - low) / 2, (high + low) / 2)
    stretch = followed_by(reading.stretch, onto) if rescale else None
    return replace(reading, stretch=stretch or reading.stretch)


def _is_scaled(stretch: Stretch) -> bool:
    return bool(np.any(stretch.scale != 1) or np.any(stretch.shift))


def _bounds_other_than(subject: Subject, own_low: int, own_high: int) -> tuple[Any, Any] | None:
    """The lows and highs of the actions, if they are finite and not these."""
    boxes = subject.spaces.layout.boxes
    if not boxes or not all(box.finite for box in boxes):
        return None
    low, high = (np.concatenate([box.leaf.bounds[n].ravel() for box in boxes]) for n in (0, 1))
    return None if np.all(low == own_low) and np.all(high == own_high) else (low, high)
