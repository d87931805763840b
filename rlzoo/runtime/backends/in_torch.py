"""What the back ends that run a Step in torch share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rlzoo.runtime.backends.program import Program
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.devices import torch_threads
from rlzoo.runtime.step import Step
from rlzoo.torch_tools.tensors import Arrays, Inputs, Tensors


class InTorch(Program):
    """The Step as it is written, on any device."""

    reads_live = True

    def __init__(self, step: Step, buffers: Buffers, threads: int | None, dtype: str) -> None:
        super().__init__(step, buffers, threads, dtype)
        self.function: Callable[[Inputs], Tensors] = step.forward
        self.feeds = {name: buffers.tensors[name] for name in step.ports}
        self.state = {pair.after: buffers.tensors[pair.before] for pair in step.state}
        self._uploads = [(self.feeds[n], x) for n, x in buffers.staged.items() if n in self.feeds]
        self._state_memory = {x.untyped_storage().data_ptr() for x in self.state.values()}

    def run(self) -> tuple[Arrays, bool]:
        if self.threads is None:
            results = self.evaluate()
        else:
            with torch_threads(self.threads):
                results = self.evaluate()
        if self._uploads:
            # This waits for the device, so the staged inputs are free again after it.
            total = self.checksum(results).item()
        else:
            total = sum(sum(x.numpy().ravel().tolist()) for x in self._checks(results))
        if math.isfinite(total):
            return self.commit(results), True
        return self._arrays(results), False

    def evaluate(self) -> Tensors:
        """All the Step's results, with the state in the buffers left as it is."""
        with torch.inference_mode():
            for target, source in self._uploads:
                target.copy_(source, non_blocking=True)
            results = self.function(self.feeds)
            for name in self.state:
                # An entry that is handed on from the old state must survive that being replaced.
                if results[name].untyped_storage().data_ptr() in self._state_memory:
                    results[name] = results[name].clone()
        return results

    def commit(self, results: Tensors) -> Arrays:
        """Advance the state to that of `results`, and give the others."""
        for name, target in self.state.items():
            target.copy_(results[name])
        return self._arrays(results)

    def refresh(self) -> None:
        """It reads the model's own tensors."""

    def checksum(self, results: Tensors) -> Tensor:
        """Take the checks out of `results`, and add them up on the device."""
        sums = [check.sum() for check in self._checks(results)]
        return sum(sums[1:], sums[0])

    def _checks(self, results: Tensors) -> list[Tensor]:
        return [results.pop(name) for name in self.step.checks if name in results]

    def _arrays(self, results: Tensors) -> Arrays:
        return {
            name: (value.cpu() if self._uploads else value).numpy()
            for name, value in results.items()
            if name not in self.state
        }
