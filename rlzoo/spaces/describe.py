"""Spaces as text that `read_space` reads back to the same space."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo.spaces.primitives import Opaque
from rlzoo.spaces.ragged import PaddedText


def describe(space: Space[Any]) -> str:
    """Gymnasium's own notation, on one line, with exact bounds and nothing shortened."""
    match space:
        case spaces.Box():
            shape = tuple(map(int, space.shape))
            return f"Box({_bound(space.low)}, {_bound(space.high)}, {shape}, {space.dtype})"
        case spaces.Discrete():
            return f"Discrete({space.n}{_start_and_dtype(np.asarray(space.start), space.dtype)})"
        case spaces.MultiDiscrete():
            return (
                f"MultiDiscrete({_array(space.nvec)}{_start_and_dtype(space.start, space.dtype)})"
            )
        case spaces.MultiBinary():
            return f"MultiBinary({space.n})"
        case spaces.Dict():
            pairs = (f"{_key(key)}: {describe(child)}" for key, child in space.spaces.items())
            return f"Dict({', '.join(pairs)})"
        case spaces.Tuple() | spaces.OneOf():
            name = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            return f"{name}({', '.join(map(describe, space.spaces))})"
        case spaces.Sequence():
            return f"Sequence({describe(space.feature_space)}, stack={space.stack})"
        case spaces.Graph():
            edges = "None" if space.edge_space is None else describe(space.edge_space)
            return f"Graph({describe(space.node_space)}, {edges})"
        case spaces.Text():
            usual = space.character_set == spaces.Text(1).character_set
            characters = "" if usual else f", characters={space.characters!r}"
            return f"Text({space.min_length}, {space.max_length}{characters})"
        case PaddedText():
            return describe(space.source)
        case Opaque():
            return repr(space)
    name = type(space).__name__
    return f"{name}()" if name.endswith("Space") else f"{name}Space()"


def _key(key: Any) -> str:
    return str(key) if type(key) is int else repr(str(key))


def _start_and_dtype(start: Any, dtype: Any) -> str:
    text = f", start={_array(start)}" if start.any() else ""
    return text if dtype == np.int64 else f"{text}, dtype={dtype}"


def _bound(bound: Any) -> str:
    """Axes along which the bound is constant shrink to one entry; it broadcasts back."""
    if not bound.size:
        return "0"
    for axis in range(bound.ndim):
        first = bound.take([0], axis)
        if (bound == first).all():
            bound = first
    while bound.ndim and len(bound) == 1:
        bound = bound[0]
    return _array(bound)


def _array(array: Any) -> str:
    if np.ndim(array):
        return f"[{', '.join(map(_array, array))}]"
    return str(np.asarray(array)[()])
