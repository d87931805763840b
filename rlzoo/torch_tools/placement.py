"""Moving tensors and modules to a device that may lack one of their dtypes."""

import itertools
from typing import TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)

_WITHOUT_FLOAT64 = ("mps",)


def has_float64(device: torch.device) -> bool:
    return device.type not in _WITHOUT_FLOAT64


def tensor_on(tensor: Tensor, device: torch.device) -> Tensor:
    """float64 becomes float32 where the device has none."""
    narrow = tensor.dtype == torch.float64 and not has_float64(device)
    return (tensor.float() if narrow else tensor).to(device)


def module_on(module: M, device: torch.device) -> M:
    """The module itself, moved. float64 becomes float32 where the device has none."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    narrow = not has_float64(device) and any(x.dtype == torch.float64 for x in tensors)
    return (module.float() if narrow else module).to(device)
