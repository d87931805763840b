"""Exporting: the formats by the ends of their names, and what they all share."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlzoo.c_model.model import CModel
from rlzoo.catalog.registry import StrPath
from rlzoo.contract.model import Model, require_model
from rlzoo.data.columns import Columns, require_data
from rlzoo.data.reading import read_observations
from rlzoo.errors import RlzooError, fold
from rlzoo.files import (
    atomic_write,
    require_free,
    require_suffix,
    user_path,
)
from rlzoo.guard.scope import guard
from rlzoo.runtime.drift import Drift
from rlzoo.runtime.export.c import C
from rlzoo.runtime.export.cortex_m.building import require_tools, target_name
from rlzoo.runtime.export.format import Format, TargetReport, Written, described
from rlzoo.runtime.export.onnx import ONNX
from rlzoo.runtime.export.options import ExportOptions, new_names, output_names
from rlzoo.runtime.export.pt2 import PT2
from rlzoo.runtime.export.safetensors import SAFETENSORS
from rlzoo.runtime.export.torchscript import TORCHSCRIPT
from rlzoo.runtime.playing import played_rows
from rlzoo.runtime.snapshot import dtype_name
from rlzoo.spaces.training_env import RobotTask

FORMATS = {
    ".onnx": ONNX,
    ".pt": TORCHSCRIPT,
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
    #: For C, if asked for: the self-test's signature, and the run on an emulated board.
    self_test: str | None = None
    target: TargetReport | None = None
    #: For ONNX.
    opset: int | None = None
    ir_version: int | None = None
    #: For TorchScript: the signature.
    forward: str | None = None
    #: The fixed size of the batch axis, if it is not free.
    batch: int | None = None
    notes: list[str] = field(default_factory=list)
    #: What the code that calls the file on a robot must still do.
    robot: list[RobotTask] = field(default_factory=list)


def export(
    model: Model,
    path: StrPath,
    *,
    dtype: str = "float32",
    mask: bool = False,
    force: bool = False,
    opset: int | None = None,
    outputs: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | Iterable[str] | None = None,
    batch: int | None = None,
    data: Any = None,
    columns: Columns | None = None,
    env: Any = None,
    allow_drift: bool = False,
    self_test: bool = False,
    target: str | None = None,
) -> Export:
    """Write `model` to `path`: an `.onnx`, `.pt`, `.pt2`, `.safetensors` or `.c` file.

    The file takes its name only after it has been reloaded and checked, and only `force` replaces
    one that is there. `outputs` names what it gives, `rename` maps ports to other names, `batch`
    fixes the batch size, `mask` adds an `action_mask` input, and `opset` is ONNX's. A lower `dtype`
    is calibrated and judged on `data` (with `columns` for a table) or in `env`, and is refused if
    it acts differently, unless `allow_drift` is set. For C, `self_test` adds a function that checks
    it on the board, and `target` names a Cortex-M on whose emulation it is measured.

    Returns an Export, with the file's size and ports, and the largest error of the check.

    >>> export(rlzoo.create_model("mlp", "4", "2"), "policy.safetensors").dtype
    'float32'
    """
    path = user_path(path)
    require_data(columns, data)
    options = ExportOptions(
        dtype_name(dtype), mask, opset, output_names(outputs), new_names(rename), batch, allow_drift
    )
    options = replace(options, self_test=self_test, target=target_name(target))
    require_model(model)
    _require_exportable(model, path)
    model.require_answers()
    check_destination(path, options, force)
    if data is not None:
        stream = read_observations(model, data, columns=columns)
        options = replace(options, observed=stream.rows())
        for note in stream.notes:
            warnings.warn(note, stacklevel=2)
    elif env is not None:
        options = replace(options, observed=played_rows(model, env))
    written = write(model, path, options, force)
    if (report := written.target) and not report.ran:
        warnings.warn(f"{path} did not run on the {report.name}: {report.obstacle}.", stacklevel=2)
    return written


def write(model: Model, path: Path, options: ExportOptions, force: bool) -> Export:
    _require_exportable(model, path)
    chosen = check_destination(path, options, force)
    # The file itself takes its name first, so that a refusal leaves none of the others behind.
    with guard, ExitStack() as later, atomic_write(path, overwrite=force) as scratch:
        written = chosen.write(model, scratch, options)
        size = scratch.stat().st_size
        for other in map(path.with_suffix, chosen.beside):
            require_free(other, force)
            target = later.enter_context(atomic_write(other, overwrite=force))
            target.write_bytes(scratch.with_name(other.name).read_bytes())
    ports = described(written.inputs), described(written.outputs)
    found = written.max_error, written.drift
    batch = options.batch and int(options.batch)
    details: dict[str, Any] = written.details | {
        "notes": [*written.details.get("notes", ()), *_advice(model, written)],
        "robot": list(model.training_env.run.robot),
    }
    return Export(str(path), options.dtype, size, *ports, *found, batch=batch, **details)


def _require_exportable(model: Model, path: Path) -> None:
    if isinstance(model, CModel):
        model.require_torch("exported again")
    if FORMATS.get(path.suffix.lower()) is not C:
        model.require_torch("exported as anything but C")


def _advice(model: Model, written: Written) -> Iterator[str]:
    """What a caller of the file could get wrong without any sign of it."""
    if not written.outputs:
        return
    if model.implicit and model.acting_noise:
        yield "fill the noise inputs with new unit normals for each call"
    if model.chunk_length > 1 and model.state_ports:
        yield (
            "the state must follow every step of the environment, so call the file between "
            "decisions too, and keep only the state from those calls"
        )


def check_destination(path: Path, options: ExportOptions, force: bool) -> Format:
    """The format, after every refusal that needs no model."""
    suffix, dtype = require_suffix(path, FORMATS, "export"), options.dtype
    if dtype not in (dtypes := FORMATS[suffix].dtypes):
        raise RlzooError(f"{suffix} cannot hold {dtype}. It takes {', '.join(dtypes)}.")
    for flag in dict.fromkeys(flag for known in FORMATS.values() for flag in known.takes):
        if getattr(options, flag) and flag not in FORMATS[suffix].takes:
            able = ", ".join(name for name, known in FORMATS.items() if flag in known.takes)
            raise RlzooError(f"--{fold(flag)} has no effect on {suffix}. It is for {able}.")
    if options.allow_drift and dtype == "float32":
        raise RlzooError("--allow-drift has no effect in float32. It is for a lower --dtype.")
    for file in (path, *map(path.with_suffix, FORMATS[suffix].beside)):
        require_free(file, force)
    if options.target:
        require_tools(f"--target {options.target}", emulator=True)
    return FORMATS[suffix]
