"""A compiled Step in memory, with the arrays that it reads and writes. library.py has its table."""

import ctypes
from functools import partial

import torch
from torch import Tensor

from rlzoo.runtime.c import cache
from rlzoo.toolchain import load_library
from rlzoo.torch_tools.tensors import Inputs, Tensors


class Loaded:
    """`step()` runs a batch and says whether its checks hold. `derive()` takes up new weights."""

    def __init__(self, built: cache.Built, example: Inputs, batch: int, threads: int) -> None:
        """`example` holds the Step's results for one block."""
        library = load_library(built.library, cache.folder())
        self._built, self._example, self._threads = built, example, threads
        self.outputs = {
            name: example[name].new_zeros(batch, *example[name].shape[1:]) for name in built.outputs
        }
        self._derived = [_array(dtype, length) for dtype, length in built.derived]
        self._work = {dtype: _array(dtype, threads * length) for dtype, length in built.work}
        self._weights: list[Tensor] = []
        self._inputs: list[Tensor] = []
        self._table = (ctypes.c_void_p * (2 + built.arrays))()
        # ctypes converts nothing for a `byref`, and lets other threads run during the call.
        self.step = partial(library.rlzoo_step, ctypes.byref(self._table))
        self.derive = partial(library.rlzoo_derive, ctypes.byref(self._table))

    def point_at(self, inputs: list[Tensor], weights: list[Tensor]) -> None:
        """Contiguous tensors, in the order of the Step's ports and of the library's weights."""
        self._inputs, self._weights = inputs, weights
        batch = len(inputs[0])
        threads = self._threads if batch == len(next(iter(self.outputs.values()))) else 1
        self._table[:] = [batch, threads, *(x.data_ptr() for x in self._arrays())]

    def block_results(self) -> Tensors:
        """After a step on a single block: all its outputs, with the checks."""
        rows, work = len(self._inputs[0]), self._work["float32"]
        results = {name: x[:rows] for name, x in self.outputs.items()}
        for name, start in self._built.checks.items():
            like = self._example[name]
            results[name] = work[start : start + like.numel()].view(like.shape)
        return results

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._arrays())

    def _arrays(self) -> list[Tensor]:
        own = [*self.outputs.values(), *self._derived, *self._work.values()]
        return [*self._inputs, *self._weights, *own]


def _array(dtype: str, length: int) -> Tensor:
    # torch aligns each to a cache line.
    return torch.empty(length, dtype=getattr(torch, dtype), device="cpu")
