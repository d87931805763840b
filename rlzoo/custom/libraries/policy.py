"""From a library's action and distribution to a Model's logits, Q-values, mean and log-std."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, distributions

from rlzoo.contract.action_distribution import ActionDistribution, scores_of
from rlzoo.contract.actions import ActionLayout, discrete_spans, one_hot
from rlzoo.custom.calling.reading import ActionTransform
from rlzoo.custom.libraries.convention import Decision, Part
from rlzoo.custom.libraries.one_pass import OnePass
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import ILLEGAL, Constant, Inputs, Tensors, join

#: The logits of a distribution, the scores of an argmax, or just the action as one-hot.
Scores = Literal["logits", "compared", "action"]
#: The distribution around the action, or none.
Means = Literal["normal", "squashed", "beta", "action"]
_DISCRETE = (distributions.Categorical, distributions.OneHotCategorical, distributions.Bernoulli)


class Rescaling:
    """The map from a library's continuous action to the environment's: centre + radius * action."""

    def __init__(self, layout: ActionLayout, onto_bounds: bool) -> None:
        self.centre, self.radius = np.zeros(layout.means), np.ones(layout.means)
        start = 0
        for box in layout.boxes:
            entries, start = slice(start, start + box.leaf.size), start + box.leaf.size
            if onto_bounds and box.finite:
                low, high = (bound.astype(np.float64).ravel() for bound in box.leaf.bounds)
                self.centre[entries], self.radius[entries] = (high + low) / 2, (high - low) / 2
        self.changes = bool(self.centre.any() or (self.radius != 1).any())
        self._centre, self._radius = Constant(self.centre), Constant(self.radius)

    def applied(self, x: Tensor) -> Tensor:
        return self._centre.on(x) + self._radius.on(x) * x if self.changes else x

    def undone(self, x: Tensor) -> Tensor:
        return (x - self._centre.on(x)) / self._radius.on(x) if self.changes else x

    def of_std(self, std: Tensor) -> Tensor:
        return self._radius.on(std) * std if self.changes else std


@dataclass(frozen=True)
class PolicyForm:
    """Which of a Decision's tensors are the policy. The last of each kind fits any action."""

    layout: ActionLayout
    rescaling: Rescaling
    scores: Scores = "action"
    means: Means = "action"

    @property
    def has_distribution(self) -> bool:
        return self.scores == "logits" or self.means != "action"

    def outputs(self, decision: Decision, seen: OnePass, batch_size: int) -> Tensors:
        layout, outputs = self.layout, {}
        if layout.logits:
            is_q = self.scores == "compared" and not layout.means
            outputs["q" if is_q else "logits"] = self._scores(decision, seen, batch_size)
        if not layout.means:
            return outputs
        parts = _continuous(decision.parts)
        if self.means == "squashed":
            outputs["mean"] = _joined([_base(part).mean for part in parts], batch_size)
        else:
            outputs["mean"] = self.rescaling.applied(own_means(decision, layout, batch_size))
        if self.means != "action":
            std = _joined([_std(part) for part in parts], batch_size)
            std = std if self.means == "squashed" else self.rescaling.of_std(std)
            outputs["log_std"] = std.log()
        return outputs

    def transform(self, decision: Decision) -> ActionTransform:
        """The range of a squashed or a Beta distribution, as the action layout takes it."""
        if self.means not in ("squashed", "beta"):
            return ActionTransform()
        parts = _continuous(decision.parts)
        low, high = (
            self.rescaling.centre
            + self.rescaling.radius * np.concatenate([_entries(p, end) for p in parts])
            for end in ("low", "high")
        )
        if self.means == "beta":
            return ActionTransform("beta", high - low, low)
        return ActionTransform("squashed", (high - low) / 2, (high + low) / 2)

    def _scores(self, decision: Decision, seen: OnePass, batch_size: int) -> Tensor:
        if self.scores == "logits":
            logits = [seen.unnormalised(_base(p).logits) for p in _discrete(decision.parts)]
            return _joined(logits, batch_size).clamp(min=ILLEGAL)
        if self.scores == "compared":
            return _compared(seen, self.layout, batch_size)[-1].reshape(batch_size, -1)
        return _chosen(decision, self.layout, batch_size)


def own_leaves(decision: Decision, layout: ActionLayout, batch_size: int) -> dict[Leaf, Tensor]:
    """The library's action as [B, entries] for each leaf. Raises if it is for another space."""
    found = {}
    for leaf in layout.leaves:
        try:
            x = torch.as_tensor(leaf.pick(decision.action))
        except (KeyError, IndexError, TypeError, RuntimeError):
            x = torch.empty(0)
        if x.numel() != batch_size * leaf.size or (leaf.categorical and x.is_floating_point()):
            raise RlzooError(
                f"its {leaf.key('action')} is {list(x.shape)} of {x.dtype} for {batch_size} "
                f"observations, which does not fit {shorten(describe(layout.space))}. Check --act."
            )
        found[leaf] = x.reshape(batch_size, leaf.size)
    return found


def own_means(decision: Decision, layout: ActionLayout, batch_size: int) -> Tensor:
    leaves = own_leaves(decision, layout, batch_size)
    return join([leaves[box.leaf] for box in layout.boxes])


def possible_forms(layout: ActionLayout, rescaling: Rescaling) -> Iterator[PolicyForm]:
    """Those that show most of the policy come first."""
    every_scores: list[Scores] = ["logits", "compared", "action"] if layout.logits else ["action"]
    every_means: list[Means] = ["normal", "squashed", "beta"] if layout.means else []
    for scores in every_scores:
        for means in [*every_means, "action"]:
            yield PolicyForm(layout, rescaling, scores, means)


def gives_the_action(form: PolicyForm, decision: Decision, seen: OnePass, batch_size: int) -> bool:
    """Whether in this form the deterministic action is the library's own."""
    layout = form.layout
    if not (_has_scores(form, decision, seen, batch_size) and _has_means(form, decision)):
        return False
    outputs = form.outputs(decision, seen, batch_size)
    if any(x.is_meta for x in outputs.values()):
        return True
    if layout.logits and not _prefers(outputs, decision, layout, batch_size):
        return False
    if form.means == "action":
        return True
    parts = _continuous(decision.parts)
    centre = _joined([_centre(part) for part in parts], batch_size)
    own = own_means(decision, layout, batch_size)
    # The library may or may not have clipped its action to the bounds already.
    return alike(*(clipped(form.rescaling.applied(x), layout) for x in (centre, own)))


def alike(a: Tensor, b: Tensor) -> bool:
    tolerance = max(2e-5, 10 * torch.finfo(a.dtype).eps) if a.is_floating_point() else 0
    return torch.allclose(a.double(), b.double(), tolerance, tolerance, equal_nan=True)


def clipped(means: Tensor, layout: ActionLayout) -> Tensor:
    low, high = map(means.new_tensor, layout.box_bounds())
    return means.clamp(low, high)


def _has_scores(form: PolicyForm, decision: Decision, seen: OnePass, batch_size: int) -> bool:
    if form.scores == "logits":
        logits = sum(_base(part).logits.numel() for part in _discrete(decision.parts))
        return bool(logits == batch_size * form.layout.logits)
    return form.scores == "action" or bool(_compared(seen, form.layout, batch_size))


def _has_means(form: PolicyForm, decision: Decision) -> bool:
    if form.means == "action":
        return True
    parts = _continuous(decision.parts)
    if any(_kind(part) != form.means for part in parts):
        return False
    return bool(sum(_base(part).mean.shape[1:].numel() for part in parts) == form.layout.means)


def _prefers(outputs: Inputs, decision: Decision, layout: ActionLayout, batch_size: int) -> bool:
    """Whether the scores choose the library's discrete action, or tie with it."""
    chosen, scores = _chosen(decision, layout, batch_size).double(), scores_of(outputs)
    assert scores is not None
    ours, theirs = (
        ActionDistribution(layout, {**outputs, "logits": x}).mode_leaves()
        for x in (scores.double() + 1e-5 * chosen, chosen)
    )
    return all(torch.equal(ours[group.leaf], theirs[group.leaf]) for group in layout.groups)


def _chosen(decision: Decision, layout: ActionLayout, batch_size: int) -> Tensor:
    """Scores that give the library's discrete action, which counts from 0."""
    scores = []
    for leaf, x in own_leaves(decision, layout, batch_size).items():
        if leaf.binary:
            scores.append(2 * x.float() - 1)
        elif leaf.categorical:
            start = x.new_tensor(leaf.bounds[0].ravel())
            scores.append(one_hot(x + start, 1, discrete_spans(leaf), torch.float32))
    return join(scores)


def _compared(seen: OnePass, layout: ActionLayout, batch_size: int) -> list[Tensor]:
    floats = (x for x in seen.compared if x.is_floating_point())
    return [x for x in floats if x.numel() == batch_size * layout.logits]


def _base(part: Part) -> Any:
    found = part.distribution
    while isinstance(found, distributions.Independent):
        found = found.base_dist
    return found


def _discrete(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if isinstance(_base(part), _DISCRETE)]


def _continuous(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if not isinstance(_base(part), _DISCRETE)]


def _kind(part: Part) -> Means:
    base = _base(part)
    if isinstance(base, distributions.Beta):
        return "beta"
    if isinstance(base, distributions.MultivariateNormal) and not base.mean.is_meta:
        return "action" if base.scale_tril.tril(-1).any() else "normal"
    if isinstance(base, distributions.Normal):
        return "squashed" if part.squashed else "normal"
    return "action"


def _centre(part: Part) -> Tensor:
    mean: Tensor = _base(part).mean
    if _kind(part) == "normal":
        return mean
    low, high = (torch.as_tensor(end).to(mean) for end in (part.low, part.high))
    return low + (high - low) * ((mean.tanh() + 1) / 2 if part.squashed else mean)


def _std(part: Part) -> Tensor:
    base = _base(part)
    std: Tensor = base.stddev
    return std * (part.high - part.low) if isinstance(base, distributions.Beta) else std


def _entries(part: Part, end: str) -> Any:
    """One end of the part's range, for each of its entries."""
    value, shape = torch.as_tensor(getattr(part, end)), _base(part).mean.shape
    if value.is_meta:
        return np.ones(shape[1:].numel())
    return value.detach().cpu().double().expand(shape)[0].flatten().numpy()


def _joined(tensors: list[Tensor], batch_size: int) -> Tensor:
    return join([x.reshape(batch_size, -1) for x in tensors])
