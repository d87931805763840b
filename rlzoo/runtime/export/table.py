"""Exporting: the formats by the ends of their names, and what they all share."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlzoo.catalog.registry import StrPath
from rlzoo.contract.model import Model, require_model
from rlzoo.errors import RlzooError
from rlzoo.files import already_exists, atomic_write, require_writable, user_path
from rlzoo.runtime.drift import Drift
from rlzoo.runtime.export.c import C
from rlzoo.runtime.export.format import Format
from rlzoo.runtime.export.onnx import ONNX
from rlzoo.runtime.export.pt2 import PT2
from rlzoo.runtime.export.safetensors import SAFETENSORS
from rlzoo.runtime.snapshot import dtype_name
from rlzoo.torch_tools.tensors import Inputs

FORMATS = {
    ".onnx": ONNX,
    ".pt2": PT2,
    ".safetensors": SAFETENSORS,
    ".c": C,
}


@dataclass(frozen=True)
class Export:
    """What was written. Inputs and outputs map to their dtype and shape after the batch axis."""

    path: str
    dtype: str
    bytes: int
    inputs: dict[str, dict[str, Any]]
    outputs: dict[str, dict[str, Any]]
    #: The largest difference from eager that the check of the reloaded file found.
    max_error: float | None
    drift: Drift | None
    #: Why the file could not be checked.
    unchecked: str | None = None
    #: For C: the name of the header beside it, the step's signature, the size of the constants,
    #: and that of a state.
    header: str | None = None
    function: str | None = None
    flash_bytes: int | None = None
    ram_bytes: int | None = None


def export(
    model: Model, path: StrPath, *, dtype: str = "float32", mask: bool = False, force: bool = False
) -> Export:
    """Write `.onnx`, `.pt2`, `.safetensors`, or `.c` and `.h`. `mask` adds an input for one.

    The file takes its name only after it has been reloaded and checked.
    """
    path, dtype = user_path(path), dtype_name(dtype)
    require_model(model)
    model.require_torch("exported again")
    chosen = check_destination(path, dtype, force)
    # The file itself takes its name first, so that a refusal leaves none of the others behind.
    with ExitStack() as later, atomic_write(path, overwrite=force) as scratch:
        written = chosen.write(model, scratch, dtype, mask)
        size = scratch.stat().st_size
        for other in map(path.with_suffix, chosen.beside):
            _require_free(other, force)
            target = later.enter_context(atomic_write(other, overwrite=force))
            target.write_bytes(scratch.with_name(other.name).read_bytes())
    ports = _ports(written.inputs), _ports(written.outputs)
    return Export(
        str(path), dtype, size, *ports, written.max_error, written.drift, **written.details
    )


def check_destination(path: Path, dtype: str, force: bool) -> Format:
    """The format, after every refusal that needs no model."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise RlzooError(f"cannot export to {path}: the name must end in {', '.join(FORMATS)}.")
    if dtype not in (dtypes := FORMATS[suffix].dtypes):
        raise RlzooError(f"{suffix} cannot hold {dtype}. It takes {', '.join(dtypes)}.")
    for file in (path, *map(path.with_suffix, FORMATS[suffix].beside)):
        _require_free(file, force)
    return FORMATS[suffix]


def _require_free(path: Path, force: bool) -> None:
    if path.exists() and not force:
        raise already_exists(path)
    require_writable(path)


def _ports(tensors: Inputs) -> dict[str, dict[str, Any]]:
    return {
        name: {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape[1:])}
        for name, value in tensors.items()
    }
