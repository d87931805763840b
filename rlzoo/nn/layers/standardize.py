"""Running statistics of an input."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.inputs import InputOptions

_MAGNIFIED = 2.0**32


class Moments(nn.Module):
    """A layer with running statistics, which no call of it changes."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape, dtype=dtype))
        self.register_buffer("var", torch.ones(shape, dtype=dtype))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Statistics follow the model's device, but a variance would not fit its half precision."""

        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            lowered = result.dtype.itemsize < 4 and any(tensor is x for x in self.buffers())
            return tensor.to(result.device) if lowered else result

        return super()._apply(moved, recurse)  # type: ignore[no-any-return, no-untyped-call]


class Standardize(Moments):
    """(x - mean) / std by running statistics, which only `update` changes."""

    def __init__(self, shape: tuple[int, ...], options: InputOptions) -> None:
        super().__init__(shape, torch.float64 if options.normalize_double else None)
        self.clip = options.normalize_clip
        self.eps = options.normalize_eps
        self.eps_on_std = options.normalize_eps_on == "std"

    def forward(self, x: Tensor) -> Tensor:
        # The floor is for an epsilon that is too small for the dtype.
        floor = max(self.eps, torch.finfo(x.dtype).tiny)
        if self.eps_on_std:
            x = (x - self.mean) / self._plus_eps(self.var.sqrt()).clamp(min=floor)
        else:
            x = (x - self.mean) * self._plus_eps(self.var).clamp(min=floor).rsqrt()
        return x if self.clip is None else x.clamp(-self.clip, self.clip)

    def _plus_eps(self, spread: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            return spread + self.eps
        # The ONNX exporter drops the addition of 1e-8 or less. A power of two changes no digit.
        return (spread * _MAGNIFIED + self.eps * _MAGNIFIED) / _MAGNIFIED

    @torch.no_grad()
    def update(self, x: Tensor) -> None:
        """Merge the moments of these rows with those so far (Chan et al., 1979)."""
        rows = x.reshape(-1, *self.mean.shape)
        share = len(rows) / (self.count + len(rows))
        shift = rows.mean(0) - self.mean
        self.var.lerp_(rows.var(0, correction=0), share).add_(shift * shift * share * (1 - share))
        self.mean.add_(shift * share)
        self.count.add_(len(rows))
