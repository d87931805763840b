"""A space as a flat, ordered list of leaves, and values moved between the two forms."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo import limits
from rlzoo.errors import RlzooError, shorten

MASK = "action_mask"
Path = tuple[Any, ...]


class Leaf:
    """One array of an observation or action. `path` holds Dict keys and Tuple positions."""

    def __init__(self, path: Path, space: Space[Any]) -> None:
        self.path = path
        self.space = space
        self.name = ".".join(map(str, path))
        self.shape = tuple(map(int, space.shape or ()))
        self.size = math.prod(self.shape)
        self.categorical = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.binary = isinstance(space, spaces.MultiBinary)
        self.continuous = isinstance(space, spaces.Box)
        # No network can take text, graphs, sequences or empty arrays.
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


def leaves_of(space: Space[Any]) -> list[Leaf]:
    """Depth first, with Dict keys sorted. Refuses a space past the limits."""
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
    """The width of a single space as a network sees it, with choices as one-hot."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum(dtype=np.int64))
    return math.prod(map(int, space.shape or ()))


def forms_of(space: Space[Any]) -> list[tuple[str, tuple[int, ...], bool, int]]:
    """What a network's weights depend on: each readable leaf's name, shape, kind and width."""
    leaves = (leaf for leaf in leaves_of(space) if leaf.readable)
    return [(leaf.name, leaf.shape, leaf.categorical, size_of(leaf.space)) for leaf in leaves]


def assemble(space: Space[Any], value_at: Callable[[Path], Any], path: Path = ()) -> Any:
    """A value nested as `space` is. Leaves for which `value_at` gives None drop out of a Dict."""
    if isinstance(space, spaces.Dict):
        found = {key: assemble(s, value_at, (*path, key)) for key, s in space.spaces.items()}
        return {key: value for key, value in found.items() if value is not None}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(s, value_at, (*path, i)) for i, s in enumerate(space.spaces))
    return value_at(path)


def sample_leaf(leaf: Leaf, leading: tuple[int, ...], rng: np.random.Generator) -> Any:
    """Plausible values within the bounds: uniform where those are modest, else unit normal."""
    low, high = leaf.bounds
    shape = (*leading, *leaf.shape)
    if leaf.dtype.kind != "f":
        if (low == low.flat[0]).all() and (high == high.flat[0]).all():
            low, high = low.flat[0], high.flat[0]
        if leaf.continuous and leaf.dtype.itemsize > 1:
            low, high = np.clip(0, low, high), np.clip(255, low, high)
        return rng.integers(low, high, shape, dtype=leaf.dtype, endpoint=True)
    modest = (np.abs(low) <= 1e4) & (np.abs(high) <= 1e4)
    start, end = np.where(modest, low, 0), np.where(modest, high, 0)
    values = start + (end - start) * rng.random(shape, np.float32)
    if not modest.all():
        values = np.where(modest, values, rng.standard_normal(shape, np.float32))
    return np.clip(values, low, high).astype(leaf.dtype)


def _walk(space: Space[Any], path: Path) -> Iterator[Leaf]:
    limits.within(len(path), limits.SPACE_DEPTH, "the nesting of a space")
    if isinstance(space, spaces.Dict):
        for key in _sorted(space.spaces):
            yield from _walk(space.spaces[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for position, child in enumerate(space.spaces):
            yield from _walk(child, (*path, position))
    else:
        yield Leaf(path, space)


def _sorted(keys: Mapping[Any, Any]) -> list[Any]:
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=str)
