"""The policy as a .c file and its header."""

import ctypes
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rlzoo import limits
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, require_extra
from rlzoo.runtime.c.compiler import C_MODULES, build_library, load_library, why_nothing_compiles
from rlzoo.runtime.drift import model_drift
from rlzoo.runtime.export.format import NOTHING_WRITTEN, Format, Written
from rlzoo.runtime.export.options import Options
from rlzoo.runtime.export.policy import Runner, exported_step, verified
from rlzoo.runtime.step import RESET, Step
from rlzoo.torch_tools.sizes import weight_bytes
from rlzoo.torch_tools.tensors import Inputs, Tensors

if TYPE_CHECKING:
    from rlzoo.runtime.export.c_ports import Interface

_FLAGS = ("-O2", "-Wall", "-Werror")
_STANDARD_HEADERS = ("float", "limits", "math", "stdbool", "stddef", "stdint", "stdlib", "string")


def _write(model: Model, path: Path, options: Options) -> Written:
    require_extra("c", "C", *C_MODULES)
    from rlzoo.runtime.export.c_ports import Interface
    from rlzoo.runtime.export.c_source import source

    header = path.with_suffix(".h")
    if re.search(r'["\\]|\?\?', header.name) or not header.name.isprintable():
        raise RlzooError(f"C cannot include a file named {header.name!r}. Choose a plainer name.")
    if path.stem.lower() in _STANDARD_HEADERS:
        raise RlzooError(f"{header.name} would hide C's own. Choose another name.")
    step = exported_step(model, options)
    limits.within(weight_bytes(step), limits.C_BYTES, "the size of a C file's weights in bytes")
    feeds = step.varied_example(1)
    with torch.no_grad():
        results = step({name: x.clone() for name, x in feeds.items()})
    arrays = ({name: x.numpy() for name, x in side.items()} for side in (feeds, results))
    interface = Interface(path.stem, step, *arrays)
    try:
        code = source(step, feeds, interface, header.name)
        unchecked = why_nothing_compiles()
        declarations = interface.header(code.state, code.constant_bytes, unchecked)
        library = (
            None if unchecked else build_library(code.text, _FLAGS, {header.name: declarations})
        )
    except RlzooError as error:
        raise RlzooError(
            f"{model.name} cannot be exported as C: {error} {NOTHING_WRITTEN}"
        ) from error
    header.write_text(declarations, "utf-8")
    path.write_text(code.text, "utf-8")
    written = Written(max_error=None)
    if library:
        run = _runner(load_library(library), interface, code.state, step)
        written = verified(run, step, lambda: model_drift(model, step.model))
    return replace(
        written,
        inputs={port.name: feeds[port.name] for port in interface.inputs},
        outputs={port.name: results[port.name] for port in interface.outputs},
        details={
            "header": header.name,
            "function": interface.step_signature,
            "flash_bytes": code.constant_bytes,
            "ram_bytes": code.state.itemsize,
            "unchecked": unchecked,
        },
    )


def _runner(
    library: ctypes.CDLL, interface: "Interface", layout: np.dtype[Any], step: Step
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
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    return run


C = Format(("float32",), _write, ("outputs",), beside=(".h",))
