"""What a policy does over all the observations."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlzoo.analysis.health.report import PolicyHealth, ValueSummary
from rlzoo.contract.actions import NO_BOUND, LogitGroup
from rlzoo.contract.model import Model
from rlzoo.data.agreement import score_groups
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors

#: An action this near a bound, as a share of half its range, is at it.
NEAR = 0.01
#: A discrete action counts as certain with this probability, or with this lead of its Q-value.
CERTAIN, CERTAIN_LEAD = 0.99, 1.0


def entry_name(name: str, shape: tuple[int, ...], place: int) -> str:
    return f"{name}{list(map(int, np.unravel_index(place, shape)))}" if shape else name


class RunningMoments:
    """Mean and variance by merging batches (Chan et al., 1979), and the extremes."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, 0.0, 0.0
        self.least, self.most = math.inf, -math.inf

    def add(self, values: Tensor) -> None:
        x = values[values.isfinite()].double()
        if len(x):
            shift, share = float(x.mean()) - self.mean, len(x) / (self.count + len(x))
            self.squares += float(x.var(correction=0)) * len(x) + shift * shift * self.count * share
            self.mean += shift * share
            self.count += len(x)
            self.least, self.most = min(self.least, float(x.min())), max(self.most, float(x.max()))

    def spread(self) -> ValueSummary | None:
        if not self.count:
            return None
        return ValueSummary(self.mean, math.sqrt(self.squares / self.count), self.least, self.most)


class ActionCounts:
    """Counts for the entries of one group of discrete actions, as [entries, actions] each."""

    def __init__(self, group: LogitGroup, first: int) -> None:
        self.group, self.first = group, first
        shape = (group.count, group.choices or 2)
        self.taken, self.legal, self.certain = torch.zeros(3, *shape, dtype=torch.int64)
        #: The steps at which an entry had more than one legal action.
        self.free = torch.zeros(group.count, dtype=torch.int64)
        self.lead = RunningMoments()
        #: The sum over the decisions of the entropy that a uniform choice would have.
        self.uniform_entropy = 0.0

    def add(self, scores: Tensor, are_logits: bool) -> None:
        """`scores` are [decisions, entries, actions]."""
        legal = scores > ILLEGAL / 2
        free = legal.sum(-1) > 1
        best = torch.zeros_like(legal).scatter_(-1, scores.argmax(-1, keepdim=True), True)
        lead = scores.amax(-1) - scores.masked_fill(best, -math.inf).amax(-1)
        sure = scores.softmax(-1).amax(-1) > CERTAIN if are_logits else lead > CERTAIN_LEAD
        self.taken += best.sum(0)
        self.legal += legal.sum(0)
        self.certain += (best & (sure & free)[..., None]).sum(0)
        self.free += free.sum(0)
        self.uniform_entropy += float(legal.sum(-1).clamp(min=1).log().sum())
        if not are_logits:
            self.lead.add(lead[free])

    def name(self, entry: int, choice: int) -> str:
        leaf = self.group.leaf
        where = entry_name(leaf.key("action"), leaf.shape, self.first + entry)
        return f"{where}={choice + self.group.start}"


class BoundCounts:
    """How often each entry of one Box is at its lower and at its upper bound, [2, entries]."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self.low, self.high = (torch.tensor(x, dtype=torch.float64).flatten() for x in leaf.bounds)
        has_low, has_high = self.low.abs() < NO_BOUND, self.high.abs() < NO_BOUND
        self.bounded = (has_low | has_high) & (self.high > self.low)
        self.near = torch.where(has_low & has_high, NEAR * (self.high - self.low) / 2, 0)
        self.modes, self.samples = torch.zeros(2, 2, leaf.size, dtype=torch.int64)

    def at(self, action: Tensor) -> Tensor:
        x = action.reshape(-1, self.leaf.size).double()
        ends = torch.stack([x <= self.low + self.near, x >= self.high - self.near])
        return (ends & self.bounded).sum(1)


class PolicyStatistics:
    """Sums up entropy, values and actions, one chunk of outputs at a time."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.decisions = 0
        self.entropy, self.values = RunningMoments(), RunningMoments()
        self.choices: list[ActionCounts] = []
        for group in model.layout.groups if model.acts else ():
            before = sum(c.group.count for c in self.choices if c.group.leaf is group.leaf)
            self.choices.append(ActionCounts(group, before))
        self.limits = [BoundCounts(box.leaf) for box in model.layout.boxes if model.acts]
        self._generator = torch.Generator().manual_seed(0)

    def add(self, outputs: Inputs) -> None:
        """[rows, ...] outputs on the CPU."""
        layout = self.model.layout
        chooses_by_q = self.model.acts and not {"logits", "mean"} & outputs.keys()
        if "value" in outputs:
            self.values.add(outputs["value"])
        elif "q" in outputs:
            self.values.add(outputs["q"].amax(-1) if layout.logits else outputs["q"].mean(-1))
        if not self.model.acts:
            return
        deciding = _usable(outputs, ("q",) if chooses_by_q else ("logits", "mean", "log_std"))
        if not (rows := len(next(iter(deciding.values())))):
            return
        self.decisions += rows
        dist = self.model.distribution(deciding)
        # Otherwise the entropy is that of an exploration schedule, which is not the network's.
        stochastic = not chooses_by_q and ("log_std" in deciding or not layout.means)
        if stochastic:
            self.entropy.add(dist.entropy())
        if self.choices:
            for choices, scores in zip(
                self.choices, score_groups(layout, dist.scores), strict=True
            ):
                choices.add(scores, not chooses_by_q)
        if self.limits:
            mode = dist.mode()
            sample = dist.sample(self._generator) if stochastic else mode
            for limits in self.limits:
                limits.modes += limits.at(limits.leaf.pick(mode))
                limits.samples += limits.at(limits.leaf.pick(sample))

    def health(self, memory_steps: int | None) -> PolicyHealth:
        bounded = self.decisions * sum(int(limits.bounded.sum()) for limits in self.limits)
        at_bounds = sum(int(limits.modes.sum()) for limits in self.limits)
        return PolicyHealth(
            self.entropy.mean if self.entropy.count else None,
            at_bounds / bounded if bounded else None,
            list(self._never_taken()) if self.choices and self.decisions else None,
            self.values.spread(),
            memory_steps,
        )

    def _never_taken(self) -> Iterator[str]:
        for choices in self.choices:
            places: Any = ((choices.taken == 0) & (choices.legal > 0)).nonzero().tolist()
            yield from (choices.name(*place) for place in places)


def _usable(outputs: Inputs, names: tuple[str, ...]) -> Tensors:
    """These outputs as [decisions, width], one for each agent, where all of them are numbers."""
    found = {name: outputs[name].double() for name in names if name in outputs}
    if "log_std" in found:
        found["log_std"] = found["log_std"].expand_as(found["mean"])
    # Minus infinity is a fair score for a masked action.
    found |= {n: found[n].clamp(min=ILLEGAL) for n in found.keys() & {"logits", "q"}}
    found = {name: x.reshape(-1, x.shape[-1]) for name, x in found.items()}
    finite = torch.stack([x.isfinite().all(1) for x in found.values()]).all(0)
    return {name: x[finite].float() for name, x in found.items()}
