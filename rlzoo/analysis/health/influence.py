"""Which inputs move the action, found by swapping parts between observations.

That needs no gradient, so it works for discrete inputs and ONNX graphs too, and it only tries
values that really occur.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rlzoo.analysis.health.policy import entry_name
from rlzoo.analysis.health.report import InputInfluence
from rlzoo.contract.action_distribution import scores_of
from rlzoo.contract.model import Model
from rlzoo.contract.ports import Port, acting_names, with_role
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors, cloned

#: A leaf with more entries than this is tried in so many blocks.
MOST_ENTRIES, BLOCKS = 1024, 16
#: A step back counts while it moves the action by this share of what the strongest step does.
REMEMBERED = 0.01
_TRIALS = 6
EntryIndex = tuple[int | slice, ...]


@dataclass(frozen=True)
class SampledSteps:
    """[rows, 1, ...] inputs, each with the hidden state and the reset that it met."""

    inputs: Tensors
    state: Tensors
    reset: Tensor


@dataclass(frozen=True)
class PolicyResponse:
    #: [B, T, n]: probabilities, Q-values less their mean, and the action of a Box before clipping.
    action: Tensor
    #: [B, T, n]: the outputs behind that, which no softmax or tanh has flattened.
    raw: Tensor
    state: Inputs


def observed(model: Model) -> list[Port]:
    """The observations that the result is computed from; for a policy, those that acting reads."""
    ports = with_role(model.input_ports, "obs", "next_obs")
    read = (port for port in ports if port.acting or (port.required and not model.acts))
    return [port for port in read if port.leaf not in model.mask_leaves]


def partners(rows: int) -> Tensor:
    """Pair each row with another. At random, since a fixed offset may be the period of a gait."""
    order = torch.from_numpy(np.random.default_rng(0).permutation(rows))
    return order.roll(1)[order.argsort()]


def respond(model: Model, inputs: Inputs, state: Inputs, reset: Tensor) -> PolicyResponse:
    # A network that samples inside must sample the same each time.
    torch.default_generator.manual_seed(0)
    outputs, after = model(cloned(inputs), state, reset)
    names = [name for name in acting_names(model.output_ports) if name in outputs]
    raw = [outputs[name].masked_fill(outputs[name] <= ILLEGAL / 2, 0) for name in names]
    action = raw
    if model.acts:
        raw = [x for name, x in zip(names, raw, strict=True) if name != "log_std"]
        dist = model.distribution(outputs)
        action = [piece.mode() for piece in dist.continuous]
        if "logits" in outputs:
            action += [piece.probs() for piece in dist.discrete]
        elif (q := scores_of(outputs)) is not None:
            legal = q > ILLEGAL / 2
            q = q.masked_fill(~legal, 0)
            action.append((q - q.sum(-1, keepdim=True) / legal.sum(-1, keepdim=True)) * legal)
    joined = (
        torch.cat([x.reshape(*reset.shape, -1).float() for x in xs], -1) for xs in (action, raw)
    )
    return PolicyResponse(next(joined), next(joined), after)


class Influences:
    """Measures how far the action moves when part of each observation comes from another one."""

    def __init__(self, model: Model, steps: SampledSteps, varying: Inputs, rows: int) -> None:
        self.model, self.steps, self.varying, self.rows = model, steps, varying, rows
        self.ports = observed(model)
        other = partners(len(steps.reset))
        self.others = {port.name: steps.inputs[port.name][other] for port in self.ports}
        self.before = self._respond({})

    def of_everything(self) -> float | None:
        """How far another observation moves the raw outputs, against their size."""
        if all(torch.equal(self.steps.inputs[name], x) for name, x in self.others.items()):
            return None
        return self._relative(self.before.raw, self._respond(self.others).raw)

    def leaves(self) -> list[InputInfluence]:
        return [self._entry(port, port.name, ()) for port in self.ports]

    def entries(self) -> Iterator[InputInfluence]:
        for port in self.ports:
            yield from (self._entry(port, *part) for part in parts_of(port))

    def _entry(self, port: Port, name: str, index: EntryIndex) -> InputInfluence:
        if not self.varying[port.name][index].any():
            return InputInfluence(name, None, constant=True)
        own, place = self.steps.inputs[port.name], (slice(None), slice(None), *index)
        mixed = own.clone()
        mixed[place] = self.others[port.name][place]
        if torch.equal(mixed[place], own[place]):
            # It varies so rarely that the sample has missed it.
            return InputInfluence(name, None)
        before, after = self.before, self._respond({port.name: mixed})
        change = float((after.action - before.action).abs().amax(-1).nanmean())
        pairs = [(before.raw, after.raw), *((x, after.state[n]) for n, x in before.state.items())]
        ignored = all(torch.equal(*pair) for pair in pairs)
        return InputInfluence(name, change if math.isfinite(change) else None, ignored=ignored)

    def _respond(self, changed: Inputs) -> PolicyResponse:
        steps, found = self.steps, []
        for start in range(0, len(steps.reset), self.rows):
            part = slice(start, start + self.rows)
            inputs = {name: x[part] for name, x in {**steps.inputs, **changed}.items()}
            state = {name: x[part] for name, x in steps.state.items()}
            found.append(respond(self.model, inputs, state, steps.reset[part]))
        state = {name: torch.cat([x.state[name] for x in found]) for name in found[0].state}
        return PolicyResponse(
            torch.cat([x.action for x in found]), torch.cat([x.raw for x in found]), state
        )

    @staticmethod
    def _relative(before: Tensor, after: Tensor) -> float:
        change = float((after - before).abs().max())
        return change / float(before.abs().maximum(after.abs()).max()) if change else 0.0


def parts_of(port: Port) -> list[tuple[str, EntryIndex]]:
    """Each entry or, of a large leaf, the blocks that come of halving its longest side."""
    shape = port.shape
    if math.prod(shape) <= MOST_ENTRIES:
        return [(entry_name(port.name, shape, n), at) for n, at in enumerate(np.ndindex(shape))]
    cuts = [1] * len(shape)
    while math.prod(cuts) < BLOCKS:
        cuts[max(range(len(shape)), key=lambda axis: shape[axis] / cuts[axis])] *= 2
    parts: list[tuple[str, EntryIndex]] = []
    for block in np.ndindex(*cuts):
        ends = [(i * n // k, (i + 1) * n // k) for i, n, k in zip(block, shape, cuts, strict=True)]
        text = ", ".join(f"{a}:{b}" if k > 1 else ":" for (a, b), k in zip(ends, cuts, strict=True))
        parts.append((f"{port.name}[{text}]", tuple(slice(*end) for end in ends)))
    return parts


def memory_span(model: Model, run: SampledSteps, others: Inputs) -> tuple[int, bool] | None:
    """How many steps back an observation still moves the action, and whether that may be more.

    `run` is one sequence, [1, T, ...]. Each trial replaces one observation of its longest episode.
    """
    time = run.reset.shape[1]
    starts = [*run.reset[0].nonzero().flatten().tolist(), time]
    first, end = max(itertools.pairwise(starts), key=lambda ends: ends[1] - ends[0])
    if (length := end - first) < 2:
        return None
    trials = 1 + _TRIALS
    inputs = {n: x[:, first:end].repeat_interleave(trials, 0) for n, x in run.inputs.items()}
    # Early in the episode, so that most of it is left to show the effect.
    places = [trial * length // (4 * _TRIALS) for trial in range(_TRIALS)]
    for port in observed(model):
        for trial, place in enumerate(places):
            spare = others[port.name]
            inputs[port.name][1 + trial, place] = spare[
                (trial + 1) * (len(spare) - 1) // _TRIALS, 0
            ]
    reset = run.reset[:, first:end].repeat_interleave(trials, 0)
    state: Inputs = model.initial_state(trials)
    actions, traces = [], []
    for now in range(length):
        step = slice(now, now + 1)
        response = respond(model, {n: x[:, step] for n, x in inputs.items()}, state, reset[:, step])
        state = response.state
        actions.append(response.action)
        traces.append(_traces(state))
    action = torch.cat(actions, 1)
    moved = (action[1:] - action[:1]).abs().amax(-1)
    if not moved.isfinite().all():
        return None
    lagged = [moved[trial, place:] for trial, place in enumerate(places)]
    by_lag = pad_sequence(lagged, batch_first=True, padding_value=math.nan).nanmean(0)
    # Elements of one batch may round differently.
    floor = max(REMEMBERED * float(by_lag.max()), 1e-7 * float(action.abs().max()))
    span = max((by_lag > floor).nonzero().flatten().tolist(), default=0)
    # While the state holds the change, a longer episode could recall it, however quiet the action.
    forgotten = (traces[-1] <= REMEMBERED * torch.stack(traces).amax(0)).all()
    return span, span == length - 1 or not forgotten


def _traces(state: Inputs) -> Tensor:
    """For each state entry, the farthest that a trial is from the unchanged run in row 0."""
    entries = [x.float() for x in state.values() if x.numel()]
    return torch.stack([(x[1:] - x[:1]).abs().max() for x in entries])
