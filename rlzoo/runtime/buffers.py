"""The fixed arrays through which an Actor feeds its back end."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlzoo.runtime.step import GUMBEL, STATE
from rlzoo.torch_tools.tensors import Inputs

Array = np.ndarray[Any, Any]
Arrays = dict[str, Array]

_BLOCK_VALUES = 16_384


class Buffers:
    """Each input as a NumPy array to write to and a tensor to compute on.

    On the CPU both are the same memory. On CUDA the arrays are pinned, and the state has no
    array: it stays on the device.
    """

    def __init__(self, feeds: Inputs, device: torch.device) -> None:
        self.device = device
        self.tensors = {name: value.to(device, copy=True) for name, value in feeds.items()}
        self.staged: dict[str, Tensor] = self.tensors
        if device.type == "cuda":
            self.staged = {
                name: value.cpu().pin_memory()
                for name, value in self.tensors.items()
                if not name.startswith(STATE)
            }
        self.arrays = {name: value.numpy() for name, value in self.staged.items()}
        self.state = {
            name.removeprefix(STATE): value
            for name, value in self.tensors.items()
            if name.startswith(STATE)
        }


def noise_stream(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Iterator[Array]:
    """Endless Gumbel or unit normal arrays, drawn in blocks since each draw has a fixed cost."""
    block = (max(1, _BLOCK_VALUES // int(np.prod(shape))), *shape)
    while True:
        if name == GUMBEL:
            # A draw of exactly 0 would give infinite noise, which beats any mask.
            yield from -np.log(np.maximum(rng.standard_exponential(block, np.float32), 1e-20))
        else:
            yield from rng.standard_normal(block, np.float32)
