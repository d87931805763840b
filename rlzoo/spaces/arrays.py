"""The arrays behind `--data`: a .npy file, an .npz file, or numbers typed as text."""

import json
import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from rlzoo import limits, memory
from rlzoo.catalog.options.values import flatten, literal, parse_expression
from rlzoo.errors import RlzooError, first_line, shorten
from rlzoo.files import require_file, user_path

Array = np.ndarray[Any, Any]
#: Each array by name, read only when it is asked for. One that has no name is called `obs`.
#: With `as_given=True` it may be text, or lists of unequal lengths.
Arrays = Mapping[str, Callable[..., Array]]

_FORMS = '--data takes a .npy file, an .npz file, or numbers such as "[0.1, 0.5]".'
# An array is held as it was read, in its leaf's dtype, and briefly as flags for the checks.
_COPIES = 4


def is_typed(source: str) -> bool:
    """Whether `source` is the numbers themselves, and no path."""
    like_numbers = re.fullmatch(r"(?s)\s*([\[({].*|[-+.,\s\deE]*)", source)
    return bool(like_numbers) and not source.lower().endswith((".npy", ".npz"))


def open_arrays(source: str | Arrays) -> Arrays:
    """Nothing is evaluated or unpickled."""
    if not isinstance(source, str):
        return source
    if is_typed(source):
        return _typed(source)
    path = user_path(source)
    require_file(path, 2**63)
    with _reading(path), path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
        if start == npy.MAGIC_PREFIX:
            return {"obs": Stored(path)}
        if start.startswith(b"PK"):
            members = [name for name in zipfile.ZipFile(file).namelist() if name.endswith(".npy")]
            if members:
                return {name[:-4]: Stored(path, name) for name in members}
    raise RlzooError(f"{path} holds no arrays of np.save or np.savez. {_FORMS}")


def _typed(text: str) -> Arrays:
    limits.within(len(text), limits.SPACE_TEXT, "the length of --data")
    try:
        try:
            value = json.loads(text)
        except ValueError:
            # NumPy prints arrays without commas.
            value = literal(parse_expression(re.sub(r"(?<=[\d.\]])\s+(?=[-\d.\[])", ",", text)))
    except (ValueError, RecursionError):
        raise RlzooError(
            f"cannot read the data {shorten(text)!r}. {_FORMS} For a Dict, write JSON: "
            '{"goal": [1, 2], "speed": [0.5]}'
        ) from None
    named = flatten(value) if isinstance(value, dict) else {"obs": value}
    return {name: partial(from_lists, name, lists) for name, lists in named.items()}


def from_lists(name: str, lists: Any, as_given: bool = False) -> Any:
    if as_given:
        return lists
    try:
        array = np.array(lists)
        # Words such as nan, and whole numbers past int64, are still numbers.
        return array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        raise RlzooError(
            f"{name} must be numbers, in rows of equal length, not {shorten(lists)}."
        ) from None


@dataclass(frozen=True)
class Stored:
    """An array in a .npy file, or that member of an .npz."""

    path: Path
    member: str | None = None

    def __call__(self, as_given: bool = False) -> Array:
        with self._opened(text=as_given) as (file, shape, _, dtype):
            size = math.prod(shape) * dtype.itemsize
            memory.require(_COPIES * size, f"{self}, of shape {shape},", "Save fewer rows.")
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)

    def __str__(self) -> str:
        return f"{self.member[:-4]} in {self.path}" if self.member else str(self.path)

    def shape_in_rows(self) -> tuple[int, ...] | None:
        """Its shape, if the file holds it row after row."""
        with self._opened() as (_, shape, by_columns, _):
            return None if by_columns else shape

    def blocks(self, rows: int) -> Iterator[Array]:
        """So many rows at a time, of an array that has a `shape_in_rows`."""
        with self._opened() as (file, (total, *row), _, dtype):
            for start in range(0, total, rows):
                shape = (min(rows, total - start), *row)
                data = bytearray(file.read(math.prod(shape) * dtype.itemsize))
                yield np.frombuffer(data, dtype).reshape(shape)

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
    """The header is judged first, since NumPy allocates whatever it claims."""
    old = npy.read_magic(file) == (1, 0)
    header = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    shape, _, dtype = header
    if dtype.hasobject:
        raise RlzooError(
            f"{what} holds Python objects, which are never unpickled. Save arrays of numbers: "
            "np.save(file, np.stack(observations)), or np.savez with one for each leaf of a Dict."
        )
    if dtype.kind not in "biuf" + "U" * text:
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
