"""The back end that replays a Step as one CUDA graph."""

import threading
import weakref

import torch

from rlzoo.errors import RlzooError, first_line
from rlzoo.runtime.backends.in_torch import InTorch
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.step import Step
from rlzoo.torch_tools.modes import without_validation
from rlzoo.torch_tools.tensors import Arrays

# torch hands out the streams of each priority in turn, from a pool of 32. Other code mostly takes
# those of priority 0.
_PRIORITIES, _POOL = (-1, -2, -3), 32
_TRUSTED = "trusted"
_stream_owners: "weakref.WeakValueDictionary[object, CudaGraph]" = weakref.WeakValueDictionary()
# A process can capture only one graph at a time.
_capturing = threading.Lock()


class CudaGraph(InTorch):
    """The graph holds the uploads, the step, the state's update and the downloads."""

    devices = ("cuda",)

    def __init__(self, step: Step, buffers: Buffers, threads: int | None, dtype: str) -> None:
        super().__init__(step, buffers, threads, dtype)
        try:
            # Validating a distribution reads values on the host, which a capture forbids.
            with _capturing, torch.cuda.device(buffers.device), without_validation():
                self._capture(self._own_stream())
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RlzooError(
                f"the step cannot be captured as a CUDA graph: {first_line(error)}"
            ) from error

    def run(self) -> tuple[Arrays, bool]:
        with torch.cuda.device(self.buffers.device):
            self._graph.replay()
            torch.cuda.current_stream().synchronize()
        outputs = {name: array.copy() for name, array in self._results.items()}
        return outputs, bool(outputs.pop(_TRUSTED))

    def _own_stream(self) -> torch.cuda.Stream:
        """One on which no other living graph of ours was captured.

        cuBLAS has one workspace for each stream, and the end of a graph frees that of its stream,
        even while another graph still points into it.
        """
        for priority in _PRIORITIES:
            for _ in range(_POOL):
                stream = torch.cuda.Stream(priority=priority)
                if _stream_owners.setdefault((stream.device, stream.cuda_stream), self) is self:
                    return stream
        raise RlzooError(
            f"{len(_stream_owners)} CUDA graphs are alive, and torch has no stream for another. "
            "Drop an Actor, or use the eager back end."
        )

    def _capture(self, stream: torch.cuda.Stream) -> None:
        stream.wait_stream(torch.cuda.current_stream())
        # torch.cuda.graph leaves its stream current if the capture fails. This block does not.
        with torch.cuda.stream(stream):
            # cuDNN picks its kernels and the spaces' constants move to the device, neither of
            # which may happen during a capture.
            for _ in range(3):
                results = self._judged()
            stream.synchronize()
            pinned = {n: x.cpu().pin_memory() for n, x in results.items() if n not in self.state}
            self._results = {name: value.numpy() for name, value in pinned.items()}
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._record(pinned)

    def _judged(self) -> dict[str, torch.Tensor]:
        results = self.evaluate()
        trusted = self.checksum(results).isfinite()
        return results | {_TRUSTED: trusted}

    def _record(self, pinned: dict[str, torch.Tensor]) -> None:
        results = self._judged()
        for name, target in self.state.items():
            target.copy_(torch.where(results[_TRUSTED], results[name], target))
        for name, target in pinned.items():
            target.copy_(results[name], non_blocking=True)
