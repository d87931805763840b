"""The policy as an .onnx file."""

from pathlib import Path

import torch

from rlzoo.contract.model import Model
from rlzoo.onnx_model.sessions import session
from rlzoo.runtime import tracing
from rlzoo.runtime.drift import BATCH, Drift, measure_drift, model_drift
from rlzoo.runtime.export.format import Format, Written
from rlzoo.runtime.export.policy import Runner, example, exported_step, verified
from rlzoo.runtime.onnx_runtime import quantised
from rlzoo.runtime.step import POLICY, Step
from rlzoo.spaces.describe import describe
from rlzoo.spaces.padding import marks_of
from rlzoo.torch_tools.tensors import Inputs, Tensors


def _write(model: Model, path: Path, dtype: str, mask: bool) -> Written:
    step = exported_step(model, dtype, mask)
    graph = tracing.to_onnx(step, example(step), portable=True)
    graph = quantised(graph) if dtype == "int8" else graph
    for key, space in (("obs", model.obs_space), ("act", model.act_space)):
        graph.metadata_props.add(key=f"rlzoo.{key}", value=describe(space))
    if (marks := marks_of(model.obs_space)) != "{}":
        graph.metadata_props.add(key="rlzoo.padding", value=marks)
    path.write_bytes(graph.SerializeToString())
    drift = _int8_drift if dtype == "int8" else model_drift
    return verified(_runner(str(path)), step, dtype, lambda: drift(model, step.model))


def _runner(graph: bytes | str) -> Runner:
    loaded = session(graph)
    names = [output.name for output in loaded.get_outputs()]

    def run(feeds: Inputs) -> Tensors:
        arrays = {used.name: feeds[used.name].numpy() for used in loaded.get_inputs()}
        return dict(zip(names, map(torch.from_numpy, loaded.run(None, arrays)), strict=True))

    return run


def _int8_drift(model: Model, lean: Model) -> Drift:
    step = Step(lean, expose=True)
    graph = tracing.to_onnx(step, step.example(BATCH), portable=False)
    run = _runner(quantised(graph).SerializeToString())
    return measure_drift(model, BATCH, lambda feeds: run(feeds)[POLICY])


ONNX = Format(("float32", "float16", "int8"), _write)
