"""Holding a reading against the code itself, on other inputs and over several steps."""

from dataclasses import replace

import numpy as np
import torch

from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.custom.calling.attributes import Key, dotted, is_statistic
from rlzoo.custom.calling.interception import Interceptor
from rlzoo.custom.calling.reading import Certainty, Reading
from rlzoo.custom.probing.host_draws import seeded
from rlzoo.custom.probing.recording import same
from rlzoo.custom.probing.subject import Subject, numbers_in, require_ordinary
from rlzoo.errors import RlzooError, shorten
from rlzoo.torch_tools.nested import tensors_in
from rlzoo.torch_tools.tensors import Tensors

_STEPS = 5


def policy_of(
    subject: Subject, reading: Reading, inputs: Tensors, state: Tensors
) -> tuple[Tensors, torch.Tensor]:
    """The reading's outputs, and its deterministic action as [B, entries]."""
    with subject.undisturbed(), seeded(reading.call):
        outputs, _ = reading.run(
            subject.network, subject.spaces, {n: x.clone() for n, x in inputs.items()}, state
        )
    layout = reading.stretch.layout(subject.spaces.layout)
    distribution = ActionDistribution(layout, outputs)
    action = distribution.fit_leaves(distribution.mode_leaves())
    return outputs, torch.cat([x.reshape(len(x), -1).double() for x in action.values()], -1)


def confirmed(subject: Subject, reading: Reading) -> Reading:
    """The reading, if on other inputs its deterministic action is what the method returns."""
    layout = subject.spaces.layout
    roles = {role for role in reading.sources if ":" not in role}
    discrete = roles & {
        "policy",
        "logits",
        "probs",
        "switch_probs",
        "q",
        "q_atoms",
        "atom_logits",
        "q_quantiles",
    }
    if (
        reading.obstacle
        or reading.call.takes_action
        or not (discrete or roles & {"mean", "beta", "beta_pairs"})
    ):
        return replace(reading, certainty=Certainty.NONE)
    for seed in (1, 2, 3) if reading.action is not None else ():
        rows = subject.rows if reading.call.batched else 1
        inputs, state = subject.inputs(rows, seed), subject.memory(reading.call, rows, seed)
        trial = subject.run(reading.call, inputs, state)
        returned = {key: node.value for key, node in trial.tensors.items()} | trial.numbers
        own, (_, ours) = (
            returned.get(str(reading.action)),
            policy_of(subject, reading, inputs, state),
        )
        bounds = [
            np.concatenate([leaf.bounds[n].ravel() for leaf in layout.leaves]) for n in (0, 1)
        ]
        low, high = (ours.new_tensor(bound) for bound in bounds)
        if own is not None and own.numel() == ours.numel():
            own = own.reshape(ours.shape).to(ours)
            own = own + low if layout.logits else own.clamp(low, high)
        if own is None or not same(own, ours):
            obstacle = f"{reading.call.path} changes its action in a way that rlzoo cannot follow"
            return replace(reading, certainty=Certainty.NONE, obstacle=obstacle)
    return reading


def with_all_its_memory(subject: Subject, reading: Reading) -> Reading:
    """The reading, if calls that follow one another give what each gives alone."""
    steps = [subject.inputs(1, seed) for seed in range(_STEPS)]
    state = subject.memory(reading.call, 1)
    if reading.certainty == Certainty.NONE or any(x.is_meta for x in steps[0].values()):
        return reading
    try:
        together, changed = _play(subject, reading, steps, state)
        alone = (_play(subject, reading, [step], state)[0][0] for step in steps)
        if not changed or all(all(map(same, a, b)) for a, b in zip(together, alone, strict=True)):
            return reading
    except RlzooError as error:
        require_ordinary(error)
        return replace(reading, certainty=Certainty.NONE, obstacle=f"a later call fails: {error}")
    path, names = reading.call.path, shorten(", ".join(map(dotted, changed)), 100)
    if all(map(is_statistic, changed)):
        note = f"{path} updates {names} as it acts. An export, and a fast back end, does not."
        return replace(reading, assumptions=(*reading.assumptions, note))
    obstacle = f"{path} keeps {names} for its next call, in a form that rlzoo cannot carry"
    return replace(reading, certainty=Certainty.NONE, obstacle=obstacle)


def _play(
    subject: Subject, reading: Reading, steps: list[Tensors], state: Tensors
) -> tuple[list[list[torch.Tensor]], list[Key]]:
    """What each call computes from one and the same state, and the attributes that they change."""
    call, network, spaces = replace(reading.call, logs=()), subject.network, subject.spaces
    keys = {x for sources in reading.sources.values() for x in sources if isinstance(x, str)}
    # A choice follows from its scores, but code may go on to smooth a continuous action.
    keys |= {reading.action} if reading.action is not None and spaces.layout.means else set()
    computed = []
    with subject.undisturbed() as changed:
        for step in steps:
            inputs, taps = {name: x.clone() for name, x in step.items()}, Interceptor(reading.taps)
            with seeded(call):
                observations = call.observations(network, spaces, inputs)
                result, _ = call.make(network, spaces, inputs, observations, state, taps)
            returned = tensors_in(result) | numbers_in(result)
            found = [*taps.found.values(), *(x for key, x in returned.items() if key in keys)]
            computed.append([x.clone() for x in found])
    return computed, changed
