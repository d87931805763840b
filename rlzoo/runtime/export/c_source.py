"""The text of an exported C file."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from rlzoo.c_model.record import FileRecord, Pointer
from rlzoo.compiler.c_text import function
from rlzoo.compiler.pipeline import Code, compile_graph
from rlzoo.compiler.target import PORTABLE
from rlzoo.compiler.views import View
from rlzoo.runtime.export.c_ports import RUNNING, WORK, CPort, Interface
from rlzoo.runtime.export.file_step import FileStep
from rlzoo.runtime.export.portable.dtypes import without_float64
from rlzoo.runtime.step import RESET
from rlzoo.runtime.tracing import to_onnx
from rlzoo.spaces.describe import describe
from rlzoo.spaces.padding import marks_of
from rlzoo.torch_tools.tensors import Arrays, Inputs


@dataclass(frozen=True)
class CSource:
    text: str
    state: np.dtype[Any]
    #: By their names in the C.
    constants: Arrays
    #: Where a step leaves the `deciding_outputs` in the state.
    deciding: dict[str, View]

    @property
    def constant_bytes(self) -> int:
        return sum(array.nbytes for array in self.constants.values())


def deciding_outputs(step: FileStep) -> list[str]:
    """What recorded steps compare besides the ports, since an argmax or a clip hides errors."""
    if not step.options.records_steps or not any(n.startswith("action") for n in step.chosen):
        return []
    ports = step.model.output_ports
    found = (name for name in ("logits", "q", "mean") if name in ports and ports[name].acting)
    return [name for name in found if name not in step.chosen]


def with_deciding_outputs(step: FileStep) -> FileStep:
    if not (further := deciding_outputs(step)):
        return step
    options = replace(step.options, outputs=(*step.chosen, *further))
    return FileStep(step.model, options, expose=step.expose)


def source(step: FileStep, feeds: Inputs, interface: Interface) -> CSource:
    """`feeds` is a batch of one, under the file's names."""
    graph = to_onnx(with_deciding_outputs(step), feeds, portable=False, scans=True)
    if step.options.without_double:
        narrowed = ir.from_proto(graph)
        without_float64(narrowed)
        graph = ir.to_proto(narrowed)
    pointers = {port.name: port.identifier for port in interface.inputs} | {RESET: "&starts"}
    pointers |= {port.name: f"state->{port.identifier}" for port in interface.memory}
    code = compile_graph(
        graph,
        PORTABLE,
        pointers.__getitem__,
        dtype=step.options.dtype,
        work_prefix=f"state->{WORK}",
    )
    state = interface.state(code.step.work)
    parts = [
        f'/* Written by rlzoo. */\n#include "{interface.header_name}"',
        _record(step, interface, state).comment(),
        code.definitions,
        function(interface.reset_signature, ["memset(state, 0, sizeof *state);"]),
        function(interface.step_signature, _step(step, code, interface, pointers)),
    ]
    return CSource(
        "\n\n".join(parts) + "\n",
        state,
        code.constants,
        {name: code.outputs[name] for name in deciding_outputs(step)},
    )


def _record(step: FileStep, interface: Interface, state: np.dtype[Any]) -> FileRecord:
    """What lets the file be a MODEL."""
    model = step.model

    def listed(port: CPort) -> Pointer:
        return Pointer(name=port.name, dtype=port.example.dtype.name, shape=port.example.shape)

    return FileRecord(
        prefix=interface.name,
        obs=describe(model.obs_space),
        act=describe(model.act_space),
        inputs=list(map(listed, interface.inputs)),
        outputs=list(map(listed, interface.outputs)),
        recurrent=interface.resets,
        state_bytes=state.itemsize,
        agents=next(iter(model.layout.agents), None),
        padding=marks_of(model.obs_space),
        target_return=model.target_return,
        library=model.training_env.stacking,
        presses_fire=model.training_env.presses_fire,
        robot=model.training_env.run.robot,
    )


def _step(step: FileStep, code: Code, interface: Interface, pointers: dict[str, str]) -> list[str]:
    unread = (port for port in interface.inputs if port.name not in code.pointers)
    lines = [f"(void){port.identifier};" for port in unread]
    if RESET in code.pointers:
        lines.append(f"const bool starts = !state->{RUNNING};")
    lines += code.step.statements
    # Results are written last, so one array may serve as the previous action and as the action.
    targets = {step.names[port.name]: port.identifier for port in interface.outputs}
    targets |= {step.names[pair.after]: pointers[pair.before] for pair in step.state}
    for name, target in targets.items():
        view = code.outputs[name]
        lines.append(f"memcpy({target}, {view.pointer}, {view.size} * sizeof *{target});")
    return [*lines, f"state->{RUNNING} = true;"]
