"""What the teacher would do in given states, and how far a student is from that."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.model import Model
from rlzoo.data.agreement import deterministic_action, score_groups
from rlzoo.data.stream import Chunk, Stepper, model_calls
from rlzoo.errors import NonFiniteError
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors, flatten_last, join, split

#: In a labelled chunk: the teacher's logits or Q-values, and its continuous actions side by side.
SCORES, ACTION = "teacher.scores", "teacher.action"
# The teacher is called on at most so many values of observations at a time.
_VALUES_PER_CALL = 2**21
# The teacher's usual lead of its best action over the next becomes this many logits.
_USUAL_LEAD = 3.0


class Labeller:
    """Adds the teacher's answers to one chunk after another, carrying its hidden state."""

    def __init__(self, teacher: Model) -> None:
        self._teacher = teacher
        self._stepper = Stepper(teacher, ())

    @torch.no_grad()
    def __call__(self, chunk: Chunk) -> Chunk:
        values = sum(x[:, 0].numel() for x in chunk.inputs.values())
        parts = [
            {name: x.reshape(len(part.reset), -1, *x.shape[2:]) for name, x in found.items()}
            for part in chunk.split(max(_VALUES_PER_CALL // values, 1))
            for found in map(self._call, model_calls(part, self._teacher))
        ]
        labelled = {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}
        if any(labelled[name].isnan().any() for name in (SCORES, ACTION) if name in labelled):
            raise NonFiniteError(
                f"{self._teacher.name} gives NaN in a state that the student is to learn."
            )
        return replace(chunk, inputs=chunk.inputs | labelled)

    def _call(self, call: Chunk) -> Tensors:
        """The labels, and the inputs that the chunk lacks, such as the previous action."""
        inputs, reset = self._stepper.prepare(call)
        dist = self._teacher.distribution(self._stepper.step(inputs, reset))
        action = deterministic_action(dist)
        self._stepper.took(action)
        found = {name: x for name, x in inputs.items() if name not in call.inputs}
        if dist.layout.logits:
            found[SCORES] = dist.scores.float().clamp(min=ILLEGAL)
        if boxes := dist.layout.boxes:
            found[ACTION] = join(
                [flatten_last(action[b.leaf], len(b.shape)) for b in boxes]
            ).float()
        return found


@dataclass(frozen=True)
class ImitationLoss:
    """Squared error for continuous actions, and for discrete ones the KL divergence.

    The teacher's logits or Q-values count in full, so that the student may err where two actions
    are about as good, and spends its few weights where they are not.
    """

    #: The teacher's.
    layout: ActionLayout
    #: Turns the teacher's scores into logits.
    temperature: float
    #: For each continuous entry: the unit of its error, and its bounds.
    unit: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def calibrated(cls, layout: ActionLayout, labels: Inputs) -> Self:
        """With the scales that these labels show."""
        temperature, unit, low, high = 1.0, torch.ones(0), torch.ones(0), torch.ones(0)
        if layout.logits:
            temperature = _usual_lead(layout, labels[SCORES]) / _USUAL_LEAD
        if layout.means:
            low, high = (per_entry(layout, side) for side in ("low", "high"))
            radius = per_entry(layout, "radius")
            spread = labels[ACTION].flatten(0, -2).std(0, correction=0) / radius
            # An entry that hardly moves must not outweigh the others.
            unit = radius * spread.clamp(min=max(0.1 * float(spread.mean()), 1e-6))
        return cls(layout, temperature, unit, low, high)

    def to(self, device: torch.device) -> Self:
        unit, low, high = (x.to(device) for x in (self.unit, self.low, self.high))
        return replace(self, unit=unit, low=low, high=high)

    def __call__(self, student: ActionDistribution, labels: Inputs) -> Tensor:
        terms = []
        if self.layout.means:
            terms.append(self.errors(student, labels).square().mean())
        if self.layout.logits:
            for own, taught in self._score_pairs(student, labels):
                target = (taught / self.temperature).log_softmax(-1)
                terms.append((target.exp() * (target - own.log_softmax(-1))).sum(-1).mean())
        return sum(terms[1:], terms[0])

    def errors(self, student: ActionDistribution, labels: Inputs) -> Tensor:
        """Of each continuous entry, in its unit. Going beyond a bound counts as reaching it."""
        mean = join([part.mode() for part in student.continuous])
        clipped = mean + (mean.clamp(self.low, self.high) - mean).detach()
        return (clipped - labels[ACTION]) / self.unit

    def agreement(self, student: ActionDistribution, labels: Inputs) -> Tensor:
        """For each discrete entry, whether the student takes the teacher's action."""
        pairs = self._score_pairs(student, labels)
        return join([own.argmax(-1) == taught.argmax(-1) for own, taught in pairs])

    def _score_pairs(
        self, student: ActionDistribution, labels: Inputs
    ) -> list[tuple[Tensor, Tensor]]:
        own = score_groups(student.layout, student.scores)
        return list(zip(own, score_groups(self.layout, labels[SCORES]), strict=True))


def per_entry(layout: ActionLayout, figure: str) -> Tensor:
    """The `low`, `high`, `centre` or `radius` of each continuous entry."""
    like = torch.zeros(())
    parts = split(torch.zeros(layout.means), layout.box_widths)
    pairs = zip(parts, layout.boxes, strict=True)
    return join([zeros + getattr(box, figure).on(like).flatten().float() for zeros, box in pairs])


def _usual_lead(layout: ActionLayout, scores: Tensor) -> float:
    """The median gap between the two best legal actions."""
    best = [x.topk(2).values for x in score_groups(layout, scores) if x.shape[-1] > 1]
    leads = torch.cat([torch.zeros(0), *((x[..., 0] - x[..., 1]).flatten() for x in best)])
    leads = leads[(leads > 0) & (leads < -ILLEGAL / 2)]
    return float(leads.median()) if len(leads) else 1.0
