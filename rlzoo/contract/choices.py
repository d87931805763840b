"""Discrete leaves as runs of entries that share a size, which need no index tensors."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import flatten_last, join, split


@dataclass(frozen=True)
class Run:
    """`count` neighbouring entries that each take `choices` values, from `start` on."""

    count: int
    choices: int
    start: int

    @property
    def width(self) -> int:
        return self.count * self.choices


def runs_of(leaf: Leaf) -> list[Run]:
    low, high = leaf.bounds
    entries = zip(low.ravel().tolist(), high.ravel().tolist(), strict=True)
    return [
        Run(sum(1 for _ in group), last - first + 1, first)
        for (first, last), group in itertools.groupby(entries)
    ]


def one_hot(x: Tensor, axes: int, runs: list[Run], dtype: torch.dtype) -> Tensor:
    """[..., *leaf shape] -> [..., choices]. A value outside the space gives all zeros."""
    pieces = split(flatten_last(x.long(), axes), [run.count for run in runs])
    flags = []
    for piece, run in zip(pieces, runs, strict=True):
        values = torch.arange(run.start, run.start + run.choices, device=x.device)
        flags.append((piece.unsqueeze(-1) == values).flatten(-2))
    return join(flags).to(dtype)
