"""The policy as an .onnx file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from rlzoo.contract.model import Model
from rlzoo.contract.ports import TARGET_RETURN
from rlzoo.errors import RlzooError, first_line, require_extra
from rlzoo.onnx_model.sessions import session
from rlzoo.runtime import tracing
from rlzoo.runtime.drift import Drift, drift_batch, model_drift
from rlzoo.runtime.export.file_step import FileStep
from rlzoo.runtime.export.format import NOTHING_WRITTEN, Format, Written
from rlzoo.runtime.export.options import LEAST_OPSET, ExportOptions
from rlzoo.runtime.export.policy import Runner, exported_step, file_drift, narrowed, verified
from rlzoo.runtime.onnx_exporter import USUAL_OPSET
from rlzoo.runtime.onnx_runtime import has_convs, quantised
from rlzoo.runtime.step import POLICY
from rlzoo.spaces.describe import describe
from rlzoo.spaces.padding import marks_of
from rlzoo.spaces.training_env import FIRE_KEY, ROBOT_KEY, STACKING_KEY
from rlzoo.torch_tools.tensors import Inputs, Tensors

if TYPE_CHECKING:
    import onnx

_FLOAT_CONVS = "its convs have int8 weights but compute in float32; --env or --data calibrates them"


def _write(model: Model, path: Path, options: ExportOptions) -> Written:
    require_extra("onnx", "ONNX", *tracing.ONNX_MODULES)
    opset, step = _opset(options), exported_step(model, options, narrow=True)
    int8 = options.dtype == "int8"
    # To measure the drift of the very graph that is written, it gives the policy until then.
    traced = FileStep(step.model, options, expose=True) if int8 else step
    graph = _exported(traced, opset)
    drift, notes = None, []
    if int8:
        if has_convs(graph) and not options.observed:
            notes.append(_FLOAT_CONVS)
        graph, drift = _in_int8(graph, traced, model)
    graph = _finished(graph, model, opset)
    path.write_bytes(graph.SerializeToString())
    written = verified(
        _runner(str(path)),
        step,
        lambda: drift or model_drift(model, step.model, options.observed),
        narrow=True,
    )
    return replace(
        written, details={"opset": opset, "ir_version": graph.ir_version, "notes": notes}
    )


def _opset(options: ExportOptions) -> int:
    import onnx

    opset = int(options.opset or USUAL_OPSET)
    if opset > USUAL_OPSET:
        later = range(onnx.defs.onnx_opset_version(), USUAL_OPSET, -1)
        if opset > (newest := next(filter(_runs, later), USUAL_OPSET)):
            raise RlzooError(
                f"--opset must be from {LEAST_OPSET} to {newest}, not {opset}: the installed ONNX "
                "Runtime could not check a later one."
            )
    return opset


def _runs(opset: int) -> bool:
    from onnx import parser

    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    graph = parser.parse_model(header + " same (float[1] x) => (float[1] y) { y = Abs(x) }")
    try:
        session(graph.SerializeToString())
    except RlzooError:
        return False
    return True


def _exported(step: FileStep, opset: int) -> "onnx.ModelProto":
    import onnx_ir as ir

    from rlzoo.runtime.export.portable import dtypes, opsets

    batch = step.options.batch
    graph = tracing.to_onnx(
        step,
        step.outward(step.varied_example(batch or 3)),
        portable=True,
        free_batch=batch is None,
        opset=max(opset, opsets.TORCH_OPSET),
        # The quantiser would pass over the weights inside a Scan.
        scans=step.options.dtype != "int8",
    )
    portable = ir.serde.deserialize_model(graph)
    dtypes.without_float64(portable)
    dtypes.cast_bytes_first(portable)
    opsets.tidy(portable)
    return ir.serde.serialize_model(portable)


def _in_int8(
    graph: "onnx.ModelProto", step: FileStep, model: Model
) -> tuple["onnx.ModelProto", Drift]:
    batch, exposed = step.options.batch or drift_batch(model, step.observed), step.names[POLICY]
    feeds = (narrowed(step.outward(rows)) for rows in step.observed_examples(batch))
    graph = quantised(graph, feeds if step.observed else None)
    drift = file_drift(model, step, _runner(graph.SerializeToString()))
    outputs = graph.graph.output
    del outputs[[port.name for port in outputs].index(exposed)]
    return graph, drift


def _finished(graph: "onnx.ModelProto", model: Model, opset: int) -> "onnx.ModelProto":
    import onnx
    import onnx_ir as ir

    from rlzoo.runtime.export.portable import opsets

    portable = ir.serde.deserialize_model(graph)
    try:
        if opset <= opsets.TORCH_OPSET:
            opsets.lower_opset(portable, opset)
        # The exporter keeps its own opset, with only a warning, if it cannot convert to another.
        if (reached := portable.opset_imports[""]) != opset:
            raise RlzooError(f"torch's exporter gave opset {reached}. Choose an earlier one.")
        opsets.tidy(portable)
        opsets.oldest_ir_version(portable)
        graph = ir.serde.serialize_model(portable)
        onnx.checker.check_model(graph)
    except (RlzooError, onnx.checker.ValidationError) as error:
        raise RlzooError(
            f"{model.name} cannot be written in opset {opset}: {first_line(error)} "
            + NOTHING_WRITTEN
        ) from error
    for key, space in (("obs", model.obs_space), ("act", model.act_space)):
        graph.metadata_props.add(key=f"rlzoo.{key}", value=describe(space))
    for count in model.layout.agents:
        graph.metadata_props.add(key="rlzoo.agents", value=str(count))
    if (marks := marks_of(model.obs_space)) != "{}":
        graph.metadata_props.add(key="rlzoo.padding", value=marks)
    graph.metadata_props.add(key=STACKING_KEY, value=model.training_env.stacking)
    if model.training_env.presses_fire:
        graph.metadata_props.add(key=FIRE_KEY, value="true")
    if tasks := model.training_env.run.robot:
        graph.metadata_props.add(key=ROBOT_KEY, value=json.dumps(list(map(vars, tasks))))
    if TARGET_RETURN in model.input_ports:
        graph.metadata_props.add(key="rlzoo.target_return", value=repr(model.target_return))
    return graph


def _runner(graph: bytes | str) -> Runner:
    loaded = session(graph)
    names = [output.name for output in loaded.get_outputs()]

    def run(feeds: Inputs) -> Tensors:
        feeds = narrowed(feeds)
        arrays = {used.name: feeds[used.name].numpy() for used in loaded.get_inputs()}
        return dict(zip(names, map(torch.from_numpy, loaded.run(None, arrays)), strict=True))

    return run


ONNX = Format(("float32", "float16", "int8"), _write, ("opset", "outputs", "rename", "batch"))
