"""The back end that runs a Step in torch, one operator at a time."""

import numpy as np

from rlzoo.runtime.backends import tuning
from rlzoo.runtime.backends.in_torch import InTorch
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.step import RESET, Step
from rlzoo.torch_tools.tensors import Arrays


class Eager(InTorch):
    only_acts = False
    memory_witnesses = ("allocator", "dispatcher")

    def __init__(self, step: Step, buffers: Buffers, threads: int | None, dtype: str) -> None:
        tuned = tuning.for_eager(step, buffers.batch, buffers.device.type == "cpu")
        super().__init__(tuned, buffers, threads, dtype)
        self._reset = buffers.arrays.get(RESET)
        self._with_reset = self.feeds
        self._without_reset = {name: x for name, x in self.feeds.items() if name != RESET}

    def run(self) -> tuple[Arrays, bool]:
        # Most steps start no episode, and can skip the clearing of the state.
        resets = self._reset is not None and np.count_nonzero(self._reset)
        self.feeds = self._with_reset if resets else self._without_reset
        return super().run()

    def refresh(self) -> None:
        tuning.refresh(self.step)
