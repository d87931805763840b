"""Learning a model's size before allocating it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from rlzoo.torch_tools.hooks import watching


@contextmanager
def layer_widths(model: nn.Module, batch: int) -> Iterator[list[int]]:
    """Collects how many values each layer gives for one row, in a call on this batch."""
    widths: list[int] = []

    def record(name: str, result: Any) -> None:
        if isinstance(result, torch.Tensor) and result.shape[:1] == (batch,):
            widths.append(result.numel() // batch)

    with watching(model, leave=record):
        yield widths


def weight_bytes(module: nn.Module) -> int:
    """The size of its parameters and buffers, each counted once."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return sum(count_values(tensor) * tensor.element_size() for tensor in tensors)


def count_parameters(module: nn.Module) -> int:
    return sum(map(count_values, module.parameters()))


def count_values(tensor: torch.Tensor) -> int:
    """A lazy layer that was never called has no size yet."""
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel()
