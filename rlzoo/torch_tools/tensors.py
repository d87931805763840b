"""Small tensor helpers that the parts share."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Array = np.ndarray[Any, Any]
Arrays = dict[str, Array]
Tensors = dict[str, Tensor]
Inputs = Mapping[str, Tensor]

# Finite, so that log-probabilities, entropies and their gradients stay finite too.
ILLEGAL = -1e9


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def join(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate on the last axis; a single part costs no copy."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)


def split(x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    return (x,) if len(widths) == 1 else x.split(list(widths), -1)


def flatten_last(x: Tensor, axes: int) -> Tensor:
    """Merge the last `axes` axes into one; with none, add one."""
    if axes == 1:
        return x
    return x.flatten(-axes) if axes else x.unsqueeze(-1)


def unflatten_last(x: Tensor, shape: Sequence[int]) -> Tensor:
    if len(shape) == 1:
        return x
    return x.unflatten(-1, tuple(shape)) if shape else x.squeeze(-1)


def cleared(x: Tensor, reset: Tensor | None) -> Tensor:
    """`x` with zeros where `reset` is true, even over NaN. `reset` covers its leading axes."""
    if reset is None:
        return x
    return x.masked_fill(reset[(..., *(None,) * (x.dim() - reset.dim()))], 0)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without the microsecond that it takes to do nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def cloned(tensors: Inputs) -> Tensors:
    """For a call of code that may change its inputs in place."""
    return {name: x.clone() for name, x in tensors.items()}


def at_least_float32(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def float_reference(module: nn.Module) -> Tensor:
    """A tensor with the module's device and floating dtype."""
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if tensor.is_floating_point():
            return tensor
    return torch.empty(0)


def non_finite(tensors: Inputs) -> dict[str, int]:
    """For each tensor that holds NaN or an infinity: how many of its values do."""
    # The state dict of a quantised layer also holds a dtype.
    real = {n: x for n, x in tensors.items() if isinstance(x, Tensor) and not x.is_meta}
    readable = {n: x for n, x in real.items() if x.is_floating_point()}
    # A finite sum clears a tensor in a tenth of the time. torch cannot sum floats of one byte.
    doubtful = {n: x for n, x in readable.items() if x.itemsize == 1 or not x.sum().isfinite()}
    counts = {name: x.numel() - int(x.isfinite().sum()) for name, x in doubtful.items()}
    return {name: count for name, count in counts.items() if count}


class Constant:
    """A value from a space. Unlike a buffer, it keeps its precision when the model is cast."""

    def __init__(self, value: Any, dtype: Any = np.float32) -> None:
        self._copies = {"cpu": torch.from_numpy(np.array(value, dtype))}

    def on(self, like: Tensor) -> Tensor:
        """The value on the device of `like`, copied there once."""
        if like.is_cpu:
            return self._copies["cpu"]
        device = str(like.device)
        if device in self._copies:
            return self._copies[device]
        if torch.compiler.is_compiling():
            return self._copies["cpu"].to(like.device)
        with torch.inference_mode(False):
            return self._copies.setdefault(device, self._copies["cpu"].to(like.device))


class Typed(nn.Module):
    """A module that knows the model's floating dtype and device without having parameters."""

    like: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("like", torch.zeros(1), persistent=False)
