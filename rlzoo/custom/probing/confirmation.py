"""Checking a reading against the code itself, on other inputs and over several steps."""

from dataclasses import replace

import numpy as np
import torch

from rlzoo.contract.action_distribution import scores_of
from rlzoo.custom.calling.attributes import AttributeKey, attributes, dotted, is_statistic
from rlzoo.custom.calling.host_sampling import seeded
from rlzoo.custom.calling.interception import Interceptor
from rlzoo.custom.calling.own_action import agrees, best_action, returned
from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.probing.prober import Prober, Trial, require_ordinary
from rlzoo.custom.probing.recording import same
from rlzoo.errors import RlzooError, shorten
from rlzoo.graph.nodes import Node
from rlzoo.torch_tools.tensors import Tensors, cloned

_STEPS = 5
# Far from the usual observations, two ways to compute one action round differently.
_FAR_TOLERANCE = 1e-2


def policy_of(
    prober: Prober, reading: Reading, inputs: Tensors, state: Tensors
) -> tuple[Tensors, torch.Tensor]:
    """The reading's outputs, and its deterministic action as [B, entries]."""
    with prober.undisturbed(), seeded(reading.call):
        outputs, _ = reading.run(prober.network, prober.spaces, cloned(inputs), state)
    layout = reading.transform.layout(prober.spaces.layout)
    return outputs, best_action(layout, outputs) if prober.has_values else torch.empty(0)


def returns_as_read(prober: Prober, reading: Reading, trial: Trial, inputs: Tensors) -> bool:
    """Whether the method, in this trial, returned the reading's deterministic action."""
    own = trial.returned_values()
    try:
        outputs, _ = policy_of(prober, reading, inputs, dict(trial.state))
    except RlzooError as error:
        require_ordinary(error)
        return False
    space = prober.spaces.layout
    return agrees(reading.transform.layout(space), outputs, own.get(str(reading.action)), space)


def is_confirmed(prober: Prober, reading: Reading) -> bool:
    """Whether on other inputs the reading's deterministic action is what the method returns."""
    batch_size = prober.batch_size if reading.call.batched else 1
    for seed in (1, 2, 3) if reading.action is not None and prober.has_values else ():
        inputs = prober.inputs(batch_size, seed)
        trial = prober.run(
            reading.call, inputs, prober.example_state(reading.call, batch_size, seed)
        )
        if not returns_as_read(prober, reading, trial, inputs):
            return False
    return True


def follows_its_scores(prober: Prober, reading: Reading, scores: Node) -> bool:
    """Whether other scores give another action. A random one may agree with them by luck."""
    call, network, spaces = reading.call, prober.network, prober.spaces
    if scores.location is None or spaces.layout.logits < 2:
        return True
    batch_size = prober.batch_size if call.batched else 1
    rising = torch.arange(scores.value.numel()).to(scores.value)
    chosen = []
    for given in (rising, -rising):
        inputs = cloned(prober.inputs(batch_size))
        with prober.undisturbed(), seeded(call):
            observations = call.observations(network, spaces, inputs)
            state, swap = (
                prober.example_state(call, batch_size),
                Interceptor(given={scores.location: given}),
            )
            result, _ = call.make(network, spaces, inputs, observations, state, swap)
        chosen.append(returned(result)[str(reading.action)])
    return not same(chosen[0], chosen[1])


def varies_with_the_seed(prober: Prober, reading: Reading) -> bool:
    """Whether the policy or its next hidden state depends on the random generators."""
    inputs, state = (
        prober.inputs(prober.batch_size),
        prober.example_state(reading.call, prober.batch_size),
    )
    computed = []
    for high in (False, True):
        call = replace(reading.call, explores_on_high_samples=high)
        with prober.undisturbed(), seeded(call, noisy=True):
            torch.default_generator.manual_seed(int(high))
            copies = cloned(inputs)
            outputs, after = reading.run(prober.network, prober.spaces, copies, state)
        deciding = (scores_of(outputs), outputs.get("mean"), *after.values())
        computed.append([x for x in deciding if x is not None])
    return not all(same(a, b, 1e-6) for a, b in zip(*computed, strict=True))


def act_alike(prober: Prober, first: Reading, second: Reading) -> bool:
    """Whether two readings give the same deterministic actions, on usual and on far inputs."""
    if bool(first.state_names) != bool(second.state_names):
        return False
    # Two methods that keep their hidden state in other shapes can be compared only at the start.
    seed = 0 if first.call.slots == second.call.slots else None

    def preferences(reading: Reading, inputs: Tensors, batch_size: int) -> torch.Tensor:
        state = prober.example_state(reading.call, batch_size, seed)
        outputs, action = policy_of(prober, reading, inputs, state)
        if (scores := scores_of(outputs)) is None or prober.spaces.layout.means:
            return action
        # Few actions may tell two sets of scores apart, and a temperature changes no action.
        centred = scores.double() - scores.double().mean(-1, keepdim=True)
        return centred / centred.abs().max()

    def alike(inputs: Tensors, batch_size: int, tolerance: float) -> bool:
        a, b = (preferences(reading, inputs, batch_size) for reading in (first, second))
        return not prober.has_values or torch.allclose(a, b, tolerance, tolerance, True)

    if not alike(prober.inputs(prober.batch_size), prober.batch_size, 1e-4):
        return False
    for inputs in prober.far_inputs() if prober.has_values else ():
        try:
            if not alike(inputs, 1, _FAR_TOLERANCE):
                return False
        except RlzooError as error:
            require_ordinary(error)
    return True


def may_differ_later(prober: Prober, first: Reading, second: Reading) -> bool:
    """Whether one has a step that trials may not show, such as an untrained normaliser."""
    if first.untraceable != second.untraceable or first.comparisons != second.comparisons:
        return True
    a, b = first.call.form, second.call.form
    if a.numpy != b.numpy:
        # What NumPy does leaves no trace, but statistics would be held in the observation's shape.
        shapes = {leaf.shape for leaf in prober.spaces.leaves}
        held = attributes(prober.network).values()
        if any(isinstance(x, np.ndarray) and x.shape in shapes for x in held):
            return True
    given_alike = (a.turned, a.flat, a.pixel_scale) == (b.turned, b.flat, b.pixel_scale)
    return given_alike and first.preparation != second.preparation


def checked_over_steps(prober: Prober, reading: Reading) -> Reading:
    """Refuse the reading if a call leaves something behind that changes the next one."""
    steps = [prober.inputs(1, seed) for seed in range(_STEPS)]
    state = prober.example_state(reading.call, 1)
    if reading.certainty == Certainty.NONE or any(x.is_meta for x in steps[0].values()):
        return reading
    try:
        together, changed = _play(prober, reading, steps, state)
        alone = (_play(prober, reading, [step], state)[0][0] for step in steps)
        if not changed or all(all(map(same, a, b)) for a, b in zip(together, alone, strict=True)):
            return reading
    except RlzooError as error:
        require_ordinary(error)
        return reading.refused(f"a later call fails: {error}")
    path, names = reading.call.path, shorten(", ".join(map(dotted, changed)), 100)
    if all(map(is_statistic, changed)):
        update = f"{path} updates {names} as it acts"
        return replace(reading, untraceable=reading.untraceable or update)
    return reading.refused(
        f"{path} keeps {names} for its next call, in a form that rlzoo cannot carry"
    )


def _play(
    prober: Prober, reading: Reading, steps: list[Tensors], state: Tensors
) -> tuple[list[list[torch.Tensor]], list[AttributeKey]]:
    """What each call computes from one and the same state, and the attributes that they change."""
    call, network, spaces = replace(reading.call, logs=()), prober.network, prober.spaces
    keys = {x for sources in reading.sources.values() for x in sources if isinstance(x, str)}
    # A discrete action follows from its scores, but code may go on to smooth a continuous action.
    keys |= {reading.action} if reading.action is not None and spaces.layout.means else set()
    computed = []
    with prober.undisturbed() as changed:
        for step in steps:
            inputs, locations = cloned(step), Interceptor(reading.locations)
            with seeded(call):
                observations = call.observations(network, spaces, inputs)
                result, _ = call.make(network, spaces, inputs, observations, state, locations)
            own = returned(result)
            found = [*locations.captured.values(), *(x for key, x in own.items() if key in keys)]
            computed.append([x.clone() for x in found])
    return computed, changed
