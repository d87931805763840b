"""Telling when a clip or a scale is all that separates two policies' continuous actions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlzoo.contract.actions import NO_BOUND, ActionLayout
from rlzoo.errors import shorten

# A fitted line carries the rounding of both policies.
_FITS_WITHIN = 1e-3


@dataclass(frozen=True)
class Adaptation:
    """clip(scale * action + shift, low, high) of one side's actions gives the other side's.

    Each list has a value for each entry of the action. A step that is not needed is None.
    """

    side: Literal["a", "b"]
    scale: list[float] | None
    shift: list[float] | None
    low: list[float] | None
    high: list[float] | None

    def describe(self, name: str) -> str:
        steps, missing = [], []
        if self.scale:
            steps.append(f"multiply its actions by {_values(self.scale)}")
        if self.shift:
            steps.append(f"add {_values(self.shift)}" + ("" if self.scale else " to its actions"))
        if steps:
            missing.append("a scale")
        if self.low and self.high:
            what = "them" if steps else "its actions"
            steps.append(f"clip {what} to {_values(self.low)}..{_values(self.high)}")
            missing.append("a clip")
        return (
            f"Only {' and '.join(missing)} is missing from {name}: "
            f"its caller would have to {', then '.join(steps)}."
        )


def find_adaptation(
    side: Literal["a", "b"], own: np.ndarray, wanted: np.ndarray, layout: ActionLayout
) -> Adaptation | None:
    """From [steps, entries] of both policies. `layout` has the bounds of the `wanted` ones."""
    least, most = wanted.min(0), wanted.max(0)
    lines = map(_line, own.T, wanted.T, ((wanted > least) & (wanted < most)).T)
    scale, shift = np.array(list(lines)).T
    moved = scale * own + shift
    if not _close(np.clip(moved, least, most), wanted).all():
        return None
    low, high = (
        np.concatenate([bound.astype(np.float64).ravel() for bound in side_bounds])
        for side_bounds in zip(*(box.leaf.bounds for box in layout.boxes), strict=True)
    )
    # Where a policy clips inside its space, the values at which it stops show the clip.
    below, above = ~_close(moved.min(0), least), ~_close(moved.max(0), most)
    low = np.where(below, least, np.where(low > -NO_BOUND, low, -np.inf))
    high = np.where(above, most, np.where(high < NO_BOUND, high, np.inf))
    clips = bool(below.any() or above.any())
    found = Adaptation(
        side,
        _rounded(scale) if (scale != 1).any() else None,
        _rounded(shift) if shift.any() else None,
        _rounded(low) if clips else None,
        _rounded(high) if clips else None,
    )
    return found if found.scale or found.shift or clips else None


def _line(own: np.ndarray, wanted: np.ndarray, unclipped: np.ndarray) -> tuple[float, float]:
    """The scale and shift of one entry, from the steps at which no clip can have acted."""
    x, y = own[unclipped], wanted[unclipped]
    if len(x) < 3 or not np.ptp(x) or _close(x, y).all():
        return 1.0, 0.0
    scale, shift = np.polyfit(x, y, 1)
    if _close(x + shift, y).all():
        return 1.0, shift
    return scale, 0.0 if _close(scale * x, y).all() else shift


def _close(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    size = min(float(np.abs(wanted).max()), 1.0)
    return np.asarray(np.isclose(got, wanted, _FITS_WITHIN, _FITS_WITHIN * size))


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def _values(values: list[float]) -> str:
    texts = [f"{value:.4g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else shorten(f"[{', '.join(texts)}]", 400)
