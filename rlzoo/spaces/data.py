"""Given data as rows of a space's leaves: which array is which, and whether it fits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlzoo import memory
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.arrays import Array, Arrays, Stored, open_arrays
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf, PaddedLeaf
from rlzoo.spaces.padding import with_padded

#: Given an input's name and rows of another shape: those rows in its own, if it takes that form.
Arrange = Callable[[str, Array], Array]
#: Gives so many rows of each input at a time, and after the last adds its warnings to the list.
Blocks = Callable[[int, list[str]], Iterator[dict[str, Array]]]


@dataclass(frozen=True)
class Data:
    #: [rows, *leaf.shape] in the leaf's dtype, by the name of the input.
    arrays: dict[str, Array]
    rows: int
    warnings: list[str]


def read_data(
    source: str | Arrays,
    observed: Sequence[Leaf],
    others: Mapping[str, Leaf] | None = None,
    arrange: Arrange = lambda _, rows: rows,
    optional: Sequence[Leaf] = (),
) -> Data:
    """Observations from `--data`, with those of the `optional` leaves and `others` that it has."""
    readers, leaves, observed = _chosen(open_arrays(source), observed, others, optional)
    arrays = {key: _rows(key, read(), leaves[key], arrange) for key, read in readers.items()}
    rows = _common_count({key: len(array) for key, array in arrays.items()})
    outside = {leaf: _count_outside(leaf, arrays[leaf.key("obs")]) for leaf in observed}
    return Data(arrays, rows, _warnings(outside, rows))


def stream_data(
    source: str | Arrays,
    observed: Sequence[Leaf],
    others: Mapping[str, Leaf],
    arrange: Arrange,
    optional: Sequence[Leaf],
) -> tuple[int, Blocks]:
    """`read_data` for a file of any size: the number of rows, and a way through them.

    A float that is not finite is let through, for the caller to report.
    """
    readers, leaves, observed = _chosen(open_arrays(source), observed, others, optional)
    counts: dict[str, int] = {}
    whole: dict[str, Array] = {}
    stored: dict[str, Stored] = {}
    for key, read in readers.items():
        shape = read.shape_in_rows() if isinstance(read, Stored) else None
        # Any other shape is one observation, another arrangement or a mistake.
        if isinstance(read, Stored) and shape and shape[0] and shape[1:] == leaves[key].shape:
            stored[key], counts[key] = read, shape[0]
        else:
            whole[key] = _rows(key, read(), leaves[key], arrange, finite=False)
            counts[key] = len(whole[key])
    total = _common_count(counts)

    def blocks(rows: int, warnings: list[str]) -> Iterator[dict[str, Array]]:
        files = {key: array.blocks(rows) for key, array in stored.items()}
        outside = dict.fromkeys(observed, 0)
        for first in range(0, total, rows):
            arrays = {key: array[first : first + rows] for key, array in whole.items()}
            for key, file in files.items():
                arrays[key] = _rows(key, next(file), leaves[key], arrange, first, finite=False)
            for leaf in observed:
                outside[leaf] += _count_outside(leaf, arrays[leaf.key("obs")])
            yield arrays
        warnings += _warnings(outside, total)

    return total, blocks


def _chosen(
    found: Arrays,
    observed: Sequence[Leaf],
    others: Mapping[str, Leaf] | None,
    optional: Sequence[Leaf],
) -> tuple[Arrays, dict[str, Leaf], list[Leaf]]:
    """The array and the leaf of each input, and those leaves that are observations."""
    found = with_padded(found, [*observed, *optional])
    observed = [*observed, *(leaf for leaf in optional if _name_of(leaf, found, alone=False))]
    leaves = {leaf.key("obs"): leaf for leaf in observed}
    names = {key: _name_of(leaf, found, alone=len(observed) == 1) for key, leaf in leaves.items()}
    if missing := [leaves[key].name or "obs" for key, name in names.items() if name is None]:
        raise RlzooError(
            f"the data has no array called {shorten(', '.join(missing), 200)}; it has "
            f"{shorten(', '.join(found), 200) or 'none'}. An .npz, or JSON, needs one for each "
            "leaf of the observation."
        )
    for key, leaf in (others or {}).items():
        if key in found and key not in names.values():
            names[key], leaves[key] = key, leaf
    return {key: found[str(names[key])] for key in leaves}, leaves, observed


def _common_count(counts: Mapping[str, int]) -> int:
    if len(set(counts.values())) > 1:
        shown = ", ".join(f"{key} has {count:,}" for key, count in counts.items())
        raise RlzooError(f"the arrays must have as many rows each, but {shorten(shown, 300)}.")
    return max(counts.values())


def _name_of(leaf: Leaf, found: Arrays, *, alone: bool) -> str | None:
    names = [leaf.key("obs"), leaf.name]
    if alone:
        names += ["obs", "observations", *(found if len(found) == 1 else ())]
    return next((name for name in names if name in found), None)


def _rows(
    name: str, given: Array, leaf: Leaf, arrange: Arrange, first: int = 0, *, finite: bool = True
) -> Array:
    rows = given[None] if given.ndim == len(leaf.shape) else given
    if rows.ndim == len(leaf.shape) + 1 and rows.shape[1:] != leaf.shape:
        rows = arrange(name, rows.astype(rows.dtype.newbyteorder("="), copy=False))
    if rows.ndim == 0 or rows.shape[1:] != leaf.shape:
        many = str(("N", *leaf.shape)).replace("'", "")
        raise RlzooError(
            f"the data for {name} has shape {given.shape}, but the model takes {leaf.shape}, "
            f"or {many} for N rows."
        )
    if not len(rows):
        raise RlzooError(f"the data for {name} has shape {given.shape}, and so no rows.")
    memory.require(2 * rows.size * leaf.dtype.itemsize, f"the data for {name}", "Give fewer rows.")

    def refuse(wrong: Array, reason: str) -> None:
        if wrong.any():
            place = np.unravel_index(wrong.argmax(), wrong.shape)
            raise RlzooError(
                f"row {first + place[0]} of {name} holds {rows[place]}, which {reason}."
            )

    numbers = np.isfinite(rows)
    if finite or leaf.dtype.kind != "f":
        refuse(~numbers, "is not a finite number")
    with np.errstate(all="ignore"):
        cast = np.array(rows, leaf.dtype, order="C")
    # Rounding to a narrower float is what an environment does too. Any other change is a mistake.
    lost = numbers & ~np.isfinite(cast) if leaf.dtype.kind == "f" else cast != rows
    refuse(lost, f"does not fit {leaf.dtype}, the dtype of {shorten(describe(leaf.space))}")
    if not leaf.continuous:
        low, high = leaf.bounds
        refuse((cast < low) | (cast > high), f"is not in {shorten(describe(leaf.space))}")
    return cast


def _count_outside(leaf: Leaf, rows: Array) -> int:
    if isinstance(leaf, PaddedLeaf):
        # Its padding need not lie within the bounds.
        return 0
    low, high = leaf.bounds
    return int(((rows < low) | (rows > high)).reshape(len(rows), -1).any(1).sum())


def _warnings(outside: Mapping[Leaf, int], rows: int) -> list[str]:
    """A network takes such values, and environments do give them, but units may be mixed up."""
    return [
        f"{leaf.key('obs')} lies outside {shorten(describe(leaf.space))} in {count:,} of "
        f"{rows:,} rows."
        for leaf, count in outside.items()
        if count
    ]
