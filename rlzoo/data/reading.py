"""Reading a user's observations for a model: which array is which input, and whether it fits."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rlzoo import memory
from rlzoo.contract.model import Model
from rlzoo.contract.ports import Port, acting_leaves
from rlzoo.data.columns import Columns, table_arrays
from rlzoo.data.logs import with_input_names
from rlzoo.data.sources import NamedArrays, StoredArray, as_array, observation_keys, open_arrays
from rlzoo.data.stream import Chunk, ObservationStream, is_recurrent
from rlzoo.data.tables import LogTable
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf, PaddedLeaf

_RESET = Port("reset", "mask", dtype=torch.bool)


def read_observations(
    model: Model,
    source: Any,
    reset: Any = None,
    *,
    columns: Columns | None = None,
    allow_nan: bool = False,
) -> ObservationStream:
    """The observations in `source`, with whichever of the model's other inputs it holds.

    `source` is a path, typed numbers, an array or tensor, or a dict of those. Arrays hold one
    observation, [N] consecutive ones, or [B, T] sequences. `reset` marks where episodes start, in
    place of any such array in `source`. `columns` chooses the observation's among those of a table.
    NaN and infinity raise, unless `allow_nan`.
    """
    ports = {name: port for name, port in model.input_ports.items() if port.role != "noise"}
    acting = acting_leaves(ports)
    critics = [leaf for name in model.critic_inputs if (leaf := ports[name].leaf)]
    found = open_arrays(source, acting, critics, as_table=columns is not None)
    notes: list[str] = []
    flat = isinstance(found, LogTable)
    if isinstance(found, LogTable):
        found, notes = table_arrays(found, acting, critics, columns)
    names = _observation_names(found, acting, critics)
    given = {key: _Input(ports[key], found[name], flat) for key, name in names.items()}
    leading = _common_leading(given)

    if reset is not None:
        found = {**found, "reset": partial(as_array, "reset", reset)}
    found = with_input_names(found, [*ports, "reset"], leading, recurrent=is_recurrent(model))
    for key, port in (ports | {"reset": _RESET}).items():
        if port.role != "obs" and key in found and key not in names.values():
            given[key] = _Input(port, found[key], flat)
    _common_leading(given)

    total = math.prod(leading)
    if is_recurrent(model) and leading[1:] == (1,) and total > 1:
        notes.append(
            f"The data is read as {total:,} sequences of one step each. If the first axis is "
            "time, remove the second."
        )

    def chunks(rows: int) -> Iterator[Chunk]:
        outside: Counter[str] = Counter()
        for blocks in zip(*(x.blocks(rows, allow_nan) for x in given.values()), strict=True):
            arrays = {key: array for key, (array, _) in zip(given, blocks, strict=True)}
            outside.update({key: given[key].count_outside(arrays[key]) for key in names})
            inputs = {key: torch.from_numpy(array) for key, array in arrays.items()}
            some, first = blocks[0]
            starts = inputs.pop("reset", torch.zeros(some.shape[:2], dtype=torch.bool))
            starts[:, 0] |= first
            yield Chunk(inputs, starts, first)
        # Environments do give such values, but they may also show that units were mixed up.
        for key, count in (+outside).items():
            space = shorten(describe(given[key].leaf.space))
            notes.append(f"{key} lies outside {space} in {count:,} of {total:,} rows.")

    return ObservationStream(total, chunks, notes)


def _observation_names(
    found: NamedArrays, acting: list[Leaf], critics: list[Leaf]
) -> dict[str, str]:
    """The name in `found` of each observation input. Those of the critic may be missing."""

    def name_of(leaf: Leaf, *others: str) -> str | None:
        return next((name for name in (leaf.key("obs"), leaf.name, *others) if name in found), None)

    leaves = [*acting, *filter(name_of, critics)]
    others = []
    if len(leaves) == 1:
        others = list(found) if len(found) == 1 else observation_keys(leaves[0], alone=True)
    if missing := [leaf.name or "obs" for leaf in leaves if name_of(leaf, *others) is None]:
        raise RlzooError(
            f"the data has no array called {shorten(', '.join(missing), 200)}; it has "
            f"{shorten(', '.join(found), 200) or 'none'}. An .npz, JSON or a dict needs one for "
            "each key of the observation."
        )
    return {leaf.key("obs"): str(name_of(leaf, *others)) for leaf in leaves}


def _common_leading(given: Mapping[str, "_Input"]) -> tuple[int, ...]:
    shapes = {key: values.leading for key, values in given.items()}
    if len(set(shapes.values())) > 1:
        shown = ", ".join(f"{key} has {'x'.join(map(str, shape))}" for key, shape in shapes.items())
        raise RlzooError(f"the arrays must have as many rows each, but {shorten(shown, 300)}.")
    return next(iter(shapes.values()))


class _Input:
    """The values of one input. A file of [N] rows is read block by block, and never held whole.

    With `flat` they come from a table, where each row holds the entries side by side.
    """

    def __init__(self, port: Port, read: Callable[..., np.ndarray], flat: bool) -> None:
        self.name, self.leaf = port.name, port.leaf or _leaf_for(port)
        self._values: StoredArray | np.ndarray
        #: (N,) or (B, T).
        self.leading: tuple[int, ...]
        shape = read.shape_in_rows() if isinstance(read, StoredArray) else None
        if isinstance(read, StoredArray) and shape and shape[1:] == port.shape:
            self._values, self.leading = read, shape[:1]
        else:
            values = read()
            if flat and values.shape[1:] == (math.prod(port.shape),):
                values = values.reshape(len(values), *port.shape)
            self._values = _with_leading_axes(values, port)
            self.leading = self._values.shape[: self._values.ndim - len(port.shape)]
        if 0 in self.leading:
            raise RlzooError(f"the data for {self.name} has no rows.")

    def blocks(self, rows: int, allow_nan: bool) -> Iterator[tuple[np.ndarray, bool]]:
        """Checked [B, T, ...] copies of at most `rows` values, and whether each starts at T = 0."""
        if isinstance(self._values, StoredArray):
            for number, block in enumerate(self._values.blocks(rows)):
                yield self._checked(block[None], 0, number * rows, allow_nan), number == 0
            return
        values = self._values if len(self.leading) == 2 else self._values[None]
        # As many sequences as possible advance together, which takes the fewest recurrent steps.
        width = min(len(values), rows)
        length = rows // width
        for sequence in range(0, len(values), width):
            for step in range(0, values.shape[1], length):
                block = values[sequence : sequence + width, step : step + length]
                yield self._checked(block, sequence, step, allow_nan), step == 0

    def count_outside(self, block: np.ndarray) -> int:
        """How many observations have an entry outside the bounds. Padding may lie anywhere."""
        if isinstance(self.leaf, PaddedLeaf):
            return 0
        low, high = self.leaf.bounds
        return int(((block < low) | (block > high)).reshape(*block.shape[:2], -1).any(2).sum())

    def _checked(self, block: np.ndarray, sequence: int, step: int, allow_nan: bool) -> np.ndarray:
        """A copy in the input's dtype. `sequence` and `step` say where the block starts."""
        leaf, is_float = self.leaf, self.leaf.dtype.kind == "f"
        size = 2 * block.size * leaf.dtype.itemsize
        memory.require(size, f"the data for {self.name}", "Give fewer rows.")

        def refuse(wrong: np.ndarray, reason: str) -> None:
            if wrong.any():
                index = np.unravel_index(wrong.argmax(), wrong.shape)
                row = f"row {step + index[1]}"
                if len(self.leading) == 2:
                    row = f"step {step + index[1]} in sequence {sequence + index[0]}"
                reason = reason.format(space=shorten(describe(leaf.space)))
                raise RlzooError(f"{row} of {self.name} holds {block[index]}, which {reason}.")

        finite = np.isfinite(block)
        if not (allow_nan and is_float):
            refuse(~finite, "is not a finite number")
        with np.errstate(all="ignore"):
            cast = np.array(block, leaf.dtype, order="C")
        # An environment rounds to a narrower float too. Any other change is a mistake.
        lost = finite & ~np.isfinite(cast) if is_float else cast != block
        refuse(lost, f"does not fit {leaf.dtype}, the dtype of {{space}}")
        if not leaf.continuous:
            low, high = leaf.bounds
            refuse((cast < low) | (cast > high), "is not in {space}")
        return cast


def _with_leading_axes(given: np.ndarray, port: Port) -> np.ndarray:
    """As [N, ...] or [B, T, ...], with images turned if the port takes them either way."""
    values = given[None] if given.ndim == len(port.shape) else given
    axes = values.ndim - len(port.shape)
    if axes in (1, 2) and values.shape[axes:] != port.shape:
        native = np.array(values, values.dtype.newbyteorder("="), order="C")
        values = port.arranged(torch.from_numpy(native)).numpy()
    if axes not in (1, 2) or values.shape[axes:] != port.shape:
        sizes = "".join(f", {size}" for size in port.shape)
        raise RlzooError(
            f"the data for {port.name} has shape {given.shape}, but the model takes {port.shape}, "
            f"or (N{sizes}) for N rows, or (B, T{sizes}) for B sequences."
        )
    return values


def _leaf_for(port: Port) -> Leaf:
    """A space for an input that carries none, such as a mask or a reward."""
    if port.dtype == torch.bool:
        return Leaf((), spaces.Box(0, 1, port.shape, np.bool_))  # type: ignore[arg-type]
    return Leaf((), spaces.Box(-np.inf, np.inf, port.shape))
