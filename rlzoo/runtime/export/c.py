"""The policy as a .c file and its header."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlzoo import limits
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, require_extra
from rlzoo.progress import working
from rlzoo.runtime.c.toolchain import C_MODULES
from rlzoo.runtime.drift import Drift
from rlzoo.runtime.export.c_recording import Recording, record
from rlzoo.runtime.export.cortex_m.building import CORES
from rlzoo.runtime.export.file_step import FileStep
from rlzoo.runtime.export.format import NOTHING_WRITTEN, Format, TargetReport, Written
from rlzoo.runtime.export.options import ExportOptions
from rlzoo.runtime.export.policy import Runner, exported_step, file_drift, narrowed, verified
from rlzoo.runtime.step import RESET
from rlzoo.toolchain import build_library, load_library, why_nothing_compiles
from rlzoo.torch_tools.sizes import weight_bytes
from rlzoo.torch_tools.tensors import Arrays, Inputs, Tensors, cloned

if TYPE_CHECKING:
    from rlzoo.runtime.export.c_ports import Interface
    from rlzoo.runtime.export.c_source import CSource

_FLAGS = ("-O2", "-Wall", "-Werror")
_STANDARD_HEADERS = ("float", "limits", "math", "stdbool", "stddef", "stdint", "stdlib", "string")


@dataclass(frozen=True)
class _Files:
    """The two texts of one Step, and their library if this machine can run one."""

    step: FileStep
    interface: "Interface"
    source: "CSource"
    header: str
    run: Runner | None


def _write(model: Model, path: Path, options: ExportOptions) -> Written:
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
    if unchecked and options.records_steps and options.dtype == "int8":
        raise RlzooError(
            f"the steps of an int8 file are recorded by running it here, but {unchecked}. Install "
            "a C compiler for this machine, or keep float32."
        )
    if unchecked and options.dtype == "int8" and not options.allow_drift:
        raise RlzooError(
            f"an int8 file must run here to show that it acts as the model does, but {unchecked}. "
            "Install a C compiler for this machine; or keep float32; or add --allow-drift to write "
            "it unmeasured."
        )
    files = _files(step, header, unchecked)

    def drift() -> Drift:
        # The same code, with the outputs that decide the action as a further port.
        exposed = _files(FileStep(step.model, options, expose=True), header, None)
        assert exposed.run is not None
        return file_drift(model, exposed.step, exposed.run)

    written = (
        verified(files.run, step, drift, narrow=narrow) if files.run else Written(max_error=None)
    )
    interface, flash, report = files.interface, files.source.constant_bytes, None
    if options.records_steps:
        recording = record(step, files.run or _in_eager(step))
        if options.self_test:
            flash += recording.nbytes
            files = _with_self_test(files, recording, flash, unchecked)
        if options.target:
            report = _on_target(files, recording, options.target)
    header.write_text(files.header, "utf-8")
    path.write_text(files.source.text, "utf-8")
    return replace(
        written,
        inputs={port.name: torch.from_numpy(port.example[None]) for port in interface.inputs},
        outputs={port.name: torch.from_numpy(port.example[None]) for port in interface.outputs},
        details={
            "header": header.name,
            "function": interface.step_signature,
            "flash_bytes": flash,
            "ram_bytes": files.source.state.itemsize,
            "unchecked": unchecked,
            "self_test": interface.self_test_signature if options.self_test else None,
            "target": report,
        },
    )


def texts_of(model: Model, options: ExportOptions) -> tuple["CSource", str]:
    """The policy.c and the policy.h that would be written, neither compiled nor checked."""
    require_extra("c", "C", *C_MODULES)
    step = exported_step(model, options, narrow=options.without_double)
    files = _files(step, Path("policy.h"), "only its size is wanted")
    return files.source, files.header


def _files(step: FileStep, header: Path, unchecked: str | None) -> _Files:
    from rlzoo.runtime.export.c_ports import Interface
    from rlzoo.runtime.export.c_source import source

    feeds, as_in_file = step.varied_example(1), narrowed if step.options.without_double else dict
    with torch.no_grad():
        results = step.usual(cloned(feeds))
    arrays = ({n: x.numpy() for n, x in as_in_file(side).items()} for side in (feeds, results))
    interface = Interface(header, step, *arrays)
    with _failing(step, "cannot be exported as C"):
        code = source(step, feeds, interface)
        declarations = interface.header(code.state, code.constant_bytes, unchecked)
        if unchecked:
            return _Files(step, interface, code, declarations, None)
        library = load_library(build_library(code.text, _FLAGS, {header.name: declarations}))
    return _Files(step, interface, code, declarations, _runner(library, interface, code, step))


def _with_self_test(
    files: _Files, recording: Recording, flash: int, unchecked: str | None
) -> _Files:
    from rlzoo.runtime.export.c_self_test import self_test

    interface = files.interface
    text = files.source.text + self_test(interface, files.source, recording)
    declarations = interface.header(files.source.state, flash, unchecked)
    if not unchecked:
        with _failing(files.step, "cannot be given a self-test"):
            built = build_library(text, _FLAGS, {interface.header_name: declarations})
            if failure := load_library(built)[f"{interface.name}_self_test"]():
                raise RlzooError(f"it gives {failure} on this machine.")
    return replace(files, source=replace(files.source, text=text), header=declarations)


def _on_target(files: _Files, recording: Recording, target: str) -> TargetReport:
    from rlzoo.runtime.export.cortex_m.emulating import Firmware, emulate

    firmware = Firmware(files.interface, files.source, files.header, recording)
    with _failing(files.step, f"fails on the emulated {target}"), working(f"emulating a {target}"):
        return emulate(firmware, CORES[target])


@contextmanager
def _failing(step: FileStep, how: str) -> Iterator[None]:
    try:
        yield
    except RlzooError as error:
        raise RlzooError(f"{step.model.name} {how}: {error} {NOTHING_WRITTEN}") from error


def _in_eager(step: FileStep) -> Runner:
    """What the file should give, for a machine that cannot run it."""
    from rlzoo.runtime.export.c_source import with_deciding_outputs

    whole = with_deciding_outputs(step)

    def run(feeds: Inputs) -> Tensors:
        results = whole.usual({n: x.to(step.ports[n].dtype, copy=True) for n, x in feeds.items()})
        return narrowed(results) if step.options.without_double else results

    return run


def _runner(
    library: ctypes.CDLL, interface: "Interface", code: "CSource", step: FileStep
) -> Runner:
    """The file's two functions, on one row after another."""
    from rlzoo.runtime.export.c_ports import RUNNING, WORK

    def call(name: str, *arrays: Any) -> None:
        library[f"{interface.name}_{name}"](*(ctypes.c_void_p(x.ctypes.data) for x in arrays))

    def one(row: Inputs) -> Tensors:
        state = np.empty((), code.state)
        call("reset", state)
        if interface.resets and not row[RESET]:
            state[RUNNING] = True
            for port in interface.memory:
                state[port.identifier][: port.example.size] = row[port.name].flatten().numpy()
        outputs: Arrays = {
            p.name: np.empty(p.example.shape, p.example.dtype) for p in interface.outputs
        }
        inputs = [row[port.name].contiguous().numpy() for port in interface.inputs]
        call("step", state, *inputs, *outputs.values())
        for pair, port in zip(step.state, interface.memory, strict=True):
            values = state[port.identifier][: port.example.size]
            outputs[pair.after] = values.reshape(port.example.shape).copy()
        for name, view in code.deciding.items():
            values = state[WORK + view.dtype.name][view.buffer.start + view.offset :]
            outputs[name] = values[: view.size].reshape(view.shape[1:]).copy()
        return {name: torch.from_numpy(array) for name, array in outputs.items()}

    def run(feeds: Inputs) -> Tensors:
        rows = [
            one(dict(zip(feeds, row, strict=True))) for row in zip(*feeds.values(), strict=True)
        ]
        return {step.names.get(n, n): torch.stack([row[n] for row in rows]) for n in rows[0]}

    return run


C = Format(("float32", "int8"), _write, ("outputs", "self_test", "target"), beside=(".h",))
