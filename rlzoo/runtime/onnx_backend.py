"""The back end that runs a Step in ONNX Runtime."""

import itertools
from collections.abc import Sequence

import torch

from rlzoo.errors import RlzooError, first_line
from rlzoo.runtime import tuning
from rlzoo.runtime.buffers import Arrays, Buffers
from rlzoo.runtime.devices import torch_threads
from rlzoo.runtime.step import NEXT_STATE, STATE, Step
from rlzoo.runtime.tracing import WEIGHT_PREFIX, quantised, session, to_onnx


class Onnx:
    """Exported once for a fixed batch, and bound to the buffers, so a call converts nothing."""

    def __init__(
        self, step: Step, buffers: Buffers, names: Sequence[str], threads: int | None, dtype: str
    ) -> None:
        self.threads = threads
        self.int8 = dtype == "int8"
        self.step = step = tuning.for_onnx(step, len(buffers.arrays[names[0]]), self.int8)
        self.inputs = {name: buffers.arrays[name] for name in names}
        feeds = {name: buffers.tensors[name].clone() for name in names}
        with torch_threads(threads), torch.no_grad():
            self.graph = to_onnx(step, feeds, portable=False)
            self.outputs = {name: value.numpy().copy() for name, value in step(feeds).items()}
        self.carried = [
            (self.inputs[STATE + name], self.outputs[NEXT_STATE + name]) for name in step.state_keys
        ]
        self.results = [(n, a) for n, a in self.outputs.items() if not n.startswith(NEXT_STATE)]
        self._start()
        try:
            self.run()
        except RuntimeError as error:
            raise RlzooError(f"ONNX Runtime cannot run this model: {first_line(error)}") from error

    def run(self) -> Arrays:
        self.session.run_with_iobinding(self.binding)
        for state, after in self.carried:
            state[...] = after
        return {name: array.copy() for name, array in self.results}

    def refresh(self) -> None:
        """A new session on the same graph, since a session packs its weights for speed."""
        tuning.refresh(self.step)
        tensors = itertools.chain(
            self.step.named_parameters(remove_duplicate=False),
            self.step.named_buffers(remove_duplicate=False),
        )
        weights = {WEIGHT_PREFIX + name: tensor for name, tensor in tensors}
        for initialiser in self.graph.graph.initializer:
            if initialiser.name in weights:
                initialiser.raw_data = weights[initialiser.name].numpy().tobytes()
        self._start()

    def _start(self) -> None:
        from onnxruntime import OrtValue

        graph = quantised(self.graph) if self.int8 else self.graph
        self.session = session(graph.SerializeToString(), self.threads)
        self.binding = self.session.io_binding()
        for used in self.session.get_inputs():
            value = OrtValue.ortvalue_from_numpy(self.inputs[used.name])
            self.binding.bind_ortvalue_input(used.name, value)
        for name, array in self.outputs.items():
            self.binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(array))
