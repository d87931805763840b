"""Stopping a build before it allocates too much."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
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
