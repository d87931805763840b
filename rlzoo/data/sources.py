"""Where observations come from: files, typed numbers and Python values, each as named arrays."""

import json
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy

from rlzoo import limits, memory
from rlzoo.catalog.options.values import literal, parse_expression
from rlzoo.data.records import JSON_SUFFIXES, by_key, depth, dotted, read_json, table_of
from rlzoo.data.tables import TABLE_SUFFIXES, LogTable, read_table
from rlzoo.errors import RlzooError, first_line, shorten
from rlzoo.files import require_file, user_path
from rlzoo.spaces.leaves import Leaf, PaddedLeaf
from rlzoo.spaces.ragged import PRESENT, PaddedText, WrongElementError

#: A function for each name that reads its array, so that unused arrays cost nothing. An array
#: without a name is called `obs`. With `as_given=True` it may return text, or ragged lists.
NamedArrays = Mapping[str, Callable[..., np.ndarray]]

_SUFFIXES = (".npy", ".npz", *TABLE_SUFFIXES, *JSON_SUFFIXES)
_FORMS = '--data takes a .csv, .tsv, .json, .npy or .npz file, or numbers such as "[0.1, 0.5]".'
# An array is held as it was read, in its leaf's dtype, and briefly as flags for the checks.
_COPIES = 4


def is_typed(source: str) -> bool:
    """Whether `source` is the numbers themselves, and no path."""
    like_numbers = re.fullmatch(r"(?s)\s*([\[({].*|[-+.,\s\deE]*)", source)
    return bool(like_numbers) and not source.lower().endswith(_SUFFIXES)


def observation_keys(leaf: Leaf, *, alone: bool) -> list[str]:
    """The names that a leaf may have in the data. One that is `alone` is the whole observation."""
    keys = [leaf.key("obs"), leaf.name] if leaf.name else []
    return [*keys, "obs", "observations", "observation"] if alone else keys


def open_arrays(
    source: Any, acting: Sequence[Leaf], critics: Sequence[Leaf], *, as_table: bool = False
) -> NamedArrays | LogTable:
    """The arrays of a path, of typed numbers or of Python values, for an observation's leaves.

    A log whose columns are still to be chosen comes as a table, and with `as_table` anything does.
    Nothing is evaluated or unpickled.
    """
    leaves, name = [*acting, *critics], "the data"
    found: NamedArrays | LogTable
    if isinstance(source, str) and is_typed(source):
        found = _from_values(_parse(source), [])
    elif isinstance(source, str | os.PathLike):
        found, name = _from_file(user_path(source), acting, leaves), str(source)
    elif as_table and hasattr(source, "iloc"):
        # A DataFrame of pandas, whose names np.asarray would drop.
        found = _from_values(source.to_dict("list"), [])
    else:
        found = _from_values(source, leaves)
    if isinstance(found, LogTable):
        return found
    return table_of(name, found) if as_table else _with_padded(found, leaves)


def _from_file(
    path: Path, acting: Sequence[Leaf], leaves: Sequence[Leaf]
) -> NamedArrays | LogTable:
    require_file(path, 2**63)
    with _reading(path), path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
        if start == npy.MAGIC_PREFIX:
            return {"obs": StoredArray(path)}
        if start.startswith(b"PK"):
            members = [name for name in zipfile.ZipFile(file).namelist() if name.endswith(".npy")]
            if members:
                return {name[:-4]: StoredArray(path, name) for name in members}
            raise RlzooError(f"{path} is an archive that holds no arrays of np.savez. {_FORMS}")
    if path.suffix.lower() in TABLE_SUFFIXES:
        return read_table(path)
    if path.suffix.lower() in JSON_SUFFIXES:
        return _from_json(path, acting, leaves)
    raise RlzooError(f"{path} holds no arrays of np.save or np.savez. {_FORMS}")


def _from_json(
    path: Path, acting: Sequence[Leaf], leaves: Sequence[Leaf]
) -> NamedArrays | LogTable:
    """Arrays if the file names the observation, or holds one array that is no table."""

    def names_all(found: NamedArrays) -> bool:
        padded = _with_padded(found, leaves)
        keys = (observation_keys(leaf, alone=len(acting) == 1) for leaf in acting)
        return all(not padded.keys().isdisjoint(own) for own in keys)

    values = read_json(path)
    if isinstance(values, dict) and names_all(found := _from_values(values, leaves)):
        return found
    if steps := by_key(values):
        found = {**_from_values(steps, []), **_picked(values, leaves)}
        return found if names_all(found) else table_of(str(path), found)
    found = _from_values(values, [])
    is_vector = len(acting) == 1 and len(acting[0].shape) == 1
    if len(found) > 1 or (is_vector and depth(next(iter(found.values()))(as_given=True)) == 2):
        return table_of(str(path), found)
    return found


def _parse(text: str) -> Any:
    limits.within(len(text), limits.SPACE_TEXT, "the length of --data")
    try:
        try:
            return json.loads(text)
        except ValueError:
            # NumPy prints arrays without commas.
            return literal(parse_expression(re.sub(r"(?<=[\d.\]])\s+(?=[-\d.\[])", ",", text)))
    except (ValueError, RecursionError):
        raise RlzooError(
            f"cannot read the data {shorten(text)!r}. {_FORMS} For a Dict, write JSON: "
            '{"goal": [1, 2], "speed": [0.5]}'
        ) from None


def _from_values(values: Any, leaves: Sequence[Leaf]) -> NamedArrays:
    """Values by name, nested as the space is, or in a list with one whole observation each."""
    named = dict(dotted(values)) if isinstance(values, Mapping) else {}
    found = {**_readers(named), **_picked(values, leaves)}
    return found or _readers({"obs": values})


def _picked(values: Any, leaves: Sequence[Leaf]) -> NamedArrays:
    named = {}
    obs = values.get("obs", values) if isinstance(values, Mapping) else values
    is_list = isinstance(obs, list) and obs and isinstance(obs[0], Mapping | tuple)
    for leaf in leaves if isinstance(obs, Mapping | tuple | list) else ():
        # A text or a Sequence is picked whole, and padded later.
        part = Leaf(leaf.origin, leaf.space) if isinstance(leaf, PaddedLeaf) else leaf
        if part.path:
            with suppress(LookupError, TypeError):
                picked = [part.pick(one) for one in obs] if is_list else part.pick(obs)
                if not isinstance(picked, Mapping):
                    named[part.name] = picked
    return _readers(named)


def _readers(named: Mapping[str, Any]) -> NamedArrays:
    return {name: partial(as_array, name, x) for name, x in named.items()}


def as_array(name: str, value: Any, as_given: bool = False) -> Any:
    """An array, a tensor or lists of either as an array of numbers. An array is not copied."""
    if isinstance(value, torch.Tensor):
        # NumPy has no bfloat16.
        value = value.detach().to("cpu", torch.float32 if value.dtype == torch.bfloat16 else None)
        return value.numpy()
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = [as_array(name, row) for row in value]
    if as_given:
        return value
    with suppress(ValueError, TypeError, OverflowError):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
        # Words such as nan, and whole numbers past int64, are still numbers.
        if array.dtype.kind in "UO" and value is not None:
            return array.astype(np.float64)
    raise RlzooError(f"{name} must be numbers, in rows of equal length, not {shorten(value)}.")


def _with_padded(found: NamedArrays, leaves: Sequence[Leaf]) -> NamedArrays:
    """Add the padded arrays that a model reads in place of sequences and texts."""
    arrays = dict(found)
    alone = len({getattr(leaf, "origin", leaf.path) for leaf in leaves}) == 1
    for leaf in leaves:
        if isinstance(leaf, PaddedLeaf):
            names = [leaf.source_key, leaf.source_key.removeprefix("obs.")]
            if alone:
                names.append("obs")
            if name := next((name for name in names if name in found), None):
                masks = (found.get(f"{name}{joint}{PRESENT}") for joint in "._")
                mask = next(filter(None, masks), None)
                arrays[leaf.key("obs")] = partial(_padded_rows, leaf, found[name], mask)
    return arrays


def _padded_rows(
    leaf: PaddedLeaf, read: Callable[..., Any], mask: Callable[..., np.ndarray] | None
) -> np.ndarray:
    value = read(as_given=True)
    if isinstance(leaf.source, PaddedText):
        texts = np.array(value, object)
        if texts.size and all(isinstance(text, str) for text in texts.flat) and texts.ndim < 2:
            return np.stack([leaf.padded(text) for text in texts.flat])
        return np.asarray(read())
    if mask is not None:
        value, flags = read(), mask().astype(bool)
        if not flags.ndim or value.shape[: flags.ndim] != flags.shape:
            raise RlzooError(f"{leaf.source_key} has shape {value.shape}, its mask {flags.shape}.")
        value = (
            value[flags] if flags.ndim == 1 else [x[f] for x, f in zip(value, flags, strict=True)]
        )
    try:
        return np.stack([leaf.padded(value)])
    except WrongElementError:
        if not isinstance(value, list | tuple) and not (np.ndim(value) and len(value)):
            raise
    return np.stack([leaf.padded(row) for row in value])


@dataclass(frozen=True)
class StoredArray:
    """An array in a .npy file, or that member of an .npz."""

    path: Path
    member: str | None = None

    def __call__(self, as_given: bool = False) -> np.ndarray:
        with self._opened(text=as_given) as (file, shape, _, dtype):
            self._require_room(shape, dtype)
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)

    def __str__(self) -> str:
        return f"{self.member[:-4]} in {self.path}" if self.member else str(self.path)

    def shape_in_rows(self) -> tuple[int, ...] | None:
        """The shape, or None if the file is in Fortran order and cannot be read row by row."""
        with self._opened() as (_, shape, by_columns, _):
            return None if by_columns else shape

    def blocks(self, rows: int) -> Iterator[np.ndarray]:
        """Read `rows` rows at a time. The array must have a `shape_in_rows`."""
        with self._opened() as (file, (total, *row), _, dtype):
            for start in range(0, total, rows):
                shape = (min(rows, total - start), *row)
                self._require_room(shape, dtype)
                data = bytearray(file.read(math.prod(shape) * dtype.itemsize))
                yield np.frombuffer(data, dtype).reshape(shape)

    def _require_room(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        size = _COPIES * math.prod(shape) * dtype.itemsize
        memory.require(size, f"{self}, of shape {shape},", "Save fewer rows.")

    @contextmanager
    def _opened(
        self, text: bool = False
    ) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[Any]]]:
        with _reading(self.path), ExitStack() as stack:
            file: IO[bytes]
            if self.member:
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                file = stack.enter_context(archive.open(self.member))
                length = archive.getinfo(self.member).file_size
            else:
                file, length = stack.enter_context(self.path.open("rb")), self.path.stat().st_size
            yield file, *_header(file, length, str(self), text)


def _header(
    file: IO[bytes], length: int, what: str, text: bool
) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read and check the header first, since NumPy allocates whatever it claims."""
    old = npy.read_magic(file) == (1, 0)
    header = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    shape, _, dtype = header
    if dtype.hasobject:
        raise RlzooError(
            f"{what} holds Python objects, which are never unpickled. Save arrays of numbers: "
            "np.save(file, np.stack(observations)), or np.savez with one for each leaf of a Dict."
        )
    if dtype.kind not in ("biufU" if text else "biuf"):
        raise RlzooError(f"{what} holds {shorten(dtype)}, not real numbers.")
    size = math.prod(shape) * dtype.itemsize
    if size > length - file.tell():
        raise RlzooError(f"{what} is cut short: it is too small for its shape {shorten(shape)}.")
    return header


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except RlzooError:
        raise
    except PermissionError as error:
        raise RlzooError(f"cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise RlzooError(
            f"cannot read {path}: it is cut short or damaged ({shorten(first_line(error), 120)})."
        ) from error
