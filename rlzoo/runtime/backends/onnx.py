"""The back end that runs a Step in ONNX Runtime."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import torch

from rlzoo.data.probes import made_up_images
from rlzoo.errors import RlzooError, first_line
from rlzoo.onnx_model.sessions import session
from rlzoo.runtime.backends import tuning
from rlzoo.runtime.backends.program import Program
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.onnx_runtime import has_convs, quantised
from rlzoo.runtime.snapshot import named_weights
from rlzoo.runtime.step import Step
from rlzoo.runtime.tracing import ONNX_MODULES, WEIGHT_PREFIX, to_onnx
from rlzoo.torch_tools.copies import shallow_copy
from rlzoo.torch_tools.tensors import Arrays

_IN_USE, _ADDED = "mem_bytes_requested_in_use", "mem_requested_in_use_delta"
# On a fixed batch it makes each dense layer over tokens a Gemm, which costs a transformer a tenth.
_SLOWER = ("MatMulAddFusion",)
_MADE_UP = "its convs are calibrated on made-up images; pass real ones as data="
_FLOAT_CONVS = "its convs compute in float32; to calibrate them, pass observations as data="


class Onnx(Program):
    """Exported once for a fixed batch, and bound to the buffers, so a call converts nothing."""

    devices = ("cpu",)
    dtypes = ("float32", "float16", "int8")
    extra, modules = "onnx", ONNX_MODULES
    memory_witnesses = ("program",)
    computes_in_dtype = False

    def __init__(self, step: Step, buffers: Buffers, threads: int | None, dtype: str) -> None:
        self.int8, given = dtype == "int8", bool(step.observed)
        if self.int8 and not given:
            step = shallow_copy(step)
            step.observed = made_up_images(step.model)
        step = tuning.for_onnx(step, buffers.batch, self.int8)
        super().__init__(step, buffers, threads, dtype)
        self.inputs = {name: buffers.arrays[name] for name in step.ports}
        feeds = {name: buffers.tensors[name].clone() for name in step.ports}
        with torch.no_grad():
            self.graph = to_onnx(step, feeds, portable=False, scans=not self.int8)
            self.outputs = {name: value.numpy().copy() for name, value in step(feeds).items()}
        if self.int8 and not given and has_convs(self.graph):
            self.remark = _MADE_UP if step.observed else _FLOAT_CONVS
        results = dict(self.outputs)
        # The checks are written side by side, so that one sum covers them.
        checks = {name: results.pop(name) for name in step.checks if name in results}
        joined, start = np.zeros(sum(x.size for x in checks.values()), np.float32), 0
        for name, x in checks.items():
            self.outputs[name] = joined[start : start + x.size].reshape(x.shape)
            start += x.size
        self.checks = joined.data
        self.carried = [(self.inputs[p.before], results.pop(p.after)) for p in step.state]
        self.results = list(results.items())
        self._start()
        try:
            self.run()
        except RuntimeError as error:
            raise RlzooError(f"ONNX Runtime cannot run this model: {first_line(error)}") from error

    def run(self) -> tuple[Arrays, bool]:
        self.session.run_with_iobinding(self.binding)
        if trusted := math.isfinite(sum(self.checks)):
            for state, after in self.carried:
                state[...] = after
        # A comprehension would cost a function call.
        outputs = {}
        for name, array in self.results:
            outputs[name] = array.copy()
        return outputs, trusted

    def refresh(self) -> None:
        """A new session on the same graph, since a session packs its weights for speed."""
        tuning.refresh(self.step)
        weights = {WEIGHT_PREFIX + name: x for name, x in named_weights(self.step).items()}
        for initialiser in self.graph.graph.initializer:
            if initialiser.name in weights:
                initialiser.raw_data = weights[initialiser.name].numpy().tobytes()
        self._start()

    def peak_bytes(self) -> int | None:
        """None for a release of ONNX Runtime whose profile says nothing of memory."""
        import onnx

        with tempfile.TemporaryDirectory() as folder:
            record = Path(folder, "optimised.onnx")
            watched = session(
                self.running.SerializeToString(), self.threads, record, without=_SLOWER
            )
            feeds = {used.name: self.inputs[used.name] for used in watched.get_inputs()}
            watched.run(None, feeds)
            events = json.loads(Path(watched.end_profiling()).read_bytes())
            # As optimised, since a CPU without float16 kernels keeps those weights as float32.
            weights = sum(tensor.ByteSize() for tensor in onnx.load(record).graph.initializer)
        nodes = [event["args"] for event in events if _IN_USE in event.get("args", ())]
        if not nodes:
            return None
        # The allocator holds some of the weights and not others, so they are counted apart.
        before = int(nodes[0][_IN_USE]) - int(nodes[0][_ADDED])
        inputs = sum(array.nbytes for array in feeds.values())
        return weights + inputs + max(int(node[_IN_USE]) for node in nodes) - before

    def _start(self) -> None:
        from onnxruntime import OrtValue

        feeds = self.step.observed_examples(self.buffers.batch) if self.step.observed else None
        self.running = quantised(self.graph, feeds) if self.int8 else self.graph
        self.session = session(self.running.SerializeToString(), self.threads, without=_SLOWER)
        self.binding = self.session.io_binding()
        for used in self.session.get_inputs():
            value = OrtValue.ortvalue_from_numpy(self.inputs[used.name])
            self.binding.bind_ortvalue_input(used.name, value)
        for name, array in self.outputs.items():
            self.binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(array))
