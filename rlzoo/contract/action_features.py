"""An action as the floats that a network reads."""

import torch
from torch import Tensor

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.choices import one_hot, runs_of
from rlzoo.torch_tools.tensors import Inputs, cleared, flatten_last, join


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
