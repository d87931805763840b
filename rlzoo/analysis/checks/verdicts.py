"""How a check ends when it does not pass, and the comparison that most checks rest on."""

from torch import Tensor

from rlzoo.torch_tools.tensors import Inputs
from rlzoo.torch_tools.tolerance import Tolerance, differences

# Relative to a tensor's largest value, taken to be at least `_LEAST_SIZE`.
TOLERANCE, _LEAST_SIZE = 1e-4, 0.05
#: The tolerance for what must not change at all.
UNCHANGED = 1e-12


class Failure(Exception):
    """A property does not hold. The message says where and by how much."""


class Mismatch(Failure):
    """Two ways to compute a result disagree, which may yet be rounding."""


class Skip(Exception):
    """A property does not apply. The message says why."""


class Ensured(Skip):
    """A property holds, but rlzoo's own way of calling the code would make it hold anyway."""


def require_same(got: Inputs, wanted: Inputs, when: str, tolerance: float = TOLERANCE) -> None:
    """Fail on the entry that differs most, relative to its size."""
    if (name := Tolerance(tolerance, _LEAST_SIZE).worst(got, wanted)) is None:
        return
    if name not in got or got[name].shape != wanted[name].shape:
        found = f"has shape {tuple(got[name].shape)}" if name in got else "is missing"
        raise Failure(f"{name} {found} instead of {tuple(wanted[name].shape)} {when}")
    gap = differences(got[name], wanted[name])
    message = f"{name} differs by {gap.max():.3g} at {position(gap == gap.max())} {when}"
    raise Failure(message) if tolerance == UNCHANGED else Mismatch(message)


def position(flags: Tensor) -> list[int]:
    """The index of the first true entry."""
    return flags.nonzero()[0].tolist()
