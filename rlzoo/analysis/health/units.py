"""The figures of one layer, from sums that do not grow with the number of observations."""

import math

import torch
from torch import Tensor

from rlzoo.analysis.health.recording import LayerCall
from rlzoo.analysis.health.report import LayerHealth

#: A unit is dormant below this share of the layer's mean activation (Sokar et al., 2023).
DORMANT = 0.025
#: A unit is dead if it stays this many times further below 0 than any unit gets above it.
DEAD = 2.0
#: The rank counts the singular values that make up this share of the sum (Kumar et al., 2021).
RANK_SHARE = 0.99
#: A unit is saturated beyond this share of the way from its range's middle to its end.
SATURATED = 0.99
#: The middle of each bounded activation's range, and half its width.
RANGES = {"tanh": (0.0, 1.0), "lstm": (0.0, 1.0), "gru": (0.0, 1.0), "sigmoid": (0.5, 0.5)}
#: The widest layer whose Gram matrix is kept.
WIDEST = 4096


def effective_rank(matrix: Tensor) -> int:
    """How many of its largest singular values hold 99% of their sum."""
    matrix = matrix.double() if len(matrix) > matrix.shape[1] else matrix.double().T
    return _rank_of_gram(matrix.T @ matrix)


def _rank_of_gram(gram: Tensor) -> int:
    if not gram.any():
        return 0
    values = torch.linalg.eigvalsh(gram / gram.abs().max()).flip(0).clamp(min=0).sqrt()
    return int((values.cumsum(0) < RANK_SHARE * values.sum()).sum()) + 1


class LayerStatistics:
    def __init__(self, name: str, use: LayerCall) -> None:
        self.name, self.activation, self.weights = name, use.activation, use.weights
        self.count = use.features.shape[1]
        self.hidden = self.acting = self.varies = False
        self.ends_in_value = use.ends_in_value
        self._first: Tensor | None = None
        self._peaks: Tensor | None = None
        self.samples = self.saturated = self.non_finite = 0
        self.magnitudes, self._sum = torch.zeros(2, self.count, dtype=torch.float64)
        # The features are kept until their Gram matrix is the smaller of the two.
        self._rows: list[Tensor] = []
        self._gram: Tensor | None = None
        self._too_large = False

    def add(self, features: Tensor) -> None:
        x = features.cpu().double()
        if not x.sum().isfinite():
            finite = x.isfinite().all(1)
            self.non_finite += int((~finite).sum())
            x = x[finite]
        if len(x) and not self.varies:
            self._first = x[0].clone() if self._first is None else self._first
            self.varies = not torch.allclose(x, self._first, rtol=1e-5, atol=1e-12)
        self.samples += len(x)
        self.magnitudes += x.abs().sum(0)
        if self.activation in RANGES:
            middle, reach = RANGES[self.activation]
            self.saturated += int(((x - middle).abs() > SATURATED * reach).sum())
        self._sum += x.sum(0)
        self._rows.append(x)
        if self.count > WIDEST:
            self._too_large = self.samples * self.count > WIDEST**2
            self._rows = [] if self._too_large else self._rows
        elif self.samples > self.count:
            if self._gram is None:
                self._gram = x.new_zeros(self.count, self.count)
            while self._rows:
                rows = self._rows.pop()
                self._gram.addmm_(rows.T, rows)

    def note(self, use: LayerCall) -> None:
        self.hidden |= use.hidden
        self.acting |= use.acting
        if use.peaks is not None and len(use.peaks) == self.count:
            peaks = use.peaks.cpu()
            self._peaks = peaks if self._peaks is None else self._peaks.maximum(peaks)

    def dead(self) -> float:
        """The share of dormant units that other observations would not wake either.

        Their input is always zero, or stays twice as far below zero as any unit's gets above it.
        """
        if (peaks := self._peaks) is None:
            return 0.0
        lost = (peaks == 0) | (peaks < -DEAD * peaks.max())
        return float((lost & self._dormant()).double().mean())

    def weight_rank(self) -> float:
        """The effective rank of a single weight matrix, as a share of the most that it can have."""
        matrix = self.weights[0].detach().cpu()
        matrix = matrix.reshape(len(matrix) if matrix.dim() else 1, -1)
        if len(self.weights) > 1 or min(matrix.shape) > WIDEST or not matrix.isfinite().all():
            return 1.0
        return effective_rank(matrix) / min(matrix.shape)

    def centred_rank(self) -> int:
        """The effective rank of its features less their mean."""
        if not self.varies:
            return 0
        mean = self._sum / self.samples
        if self._gram is None:
            return effective_rank(torch.cat(self._rows) - mean)
        return _rank_of_gram(self._gram - mean.outer(self._sum))

    def _dormant(self) -> Tensor:
        return torch.le(self.magnitudes, DORMANT * self.magnitudes.mean())

    def health(self) -> LayerHealth:
        dormant = saturated = rank = None
        if self.samples:
            dormant = float(self._dormant().double().mean())
            saturated = self.saturated / (self.samples * self.count)
            if self._gram is not None:
                rank = _rank_of_gram(self._gram)
            elif not self._too_large:
                rank = effective_rank(torch.cat(self._rows))
        figures = (dormant, saturated, rank, weight_norm(self.weights))
        return LayerHealth(self.name, self.count, *figures, self.activation, self.hidden)


def weight_norm(weights: list[Tensor]) -> float:
    return math.hypot(*(float(weight.detach().cpu().double().norm()) for weight in weights))


class LayerSurvey:
    """All the layers of a model, in the order of their first call."""

    def __init__(self) -> None:
        self.units: dict[tuple[str, str | None, int], LayerStatistics] = {}

    def add(self, uses: list[LayerCall]) -> None:
        features: dict[LayerStatistics, list[Tensor]] = {}
        for use in uses:
            key = use.name, use.activation, use.features.shape[1]
            if key not in self.units:
                # The same weights may be used in another way elsewhere.
                namesakes = sum(name == use.name for name, *_ in self.units)
                self.units[key] = LayerStatistics(use.name + "'" * namesakes, use)
            self.units[key].note(use)
            features.setdefault(self.units[key], []).append(use.features)
        for units, parts in features.items():
            units.add(parts[0] if len(parts) == 1 else torch.cat(parts))
