"""A state dict names no spaces. Which of the target's inputs and actions did it have?"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, product

from rlzoo.checkpoints.transfer.units import (
    Axes,
    Axis,
    LayerUnit,
    Renaming,
    UnitKind,
    moved_streams,
)
from rlzoo.errors import RlzooError, shorten
from rlzoo.torch_tools.tensors import Tensors

# With more keys, only one at a time is tried as the new one.
_FEW_KEYS = 8
_FEEDBACK = ("prev_action", "prev_reward")


@dataclass(frozen=True)
class _SpaceChange:
    """What may be new on one side: whole keys, or one key's positions from `size` on an axis."""

    side: UnitKind
    leaves: tuple[str, ...] = ()
    axis: int | None = None
    size: int = 0

    def added(self, unit: LayerUnit) -> bool:
        if self.side == "reward":
            return unit.role in self.leaves
        if unit.side != self.side or unit.name not in self.leaves:
            return False
        return self.axis is None or unit.place[self.axis :][:1] >= (self.size,)

    @property
    def cost(self) -> int:
        """Of the changes that fit, a new key is likelier than a key that grew by as much."""
        if not self.leaves:
            return 0
        if self.side == "reward":
            return 4
        return 2 if self.axis is None else 3

    def __str__(self) -> str:
        if self.side == "reward":
            return f"{' and '.join(self.leaves)} as new"
        names = " and ".join(f"{self.side}.{leaf}".rstrip(".") for leaf in self.leaves)
        if self.axis is None:
            return f"{names} as new"
        along = f" along axis {self.axis}" if self.axis > 0 else ""
        return f"{names} as having grown at its end{along}, from {self.size}"


@dataclass(frozen=True)
class InferredAxes:
    axes: Axes
    renaming: Renaming
    notes: list[str]


def infer(source: Tensors, new: Axes, streams: dict[str, list[str]], name: str) -> InferredAxes:
    """The simplest change of spaces that gives the source's shapes. It must be the only one."""
    scores = {}
    for changes in _candidates(source, new):
        renaming = _renaming(changes[0], streams)
        renamed = {renaming.name(n): tensor for n, tensor in source.items()}
        fitting = sum(not gap for _, gap in _gaps(renamed, _without(changes, new, renamed)))
        scores[changes] = (fitting, -sum(change.cost for change in changes))
    top = max(scores.values())
    best, *others = [changes for changes, score in scores.items() if score == top]
    if others:
        raise RlzooError(
            f"{name} names no spaces, and its shapes do not show what is new: it fits with "
            f"{shorten(_described(best), 120)}, or with {shorten(_described(others[0]), 120)}.\n"
            "Save it with the spaces that it was trained on, and give that file: "
            "rlzoo export MODEL --obs OLD --act OLD --weights FILE -o old.safetensors"
        )
    renaming = _renaming(best[0], streams)
    renamed = {renaming.name(n): tensor for n, tensor in source.items()}
    axes = {
        n: {axis: _resized(own, renamed[n].shape[axis]) for axis, own in tensor.items()}
        for n, tensor in _without(best, new, renamed).items()
    }
    change = _described(best)
    notes = [f"{name} names no spaces. From its shapes, rlzoo takes {change}."] if change else []
    return InferredAxes(axes, renaming, notes)


def _candidates(source: Tensors, new: Axes) -> Iterator[tuple[_SpaceChange, ...]]:
    """Actions first: what they leave unexplained of a layer's inputs is the observation's."""
    units = {unit for axes in new.values() for axis in axes.values() for unit in axis.units}

    def changes(side: UnitKind, *besides: _SpaceChange) -> Iterable[_SpaceChange]:
        gaps = _gaps(source, _without(besides, new, source))
        return dict.fromkeys(_changes(side, units, [(a.units, gap) for a, gap in gaps if gap > 0]))

    for action, feedback in product(changes("action"), changes("reward")):
        yield from ((obs, action, feedback) for obs in changes("obs", action, feedback))


def _described(changes: tuple[_SpaceChange, ...]) -> str:
    return ", and ".join(str(change) for change in changes if change.leaves)


def _gaps(source: Tensors, axes: Axes) -> Iterator[tuple[Axis, int]]:
    """Each axis, and how many units fewer the source has along it."""
    for name in (name for name in axes if name in source):
        for axis, own in axes[name].items():
            if axis < source[name].dim():
                yield own, len(own.units) - source[name].shape[axis]


def _changes(
    side: UnitKind, units: set[LayerUnit], changed: list[tuple[list[LayerUnit], int]]
) -> Iterator[_SpaceChange]:
    yield _SpaceChange(side)
    if side == "reward":
        roles = [role for role in _FEEDBACK if any(unit.role == role for unit in units)]
        yield from (_SpaceChange(side, new) for n in (1, 2) for new in combinations(roles, n))
        return
    leaves = sorted({unit.name for unit in units if unit.side == side})
    for count in range(1, len(leaves) if len(leaves) <= _FEW_KEYS else 2):
        yield from (_SpaceChange(side, new) for new in combinations(leaves, count))
    for (along, gap), leaf in product(changed, leaves):
        own = [unit.place for unit in along if (unit.side, unit.name) == (side, leaf)]
        for axis in range(min(map(len, own), default=0)):
            left = len(own)
            for size, count in sorted(Counter(place[axis] for place in own).items()):
                if left == gap < len(own):
                    # The categories of a single entry are the only axis that it has.
                    alone = axis == 1 and len({place[0] for place in own}) == 1
                    yield _SpaceChange(side, (leaf,), -1 if alone else axis, size)
                left -= count


def _renaming(change: _SpaceChange, streams: dict[str, list[str]]) -> Renaming:
    gone = change.leaves if change.axis is None else ()
    old = {name: [leaf for leaf in leaves if leaf not in gone] for name, leaves in streams.items()}
    return Renaming(streams=moved_streams(old, streams))


def _without(changes: tuple[_SpaceChange, ...], new: Axes, source: Tensors) -> Axes:
    """The target's axes without what is new, and without the layers that the source lacks."""
    layers = {"", *(name.rpartition(".")[0] for name in source)}
    changes = tuple(change for change in changes if change.leaves)

    def is_old(unit: LayerUnit) -> bool:
        if unit.role == "layer":
            return unit.name in layers
        return not any(change.added(unit) for change in changes)

    return {
        name: {n: a._replace(units=list(filter(is_old, a.units))) for n, a in axes.items()}
        for name, axes in new.items()
        if name in source and all(axis < source[name].dim() for axis in axes)
    }


def _resized(axis: Axis, size: int) -> Axis:
    """An axis that one layer or key fills can be of any size. Any other that misfits is lost."""
    units = axis.units
    if len(units) == size:
        return axis
    # One run, or one for each gate of an RNN, or for the means and the log-stds.
    runs = {(s.role, s.name, s.place[:-1], s.variant): s for s in reversed(units)}
    is_simple = len({(unit.side, unit.name) for unit in units}) == 1 and size % len(runs) == 0
    if not is_simple or any(unit.variant for unit in units):
        return Axis([])
    firsts = sorted(runs.values(), key=units.index)
    return Axis(
        [
            first._replace(place=(*first.place[:-1], first.place[-1] + n))
            for first in firsts
            for n in range(size // len(runs))
        ]
    )
