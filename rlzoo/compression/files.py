"""A student's files: writing them, and opening them again to be judged."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from rlzoo.checkpoints.load import load
from rlzoo.contract.model import Model
from rlzoo.contract.ports import with_role
from rlzoo.errors import RlzooError
from rlzoo.runtime.export.options import ExportOptions
from rlzoo.runtime.export.table import FORMATS, check_destination, write
from rlzoo.toolchain import why_nothing_compiles
from rlzoo.torch_tools.tensors import Inputs

_CHECKED_STEPS = 256


def check_destinations(paths: Sequence[Path], dtype: str, force: bool) -> None:
    """Every refusal that needs no student, so that none comes after the training."""
    for path in paths:
        check_destination(path, ExportOptions(_held_as(path, dtype)), force)
    if len({path.resolve() for path in paths}) < len(paths):
        raise RlzooError("one file is named twice as an output.")


def require_playable(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.suffix.lower() == ".c" and (obstacle := why_nothing_compiles()):
            raise RlzooError(
                f"{path} must run here for its return to be measured, but {obstacle}. Install "
                "one, or write a .safetensors file, from which `rlzoo export` makes the same C."
            )


def try_formats(untrained: Model, paths: Sequence[Path], dtype: str, seen: Inputs) -> None:
    """Write files that are thrown away, so that a format's refusal costs no training."""
    for path in paths:
        with tempfile.TemporaryDirectory() as folder:
            write_student(untrained, Path(folder, path.name), dtype, seen, force=False)


def write_student(student: Model, path: Path, dtype: str, seen: Inputs, force: bool) -> None:
    """`seen` holds [B, T, ...] observations, on which the file is checked."""
    observed = {}
    for port in with_role(student.input_ports, "obs"):
        rows = seen[port.name].flatten(0, 1)
        observed[port.name] = rows[:: max(len(rows) // _CHECKED_STEPS, 1)]
    dtype = _held_as(path, dtype)
    # The file's return is the verdict on its rounding.
    write(
        student,
        path,
        ExportOptions(dtype, allow_drift=dtype != "float32", observed=observed),
        force,
    )


def playable_files(paths: Sequence[Path]) -> dict[str | None, Model]:
    """The files that are to be shipped and that rlzoo can run, or else the saved weights."""
    for suffixes in ((".c", ".onnx"), (".safetensors",)):
        if found := [path for path in paths if path.suffix.lower() in suffixes]:
            return {str(path): load(path) for path in found}
    return {}


def _held_as(path: Path, dtype: str) -> str:
    """A format without int8 holds the rounded weights in float32."""
    known = FORMATS.get(path.suffix.lower())
    return dtype if known is None or dtype in known.dtypes else "float32"
