"""What a method does to a continuous action where no trace follows it, found by measuring."""

import numpy as np

from rlzoo.custom.calling.host_sampling import seeded
from rlzoo.custom.calling.interception import Interceptor
from rlzoo.custom.calling.own_action import returned
from rlzoo.custom.calling.reading import ActionTransform
from rlzoo.custom.probing.prober import Prober, Trial, require_ordinary
from rlzoo.custom.probing.recording import same
from rlzoo.errors import RlzooError
from rlzoo.graph.nodes import Node
from rlzoo.torch_tools.tensors import cloned

_NEAR, _FAR = 1 / 16, 1000.0
_BETWEEN = (-2.0, -0.75, 0.5, 1.5)


def numpy_steps(
    prober: Prober, trial: Trial, key: str
) -> tuple[Node, ActionTransform | None] | None:
    """The tensor that this array of the result comes from, and the steps that lie between.

    The steps are None if they left this action as it was, but change others in an unknown way.
    """
    array = trial.numbers[key]
    exits = [node for node in trial.recorder.exits if node.value.numel() == array.numel()]
    equal = [node for node in exits if same(node.value, array)]
    for node in (equal or exits)[:2]:
        if transform := measured_steps(prober, trial, key, node):
            return node, transform
    return (equal[0], None) if equal else None


def measured_steps(prober: Prober, trial: Trial, key: str, node: Node) -> ActionTransform | None:
    """Puts known values in the tensor's place, and fits a scale, a shift, a tanh and a clip."""
    try:
        return _fitted(prober, trial, key, node)
    except RlzooError as error:
        require_ordinary(error)
        return None


def _fitted(prober: Prober, trial: Trial, key: str, node: Node) -> ActionTransform | None:
    network, spaces, call = prober.network, prober.spaces, trial.call
    if (location := node.location) is None:
        return None

    def action(value: float | np.ndarray, other_seed: bool = False) -> np.ndarray:
        inputs = cloned(prober.inputs(trial.batch_size))
        values = np.broadcast_to(value, (trial.batch_size, spaces.layout.means))
        given = Interceptor(given={location: node.value.new_tensor(values.copy())})
        with prober.undisturbed(), seeded(call, other_seed):
            observations = call.observations(network, spaces, inputs)
            result, _ = call.make(network, spaces, inputs, observations, trial.state, given)
        first = returned(result)[key].detach().reshape(trial.batch_size, -1)[0]
        return first.double().cpu().numpy()

    shift = action(0.0)
    rise, ends = action(_NEAR) - shift, (action(-_FAR), action(_FAR))
    if trial.samples_on_host:
        # What is left of NumPy's normal noise is far smaller than this.
        if not np.allclose(shift, action(0.0, other_seed=True), 0, 1e-7):
            return None
        shift = shift.round(7)
    given = np.outer(_BETWEEN, np.ones(spaces.layout.means))
    # Entries that differ show a step that mixes them, such as a limit on the action's length.
    given = np.vstack([given, np.resize((3.0, _NEAR), spaces.layout.means)])
    seen = np.array([action(values) for values in given])
    for transform, f in ((ActionTransform(), np.positive), (ActionTransform("squashed"), np.tanh)):
        scale = rise / f(_NEAR)
        free = shift + scale * f(-_FAR), shift + scale * f(_FAR)
        low, high = np.minimum(*ends), np.maximum(*ends)
        low = np.where(np.isclose(low, np.minimum(*free), 1e-3, 1e-4), -np.inf, low)
        high = np.where(np.isclose(high, np.maximum(*free), 1e-3, 1e-4), np.inf, high)
        fitted = np.clip(shift + scale * f(given), low, high)
        if scale.all() and np.allclose(fitted, seen, 1e-4, 1e-5):
            # Over a longer stretch, float32 gives the scale more digits.
            inside = (seen[2] > low) & (seen[2] < high)
            scale = np.where(inside, (seen[2] - shift) / f(_BETWEEN[2]), scale)
            scale, shift, low, high = map(_rounded, (scale, shift, low, high))
            return ActionTransform(transform.units, scale, shift, low, high)
    return None


def _rounded(values: np.ndarray) -> np.ndarray:
    return np.array([float(f"{value:.6g}") for value in values])
