"""A Beta distribution that samples from normal noise, with operations that ONNX has."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_CELLS, _REACH = 512, 12.0
_EDGE = 1e-6


class Beta:
    """low + width * x for a Beta x, given by its mean and log-std (Chou et al., 2017).

    Its `mode` is the mean, which is what such policies act by.
    """

    def __init__(self, mean: Tensor, log_std: Tensor, low: Tensor, width: Tensor) -> None:
        self.mean, self.low, self.width = mean, low, width
        unit = ((mean - low) / width).clamp(_EDGE, 1 - _EDGE)
        total = unit * (1 - unit) * (width * (-log_std).exp()).square() - 1
        self.alpha, self.beta = unit * total, (1 - unit) * total

    def sample(self, noise: Tensor) -> Tensor:
        """The inverse CDF, on a grid over logit(x), where the density is smooth with one peak."""
        alpha, beta = self.alpha.unsqueeze(-1), self.beta.unsqueeze(-1)
        spread = (1 / alpha + 1 / beta + 0.5 / alpha.square() + 0.5 / beta.square()).sqrt()
        cell, start = 2 * _REACH * spread / _CELLS, (alpha / beta).log() - _REACH * spread
        z = start + cell * (torch.arange(_CELLS, device=noise.device) + 0.5)
        mass = (alpha * z - (alpha + beta) * functional.softplus(z)).softmax(-1)
        share = (0.5 + 0.5 * (noise / math.sqrt(2)).erf()).unsqueeze(-1)
        passed = (
            ((share - mass.cumsum(-1)) / mass.clamp(min=1e-12) + 1)
            .clamp(0, 1)
            .sum(-1, keepdim=True)
        )
        return self.low + self.width * (start + cell * passed).squeeze(-1).sigmoid()

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, value: Tensor) -> Tensor:
        x = ((value.to(self.mean.dtype) - self.low) / self.width).clamp(_EDGE, 1 - _EDGE)
        density = (self.alpha - 1) * x.log() + (self.beta - 1) * (1 - x).log()
        return density - self._log_normaliser() - self.width.log()

    def entropy(self) -> Tensor:
        return self._cross_entropy(self) + self.width.log()

    def kl(self, other: "Beta") -> Tensor:
        return self._cross_entropy(other) - self._cross_entropy(self)

    def _cross_entropy(self, other: "Beta") -> Tensor:
        whole = (self.alpha + self.beta).digamma()
        logs = self.alpha.digamma() - whole, self.beta.digamma() - whole
        return other._log_normaliser() - (other.alpha - 1) * logs[0] - (other.beta - 1) * logs[1]

    def _log_normaliser(self) -> Tensor:
        return _log_gamma(self.alpha) + _log_gamma(self.beta) - _log_gamma(self.alpha + self.beta)


def _log_gamma(x: Tensor) -> Tensor:
    """Stirling's series at x + 4, since ONNX has no lgamma."""
    y = x + 4
    series = (y - 0.5) * y.log() - y + 0.5 * math.log(math.tau) + (1 / 12 - 1 / (360 * y * y)) / y
    return series - (x * (x + 1)).log() - ((x + 2) * (x + 3)).log()
