"""Measurements beside the time of a call: peak memory, and the device's matmul rate."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rlzoo import memory
from rlzoo.bench.workloads import Workload
from rlzoo.runtime.backends.onnx import Onnx
from rlzoo.torch_tools.nested import tensors_in


class _LiveBytes(TorchDispatchMode):
    """The most bytes that the tensors made in a block hold at one time."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sizes: dict[int, int] = {}
        self.now = 0
        self.peak: int = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode a composite such as lstm_cell arrives whole, hiding its temporaries.
        with self:
            result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
        given = {id(storage) for storage in _storages([args, kwargs])}
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def _release(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


def _storages(value: Any) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tensors_in(value).values() if x.layout == torch.strided]


def peak_bytes(workload: Workload, device: torch.device, estimate: int) -> int | None:
    """Weights, inputs and the most that one call adds. None where that cannot be seen."""
    if isinstance(workload.program, Onnx):
        # That takes a second session, and ONNX Runtime may end the process when memory runs out.
        return workload.program.peak_bytes() if 4 * estimate < memory.available() else None
    if device.type == "cuda" and workload.backend != "cudagraph":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        workload.call()
        return workload.held_bytes + torch.cuda.max_memory_allocated(device) - before
    if workload.backend != "eager":
        return None
    live = _LiveBytes()
    with live:
        workload.call()
    return workload.held_bytes + live.peak
