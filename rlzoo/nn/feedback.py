"""Actions and rewards as inputs of a network."""

import torch
from torch import Tensor, nn

from rlzoo.catalog.core_options import CoreOptions
from rlzoo.nn.actions import ActionLayout
from rlzoo.nn.choices import one_hot, runs_of
from rlzoo.nn.site import Site
from rlzoo.nn.tensors import Inputs, cleared, flatten_last, join


class ActionFeatures:
    """An action as floats, in the order of a head's outputs.

    Choices are one-hot, switches 0 or 1, and bounded Boxes are mapped to -1..1.
    """

    def __init__(self, layout: ActionLayout, prefix: str) -> None:
        self.layout = layout
        # A switch with two logits is one-hot over (off, on).
        self.switches = {group.leaf for group in layout.groups if group.choices is None}
        self.prefix = prefix
        self.discrete = [
            (leaf, runs_of(leaf)) for leaf in self.layout.leaves if not leaf.continuous
        ]
        self.width = self.layout.logits + self.layout.means

    def given(self, inputs: Inputs) -> bool:
        return self.layout.leaves[0].key(self.prefix) in inputs

    def __call__(self, inputs: Inputs, dtype: torch.dtype, reset: Tensor | None = None) -> Tensor:
        parts = []
        for leaf, runs in self.discrete:
            value = cleared(inputs[leaf.key(self.prefix)].long(), reset)
            axes = len(leaf.shape)
            parts.append(
                flatten_last(value, axes).to(dtype)
                if leaf in self.switches
                else one_hot(value, axes, runs, dtype)
            )
        for box in self.layout.boxes:
            value = cleared(inputs[box.leaf.key(self.prefix)].float(), reset)
            unit = (flatten_last(value, len(box.shape)) - box.centre.on(value)) / box.radius.on(
                value
            )
            # The zero that stands for no previous action may lie far outside the bounds.
            past = box.finite and self.prefix == "prev_action"
            parts.append((unit.clamp(-1, 1) if past else unit).to(dtype))
        return join(parts)


class Feedback(nn.Module):
    """[..., features] -> [..., features + previous reward + previous action]"""

    def __init__(self, features: int, options: CoreOptions, site: Site) -> None:
        super().__init__()
        self.reward = options.prev_reward
        self.clip = options.reward_clip if self.reward else None
        self.action = (
            ActionFeatures(ActionLayout(site.act_space), "prev_action")
            if options.prev_action
            else None
        )
        self.reads = ("prev_reward",) * self.reward + ("prev_action",) * options.prev_action
        self.width = features + self.reward + (self.action.width if self.action else 0)

    def forward(self, x: Tensor, inputs: Inputs, reset: Tensor | None) -> Tensor:
        parts = [x]
        if self.reward:
            reward = cleared(inputs["prev_reward"], reset).to(x.dtype).unsqueeze(-1)
            parts.append(reward if self.clip is None else reward.clamp(-self.clip, self.clip))
        if self.action is not None:
            parts.append(self.action(inputs, x.dtype, reset))
        return join(parts)
