"""Whether two computations give the same numbers, but for rounding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rlzoo.torch_tools.tensors import ILLEGAL, Inputs


def differences(got: Tensor, wanted: Tensor) -> Tensor:
    """|got - wanted| in float64 on the CPU. NaN equals NaN, and is infinitely far from a number."""
    got, wanted = (x.detach().cpu().double() for x in (got, wanted))
    equal = (got == wanted) | (got.isnan() & wanted.isnan())
    return (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(equal, 0)


def magnitudes(values: Tensor) -> Tensor:
    """|values|, with 0 for masked scores and for what is not finite, which would dwarf the rest."""
    values = values.detach().cpu().double()
    return values.masked_fill(~values.isfinite() | (values <= ILLEGAL / 2), 0).abs()


@dataclass(frozen=True)
class Tolerance:
    """Allows a difference of `relative` times the size of the wanted values.

    That size is the tensor's largest magnitude, and at least `least_size`. With `per_entry` it is
    each entry's own magnitude plus `least_size`, as in `torch.allclose`.
    """

    relative: float
    least_size: float = 1.0
    per_entry: bool = False

    def allowed(self, wanted: Tensor) -> Tensor:
        return self.relative * self._size(wanted)

    def error(self, got: Tensor, wanted: Tensor) -> float:
        """The largest difference as a share of the size; infinite if the shapes differ."""
        if got.shape != wanted.shape:
            return math.inf
        return float((differences(got, wanted) / self._size(wanted)).max()) if got.numel() else 0.0

    def allows(self, got: Tensor, wanted: Tensor) -> bool:
        return self.error(got, wanted) <= self.relative

    def worst(self, got: Inputs, wanted: Inputs) -> str | None:
        """The name of the wanted tensor that is missing or differs most; None if all agree."""
        errors = {n: self.error(got[n], x) if n in got else math.inf for n, x in wanted.items()}
        beyond = (name for name, error in errors.items() if error > self.relative)
        return max(beyond, key=errors.__getitem__, default=None)

    def _size(self, wanted: Tensor) -> Tensor:
        sizes = magnitudes(wanted)
        if self.per_entry:
            return sizes + self.least_size
        return torch.cat([sizes.flatten(), sizes.new_tensor([self.least_size])]).max()
