"""Returns as distributions over bins or quantiles, and the targets that train them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rlzoo.errors import RlzooError, choose
from rlzoo.torch_tools.tensors import Constant, at_least_float32

_SLOPE = 0.001

#: Returns, rewards and discounts, which a replay buffer may well hold as arrays.
ArrayLike = Tensor | np.ndarray[Any, Any] | float


def _odd(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """sign(x) * function(|x|), but with the right slope at 0, where a critic may well start."""

    def mirrored(x: Tensor) -> Tensor:
        sign = torch.where(x < 0, -1.0, 1.0).to(x.dtype)
        return sign * function(sign * x)

    return mirrored


def _unsqrt(y: Tensor) -> Tensor:
    # The quadratic's root in the form that loses no digits to a subtraction.
    c = y + 1 + _SLOPE
    return (2 * c / ((1 + 4 * _SLOPE * c).sqrt() + 1)).square() - 1


symlog, symexp = _odd(torch.log1p), _odd(lambda y: y.exp() - 1)

#: From a return to the scale on which the bins are even, and back. sqrt is MuZero's.
SCALES: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "linear": (lambda x: x, lambda y: y),
    "symlog": (symlog, symexp),
    "sqrt": (_odd(lambda x: (x + 1).sqrt() - 1 + _SLOPE * x), _odd(_unsqrt)),
}


class Bins:
    """`count` evenly spaced points from `low` to `high`, which are given on the `scale`.

    Targets are two-hot or, with `sigma` (in bin widths), HL-Gauss (Farebrother et al., 2024).
    Returns beyond the ends count as the ends.

    >>> Bins(3, 0, 10).targets(2.5)
    tensor([0.5000, 0.5000, 0.0000])
    """

    def __init__(
        self, count: int, low: float, high: float, scale: str = "linear", sigma: float | None = None
    ) -> None:
        if count < 2 or not -math.inf < low < high < math.inf:
            raise RlzooError(
                f"bins need at least 2 points over a range, not {count} from {low:g} to {high:g}."
            )
        if sigma is not None and not sigma > 0:
            raise RlzooError(f"sigma must be above 0, not {sigma:g}. Two-hot targets need none.")
        self.count, self.low, self.high, self.sigma = count, low, high, sigma
        self.scale = choose("scale", scale, SCALES)
        self._points = Constant(np.linspace(low, high, count))

    def support(self, like: Tensor | None = None) -> Tensor:
        """[count]: the return that each bin stands for, on the device of `like`."""
        points = self._points.on(torch.empty(0, device="cpu") if like is None else like)
        return SCALES[self.scale][1](points.clone())

    def mean(self, probs: Tensor) -> Tensor:
        """[..., count] -> [...]. The mean is taken on the scale, then mapped back."""
        _require_count(probs, self.count, "probs", "bins")
        return SCALES[self.scale][1]((probs * self._points.on(probs)).sum(-1))

    def targets(self, returns: ArrayLike) -> Tensor:
        """[...] -> [..., count] probabilities, without gradients."""
        place = self._place(returns).unsqueeze(-1)
        index = torch.arange(self.count + 1, device=place.device)
        if self.sigma is None:
            return (1 - (place - index[:-1]).abs()).clamp(min=0)
        below = ((index - 0.5 - place) / (math.sqrt(2) * self.sigma)).erf()
        return below.diff() / (below[..., -1:] - below[..., :1])

    def project(self, probs: Tensor, reward: ArrayLike, discount: ArrayLike) -> Tensor:
        """The distribution of reward + discount * return (Bellemare et al., 2017).

        `probs` is [..., count]; the others have its leading axes, or the first few of them.
        """
        _require_count(probs, self.count, "probs", "bins")
        probs = at_least_float32(probs.detach())
        moved = _backed_up(self.support(probs).expand_as(probs), reward, discount)
        place = self._place(moved)
        lower = place.floor().nan_to_num().clamp(max=self.count - 2)
        upper_share = (probs * (place - lower)).to(probs.dtype)
        result = torch.zeros_like(probs).scatter_add(-1, lower.long(), probs - upper_share)
        return result.scatter_add(-1, lower.long() + 1, upper_share)

    def loss(self, logits: Tensor, returns: ArrayLike) -> Tensor:
        """[..., count] -> [...]: the cross-entropy against `targets(returns)`."""
        _require_count(logits, self.count, "logits", "bins")
        targets = self.targets(_leading(returns, logits, "returns"))
        return -(targets * at_least_float32(logits).log_softmax(-1)).sum(-1)

    def _place(self, returns: ArrayLike) -> Tensor:
        """Where on 0..count - 1 each return lies."""
        returns = torch.as_tensor(returns).detach()
        scaled = SCALES[self.scale][0](returns.to(torch.promote_types(returns.dtype, torch.float)))
        return ((scaled - self.low) / (self.high - self.low)).clamp(0, 1) * (self.count - 1)


class Quantiles:
    """`count` quantiles at the midpoints of equal shares (Dabney et al., 2018).

    >>> Quantiles(2).fractions()
    tensor([0.2500, 0.7500])
    """

    def __init__(self, count: int) -> None:
        if count < 1:
            raise RlzooError(f"there must be at least 1 quantile, not {count}.")
        self.count = count

    def fractions(self, like: Tensor | None = None) -> Tensor:
        """[count], on the device of `like`."""
        return (
            torch.arange(self.count, device=None if like is None else like.device) + 0.5
        ) / self.count

    def targets(
        self, quantiles: Tensor, reward: ArrayLike, discount: ArrayLike, drop: int = 0
    ) -> Tensor:
        """[..., samples] of reward + discount * return, where `reward` is [...].

        The next step's `quantiles` are pooled over any further axes, such as critics, and the
        `drop` highest are left out, as in TQC (Kuznetsov et al., 2020).
        """
        reward = torch.as_tensor(reward)
        # One number does not show which are batch axes, and pooling those would mix them up.
        if not reward.dim() and quantiles.dim() > 1:
            raise RlzooError(
                "reward must have an entry for each batch element, such as [B] or [B, T]."
            )
        pooled = quantiles.detach().flatten(min(reward.dim(), quantiles.dim() - 1)).sort().values
        if not 0 <= drop < pooled.shape[-1]:
            raise RlzooError(f"drop must be from 0 to {pooled.shape[-1] - 1}, not {drop}.")
        return _backed_up(pooled[..., : pooled.shape[-1] - drop], reward, discount).detach()

    def loss(self, quantiles: Tensor, targets: Tensor) -> Tensor:
        """[..., count] -> [...]: the quantile Huber loss, averaged over quantiles and targets.

        `targets` is [..., samples], with the leading axes of `quantiles` or the first few.
        """
        _require_count(quantiles, self.count, "quantiles", "quantiles")
        targets = torch.as_tensor(targets, device=quantiles.device)
        # [B, T] would pass for T samples of each batch element.
        if not targets.dim() or targets.shape == quantiles.shape[:-1][:2]:
            raise RlzooError(
                f"targets has shape {tuple(targets.shape)}, without a last axis of samples. "
                "For one return each, pass returns[..., None]."
            )
        leading = _leading(targets[..., 0], quantiles, "a sample of the targets")
        wanted = targets.detach().reshape(*leading.shape, -1)
        errors = wanted.unsqueeze(-2) - at_least_float32(quantiles).unsqueeze(-1)
        weights = (self.fractions(errors).unsqueeze(-1) - (errors < 0).float()).abs()
        huber = functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        return (weights * huber).mean((-2, -1))


def _backed_up(returns: Tensor, reward: ArrayLike, discount: ArrayLike) -> Tensor:
    reward, discount = _leading(reward, returns, "reward"), _leading(discount, returns, "discount")
    return reward.unsqueeze(-1) + discount.unsqueeze(-1) * returns


def _require_count(x: Tensor, count: int, name: str, kind: str) -> None:
    """An axis of 1 would broadcast, and give a loss that trains nothing."""
    if x.shape[-1:] != (count,):
        raise RlzooError(
            f"{name} has shape {tuple(x.shape)}, but its last axis must hold the {count} {kind}."
        )


def _leading(given: ArrayLike, points: Tensor, name: str) -> Tensor:
    """With axes added at its end, up to the last of `points`, and on their device.

    Broadcasting from the right would pair batch elements with critics.
    """
    shape, dtype = points.shape[:-1], torch.promote_types(points.dtype, torch.float)
    x = torch.as_tensor(given, dtype=dtype, device=points.device)
    if x.shape != shape[: x.dim()]:
        raise RlzooError(
            f"{name} has shape {tuple(x.shape)}, but needs {tuple(shape)} or its first axes."
        )
    return x.reshape(x.shape + (1,) * (len(shape) - x.dim()))
