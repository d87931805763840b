"""Learning a model's size before allocating it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rlzoo import limits

_ALLOCATORS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


class OverBudget(BaseException):
    """Not an Exception, so that it passes the handlers in a user's factory."""


class Budget(TorchFunctionMode):
    """Stops a build before its new tensors pass `allowed` bytes, or a sane number of tensors."""

    def __init__(self, allowed: float) -> None:
        super().__init__()
        self.left = allowed
        self.tensors = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ALLOCATORS:
            size = kwargs.get("size", args)
            size = size[0] if size and isinstance(size[0], Sequence) else size
            self.left -= 4 * math.prod(map(int, size))
            self.tensors += 1
            limits.within(self.tensors, limits.TENSORS, "the number of tensors in the model")
            if self.left < 0:
                raise OverBudget
        return func(*args, **kwargs)


@contextmanager
def layer_widths(model: nn.Module, batch: int) -> Iterator[list[int]]:
    """Collects how many values each layer gives for one row, in a call on this batch."""
    widths: list[int] = []

    def record(module: nn.Module, inputs: Any, result: Any) -> None:
        if isinstance(result, torch.Tensor) and result.shape[:1] == (batch,):
            widths.append(result.numel() // batch)

    with ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(record))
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
