"""A nested space as a flat list of its arrays, or leaves, and values in either form."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo import limits
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.ragged import ELEMENTS, PRESENT, KeyPath, PaddedSequence, PaddedText, repeated

MASK = "action_mask"

_NO_BOUND = 1e18
# How far random integers go on a side that has no bound.
_INTEGER_REACH = 255


class Leaf:
    """One array of an observation or action. `path` holds Dict keys and Tuple positions."""

    def __init__(self, path: KeyPath, space: Space[Any]) -> None:
        self.path = path
        self.space = space
        self.name = ".".join(map(str, path))
        self.shape = tuple(map(int, space.shape or ()))
        self.size = math.prod(self.shape)
        self.categorical = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.binary = isinstance(space, spaces.MultiBinary)
        self.continuous = isinstance(space, spaces.Box)
        # No network can take graphs or empty arrays, nor text or sequences unless padded.
        self.readable = (self.categorical or self.binary or self.continuous) and self.size > 0
        self.is_mask = MASK in path

    def key(self, prefix: str) -> str:
        """Its name among a model's inputs: `obs`, or `obs.arm.0`."""
        return f"{prefix}.{self.name}" if self.path else prefix

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.space.dtype)

    @property
    def bounds(self) -> tuple[Any, Any]:
        """The least and greatest value of each entry, as arrays of the leaf's shape."""
        space = self.space
        if isinstance(space, spaces.Box):
            return space.low, space.high
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
            return np.asarray(space.start), np.asarray(np.add(space.start, sizes) - 1)
        return np.zeros(self.shape, self.dtype), np.ones(self.shape, self.dtype)

    def pick(self, value: Any) -> Any:
        """This leaf's part of a nested value."""
        for step in self.path:
            value = value[step]
        return value


class PaddedLeaf(Leaf):
    """An array that stands for text, or for a part of a Sequence, which lies at `origin`."""

    def __init__(
        self,
        origin: KeyPath,
        inner: KeyPath,
        space: Space[Any],
        source: PaddedSequence | PaddedText,
    ) -> None:
        super().__init__((*origin, *inner), space)
        self.origin, self.source = origin, source
        self.source_key = ".".join(map(str, ("obs", *origin)))
        self.is_mask = False
        parts = list(_walk(source.feature_space, ())) if isinstance(source, PaddedSequence) else []
        self._element = next((f for f in parts if inner in ((ELEMENTS, *f.path), (PRESENT,))), None)

    def pick(self, value: Any) -> Any:
        """This leaf's part of a single observation."""
        for step in self.origin:
            value = value[step]
        return self.padded(value)

    def padded(self, value: Any) -> Any:
        if isinstance(self.source, PaddedText):
            return self.source.encode(value, self.source_key)
        assert self._element is not None
        rows, count = self.source.column(
            value, self._element.path, self._element.space, self.source_key
        )
        is_mask = self.path == (*self.origin, PRESENT)
        return np.arange(len(rows)) < count if is_mask else rows


def leaves_of(space: Space[Any]) -> list[Leaf]:
    """The leaves, depth first and with Dict keys sorted. Raises for a space past the limits."""
    leaves: list[Leaf] = []
    for leaf in _walk(space, ()):
        leaves.append(leaf)
        limits.within(len(leaves), limits.SPACE_LEAVES, "the number of leaves in a space")
    values = sum(size_of(leaf.space) for leaf in leaves)
    limits.within(values, limits.SPACE_VALUES, "the number of values in a space")
    for name, count in Counter(leaf.name for leaf in leaves).items():
        if count > 1:
            raise RlzooError(f"two leaves would both be called {shorten(name)!r}. Rename a key.")
    return leaves


def size_of(space: Space[Any]) -> int:
    """The width of a single space as a network sees it, with discrete values as one-hot."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum(dtype=np.int64))
    return math.prod(map(int, space.shape or ()))


def total_size(space: Space[Any]) -> int:
    """The width of all its leaves side by side."""
    return sum(size_of(leaf.space) for leaf in leaves_of(space))


def holds_just(space: Space[Any], leaves: Sequence[Leaf]) -> bool:
    """Whether `space` consists of exactly these leaves, or is itself the single one."""
    leaves = [leaf for leaf in leaves if not isinstance(leaf, PaddedLeaf)]
    wanted = [(leaf.name, *forms_of(leaf.space)[0][1:]) for leaf in leaves]
    return forms_of(space) in (wanted, *(forms_of(f.space) for f in leaves if len(leaves) == 1))


def forms_of(space: Space[Any]) -> list[tuple[str, tuple[int, ...], bool, int]]:
    """What a network's weights depend on: each readable leaf's name, shape, kind and width."""
    leaves = (f for f in leaves_of(space) if f.readable and not isinstance(f, PaddedLeaf))
    return [(leaf.name, leaf.shape, leaf.categorical, size_of(leaf.space)) for leaf in leaves]


def assemble(space: Space[Any], value_at: Callable[[KeyPath], Any], path: KeyPath = ()) -> Any:
    """A value nested as `space` is. Leaves for which `value_at` gives None drop out of a Dict."""
    if isinstance(space, spaces.Dict):
        found = {key: assemble(s, value_at, (*path, key)) for key, s in space.spaces.items()}
        return {key: value for key, value in found.items() if value is not None}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(s, value_at, (*path, i)) for i, s in enumerate(space.spaces))
    if isinstance(space, PaddedSequence) and (mask := value_at((*path, PRESENT))) is not None:
        return {ELEMENTS: assemble(space.feature_space, value_at, (*path, ELEMENTS)), PRESENT: mask}
    return value_at(path)


def stated_bounds(leaf: Leaf) -> tuple[Any, Any]:
    """The bounds as float64, infinite where a number only stands for "none".

    Environments write that as the largest float32, and Gymnasium as the largest int32 or int64.
    """
    low, high = (_shared(bound).astype(np.float64) for bound in leaf.bounds)
    largest = _NO_BOUND
    if leaf.dtype.kind == "f":
        largest = min(largest, float(np.finfo(leaf.dtype).max))
    elif leaf.continuous and leaf.dtype.itemsize >= 4:
        largest = min(largest, np.iinfo(leaf.dtype).max)
    return np.where(low <= -largest, -np.inf, low), np.where(high >= largest, np.inf, high)


def flat_bounds(leaf: Leaf) -> list[Any]:
    """`stated_bounds`, as a low and a high for each entry."""
    return [np.broadcast_to(bound, leaf.shape).ravel() for bound in stated_bounds(leaf)]


def sample_leaf(leaf: Leaf, leading: tuple[int, ...], rng: np.random.Generator) -> Any:
    """Random values that span the leaf: uniform between two bounds, and unit normal without any.

    With one bound they fall away from it, by about its own size, so that they differ noticeably.
    """
    shape = (*leading, *leaf.shape)
    least, most = map(_shared, leaf.bounds)
    low, high = stated_bounds(leaf)
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    anchor = np.where(has_low, low, np.where(has_high, high, 0))
    if leaf.dtype.kind != "f":
        if not (has_low & has_high).all():
            reach = np.maximum(np.abs(anchor), _INTEGER_REACH)
            info = np.iinfo(leaf.dtype)
            ends = (np.clip(anchor + x, info.min, min(info.max, 2**62)) for x in (-reach, reach))
            start, end = (np.clip(x.astype(leaf.dtype), least, most) for x in ends)
            least, most = np.where(has_low, least, start), np.where(has_high, most, end)
        return rng.integers(least, most, shape, dtype=leaf.dtype, endpoint=True)
    exact = np.promote_types(leaf.dtype, np.float32)
    bounded = has_low & has_high
    start, width = anchor.astype(exact), np.where(bounded, high - anchor, 0).astype(exact)
    values = start + width * rng.random(shape, np.float32)
    if not bounded.all():
        normal = rng.standard_normal(shape, np.float32)
        if (one_sided := has_low != has_high).any():
            reach = (np.where(has_low, 1, -1) * np.maximum(np.abs(anchor), 1)).astype(exact)
            normal = np.where(one_sided, start + reach * np.abs(normal), normal)
        values = np.where(bounded, values, normal)
    largest = np.finfo(leaf.dtype).max
    return np.clip(values, np.maximum(least, -largest), np.minimum(most, largest)).astype(
        leaf.dtype
    )


def _shared(bound: Any) -> Any:
    """One number if all entries have the same bound, which spares an image's worth of memory."""
    return bound.flat[0] if (bound == bound.flat[0]).all() else bound


def _walk(space: Space[Any], path: KeyPath) -> Iterator[Leaf]:
    limits.within(len(path), limits.SPACE_DEPTH, "the nesting of a space")
    if isinstance(space, spaces.Dict):
        for key in _sorted(space.spaces):
            yield from _walk(space.spaces[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, child in enumerate(space.spaces):
            yield from _walk(child, (*path, position))
    elif isinstance(space, PaddedSequence):
        for part in _walk(space.feature_space, ()):
            size = space.limit * size_of(part.space)
            limits.within(size, limits.SPACE_VALUES, "the number of values in a padded Sequence")
            yield PaddedLeaf(path, (ELEMENTS, *part.path), repeated(part.space, space.limit), space)
        flags = spaces.Box(0, 1, (space.limit,), np.bool_)  # type: ignore[arg-type]
        yield PaddedLeaf(path, (PRESENT,), flags, space)
    elif isinstance(space, PaddedText):
        yield PaddedLeaf(path, (), spaces.Box(0, space.count, (space.limit,), np.int64), space)
    else:
        yield Leaf(path, space)


def _sorted(keys: Mapping[Any, Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=str)
