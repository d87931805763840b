"""Whether two policies act alike in the same steps.

Discrete actions are compared by their scores, since rounding decides between two that nearly tie.
Each caller states the margins: `diff` allows only rounding, and a lower precision much more.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlzoo.contract.action_distribution import ActionDistribution, ByLeaf
from rlzoo.contract.actions import ActionLayout
from rlzoo.torch_tools.tensors import ILLEGAL, flatten_last, split
from rlzoo.torch_tools.tolerance import differences


def deterministic_action(dist: ActionDistribution) -> ByLeaf:
    """The mode, as the environment gets it."""
    return dist.fit_leaves(dist.mode_leaves())


def floored(scores: Tensor) -> Tensor:
    """With one value for every masked score, whether it was ILLEGAL or minus infinity."""
    return scores.double().clamp(min=ILLEGAL / 2)


def score_groups(layout: ActionLayout, scores: Tensor) -> list[Tensor]:
    """[..., logits] -> [..., entries, actions] for each group. Off scores 0 for a binary entry."""
    groups = []
    for group, part in zip(layout.groups, split(scores, layout.group_widths), strict=True):
        if group.choices:
            groups.append(part.unflatten(-1, (group.count, group.choices)))
        else:
            groups.append(torch.stack([torch.zeros_like(part), part], -1))
    return groups


@dataclass(frozen=True)
class PolicyActions:
    """What a policy did in some steps, on the CPU. All tensors have the same leading axes."""

    layout: ActionLayout
    #: [..., entries]: the discrete parts of the action, side by side.
    discrete: Tensor
    #: [..., entries]: its continuous parts.
    continuous: Tensor
    #: [..., logits]: the logits or Q-values, if they are known.
    scores: Tensor | None = None

    @classmethod
    def of(
        cls, layout: ActionLayout, action: ByLeaf, scores: Tensor | None = None
    ) -> "PolicyActions":
        parts = {f: flatten_last(action[f].cpu().double(), len(f.shape)) for f in layout.leaves}
        nothing = next(iter(parts.values()))[..., :0]
        return cls(
            layout,
            torch.cat([nothing, *(x for leaf, x in parts.items() if not leaf.continuous)], -1),
            torch.cat([nothing, *(x for leaf, x in parts.items() if leaf.continuous)], -1),
            None if scores is None or not layout.logits else scores.cpu().double(),
        )

    def regret(self, scores: Tensor, layout: ActionLayout | None = None) -> Tensor:
        """[..., entries]: how far below the best of `scores` each discrete action lies.

        `layout` is that of the scores, if they come from another policy.
        """
        layout = layout or self.layout
        groups = score_groups(layout, scores.cpu().double())
        taken = split(self.discrete, [group.count for group in layout.groups])
        regrets = []
        for group, own, values in zip(layout.groups, groups, taken, strict=True):
            is_taken = (values - group.start)[..., None] == torch.arange(own.shape[-1])
            regrets.append(own.amax(-1) - own.masked_fill(~is_taken, -math.inf).amax(-1))
        return torch.cat(regrets, -1)

    def discrete_alike(self, other: "PolicyActions", margin: Tensor | float) -> Tensor:
        """[..., entries]: where the other's action is the same, or scores within `margin` here."""
        same = self.discrete == other.discrete
        if self.scores is None:
            return same
        return same | (other.regret(self.scores, self.layout) <= margin)

    def continuous_alike(self, other: "PolicyActions", margin: Tensor | float) -> Tensor:
        """[..., entries]: where the other's action is within `margin` of this one's."""
        return differences(other.continuous, self.continuous) <= margin
