"""Exporting: the formats by the ends of their names, and what they all share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlzoo.catalog.registry import StrPath
from rlzoo.contract.model import Model, require_model
from rlzoo.errors import RlzooError
from rlzoo.files import already_exists, atomic_write, require_writable, user_path
from rlzoo.runtime.drift import Drift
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
    max_error: float
    drift: Drift | None


def export(
    model: Model, path: StrPath, *, dtype: str = "float32", mask: bool = False, force: bool = False
) -> Export:
    """Write `.onnx`, `.pt2` or `.safetensors`. `mask` adds an `action_mask` input.

    The file takes its name only after it has been reloaded and checked.
    """
    path, dtype = user_path(path), dtype_name(dtype)
    require_model(model)
    model.require_torch("exported again")
    write = check_destination(path, dtype, force).write
    with atomic_write(path, overwrite=force) as scratch:
        written = write(model, scratch, dtype, mask)
        size = scratch.stat().st_size
    ports = _ports(written.inputs), _ports(written.outputs)
    return Export(str(path), dtype, size, *ports, written.max_error, written.drift)


def check_destination(path: Path, dtype: str, force: bool) -> Format:
    """The format, after every refusal that needs no model."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise RlzooError(f"cannot export to {path}: the name must end in {', '.join(FORMATS)}.")
    if dtype not in (dtypes := FORMATS[suffix].dtypes):
        raise RlzooError(f"{suffix} cannot hold {dtype}. It takes {', '.join(dtypes)}.")
    if path.exists() and not force:
        raise already_exists(path)
    require_writable(path)
    return FORMATS[suffix]


def _ports(tensors: Inputs) -> dict[str, dict[str, Any]]:
    return {
        name: {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape[1:])}
        for name, value in tensors.items()
    }
