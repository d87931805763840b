"""A step whose checks do not hold: finding out whether anything is wrong, and why.

A back end only says that it doubts its results. -inf logits and a mask that allows nothing raise
that doubt too, and are no fault. So the step runs again in plain torch, with every result in view.
"""

import math

import torch
from torch import Tensor

from rlzoo.contract.actions import ActionLayout
from rlzoo.data.agreement import PolicyActions
from rlzoo.errors import NonFiniteError, RlzooError
from rlzoo.runtime.arguments import STATE_KEPT
from rlzoo.runtime.backends.in_torch import InTorch
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.snapshot import float_weights
from rlzoo.runtime.step import LOG_PROB, POLICY, VALUE, Step
from rlzoo.torch_tools.tensors import ILLEGAL, Arrays, Inputs, Tensors, non_finite, split

# Its square is beyond float32.
_HUGE = 2e19


def run_with_care(program: InTorch, record: bool) -> Arrays:
    """The results of a Step with `record` and `expose`, or an error and the state as it was."""
    step, buffers = program.step, program.buffers
    results = program.evaluate()
    seen = {name: value.cpu() for name, value in results.items()}
    mask = step.model.action_mask(program.feeds)
    fault = _fault(step, seen, record) or _choice_fault(
        step.model.layout, seen, None if mask is None else mask.cpu()
    )
    if fault:
        raise NonFiniteError(f"{fault}. {_cause(step, buffers)}. {STATE_KEPT}")
    return program.commit(results)


def blame_inputs(step: Step, buffers: Buffers, error: Exception) -> None:
    """Raise if an input explains a failure, such as that of torch.distributions' own checks."""
    if max(_sizes(_given(step, buffers)).values(), default=0) > _HUGE:
        raise NonFiniteError(f"the model fails. {_cause(step, buffers)}. {STATE_KEPT}") from error


def _fault(step: Step, results: Inputs, record: bool) -> str | None:
    layout = step.model.layout
    scores, means, _ = results[POLICY].tensor_split(
        [layout.logits, layout.logits + layout.means * (step.model.chunk_length or 1)], -1
    )
    watched = {"the policy": torch.cat([scores.clamp(min=ILLEGAL), means], -1)}
    for box in layout.boxes:
        pair = [results[box.leaf.key(form)].double() for form in ("sample", "action")]
        watched[box.leaf.key("action")] = torch.stack(pair, 1)
    if record:
        watched["the log-probability"] = results[LOG_PROB].clamp(min=ILLEGAL)
        watched["the value"] = results.get(VALUE, torch.zeros(1))
    # A state that starts out infinite, as a running maximum does, may stay so.
    unbounded = non_finite(step.model.initial_state(1))
    for state in step.state:
        after = results[state.after]
        label = f"the next state {state.entry!r}"
        watched[label] = after.clamp(-1, 1) if state.entry in unbounded else after
    for name in non_finite(watched):
        return f"{name} is not finite in environment {_first_row(~watched[name].isfinite())}"
    return None


def _choice_fault(layout: ActionLayout, results: Inputs, mask: Tensor | None) -> str | None:
    if not layout.logits:
        return None
    scores = results[POLICY][..., : layout.logits]
    penalties = layout.masked(torch.zeros_like(scores), mask)
    legal = split(scores.masked_fill(penalties < 0, -math.inf), layout.group_widths)
    for group, part in zip(layout.groups, legal, strict=True):
        if group.choices and (sunk := group.shaped(part).amax(-1) <= ILLEGAL / 2).any():
            return (
                f"every legal choice in environment {_first_row(sunk)} scores below "
                f"{ILLEGAL / 2:g}, as only masked ones should"
            )
    chosen = PolicyActions.of(layout, {leaf: results[leaf.key("action")] for leaf in layout.leaves})
    if (illegal := chosen.regret(penalties) > -ILLEGAL / 2).any():
        raise RlzooError(
            f"the model chose an action that the mask forbids in environment {_first_row(illegal)}."
            " Its forward must give self.layout.masked(scores, self.action_mask(inputs)) as its "
            f"logits or Q-values. {STATE_KEPT}"
        )
    return None


def _cause(step: Step, buffers: Buffers) -> str:
    inputs, weights = _sizes(_given(step, buffers)), _sizes(float_weights(step.model))
    if broken := [name for name, size in weights.items() if math.isnan(size)]:
        return f"The weight {broken[0]} holds NaN"
    if infinite := [name for name, size in inputs.items() if math.isinf(size)]:
        return f"The cause is an infinity in {' and '.join(infinite)}"
    largest = [
        f"the largest {kind} is {max(sizes.values()):.3g}, in {max(sizes, key=sizes.__getitem__)}"
        for kind, sizes in (("input", inputs), ("weight", weights))
        if sizes
    ]
    return "; ".join(["Something overflows or is undefined inside the network", *largest])


def _given(step: Step, buffers: Buffers) -> Tensors:
    """The inputs that can be out of all proportion, as the caller knows them."""
    labels = {
        port.name: port.name
        for port in step.ports.values()
        if port.role in ("obs", "target_return")
    }
    labels |= {port.name: "reward" for port in step.ports.values() if port.role == "prev_reward"}
    labels |= {pair.before: f"the state entry {pair.entry!r}" for pair in step.state}
    tensors = buffers.tensors | buffers.staged
    return {label: tensors[n] for n, label in labels.items() if tensors[n].is_floating_point()}


def _sizes(tensors: Inputs) -> dict[str, float]:
    return {name: float(x.abs().max()) for name, x in tensors.items() if x.numel()}


def _first_row(flags: Tensor) -> int:
    return int(flags.nonzero()[0, 0])
