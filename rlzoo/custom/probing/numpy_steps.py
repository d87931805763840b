"""What a method does to a continuous action once that is an array, where no trace follows it."""

import numpy as np
import torch

from rlzoo.custom.calling.interception import Interceptor
from rlzoo.custom.calling.reading import Stretch
from rlzoo.custom.probing.host_draws import seeded
from rlzoo.custom.probing.recording import Node, same
from rlzoo.custom.probing.subject import Subject, Trial, numbers_in, require_ordinary
from rlzoo.errors import RlzooError

_NEAR, _FAR = 1 / 16, 1000.0
_BETWEEN = (-2.0, -0.75, 0.5, 1.5)


def numpy_steps(subject: Subject, trial: Trial, key: str) -> tuple[Node, Stretch] | None:
    """The tensor that this array of the result comes from, and the steps that lie between."""
    array = trial.numbers[key]
    exits = [node for node in trial.recorder.exits if node.value.numel() == array.numel()]
    equal = [node for node in exits if same(node.value, array)]
    for node in (equal or exits)[:2] if not array.is_meta else ():
        try:
            if stretch := _measured(subject, trial, key, node):
                return node, stretch
        except RlzooError as error:
            require_ordinary(error)
    return (equal[0], Stretch()) if equal else None


def _measured(subject: Subject, trial: Trial, key: str, node: Node) -> Stretch | None:
    """Puts known values in the tensor's place, and fits a scale, a shift, a tanh and a clip."""
    network, spaces, call = subject.network, subject.spaces, trial.call
    if (tap := node.tap) is None:
        return None

    def action(value: float, other_draws: bool = False) -> np.ndarray:
        inputs = {name: x.clone() for name, x in subject.inputs(trial.rows).items()}
        given = Interceptor(given={tap: torch.full_like(node.value, value)})
        with subject.undisturbed(), seeded(call, other_draws):
            observations = call.observations(network, spaces, inputs)
            result, _ = call.make(network, spaces, inputs, observations, trial.state, given)
        return np.asarray(numbers_in(result)[key].reshape(trial.rows, -1)[0], np.float64)

    shift = action(0.0)
    if trial.draws_on_host and not np.array_equal(shift, action(0.0, other_draws=True)):
        return None
    rise, ends = action(_NEAR) - shift, (action(-_FAR), action(_FAR))
    seen = np.array([action(value) for value in _BETWEEN])
    for stretch, f in ((Stretch(), np.positive), (Stretch("squashed"), np.tanh)):
        scale = rise / f(_NEAR)
        free = shift + scale * f(-_FAR), shift + scale * f(_FAR)
        low, high = np.minimum(*ends), np.maximum(*ends)
        low = np.where(np.isclose(low, np.minimum(*free), 1e-3, 1e-4), -np.inf, low)
        high = np.where(np.isclose(high, np.maximum(*free), 1e-3, 1e-4), np.inf, high)
        fitted = np.clip(shift + scale * f(np.array(_BETWEEN))[:, None], low, high)
        if scale.all() and np.allclose(fitted, seen, 1e-4, 1e-5):
            # Over a longer stretch, float32 gives the scale more digits.
            inside = (seen[2] > low) & (seen[2] < high)
            scale = np.where(inside, (seen[2] - shift) / f(_BETWEEN[2]), scale)
            scale, shift, low, high = map(_rounded, (scale, shift, low, high))
            return Stretch(stretch.units, scale, shift, low, high)
    return None


def _rounded(values: np.ndarray) -> np.ndarray:
    return np.array([float(f"{value:.6g}") for value in values])
