"""Actions that the code leaves in a range of their own, which may stand for the space's bounds."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlzoo.custom.calling.reading import SPREADS, ActionTransform, Certainty, Reading
from rlzoo.custom.probing.prober import Prober, Trial
from rlzoo.custom.probing.recording import before_reshaping
from rlzoo.custom.probing.returned_actions import PolicyTensors, followed_by
from rlzoo.errors import RlzooError
from rlzoo.graph.nodes import Node
from rlzoo.questions import Question

RESCALE = "call.rescale"


def beta_onto_bounds(prober: Prober, policy: PolicyTensors) -> PolicyTensors:
    """Map a Beta distribution's 0..1 onto the action's bounds."""
    bounds = _bounds_other_than(prober, 0, 1)
    if policy.transform.units != "beta" or _is_scaled(policy.transform) or bounds is None:
        return policy
    low, high = bounds
    note = "Its Beta distribution lies in 0..1, and is mapped onto the action's bounds."
    transform = ActionTransform("beta", high - low, low)
    return replace(policy, transform=transform, action=None, assumptions=(note,))


def ends_in_tanh(prober: Prober, trial: Trial, policy: PolicyTensors) -> bool:
    """Whether every action lies in -1..1. A normal sample around a tanh does not."""
    layout, roles = prober.spaces.layout, policy.roles
    if layout.logits or _is_scaled(policy.transform):
        return False
    if policy.transform.units == "squashed":
        return True
    (part, *_) = roles.get("mean") or roles.get("policy") or [None]
    node = trial.tensors.get(part, part)
    if not isinstance(node, Node) or not roles.keys().isdisjoint(SPREADS):
        return False
    return (
        before_reshaping(node).name == "tanh"
        and node.value.numel() == trial.batch_size * layout.means
    )


def tanh_onto_bounds(prober: Prober, reading: Reading) -> Reading:
    """Map a last tanh's -1..1 onto the action's bounds if the user says so, and ask otherwise."""
    bounds, rescale = _bounds_other_than(prober, -1, 1), prober.options.get("rescale")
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
    onto = ActionTransform("action", (high - low) / 2, (high + low) / 2)
    transform = followed_by(reading.transform, onto) if rescale else None
    return replace(reading, transform=transform or reading.transform)


def _is_scaled(transform: ActionTransform) -> bool:
    return bool(np.any(transform.scale != 1) or np.any(transform.shift))


def _bounds_other_than(prober: Prober, own_low: int, own_high: int) -> tuple[Any, Any] | None:
    """The lows and highs of the actions, if they are finite and not these."""
    boxes = prober.spaces.layout.boxes
    if not boxes or not all(box.finite for box in boxes):
        return None
    low, high = prober.spaces.layout.box_bounds()
    return None if np.all(low == own_low) and np.all(high == own_high) else (low, high)
