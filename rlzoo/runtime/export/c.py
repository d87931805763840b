"""The policy as a .c file and its header."""

import ctypes
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlzoo import limits
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, require_extra
from rlzoo.runtime.c.toolchain import C_MODULES, build_library, load_library, why_nothing_compiles
from rlzoo.runtime.drift import Drift
from rlzoo.runtime.export.cortex_m.building import flash_bytes
from rlzoo.runtime.export.file_step import FileStep
from rlzoo.runtime.export.format import NOTHING_WRITTEN, Format, Written
from rlzoo.runtime.export.options import Options
from rlzoo.runtime.export.policy import Runner, exported_step, file_drift, narrowed, verified
from rlzoo.runtime.step import RESET
from rlzoo.torch_tools.sizes import weight_bytes
from rlzoo.torch_tools.tensors import Inputs, Tensors

if TYPE_CHECKING:
    from rlzoo.runtime.export.c_ports import Interface
    from rlzoo.runtime.export.c_source import Source

_FLAGS = ("-O2", "-Wall", "-Werror")
_STANDARD_HEADERS = ("float", "limits", "math", "stdbool", "stddef", "stdint", "stdlib", "string")


@dataclass(frozen=True)
class _Files:
    """The two texts of one Step, and their library if this machine can run one."""

    step: FileStep
    interface: "Interface"
    source: "Source"
    header: str
    run: Runner | None


def _write(model: Model, path: Path, options: Options) -> Written:
    require_extra("c", "C", *C_MODULES)
    header = path.with_suffix(".h")
    if re.search(r'["\\]|\?\?', header.name) or not header.name.isprintable():
        raise RlzooError(f"C cannot include a file named {header.name!r}. Choose a plainer name.")
    if path.stem.lower() in _STANDARD_HEADERS:
        raise RlzooError(f"{header.name} would hide C's own. Choose another name.")
    narrow = options.without_double
    step = exported_step(model, options, narrow=narrow)
    size = weight_bytes(step) // (4 if options.dtype == "int8" else 1)
    limits.within(size, limits.C_BYTES, "the size of a C file's weights in bytes")
    unchecked = why_nothing_compiles()
    files = _files(step, header, unchecked)
    header.write_text(files.header, "utf-8")
    path.write_text(files.source.text, "utf-8")

    def drift() -> Drift:
        # The same code, with the outputs that decide the action as a further port.
        exposed = _files(FileStep(step.model, options, expose=True), header, None)
        assert exposed.run is not None
        return file_drift(model, exposed.step, exposed.run)

    written = (
        verified(files.run, step, drift, narrow=narrow) if files.run else Written(max_error=None)
    )
    interface = files.interface
    return replace(
        written,
        inputs={port.name: torch.from_numpy(port.example[None]) for port in interface.inputs},
        outputs={port.name: torch.from_numpy(port.example[None]) for port in interface.outputs},
        details={
            "header": header.name,
            "function": interface.step_signature,
            "flash_bytes": files.source.constant_bytes,
            "ram_bytes": files.source.state.itemsize,
            "unchecked": unchecked,
        },
    )


def flash_bytes_of(model: Model, options: Options) -> int:
    """The constants and code of the file that would be written, as `flash_bytes` counts them."""
    require_extra("c", "C", *C_MODULES)
    step = exported_step(model, options, narrow=options.without_double)
    files = _files(step, Path("policy.h"), "only its size is wanted")
    return flash_bytes(files.source.text, {"policy.h": files.header})


def _files(step: FileStep, header: Path, unchecked: str | None) -> _Files:
    from rlzoo.runtime.export.c_ports import Interface
    from rlzoo.runtime.export.c_source import source

    feeds, as_in_file = step.varied_example(1), narrowed if step.options.without_double else dict
    with torch.no_grad():
        results = step.usual({name: x.clone() for name, x in feeds.items()})
    arrays = ({n: x.numpy() for n, x in as_in_file(side).items()} for side in (feeds, results))
    interface = Interface(header.stem, step, *arrays)
    try:
        code = source(step, feeds, interface, header.name)
        declarations = interface.header(code.state, code.constant_bytes, unchecked)
        if unchecked:
            return _Files(step, interface, code, declarations, None)
        library = load_library(build_library(code.text, _FLAGS, {header.name: declarations}))
    except RlzooError as error:
        raise RlzooError(
            f"{step.model.name} cannot be exported as C: {error} {NOTHING_WRITTEN}"
        ) from error
    return _Files(
        step, interface, code, declarations, _runner(library, interface, code.state, step)
    )


def _runner(
    library: ctypes.CDLL, interface: "Interface", layout: np.dtype[Any], step: FileStep
) -> Runner:
    """The file's two functions, on one row after another."""
    from rlzoo.runtime.export.c_ports import RUNNING

    def call(name: str, *arrays: Any) -> None:
        library[f"{interface.name}_{name}"](*(ctypes.c_void_p(x.ctypes.data) for x in arrays))

    def one(row: Inputs) -> Tensors:
        state = np.empty((), layout)
        call("reset", state)
        if interface.resets and not row[RESET]:
            state[RUNNING] = True
            for port in interface.memory:
                state[port.identifier][: port.example.size] = row[port.name].flatten().numpy()
        outputs = {p.name: np.empty(p.example.shape, p.example.dtype) for p in interface.outputs}
        inputs = [row[port.name].contiguous().numpy() for port in interface.inputs]
        call("step", state, *inputs, *outputs.values())
        for pair, port in zip(step.state, interface.memory, strict=True):
            values = state[port.identifier][: port.example.size]
            outputs[pair.after] = values.reshape(port.example.shape).copy()
        return {name: torch.from_numpy(array) for name, array in outputs.items()}

    def run(feeds: Inputs) -> Tensors:
        rows = [
            one(dict(zip(feeds, row, strict=True))) for row in zip(*feeds.values(), strict=True)
        ]
        return step.outward({name: torch.stack([row[name] for row in rows]) for name in rows[0]})

    return run


C = Format(("float32", "int8"), _write, ("outputs",), beside=(".h",))
