"""Observation statistics that a policy was trained with, and that its network does not hold."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlzoo.builders.inputs import build_standardize
from rlzoo.catalog.options.inputs import InputOptions
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Inputs, Tensors, cast


class Frames(NamedTuple):
    """An observation key as `count` frames of `shape`, oldest first, end to end along `axis`."""

    leaf: Leaf
    shape: tuple[int, ...]
    count: int = 1  # type: ignore[assignment]
    #: Counted from the end.
    axis: int = -1

    def apart(self, x: Tensor) -> Tensor:
        """[..., *leaf.shape] -> [..., count, *shape]"""
        frames = torch.unflatten(x, self.axis, (self.count, -1))
        return frames.movedim(self.axis - 1, -len(self.shape) - 1)

    def joined(self, x: Tensor) -> Tensor:
        return x.movedim(-len(self.shape) - 1, self.axis - 1).flatten(self.axis - 1, self.axis)


class GivenStatistics(nn.Module):
    """Raw inputs by name -> the same inputs, with some observation keys standardised.

    Where frames were stacked after they were standardised, the zeros that fill the stack at the
    start of an episode were never standardised, and so they stay zeros.
    """

    def __init__(self, parts: Sequence[Frames], options: InputOptions) -> None:
        super().__init__()
        self.parts, self.options = list(parts), options
        self.leaves = nn.ModuleList(build_standardize(part.shape, options) for part in parts)

    def forward(self, inputs: Inputs) -> Tensors:
        return {
            **inputs,
            **self._standardised(inputs, "obs"),
            **self._standardised(inputs, "next_obs"),
        }

    def _standardised(self, inputs: Inputs, role: str) -> Tensors:
        results, stacks = {}, []
        for part, layer in zip(self.parts, self.leaves.children(), strict=True):
            name, shape = part.leaf.key(role), part.leaf.shape
            x = inputs.get(name)
            # The model's own validation names a faulty input.
            if not isinstance(x, Tensor) or x.shape[x.dim() - len(shape) :] != shape:
                continue
            x = cast(x, layer.get_buffer("mean").dtype)
            if part.count == 1:
                results[name] = layer(x).float()
            else:
                stacks.append((part, layer, part.apart(x)))
        if stacks:
            is_filler = _fillers([x.flatten(-len(part.shape)).float() for part, _, x in stacks])
        for part, layer, x in stacks:
            flags = is_filler.unflatten(-1, (-1, *(1 for _ in part.shape)))
            results[part.leaf.key(role)] = part.joined(torch.where(flags, 0, layer(x).float()))
        return results


def _fillers(stacks: list[Tensor]) -> Tensor:
    """[..., frames, values] for each key -> [..., frames]: which come before the episode's first.

    Those are the oldest frames that are zero in every key. The newest frame is always real.
    """
    so_far = torch.cat(stacks, -1).abs().sum(-1).cumsum(-1)
    return torch.cat([so_far[..., :-1], torch.ones_like(so_far[..., -1:])], -1) == 0
