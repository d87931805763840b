"""Whether each entry of the observation looks like the one that a normaliser was trained on."""

from dataclasses import dataclass

import numpy as np

#: An entry's spread, as a share of the trained one, that suggests another unit.
NARROW, WIDE = 0.08, 3.0
# Unless a third of the entries have this much of their spread, the robot may just stand still.
_LIVELY, _LEAST_LIVELY = 0.3, 1 / 3
# Each pair: the distance past which an entry fits badly, and that within which another fits it.
_DISTANCES = ((1.0, 0.35), (2.0, 0.9), (3.0, 1.5), (4.0, 2.0))
_LEAST_EXPLAINED = 0.8


@dataclass(frozen=True)
class InputFit:
    """The mean and std of each entry, in the observations and in training."""

    layer: str
    names: list[str]
    mean: np.ndarray
    std: np.ndarray
    trained_mean: np.ndarray
    trained_std: np.ndarray
    #: The share of the observations in which it is more than WIDE trained stds from that mean.
    outside: np.ndarray

    @property
    def shift(self) -> np.ndarray:
        return np.asarray((self.mean - self.trained_mean) / self.trained_std)

    @property
    def spread(self) -> np.ndarray:
        return np.asarray(self.std / self.trained_std)

    @property
    def varies(self) -> np.ndarray:
        """A constant entry, such as a command, says nothing of its unit."""
        return self.spread > 1e-5

    @property
    def is_calm(self) -> bool:
        """Whether so little moves that a narrow spread is no sign of another unit."""
        return bool((self.spread > _LIVELY).sum() < _LEAST_LIVELY * self.varies.sum())

    def narrow(self) -> list[int]:
        """The entries with too little spread.

        A sound policy may hold one entry still: a pole, the direction of gravity, a knee at its
        limit. So one without a narrow neighbour must be far narrower than the rest, and lie about
        zero here and in training, as a speed does.
        """
        if self.is_calm or not self.varies.any():
            return []
        narrow = self.varies & (self.spread <= NARROW)
        beside = np.pad(narrow, 1)
        centred = np.maximum(abs(self.mean), abs(self.trained_mean)) < self.trained_std / 3
        usual = np.median(self.spread[self.varies & ~narrow])
        stands_out = centred & (self.spread <= usual / 10)
        return np.flatnonzero(narrow & (beside[:-2] | beside[2:] | stands_out)).tolist()

    def wide(self) -> list[int]:
        """One rare spike can make a wide spread too, so many of the values must be far out."""
        return np.flatnonzero((self.spread >= WIDE) & (self.outside >= 0.25)).tolist()

    def misplaced(self) -> dict[int, int]:
        """For the entries that fit badly, the trained entry that each fits, if that explains them.

        A policy's own observations differ from those of all its training, so one good fit
        elsewhere is chance. It is a wrong order if nearly all the misfits trade places.
        """
        everything = np.arange(len(self.names))
        own = self._distance(everything, everything)
        for far, near in _DISTANCES:
            misfits = np.flatnonzero(self.varies & (own > far))
            distances = self._distance(misfits[:, None], misfits)
            found: dict[int, int] = {}
            # The entry with the fewest places to go chooses first.
            for row in np.argsort((distances < near).sum(1), kind="stable"):
                if distances[row, best := distances[row].argmin()] < near:
                    found[int(misfits[row])] = int(misfits[best])
                    distances[:, best] = np.inf
            if len(found) >= max(2, _LEAST_EXPLAINED * len(misfits)):
                return dict(sorted(found.items()))
        return {}

    def _distance(self, seen: np.ndarray, trained: np.ndarray) -> np.ndarray:
        """The gap between two means in stds, plus the logarithm of the ratio of the stds."""
        std, trained_std = np.maximum(self.std[seen], 1e-30), self.trained_std[trained]
        shift = np.abs(self.mean[seen] - self.trained_mean[trained]) / np.maximum(std, trained_std)
        return np.asarray(shift + np.abs(np.log(std / trained_std)))
