"""Given data as rows of a space's leaves: which array is which, and whether it fits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlzoo import memory
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.arrays import Array, Arrays, open_arrays
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf

#: Given an input's name and rows of another shape: those rows in its own, if it takes that form.
Arrange = Callable[[str, Array], Array]


@dataclass(frozen=True)
class Data:
    #: [rows, *leaf.shape] in the leaf's dtype, by the name of the input.
    arrays: dict[str, Array]
    rows: int
    warnings: list[str]


def read_data(
    source: str,
    observed: Sequence[Leaf],
    others: Mapping[str, Leaf] | None = None,
    arrange: Arrange = lambda _, rows: rows,
    optional: Sequence[Leaf] = (),
) -> Data:
    """Observations from `--data`, with those of the `optional` leaves and `others` that it has."""
    found = open_arrays(source)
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
    arrays = {key: _rows(key, found[str(names[key])](), leaves[key], arrange) for key in leaves}
    counts = {key: len(array) for key, array in arrays.items()}
    if len(set(counts.values())) > 1:
        shown = ", ".join(f"{key} has {count:,}" for key, count in counts.items())
        raise RlzooError(f"the arrays must have as many rows each, but {shorten(shown, 300)}.")
    warnings = [text for f in observed if (text := _outside(f, arrays[f.key("obs")]))]
    return Data(arrays, max(counts.values()), warnings)


def _name_of(leaf: Leaf, found: Arrays, *, alone: bool) -> str | None:
    names = [leaf.key("obs"), leaf.name]
    if alone:
        names += ["obs", "observations", *(found if len(found) == 1 else ())]
    return next((name for name in names if name in found), None)


def _rows(name: str, given: Array, leaf: Leaf, arrange: Arrange) -> Array:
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
            raise RlzooError(f"row {place[0]} of {name} holds {rows[place]}, which {reason}.")

    refuse(~np.isfinite(rows), "is not a finite number")
    with np.errstate(all="ignore"):
        cast = np.array(rows, leaf.dtype, order="C")
    # Rounding to a narrower float is what an environment does too. Any other change is a mistake.
    lost = ~np.isfinite(cast) if leaf.dtype.kind == "f" else cast != rows
    refuse(lost, f"does not fit {leaf.dtype}, the dtype of {shorten(describe(leaf.space))}")
    if not leaf.continuous:
        low, high = leaf.bounds
        refuse((cast < low) | (cast > high), f"is not in {shorten(describe(leaf.space))}")
    return cast


def _outside(leaf: Leaf, rows: Array) -> str | None:
    """A network takes such values, and environments do give them, but units may be mixed up."""
    low, high = leaf.bounds
    count = int(((rows < low) | (rows > high)).reshape(len(rows), -1).any(1).sum())
    if not count:
        return None
    return (
        f"{leaf.key('obs')} lies outside {shorten(describe(leaf.space))} in {count:,} of "
        f"{len(rows):,} rows."
    )
