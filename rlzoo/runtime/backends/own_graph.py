"""The onnx and native back ends for a model that is an ONNX graph already."""

import math
from typing import TYPE_CHECKING, cast

import numpy as np

from rlzoo.runtime.backends.in_torch import InTorch
from rlzoo.runtime.backends.native import Native
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.c.fingerprint import Fingerprint
from rlzoo.runtime.step import EXPLORATION, GUMBEL, NORMAL, RESET, Step
from rlzoo.spaces.leaves import MASK
from rlzoo.torch_tools.tensors import Arrays

if TYPE_CHECKING:
    from rlzoo.onnx_model.model import OnnxModel


class OwnGraph(InTorch):
    """The usual actions are chosen in NumPy: torch would take longer for that than the graph does.

    Those are one Box of float32, and one Discrete without a mask. The Step computes all others.
    """

    def __init__(self, step: Step, buffers: Buffers, threads: int | None, dtype: str) -> None:
        super().__init__(step, buffers, threads, dtype)
        self._model = model = cast("OnnxModel", step.model)
        arrays, layout = buffers.arrays, model.layout
        self._inputs = {name: arrays[name] for name in step.model_inputs}
        self._state = {pair.entry: arrays[pair.before] for pair in step.state}
        self._leaf = leaf = layout.leaves[0]
        self._bounds = leaf.bounds
        box = leaf.continuous and leaf.dtype == np.float32 and layout.units == "action"
        choice = leaf.categorical and not leaf.shape and not model.mask_leaves
        nested = leaf.path or layout.agents or model.chunk_length
        plain = not (step.record or step.expose or MASK in step.ports or nested)
        self._direct = plain and (box or choice)

    def run(self) -> tuple[Arrays, bool]:
        arrays, sample = self.buffers.arrays, self.step.sample
        # Epsilon-greedy choices are the Step's too.
        explores = sample and EXPLORATION in arrays and np.count_nonzero(arrays[EXPLORATION])
        if not self._direct or explores:
            return super().run()
        outputs, after = self._model.step_arrays(
            self._inputs, self._state, arrays.get(RESET), self.threads
        )
        if (values := outputs.get("mean")) is not None:
            if sample and "log_std" in outputs:
                values = values + np.exp(outputs["log_std"]) * arrays[NORMAL]
            low, high = self._bounds
            action = np.minimum(np.maximum(values.reshape(-1, *self._leaf.shape), low), high)
        else:
            values = outputs["q"] if "q" in outputs else outputs["logits"]
            noisy = values + arrays[GUMBEL] if sample and "logits" in outputs else values
            action = (noisy.argmax(1) + self._bounds[0]).astype(self._leaf.dtype, copy=False)
        if trusted := all(math.isfinite(x.sum()) for x in (values, *after.values())):
            for name, value in after.items():
                self._state[name][...] = value
        return {"action": action}, trusted


class CompiledGraph(Native):
    """The graph's weights are constants of the compiled code."""

    def _split(self, row: Fingerprint, threads: int) -> tuple[int, int]:
        block, threads = super()._split(row, threads)
        # Each further call of the graph in a block would be more code to compile.
        return min(block, cast("OnnxModel", self.step.model).rows_in_a_call or block), threads
