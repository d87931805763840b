"""Nothing leaks between batch elements, from later steps, or from one episode into the next."""

from contextlib import nullcontext

from rlzoo.analysis.checks.probe import (
    BATCH,
    MIDDLE,
    TIME,
    Probe,
    Skip,
    copies,
    elements,
    one_reset,
    outputs_of,
    require_same,
    spliced,
    state_of,
    steps,
)
from rlzoo.contract.ports import FEEDBACK, with_role
from rlzoo.custom.plain import PlainModel
from rlzoo.custom.probing.prober import with_nonzero_weights
from rlzoo.nn.layers.statistics import has_batch_norm
from rlzoo.torch_tools.tensors import Inputs


def independent_rows(probe: Probe) -> str:
    if (batched := probe.model.batched()) is None:
        raise Skip("it takes one observation at a time")
    probe.model = batched
    # The first element and the last, since a leak may run in one direction only.
    pairs = ((probe.inputs, probe.other), (probe.state, probe.fresh))
    last = BATCH - 1
    # A user's last layer often starts so small that it would hide a leak.
    with with_nonzero_weights(batched) if isinstance(batched, PlainModel) else nullcontext():
        _element_stands_alone(probe, 0, *(spliced(own, other, 1, 0) for own, other in pairs))
        _element_stands_alone(probe, last, *(spliced(other, own, last, 0) for own, other in pairs))
    seen = "a batch element gives the same alone and among any others"
    if has_batch_norm(probe.model):
        return f"{seen} (in eval mode: it trains on the batch's statistics)"
    return seen


def _element_stands_alone(probe: Probe, number: int, inputs: Inputs, state: Inputs) -> None:
    """`inputs` and `state` are the probe's own in that batch element, and differ in the others."""
    element, when = (
        slice(number, number + 1),
        f"in batch element {number} when only the others change",
    )
    wanted = elements(probe.run(probe.inputs), element)
    require_same(elements(probe.run(inputs, state), element), wanted, when)
    alone = probe.run(elements(probe.inputs, element), elements(probe.state, element))
    require_same(alone, wanted, f"when batch element {number} is run alone")
    if has_batch_norm(probe.model):
        return
    before = copies(dict(probe.model.named_buffers()))
    with probe.training():
        wanted = elements(probe.run(probe.inputs), element)
    # That a call moves a buffer, as spectral norm does, is another check's business.
    probe.model.load_state_dict(before, strict=False)
    with probe.training():
        require_same(elements(probe.run(inputs, state), element), wanted, f"{when}, in train mode")


def causal(probe: Probe) -> str:
    probe.require_sequences()
    past = slice(0, MIDDLE)
    got = outputs_of(probe.run(spliced(probe.inputs, probe.other, MIDDLE, 1)))
    wanted = outputs_of(probe.run(probe.inputs))
    require_same(steps(got, past), steps(wanted, past), f"when only steps from {MIDDLE} on change")
    return "no step sees the future"


def sequence_equals_steps(probe: Probe) -> str:
    probe.require_sequences()
    for reset in (None, one_reset(MIDDLE)):
        whole, state = probe.run(probe.inputs, reset=reset), probe.state
        for time in range(TIME):
            now = slice(time, time + 1)
            got = probe.run(
                steps(probe.inputs, now), state, None if reset is None else reset[:, now]
            )
            wanted = steps(whole if time == TIME - 1 else outputs_of(whole), now)
            with_reset = "" if reset is None else f", with a reset at step {MIDDLE}"
            require_same(got, wanted, f"of step {time} when run step by step{with_reset}")
            state = state_of(got)
    return f"over {TIME} steps, with and without a reset"


def reset_restarts(probe: Probe) -> str:
    feedback = with_role(probe.model.input_ports, *FEEDBACK)
    if not probe.fresh and not feedback:
        raise Skip("the model has no hidden state")
    if probe.model.exported and not probe.model.resets_itself:
        raise Skip("the file takes no reset, so its caller must zero the hidden state")
    plain = probe.run(probe.inputs)
    for time in (0, MIDDLE):
        got = probe.run(probe.inputs, reset=one_reset(time))
        when = f"when batch element 0 resets at step {time}"
        require_same(
            elements(got, slice(1, None)),
            elements(plain, slice(1, None)),
            f"of the other elements {when}",
        )
        rest = copies(steps(probe.inputs, slice(time, None)))
        for port in feedback:
            rest[port.name][:, 0] = 0
        wanted = elements(probe.run(rest, probe.fresh), slice(0, 1))
        require_same(
            elements(steps(got, slice(time, None)), slice(0, 1)),
            wanted,
            f"from a fresh start {when}",
        )
    return "a reset equals a fresh start and touches only its batch element"
