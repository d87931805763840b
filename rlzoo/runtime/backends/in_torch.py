"""Back ends that run a Step in torch."""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch

from rlzoo.errors import RlzooError, first_line
from rlzoo.runtime.backends import tuning
from rlzoo.runtime.buffers import Arrays, Buffers
from rlzoo.runtime.devices import exact_float32, torch_threads
from rlzoo.runtime.step import NEXT_STATE, Step
from rlzoo.torch_tools.tensors import Inputs, Tensors


class Program(Protocol):
    """A Step, ready to run on some of the buffers."""

    def run(self) -> Arrays:
        """Advance the state in the buffers, and return the other outputs as new arrays."""

    def refresh(self) -> None:
        """Take up the Step's weights, which were changed in place."""


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        return function(*arguments)

    # Dynamo keeps at most 8 graphs for one code object, and then silently stops compiling.
    own = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return torch.compile(own, dynamic=False)


class _InTorch:
    def __init__(
        self, step: Step, buffers: Buffers, names: Sequence[str], threads: int | None, dtype: str
    ) -> None:
        self.step = step
        self.function: Callable[[Inputs], Tensors] = step.forward
        self.threads = threads
        self.device = buffers.device
        self.on_gpu = buffers.device.type == "cuda"
        self.feeds = {name: buffers.tensors[name] for name in names}
        self.state = {NEXT_STATE + name: buffers.state[name] for name in step.state_keys}
        staged = [name for name in names if self.on_gpu and name in buffers.staged]
        self.uploads = [(buffers.tensors[name], buffers.staged[name]) for name in staged]

    def run(self) -> Arrays:
        if self.on_gpu:
            with exact_float32():
                outputs = self.compute()
            # The copy back waits for the stream, so the pinned inputs are free again after it.
            return {name: value.cpu().numpy() for name, value in outputs.items()}
        if self.threads is None:
            outputs = self.compute()
        else:
            with torch_threads(self.threads):
                outputs = self.compute()
        return {name: value.numpy() for name, value in outputs.items()}

    def compute(self) -> Tensors:
        with torch.inference_mode():
            for target, source in self.uploads:
                target.copy_(source, non_blocking=True)
            outputs = self.function(self.feeds)
            for name, target in self.state.items():
                target.copy_(outputs.pop(name))
        return outputs

    def refresh(self) -> None:
        tuning.refresh(self.step)


class Eager(_InTorch):
    def __init__(
        self, step: Step, buffers: Buffers, names: Sequence[str], threads: int | None, dtype: str
    ) -> None:
        batch = len(buffers.tensors[names[0]])
        on_cpu = buffers.device.type == "cpu"
        super().__init__(tuning.for_eager(step, batch, on_cpu), buffers, names, threads, dtype)
        self.reset = buffers.arrays.get("reset")
        self.with_reset = self.feeds
        self.without_reset = {name: x for name, x in self.feeds.items() if name != "reset"}

    def run(self) -> Arrays:
        resets = self.reset is not None and np.count_nonzero(self.reset)
        self.feeds = self.with_reset if resets else self.without_reset
        return super().run()


class Compiled(_InTorch):
    def __init__(
        self, step: Step, buffers: Buffers, names: Sequence[str], threads: int | None, dtype: str
    ) -> None:
        super().__init__(step, buffers, names, threads, dtype)
        self.function = compiled(step.forward)
        try:
            self.run()
        except Exception as error:
            raise RlzooError(
                f"torch.compile failed (it needs a C++ compiler): {first_line(error)}"
            ) from error


class Captured(_InTorch):
    """One CUDA graph for the uploads, the step, the state's update and the downloads."""

    def __init__(
        self, step: Step, buffers: Buffers, names: Sequence[str], threads: int | None, dtype: str
    ) -> None:
        super().__init__(step, buffers, names, threads, dtype)
        try:
            with torch.cuda.device(self.device), exact_float32():
                self._capture()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RlzooError(
                f"the step cannot be captured as a CUDA graph: {first_line(error)}"
            ) from error

    def run(self) -> Arrays:
        with torch.cuda.device(self.device):
            self.graph.replay()
            torch.cuda.current_stream().synchronize()
        return {name: array.copy() for name, array in self.results.items()}

    def _capture(self) -> None:
        # Warm up on a side stream, as PyTorch's notes ask: cuDNN picks its kernels, and the
        # spaces' constants move to the device, neither of which may happen during a capture.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                outputs = self.compute()
        torch.cuda.current_stream().wait_stream(side)
        self.pinned = {
            name: torch.empty(value.shape, dtype=value.dtype, pin_memory=True)
            for name, value in outputs.items()
        }
        self.results = {name: value.numpy() for name, value in self.pinned.items()}
        self.graph = torch.cuda.CUDAGraph()
        with (
            _own_blas_workspace(),
            torch.cuda.graph(self.graph, stream=side, capture_error_mode="thread_local"),
        ):
            for name, value in self.compute().items():
                self.pinned[name].copy_(value, non_blocking=True)


@contextmanager
def _own_blas_workspace() -> Iterator[None]:
    """Make cuBLAS allocate inside the graph's own pool, as torch.compile's CUDA graphs do.

    Its workspace is cached by stream, so another graph's end could free it under this one.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
