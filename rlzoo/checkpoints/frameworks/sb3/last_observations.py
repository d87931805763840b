"""What an SB3 archive's last two observations show of VecNormalize.

`_last_obs` is what the policy saw last. `_last_original_obs` depends on the algorithm:

                under VecNormalize              without it
    on-policy   the run's first one, raw        None
    off-policy  the same observation, raw       the one before
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from gymnasium import Space, spaces

from rlzoo.checkpoints.containers.pickled_values import as_array
from rlzoo.checkpoints.containers.pickles import as_dict
from rlzoo.checkpoints.statistics import WHOLE, MeanVar, Statistics
from rlzoo.checkpoints.statistics_files import SB3_CLIP
from rlzoo.spaces.leaves import leaves_of

Normalised = Literal["no", "unknown", "likely", "yes"]
#: [environments, ...] for each Box of the observation, by its key.
ObservationBatch = dict[str, np.ndarray]


@dataclass(frozen=True)
class LastStep:
    """Where training stood when the archive was saved. A bare policy file has the empty one."""

    #: `_last_obs`. Loading an agent with a new environment clears it.
    seen: ObservationBatch | None = None
    #: `_last_original_obs`
    original: ObservationBatch | None = None
    off_policy: bool = False
    steps: int = 0
    #: Whether `learn` had returned. A callback saves before `seen` follows the environment's step.
    finished: bool = False

    def normalised(self, space: Space[Any]) -> Normalised:
        if self.original is None:
            return "unknown" if self.seen is None else "no"
        if self.seen is None:
            return "unknown" if self.off_policy else "yes"
        verdicts: list[Normalised] = ["no"]
        boxes = {leaf.name or WHOLE: leaf.space for leaf in leaves_of(space)}
        for key, original in self.original.items():
            verdicts.append(_judge(self.seen[key], original, boxes[key], self.off_policy))
        return max(verdicts, key=get_args(Normalised).index)

    @property
    def stacks_frames(self) -> bool | None:
        """Whether frames were stacked outside a VecNormalize; None if it does not show."""
        if not (self.original and self.seen):
            return None
        return any(raw.size != self.seen[key].size for key, raw in self.original.items())

    @property
    def starts_at_zero(self) -> bool:
        """Whether the run's first observation looks like a frame that only fills a stack."""
        arrays = [] if self.off_policy else list((self.original or {}).values())
        return bool(arrays) and not any(x.any() for x in arrays)

    def came_from(self, statistics: Statistics, newest: ObservationBatch | None) -> bool | None:
        """Whether these statistics gave `seen`; None if the archive cannot show that.

        `newest` is the raw observation that their VecNormalize had last.
        """
        if not self.seen:
            return None
        if self.off_policy and self.original:
            earlier = [_before(statistics, newest)] if newest else []
            if any(_gives(each, self.original, self.seen) for each in (statistics, *earlier)):
                return True
        if newest and _gives(statistics, newest, self.seen):
            return True
        return False if self.finished else None

    def has_counted(self, rows: float) -> bool:
        """Whether a VecNormalize would have seen so many observations, with one or two resets."""
        environments = len(next(iter(self.original.values()))) if self.original else 0
        return bool(self.steps and environments) and round(rows) - self.steps in (
            environments,
            2 * environments,
        )


def batch_of(value: Any, space: Space[Any]) -> ObservationBatch | None:
    """An observation as `read_pickle` returns it."""
    # Before 1.1, HER's VecNormalize had a Dict where the policy has one array.
    if value is None or (isinstance(space, spaces.Box) and _is_dict(value)):
        return None
    return {
        leaf.name or WHOLE: as_array(as_dict(value)[leaf.path[0]] if leaf.path else value)
        for leaf in leaves_of(space)
        if leaf.continuous
    }


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict) or getattr(value, "kind", "") == "OrderedDict"


def _gives(statistics: Statistics, raw: ObservationBatch, seen: ObservationBatch) -> bool:
    for key, rows in raw.items():
        if key in statistics.moments and statistics.moments[key].mean.shape != rows.shape[1:]:
            return False
        wanted = statistics.apply(key, rows)
        # The newest of stacked frames comes last.
        got = seen[key][tuple(slice(-size, None) for size in wanted.shape)]
        if got.shape != wanted.shape or not np.allclose(got, wanted, 1e-4, 1e-4):
            return False
    return True


def _before(statistics: Statistics, newest: ObservationBatch) -> Statistics:
    """The statistics as they were before their last update, which was by these observations."""
    moments = {}
    for key, (mean, var, rows) in statistics.moments.items():
        batch, before = newest[key].astype(np.float64), max(rows - len(newest[key]), 1e-4)
        old_mean = (rows * mean - batch.sum(0)) / before
        squares = rows * (var + (mean - old_mean) ** 2) - ((batch - old_mean) ** 2).sum(0)
        moments[key] = MeanVar(old_mean, (squares / before).clip(min=0), before)
    return replace(statistics, moments=moments)


def _judge(seen: np.ndarray, original: np.ndarray, box: Any, off_policy: bool) -> Normalised:
    same_form = (seen.shape, seen.dtype) == (original.shape, original.dtype)
    # What VecNormalize has changed is float32, unless a wrapper around it stacked the frames.
    if seen.dtype.kind != "f" or (same_form and seen.dtype != np.float32):
        return "no"
    if np.array_equal(seen, original):
        return "no"
    if not off_policy or not same_form:
        return "yes"
    # What is left to tell is whether these are one observation in two units, or two in a row.
    inside = [((box.low <= x) & (x <= box.high)).all() for x in (seen, original)]
    if (inside[1] and not inside[0]) or _is_rescaled(seen, original):
        return "yes"
    if (angles := _angles(original, box)).any():
        return "no" if (angles & _angles(seen, box)).any() else "yes"
    size, original_size = np.abs(seen).max(), np.abs(original).max()
    other_units = not size / 10 < original_size < size * 10
    # A raw observation is often tiny after a reset. A normalised one is tiny only by chance, so
    # that counts only if the other is larger than any that VecNormalize gives.
    could_be_normalised = 0 < size <= SB3_CLIP and (size > 0.5 or original_size > SB3_CLIP)
    return "likely" if could_be_normalised and other_units else "unknown"


def _angles(x: np.ndarray, box: spaces.Box) -> np.ndarray:
    """Which neighbours in -1..1 are an angle's cosine and sine, which normalising would undo."""
    flat, is_unit = x.reshape(len(x), -1), ((box.low == -1) & (box.high == 1)).ravel()
    on_circle = np.abs(np.hypot(flat[:, :-1], flat[:, 1:]) - 1) < 1e-6
    # A pair of flags lies on the circle too, and need not stay there.
    turning = (on_circle & (flat[:, :-1] * flat[:, 1:] != 0)).all(0)
    return np.asarray(turning & is_unit[:-1] & is_unit[1:])


def _is_rescaled(seen: np.ndarray, original: np.ndarray) -> bool:
    """Whether each feature has one shift and scale in all environments. Any two would fit one."""
    if len(np.unique(original, axis=0)) < 3:
        return False
    centred, raw = (x - x.mean(0, np.float64) for x in (seen, original))
    scale = np.divide(centred.std(0), raw.std(0), np.ones(raw.shape[1:]), where=raw.std(0) > 0)
    fits = (np.abs(centred - raw * scale) <= 1e-4 * centred.std(0)).all()
    return bool(fits) and not np.allclose(scale, 1, atol=0.01)
