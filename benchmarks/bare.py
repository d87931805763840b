"""Bare ONNX Runtime and OpenVINO on the exported policy, on one thread, as one would deploy it.

They take the mode and check nothing, so they do less than the Actor that they are compared with.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

import rlzoo
from rlzoo.runtime.step import Step
from rlzoo.runtime.tracing import to_onnx

DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


def exported(model):
    with tempfile.TemporaryDirectory() as folder:
        return Path(rlzoo.export(model, Path(folder, "policy.onnx")).path).read_bytes()


def exported_with_sampling(model):
    """The step that an Actor samples with, which takes its noise as inputs."""
    step = Step(model.for_inference().eval(), sample=True)
    return to_onnx(step, step.example(2), portable=True, free_batch=True).SerializeToString()


class Peers:
    """Each method gives a function for one step, which hands the hidden state on to the next."""

    def __init__(self, model, *, sample=False):
        self.model, self.file = model, (exported_with_sampling if sample else exported)(model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.file, options, ["CPUExecutionProvider"])
        self.sample = sample

    def onnx_runtime(self, batch):
        feeds, run = self._feeds(batch), self.session.run
        state = [name for name in feeds if name.startswith("state.")]
        wanted = [f"next_{name}" for name in state]
        wanted += [port.name for port in self.session.get_outputs() if port.name not in wanted]

        def step():
            feeds.update(zip(state, run(wanted, feeds), strict=False))

        return self._with_noise(step if state else lambda: run(wanted, feeds), feeds)

    def openvino(self, batch, precision="f32"):
        """With fixed shapes, and on arrays that it shares. None if it cannot run the file."""
        feeds, core = self._feeds(batch), openvino.Core()
        settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision}
        try:
            graph = core.read_model(self.file)
            graph.reshape({name: list(x.shape) for name, x in feeds.items()})
            request = core.compile_model(graph, "CPU", settings).create_infer_request()
            request.infer(feeds)
        except RuntimeError:
            return None
        state = [name for name in feeds if name.startswith("state.")]

        def step():
            results = request.infer(feeds, share_inputs=True, share_outputs=True)
            for name in state:
                feeds[name][...] = results[f"next_{name}"]

        return self._with_noise(step, feeds)

    def _feeds(self, batch):
        given = {n: x[:, 0].numpy() for n, x in self.model.example_inputs(batch, 1).items()}
        feeds = {}
        for port in self.session.get_inputs():
            dtype = DTYPES.get(port.type, port.type.removeprefix("tensor(").rstrip(")"))
            blank = np.full((batch, *port.shape[1:]), port.name == "action_mask", dtype)
            feeds[port.name] = given.get(port.name, blank)
        return feeds

    def _with_noise(self, step, feeds):
        noise, rng = (
            [x for n, x in feeds.items() if n.startswith("noise.")],
            np.random.default_rng(),
        )

        def sampled():
            for array in noise:
                rng.standard_normal(dtype=np.float32, out=array)
            step()

        return sampled if self.sample else step
