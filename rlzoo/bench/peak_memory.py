"""The most memory that one call of a workload holds."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from rlzoo import memory
from rlzoo.bench.workloads import Workload
from rlzoo.runtime.backends.program import MemoryWitness
from rlzoo.runtime.backends.table import BACKENDS
from rlzoo.torch_tools.nested import tensors_in
from rlzoo.torch_tools.private import DispatchMode


class _LiveBytes(DispatchMode):
    """The most bytes that the tensors made in a block hold at one time."""

    def __init__(self) -> None:
        super().__init__()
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


def _by_program(workload: Workload, device: torch.device, estimate: int) -> int | None:
    # A program may measure a second copy of itself, and end the process if memory runs out.
    room = 4 * estimate < memory.available()
    return workload.program.peak_bytes() if workload.program and room else None


def _by_allocator(workload: Workload, device: torch.device, estimate: int) -> int | None:
    if device.type == "cpu":
        return None
    before = torch.accelerator.memory_allocated(device)
    torch.accelerator.reset_peak_memory_stats(device)
    workload.call()
    return workload.held_bytes + torch.accelerator.max_memory_allocated(device) - before


def _by_dispatcher(workload: Workload, device: torch.device, estimate: int) -> int | None:
    live = _LiveBytes()
    with live:
        workload.call()
    return workload.held_bytes + live.peak


_WITNESSES: dict[MemoryWitness, Callable[[Workload, torch.device, int], int | None]] = {
    "program": _by_program,
    "allocator": _by_allocator,
    "dispatcher": _by_dispatcher,
}


def peak_bytes(workload: Workload, device: torch.device, estimate: int) -> int | None:
    """Weights, inputs and the most that one call adds. None where that cannot be seen."""
    for witness in BACKENDS[workload.backend].memory_witnesses:
        if (peak := _WITNESSES[witness](workload, device, estimate)) is not None:
            return peak
    return None
