"""The distributions that make up an action's: categorical, Bernoulli, Gaussian and Beta.

They sample from noise that the caller supplies and read no value on the host, unlike
torch.distributions, so that they can be compiled, captured and exported.
"""

import math
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from rlzoo.torch_tools.tensors import ILLEGAL

_HALF_LOG_TAU = 0.5 * math.log(math.tau)
# The Beta's grid: its cells, and how many standard deviations it reaches to each side.
_CELLS, _REACH = 512, 12.0
_EDGE = 1e-6


class Component(Protocol):
    """A distribution over independent entries of an action. Each method gives a value for each."""

    def sample(self, noise: Tensor) -> Tensor: ...
    def mode(self) -> Tensor: ...
    def log_prob(self, value: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...
    def kl(self, other: Any) -> Tensor: ...


class DiscreteComponent(Component, Protocol):
    def probs(self) -> Tensor: ...


class Categorical:
    """Discrete actions along the last axis of `logits`, sampled from Gumbel noise."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def sample(self, noise: Tensor) -> Tensor:
        return (self.logits + noise).argmax(-1)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def probs(self) -> Tensor:
        return self.logits.softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.logits.log_softmax(-1).gather(-1, value.long().unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        log_probs = self.logits.log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum(-1)

    def kl(self, other: "Categorical") -> Tensor:
        log_probs = self.logits.log_softmax(-1)
        return (log_probs.exp() * (log_probs - other.logits.log_softmax(-1))).sum(-1)


class EpsilonGreedy(Categorical):
    """The best Q-value, or with chance `epsilon` any legal action."""

    def __init__(self, q: Tensor, epsilon: Tensor | float) -> None:
        self.q = q
        self.epsilon = epsilon

    @property
    def logits(self) -> Tensor:  # type: ignore[override]
        q = self.q
        legal = (q > ILLEGAL / 2).to(q.dtype)
        best = (q.argmax(-1, keepdim=True) == torch.arange(q.shape[-1], device=q.device)).to(
            q.dtype
        )
        chance = self.epsilon * legal / legal.sum(-1, keepdim=True) + (1 - self.epsilon) * best
        return torch.where(chance > 0, chance.log(), ILLEGAL)

    def mode(self) -> Tensor:
        return self.q.argmax(-1)


class Bernoulli:
    """One logit for each binary action, sampled from Gumbel noise like the other discrete ones."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def sample(self, noise: Tensor) -> Tensor:
        uniform = (-(-noise).exp()).exp()
        return (uniform < self.logits.sigmoid()).long()

    def mode(self) -> Tensor:
        return (self.logits > 0).long()

    def probs(self) -> Tensor:
        return self.logits.sigmoid()

    def log_prob(self, value: Tensor) -> Tensor:
        return -functional.softplus(torch.where(value > 0, -self.logits, self.logits))

    def entropy(self) -> Tensor:
        return self._cross_entropy(self)

    def kl(self, other: "Bernoulli") -> Tensor:
        return self._cross_entropy(other) - self.entropy()

    def _cross_entropy(self, other: "Bernoulli") -> Tensor:
        on = self.logits.sigmoid() * functional.softplus(-other.logits)
        return on + (-self.logits).sigmoid() * functional.softplus(other.logits)


class Gaussian:
    """A diagonal normal. Its samples carry gradients."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + self.log_std.exp() * noise

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, value: Tensor) -> Tensor:
        z = (value.to(self.mean.dtype) - self.mean) * (-self.log_std).exp()
        return -0.5 * z * z - self.log_std - _HALF_LOG_TAU

    def entropy(self) -> Tensor:
        return self.log_std + (0.5 + _HALF_LOG_TAU)

    def kl(self, other: "Gaussian") -> Tensor:
        gap = self.log_std - other.log_std
        shift = (self.mean - other.mean) * (-other.log_std).exp()
        return 0.5 * ((2 * gap).exp() + shift * shift - 1) - gap


class SquashedGaussian:
    """centre + radius * tanh(a normal) (Haarnoja et al., 2018). Its samples carry gradients."""

    def __init__(self, base: Gaussian, centre: Tensor, radius: Tensor) -> None:
        self.base = base
        self.centre = centre
        self.radius = radius

    def sample(self, noise: Tensor) -> Tensor:
        return self.centre + self.radius * self.base.sample(noise).tanh()

    def mode(self) -> Tensor:
        return self.centre + self.radius * self.base.mean.tanh()

    def log_prob(self, value: Tensor) -> Tensor:
        unit = (value.to(self.base.mean.dtype) - self.centre) / self.radius
        unit = unit.clamp(-1 + 1e-6, 1 - 1e-6)
        before = 0.5 * ((1 + unit).log() - (1 - unit).log())
        return self.base.log_prob(before) - self._log_slope(before)

    def log_prob_of_sample(self, noise: Tensor) -> Tensor:
        """Exact also where tanh saturates, and `log_prob` can no longer tell values apart."""
        density = -0.5 * noise * noise - self.base.log_std - _HALF_LOG_TAU
        return density - self._log_slope(self.base.sample(noise))

    def entropy(self) -> Tensor:
        # There is no closed form. The integrand is smooth, so a plain grid converges quickly.
        mean = self.base.mean
        z = torch.linspace(-6, 6, 193, device=mean.device, dtype=mean.dtype)
        z = z.reshape(-1, *[1] * mean.dim())
        weights = (-0.5 * z * z).softmax(0)
        return self.base.entropy() + (weights * self._log_slope(self.base.sample(z))).sum(0)

    def kl(self, other: "SquashedGaussian") -> Tensor:
        # The same invertible map on both sides leaves the divergence unchanged.
        return self.base.kl(other.base)

    def _log_slope(self, x: Tensor) -> Tensor:
        return 2 * (math.log(2) - x - functional.softplus(-2 * x)) + self.radius.log()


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
        share = normal_cdf(noise).unsqueeze(-1)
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


def normal_cdf(normal: Tensor) -> Tensor:
    """Unit normals as values spread evenly over 0..1."""
    return 0.5 + 0.5 * (normal / math.sqrt(2)).erf()
