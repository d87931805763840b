"""Searching for the largest widths within a budget, in few trials, since each is a build."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlzoo import limits
from rlzoo.analysis.fit.widths import Numbers, ScalableWidths, WidthPosition

#: The share of the budget that a result should reach.
NEAR = 0.95
# A factor moves in steps that change a layer of this width by one.
_FACTOR_STEPS, _FACTOR_DIGITS = 256, 3
_MOST_TRIALS, _MOST_NOISY_TRIALS, _MOST_TOP_UPS = 60, 10, 16
# In topping up: how far past its share a width may still grow, and what that must bring.
_MOST_LEAD, _LEAST_GAIN = 1.2, 0.002
_LONGEST_LEAP, _LONGEST_NOISY_LEAP = 64, 4

#: The cost of a version with these options; None if there is no such version.
Cost = Callable[[dict[str, Any]], float | None]


@dataclass(frozen=True)
class Candidate:
    scale: float
    numbers: Numbers
    options: dict[str, Any]
    cost: float


class Search:
    """Versions are numbered by the size of their widest width, and cost more as that grows."""

    def __init__(
        self, widths: ScalableWidths, cost: Cost, budget: float, *, noisy: bool = False
    ) -> None:
        self.widths, self.budget, self.noisy = widths, budget, noisy
        self.trials: list[Candidate] = []
        self._cost = cost
        self._costs: dict[tuple[float, ...], float | None] = {}
        sizes = (x if isinstance(x, int) else _FACTOR_STEPS * x for x in widths.numbers.values())
        self._start = max(1, round(max(sizes)))
        #: What each option's widths must be multiples of. Looked for once a version has failed.
        self._grains: dict[str, int] | None = None

    def best(self) -> Candidate | None:
        """The costliest version within the budget or, if costs are noisy, the widest."""
        within = [trial for trial in self.trials if trial.cost <= self.budget]
        return max(within, key=lambda t: (0 if self.noisy else t.cost, t.scale), default=None)

    def is_near(self) -> bool:
        return (best := self.best()) is not None and best.cost >= NEAR * self.budget

    def is_flat(self) -> bool:
        """Whether much wider versions cost just the same."""
        scales = [trial.scale for trial in self.trials]
        return len({t.cost for t in self.trials}) == 1 and max(scales) >= 4 * min(scales)

    def narrow_down(self, scale: float = 1.0) -> None:
        """Search the versions whose widths are in proportion, starting from this scale."""
        low, high, size = 0, limits.WIDTH + 1, max(1, round(scale * self._start))
        points: list[tuple[int, float]] = []
        for _ in range(_MOST_NOISY_TRIALS if self.noisy else _MOST_TRIALS):
            cost = self._try(size / self._start, self._scaled(size))
            if cost is None and self._grains is None:
                self._grains = {key: self._grain(key) for key in self.widths.options}
                return self.narrow_down(scale)
            # A version that cannot be built is past a limit, on whichever side it lies.
            if size < self._start if cost is None else cost <= self.budget:
                low = size
            else:
                high = size
            if high - low <= 1 or self.is_flat():
                return None
            if self.noisy and (self.is_near() or high <= 1.03 * low):
                return None
            points = [*points[-1:], (size, cost)] if cost else []
            size = min(max(self._guess(points, low, high), low + 1), high - 1)
        return None

    def _guess(self, points: list[tuple[int, float]], low: int, high: int) -> int:
        """The size at which a power law through the last two meets the budget, or halfway."""
        longest = _LONGEST_NOISY_LEAP if self.noisy else _LONGEST_LEAP
        halfway = low * longest if high > limits.WIDTH else math.isqrt(low * high)
        if not points:
            return halfway if low else high // 2
        (before, earlier), (size, cost) = points[0], points[-1]
        power = math.log(cost / earlier) / math.log(size / before) if size != before else 2.0
        if power < 0.05:
            return halfway
        aim = self.budget * ((1 + NEAR) / 2 if self.noisy else 1)
        guess = int(size * math.exp(min(math.log(aim / cost) / power, math.log(longest))))
        return guess if low <= guess <= high else halfway

    def top_up(self) -> None:
        """Widen one layer at a time, the one furthest behind first, where steps are too coarse."""
        start = self.widths.numbers
        refused: set[WidthPosition] = set()
        for _ in range(_MOST_TOP_UPS):
            if (best := self.best()) is None or self.is_near():
                return
            lead = {
                place: x / (start[place] * best.scale)
                for place, x in best.numbers.items()
                if isinstance(x, int) and place not in refused
            }
            if not lead or lead[place := min(lead, key=lead.__getitem__)] > _MOST_LEAD:
                return
            grain, x = (self._grains or {}).get(place[0], 1), best.numbers[place]
            wider = best.numbers | {place: x + grain * math.ceil((1 - NEAR) * x / grain)}
            cost = self._try(best.scale, wider) or 0
            # A layer that costs next to nothing would lose its proportion in vain.
            if not best.cost + _LEAST_GAIN * self.budget <= cost <= self.budget:
                refused.add(place)
                self.trials = [trial for trial in self.trials if trial.numbers is not wider]

    def _scaled(self, size: int) -> Numbers:
        scale = size / self._start
        numbers: Numbers = {}
        for place, x in self.widths.numbers.items():
            if isinstance(x, int):
                grain = (self._grains or {}).get(place[0], 1)
                numbers[place] = grain * max(1, round(x * scale / grain))
            else:
                numbers[place] = max(round(x * scale, _FACTOR_DIGITS), 10**-_FACTOR_DIGITS)
        return numbers

    def _grain(self, key: str) -> int:
        """The least step that builds, as when attention heads must divide a width."""
        start = self.widths.numbers
        own = {p: x for p, x in start.items() if p[0] == key and isinstance(x, int)}
        common = math.gcd(*own.values())
        for step in (step for step in range(1, common) if common % step == 0):
            wider = start | {place: x + step for place, x in own.items()}
            if self._cost(self.widths.filled(wider)) is not None:
                return step
        return max(common, 1)

    def _try(self, scale: float, numbers: Numbers) -> float | None:
        key, options = tuple(numbers.values()), self.widths.filled(numbers)
        if key not in self._costs:
            self._costs[key] = cost = self._cost(options)
            if cost is not None:
                self.trials.append(Candidate(scale, numbers, options, cost))
        return self._costs[key]
