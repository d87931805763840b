"""Single spaces from parsed values, checked before Gymnasium allocates anything."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo import limits
from rlzoo.errors import RlzooError, choose, shorten

DTYPES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
)
_SPELLINGS = {"float": "float64", "double": "float64", "int": "int64", "bool_": "bool"}


class Opaque(Space[Any]):
    """A space of a class that rlzoo does not know, such as MiniGrid's MissionSpace."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.name == self.name

    def __repr__(self) -> str:
        return f"{self.name}()"


def box(low: Any, high: Any, shape: Any = None, dtype: Any = "float32") -> spaces.Box:
    kind = _dtype(dtype)
    low, high = _bound(low, kind), _bound(high, kind)
    try:
        sizes = np.broadcast_shapes(low.shape, high.shape) if shape is None else shape_of(shape, 0)
        limits.within(math.prod(sizes), limits.SPACE_VALUES, "the number of values in a space")
        low, high = np.broadcast_to(low, sizes), np.broadcast_to(high, sizes)
    except RlzooError:
        raise
    except ValueError:
        raise RlzooError(
            f"bounds of shapes {low.shape} and {high.shape} do not fit the shape {shape}."
        ) from None
    if (low > high).any() or (low == np.inf).any() or (high == -np.inf).any():
        raise RlzooError("a Box's low must be below its high.")
    return spaces.Box(low.copy(), high.copy(), sizes, kind.type)


def discrete(n: Any, start: Any = 0, dtype: Any = "int64") -> Space[Any]:
    if type(n) is not int or type(start) is not int:
        raise RlzooError("Discrete takes one whole number, and a whole start.")
    kind = _choices(np.array(n, object), np.array(start, object), dtype)
    # Gymnasium before 1.2.1 has no dtype argument.
    extra: dict[str, Any] = {} if kind == np.int64 else {"dtype": kind.type}
    return spaces.Discrete(n, start=start, **extra)


def multi_discrete(nvec: Any, dtype: Any = "int64", start: Any = 0) -> spaces.MultiDiscrete:
    sizes, starts = np.atleast_1d(numbers(nvec, (int,))), numbers(start, (int,))
    if starts.ndim and starts.shape != sizes.shape:
        raise RlzooError(f"start has shape {starts.shape}, but the sizes have {sizes.shape}.")
    starts = np.broadcast_to(starts, sizes.shape)
    kind = _choices(sizes, starts, dtype)
    return spaces.MultiDiscrete(sizes.astype(kind), kind.type, start=starts.astype(kind))


def multi_binary(n: Any) -> spaces.MultiBinary:
    shape = shape_of(n)
    if not shape:
        raise RlzooError("MultiBinary needs a size.")
    return spaces.MultiBinary(n if type(n) is int else shape)


def shape_of(value: Any, least: int = 1) -> tuple[int, ...]:
    sizes = value if isinstance(value, list | tuple) else [value]
    if not all(type(size) is int and size >= least for size in sizes):
        raise RlzooError(f"sizes must be whole numbers of at least 1, not {shorten(value, 40)}.")
    limits.within(len(sizes), limits.SPACE_AXES, "the number of axes")
    values = math.prod(max(size, 1) for size in sizes)
    limits.within(values, limits.SPACE_VALUES, "the number of values in a space")
    return tuple(sizes)


def _dtype(name: Any) -> np.dtype[Any]:
    bare = str(name).rpartition(".")[2].lower()
    return np.dtype(choose("dtype", _SPELLINGS.get(bare, bare), DTYPES))


def numbers(value: Any, types: tuple[type, ...] = (int, float)) -> Any:
    """An array of Python numbers, so that no bound overflows before it is checked."""
    try:
        array = np.array(value, dtype=object)
    except ValueError:
        array = np.array(None)
    if not array.size or not all(type(item) in types for item in array.flat):
        kind = "whole number" if types == (int,) else "number"
        raise RlzooError(f"{shorten(value, 40)} is not a {kind} or a regular array of them.")
    return array


def _bound(value: Any, dtype: np.dtype[Any]) -> Any:
    array = numbers(value)
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        # A printed float32 maximum reads back as a slightly larger double.
        if all(abs(x) <= largest * 1.0005 or math.isinf(x) for x in array.flat):
            wide = array.astype(np.float64)
            return np.where(np.isinf(wide), wide, wide.clip(-largest, largest)).astype(dtype)
    else:
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        exact = [{math.inf: most, -math.inf: least}.get(x, x) for x in array.flat]
        if all(least <= x <= most and x == int(x) for x in exact):
            return np.array([int(x) for x in exact], dtype).reshape(array.shape)
    raise RlzooError(f"the bound {shorten(value, 40)} does not fit {dtype}.")


def _choices(sizes: Any, starts: Any, dtype: Any) -> np.dtype[Any]:
    kind = _dtype(dtype)
    if kind.kind not in "iu":
        raise RlzooError(f"a discrete space needs an integer dtype, not {kind}.")
    if np.min(sizes) < 1:
        raise RlzooError("a discrete space needs at least 1 choice.")
    limits.within(np.sum(sizes), limits.SPACE_VALUES, "the number of choices in a space")
    info = np.iinfo(kind)
    if np.min(starts) < info.min or max(np.max(starts + sizes), np.max(sizes)) > info.max:
        raise RlzooError(f"these choices do not fit {kind}.")
    return kind
