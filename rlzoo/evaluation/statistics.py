"""The statistics of returns, written out so that SciPy is not needed."""

import math
from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95


def standard_deviation(values: Sequence[float]) -> float | None:
    """The sample's, with n - 1. None for a single value."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def interquartile_mean(values: Sequence[float]) -> float:
    """The mean without the lowest and the highest quarter (Agarwal et al., 2021)."""
    cut = len(values) // 4
    return float(np.mean(sorted(values)[cut : len(values) - cut]))


def mean_interval(values: Sequence[float]) -> list[float] | None:
    """Student's 95% confidence interval of the mean, as [low, high]. None for a single value."""
    if (std := standard_deviation(values)) is None:
        return None
    half = t_quantile(len(values) - 1) * std / math.sqrt(len(values))
    mean = float(np.mean(values))
    return [mean - half, mean + half]


def t_quantile(degrees: int) -> float:
    """The t that a t-distributed value stays within, on both sides, with probability CONFIDENCE.

    With t = sqrt(degrees) * tan(angle), the angle's density is cos(angle) ** (degrees - 1) times a
    constant, which is smooth and bounded, and so easy to integrate.
    """
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 50_001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, angles))
