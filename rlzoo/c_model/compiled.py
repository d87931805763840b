"""A .c file compiled for this machine, and the rows of bytes on which it steps."""

import ctypes
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlzoo.c_model.process import StepProcess
from rlzoo.c_model.record import FileRecord, Pointer
from rlzoo.errors import RlzooError
from rlzoo.progress import working
from rlzoo.toolchain import build_library, load_library
from rlzoo.torch_tools.tensors import Array

#: A row's fields besides the ports: whether its episode has started, and the file's own struct.
STARTED, STRUCT = " started", " struct"
# After each array that a step writes come this many bytes, which it must leave as they are.
_GAP, _UNWRITTEN = 64, 0xFF
_ALIGNMENT = 16
_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}
_FLAGS = (
    *("-O2", "-D_XOPEN_SOURCE=700", "-Werror=incompatible-pointer-types"),
    "-Werror=implicit-function-declaration",
)


class CompiledFile:
    """It never changes, so the copies of a model share it. A pickle holds the compiled code."""

    def __init__(self, path: Path, record: FileRecord) -> None:
        if os.name != "posix":
            raise RlzooError("running a .c file needs Linux or macOS.")
        self.name, self.record = path.name, record
        self._fields: dict[str, tuple[Any, int]] = {STARTED: (np.uint8, 0)}
        self._end = 1
        for port in record.inputs:
            self._add(port.name, (port.dtype, port.shape))
        for port in record.outputs:
            self._add(port.name, (port.dtype, port.shape), gap=True)
        self._without_state = self._dtype()
        with working(f"compiling {self.name}"):
            self._library = _built(path, _driver(record, self._without_state))
        self._process: StepProcess | None = None
        self.state_bytes = self._started().state_bytes
        self._add(STRUCT, (np.uint8, self.state_bytes), gap=True)
        self._with_state = self._dtype()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_process": None}

    def rows(self, count: int, *, with_state: bool) -> Array:
        """Rows that start an episode. An output that a step leaves out is then NaN or -1."""
        dtype = self._with_state if with_state else self._without_state
        rows = np.full(count * dtype.itemsize, _UNWRITTEN, np.uint8).view(dtype)
        rows[STARTED] = 0
        if with_state:
            rows[STRUCT] = 0
        return rows

    def step(self, inputs: Mapping[str, Array], before: Mapping[str, Array] | None) -> Array:
        """Rows after one step in the file's own process. `before` has STARTED and STRUCT."""
        rows = self.rows(len(next(iter(inputs.values()))), with_state=before is not None)
        for name, value in {**inputs, **(before or {})}.items():
            rows[name] = value
        self._started().run(rows, self._with_state.itemsize)
        gaps = (name for name in rows.dtype.names or () if name.startswith(" after"))
        if spoilt := next((name for name in gaps if (rows[name] != _UNWRITTEN).any()), None):
            raise RlzooError(
                f"{self.name} writes beyond its {spoilt.split(maxsplit=1)[1]}. Check any edits, "
                "and that the header is its own."
            )
        return rows

    def step_here(self, rows: Array) -> Callable[[], object]:
        """A call that steps these rows, which have a state, in place and in this process."""
        run = load_library(self._library).rlzoo_run
        sizes = map(ctypes.c_size_t, (len(rows), rows.itemsize))
        return partial(run, rows.ctypes.data_as(ctypes.c_void_p), *sizes)

    def _started(self) -> StepProcess:
        if self._process is None or not self._process.usable:
            self._process = StepProcess(self.name, self._library)
        return self._process

    def _add(self, name: str, form: tuple[Any, Any], *, gap: bool = False) -> None:
        start = self._end + -self._end % _ALIGNMENT
        self._fields[name], self._end = (form, start), start + np.dtype(form).itemsize
        if gap:
            self._fields[f" after {name}"] = (np.uint8, _GAP), self._end
            self._end += _GAP

    def _dtype(self) -> np.dtype[Any]:
        formats, offsets = zip(*self._fields.values(), strict=True)
        size = self._end + -self._end % _ALIGNMENT
        names = list(self._fields)
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


def _driver(record: FileRecord, row: np.dtype[Any]) -> str:
    """The pointers have their types, so that a header with other ones does not compile."""

    def pointer(port: Pointer) -> str:
        assert row.fields is not None
        kind = _TYPES.get(port.dtype, f"{port.dtype}_t")
        return f"({kind} *)(row + {row.fields[port.name][1]})"

    arguments = ", ".join(map(pointer, (*record.inputs, *record.outputs)))
    lines = [
        f"#define rlzoo_state {record.prefix}_state",
        f"#define rlzoo_reset {record.prefix}_reset",
        f"#define rlzoo_step(state, row) {record.prefix}_step(state, {arguments})",
        f"#define RLZOO_STATE {row.itemsize}",
        resources.files(__package__).joinpath("driver.h").read_text("utf-8"),
    ]
    return "\n".join(lines)


def _built(path: Path, driver: str) -> bytes:
    # Elsewhere the linker asks for every symbol of its own accord.
    whole = ["-Wl,--no-undefined"] if sys.platform == "linux" else []
    try:
        return build_library(driver, [*_FLAGS, *whole, "-include", str(path.absolute())])
    except RlzooError as error:
        with path.open("rb") as file:
            included = next(filter(None, (re.match(rb'#include "(.+)"', x) for x in file)), None)
        if included and not (header := path.parent / os.fsdecode(included[1])).exists():
            raise RlzooError(
                f"its header {header} is missing. Keep the two files side by side."
            ) from error
        raise RlzooError(f"it cannot be compiled: {error}") from error
