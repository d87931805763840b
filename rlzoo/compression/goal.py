"""What `shrink` is asked for. Reading it needs no torch, so a mistyped flag is told at once."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from rlzoo import limits
from rlzoo.catalog.budgets import Given, read_count, read_share, read_size, read_time
from rlzoo.errors import RlzooError, choose, shorten
from rlzoo.text import duration_text

SECONDS = 120.0
#: For the verdict.
EPISODES = 30


@dataclass(frozen=True)
class SizeLimit:
    figure: Literal["flash_bytes", "params", "latency_s"]
    most: float

    def text(self, amount: float) -> str:
        if self.figure == "latency_s":
            return duration_text(amount)
        return f"{amount:,.0f} {'parameters' if self.figure == 'params' else 'bytes of flash'}"


@dataclass(frozen=True)
class Goal:
    limit: SizeLimit | None
    #: The share of the teacher's return to keep, counted from a random policy's.
    keep: float | None
    dtype: str
    #: How long to train. `rounds` comes first, if it is given.
    seconds: float
    rounds: int | None


def read_goal(
    flash: Given,
    params: Given,
    latency: Given,
    keep: Given,
    *,
    dtype: str,
    seconds: float,
    rounds: int | None,
    prefix: str = "",
) -> Goal:
    """`prefix` goes before the names in a message."""
    budgets = f"{prefix}flash, {prefix}params or {prefix}latency"
    given = 3 - [flash, params, latency].count(None)
    if given > 1:
        raise RlzooError(f"give only one of {budgets}.")
    if not given and keep is None:
        raise RlzooError(f"say how small: give {budgets}, or the share to {prefix}keep.")
    limit = None
    if flash is not None:
        limit = SizeLimit("flash_bytes", read_size(f"{prefix}flash", flash))
    elif params is not None:
        limit = SizeLimit("params", read_count(f"{prefix}params", params))
    elif latency is not None:
        limit = SizeLimit("latency_s", read_time(f"{prefix}latency", latency))
    if not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise RlzooError(f"{prefix}seconds takes a positive number, not {shorten(repr(seconds))}.")
    return Goal(
        limit,
        None if keep is None else read_share(f"{prefix}keep", keep),
        choose(f"{prefix}dtype", str(dtype).removeprefix("torch."), ("int8", "float32")),
        float(seconds),
        None if rounds is None else limits.count(f"{prefix}rounds", rounds, limits.EPISODES),
    )
