"""Lining up the layers of two networks, and measuring how far their weights are apart."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest

import torch
from torch import Tensor

from rlzoo.analysis.diff.sides import Layer, Side

Pair = tuple[Layer | None, Layer | None]

# What shows that two layers belong together, the surest first. Each works in the gaps that those
# before it leave. Other code, and other formats, have other names and even other types.
# A fresh object matches nothing.
_LIKENESS: list[Callable[[Layer], Hashable]] = [
    lambda layer: (layer.name, layer.type),
    lambda layer: (layer.acting, layer.macs or object()),
    lambda layer: (layer.acting, (layer.macs != 0 and layer.params) or object()),
    lambda layer: (layer.acting, layer.type.lower() or object()),
    lambda layer: layer.name,
    lambda layer: (layer.acting, bool(layer.macs) or object()),
]


@dataclass(frozen=True)
class Movement:
    #: The norm of the difference, over the norm in the first model.
    relative: float
    max_abs: float


@dataclass(frozen=True)
class Aligned:
    """`a` or `b` is None for a layer that only the other has."""

    name: str
    a: Layer | None
    b: Layer | None
    #: Whether type, settings and counts agree.
    same: bool
    #: None without weights, and unless the two networks have one architecture.
    moved: Movement | None


def aligned_layers(a: Side, b: Side) -> list[Aligned]:
    pairs = list(_pairs(*_in_one_order(a, b), _LIKENESS))
    comparable = _share_architecture(a, b, pairs)
    rows = []
    for ours, theirs in pairs:
        either, same, moved = ours or theirs, False, None
        assert either is not None
        if ours and theirs:
            same = _form(ours) == _form(theirs)
            if comparable and ours.name in a.tensors and theirs.name in b.tensors:
                moved = _movement(*_twins(a, b, (ours, theirs)))
        rows.append(Aligned(either.name or "(model)", ours, theirs, same, moved))
    return rows


def _in_one_order(a: Side, b: Side) -> tuple[list[Layer], list[Layer]]:
    """The order of a file's tensors says nothing: safetensors sorts them by name."""

    def following(ours: list[Layer], theirs: list[Layer]) -> list[Layer]:
        places = {layer.name: place for place, layer in enumerate(theirs)}
        common = iter(sorted((x for x in ours if x.name in places), key=lambda x: places[x.name]))
        return [next(common) if layer.name in places else layer for layer in ours]

    if b.model is None:
        return a.layers, following(b.layers, a.layers)
    return following(a.layers, b.layers) if a.model is None else a.layers, b.layers


def _twins(a: Side, b: Side, pair: Pair) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors of two layers: by name where they have the same names, or else in order."""
    ours, theirs = (
        s.tensors.get(x.name, {}) if x else {} for s, x in zip((a, b), pair, strict=True)
    )
    names = ours if ours.keys() == theirs.keys() else theirs
    return list(ours.values()), [theirs[name] for name in names]


def _pairs(
    a: Sequence[Layer], b: Sequence[Layer], likeness: Sequence[Callable[[Layer], Hashable]]
) -> Iterator[Pair]:
    if not (a and b and likeness):
        yield from (*zip_longest(a, ()), *zip_longest((), b))
        return
    key, *weaker = likeness
    matcher = SequenceMatcher(None, list(map(key, a)), list(map(key, b)), autojunk=False)
    for tag, start, end, other_start, other_end in matcher.get_opcodes():
        ours, theirs = a[start:end], b[other_start:other_end]
        yield from (
            zip(ours, theirs, strict=True) if tag == "equal" else _pairs(ours, theirs, weaker)
        )


def _form(layer: Layer) -> tuple[object, ...]:
    return layer.type.lower(), layer.settings, layer.params, layer.macs


def _share_architecture(a: Side, b: Side, pairs: list[Pair]) -> bool:
    """Whether all weights of one have twins in the other, which may have more, such as a critic.

    Twins are of one type, since another format may hold the same weights in another order.
    """

    def shapes(layer: Layer | None, held: list[Tensor]) -> list[object]:
        return [(layer and layer.type, x.shape) for x in held]

    held = [list(map(shapes, pair, _twins(a, b, pair))) for pair in pairs]
    return any(all(pair[0] == pair[1] for pair in held if pair[side]) for side in (0, 1))


def _movement(before: list[Tensor], after: list[Tensor]) -> Movement:
    gaps, sizes, largest = [], [], [torch.zeros((), dtype=torch.float64)]
    for old, new in zip(before, after, strict=True):
        old, new = old.cpu().double(), new.cpu().double()
        # Bounds may be infinite on both sides.
        gap = torch.where(old == new, 0, new - old).abs()
        gaps.append(float(gap.norm()))
        sizes.append(float(old.nan_to_num(math.nan, 0, 0).norm()))
        largest += [gap.max()] if gap.numel() else []
    moved, size = math.hypot(*gaps), math.hypot(*sizes)
    relative = moved / size if size else moved and moved * math.inf
    return Movement(relative, float(torch.stack(largest).max()))
