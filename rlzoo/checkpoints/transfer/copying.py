"""The values that a target's tensors get from a source's, unit by unit."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from rlzoo.checkpoints.transfer.units import Axes, Axis, LayerUnit
from rlzoo.torch_tools.tensors import Tensors

_DISCRETE_OUTPUTS = ("logits", "q", "q_atoms", "q_quantiles")


class Move(NamedTuple):
    """Along one axis, the source's units `old` become the target's units `new`."""

    old: list[int]
    new: list[int]
    summed: bool = False
    #: Each new discrete action, with the old ones that it competes with, as the target's units.
    rivals: tuple[tuple[int, list[int]], ...] = ()

    def keeps(self, size: int) -> bool:
        return self.old == self.new == list(range(size))


#: For each axis of a tensor. None where nothing of it can be used.
Moves = list[Move] | None


def plan_moves(source: Tensors, target: Tensors, old: Axes, new: Axes) -> dict[str, Moves]:
    """For each tensor that both have, by name."""
    names = [n for n in target if n in source and source[n].dim() == target[n].dim()]
    known = {
        name: {
            axis: _by_units(old[name][axis], own)
            for axis, own in new.get(name, {}).items()
            if axis in old.get(name, {})
        }
        for name in names
    }
    # Tensors that no trial call showed, such as a target network's, follow one of their sizes.
    by_shapes: dict[object, dict[int, Move | None]] = {}
    by_sizes: dict[object, Move] = {}
    for name in (name for name in names if known[name]):
        by_shapes.setdefault((source[name].shape, target[name].shape), known[name])
        for axis, move in known[name].items():
            sizes = source[name].shape[axis], target[name].shape[axis]
            if move and sizes[0] != sizes[1]:
                by_sizes.setdefault(sizes, move._replace(summed=False, rivals=()))
    plans: dict[str, Moves] = {}
    for name in names:
        shapes = source[name].shape, target[name].shape
        own = known[name] or (by_shapes.get(shapes, {}) if shapes[0] != shapes[1] else {})
        is_vector = target[name].numel() in shapes[1]
        moves = [
            own[axis]
            if axis in own
            else (is_vector and by_sizes.get(sizes)) or _from_start(name, axis, *sizes)
            for axis, sizes in enumerate(zip(*shapes, strict=True))
        ]
        plans[name] = None if None in moves else [move for move in moves if move]
    return plans


def _by_units(old: Axis, new: Axis) -> Move | None:
    where = {unit: number for number, unit in enumerate(old.units)}
    kept = {number: where.pop(unit) for number, unit in enumerate(new.units) if unit in where}
    # Part of a hidden layer computes nothing that the whole did.
    layers = {(unit.name, unit.variant) for unit in new.units if unit.side == "network"}
    if not kept or any(s.side == "network" and (s.name, s.variant) in layers for s in where):
        return None
    entries: dict[LayerUnit, list[int]] = defaultdict(list)
    added = []
    for number, unit in enumerate(new.units):
        # A switch with one logit has a place of one number, and no rival.
        if unit.role in _DISCRETE_OUTPUTS and len(unit.place) > 1:
            rivals = entries[unit._replace(place=unit.place[:-1])]
            rivals.append(number) if number in kept else added.append((number, rivals))
    return Move(list(kept.values()), list(kept), new.summed, tuple(a for a in added if a[1]))


def is_layer_weight(name: str) -> bool:
    """Whether it is known to be [outputs, inputs, ...], also under weight or spectral norm."""
    return "weight" in name.rpartition(".")[2] or ".parametrizations.weight." in f".{name}"


def _from_start(name: str, axis: int, old: int, new: int) -> Move | None:
    """The move that takes all that is new to come last. A kernel's size cannot change."""
    is_weight = is_layer_weight(name)
    if old > new or (old < new and is_weight and axis > 1):
        return None
    return Move(list(range(old)), list(range(old)), summed=is_weight and axis == 1)


def moved_values(source: Tensor, target: Tensor, moves: list[Move]) -> Tensor:
    """New columns are zero. New rows stay as they were made, unless they are discrete actions."""
    values, result = source.to(target), target.clone()
    for axis, move in enumerate(moves):
        values = values.index_select(axis, _index(move.old, target))
        if move.summed:
            result.index_fill_(axis, _index(_others(move, target.shape[axis]), target), 0)
    grid = [_index(move.new, target) for move in moves]
    if not grid:
        return values
    result[torch.meshgrid(*grid, indexing="ij")] = values
    for axis, move in enumerate(moves):
        # The average of its rivals never beats them all, and leaves a dueling head's centre alone.
        for row, rivals in move.rivals:
            average = result.index_select(axis, _index(rivals, target)).mean(axis)
            result.select(axis, row).copy_(average)
    return result


def _others(move: Move, size: int) -> list[int]:
    return sorted(set(range(size)) - set(move.new))


def _index(numbers: list[int], like: Tensor) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device=like.device)
