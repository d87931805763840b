"""Limits on what a model may cost, as people write them: 250k, 1.5M, 40us."""

import re
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Literal

from rlzoo.errors import RlzooError, shorten
from rlzoo.text import duration_text

Given = str | float | None

_COUNTS = {"": 0, "k": 3, "m": 6, "g": 9, "b": 9, "t": 12}
_TIMES = {"ns": -9, "us": -6, "μs": -6, "ms": -3, "s": 0}
_AMOUNT = re.compile(r"((?:\d{1,3}(?:,\d{3})+|\d[\d_]*)?\.?\d*(?:e[-+]?\d{1,2})?)\s*(\D*)")
_MOST = 10**18


@dataclass(frozen=True)
class Budget:
    figure: Literal["params", "macs", "latency_s"]
    most: float
    #: The Actor's, for a latency.
    backend: str = "auto"

    @property
    def timed(self) -> bool:
        return self.figure == "latency_s"

    def text(self, amount: float) -> str:
        if self.timed:
            return duration_text(amount)
        return f"{amount:,} {'MACs' if self.figure == 'macs' else 'parameters'}"


def read_budget(
    params: Given, macs: Given, latency: Given, backend: str | None, prefix: str = ""
) -> Budget:
    """Read the one budget of the three that is given. `prefix` goes before names in a message."""
    if [params, macs, latency].count(None) != 2:
        raise RlzooError(f"give one budget: {prefix}params, {prefix}macs or {prefix}latency.")
    if latency is not None:
        return Budget("latency_s", read_time(f"{prefix}latency", latency), backend or "auto")
    if backend is not None:
        raise RlzooError(f"{prefix}backend has no effect without {prefix}latency.")
    if macs is not None:
        return Budget("macs", read_count(f"{prefix}macs", macs))
    return Budget("params", read_count(f"{prefix}params", params))


def read_count(what: str, given: Given) -> int:
    """A number of parameters or MACs."""
    amount = _amount(given, _COUNTS)
    if amount is None or amount < 1 or amount != int(amount):
        raise RlzooError(
            f"{what} takes a positive count such as 50000, 250k or 1.5M, "
            f"not {shorten(repr(given))}."
        )
    return int(amount)


def read_time(what: str, given: Given) -> float:
    """Read a time in seconds. A number is seconds already, and text must have its unit."""
    if (amount := _amount(given, _TIMES)) is None:
        raise RlzooError(
            f"{what} takes a positive time with its unit, such as 40us or 2ms, "
            f"not {shorten(repr(given))}."
        )
    return float(amount)


def _amount(given: object, powers: dict[str, int]) -> Decimal | None:
    if isinstance(given, Real) and not isinstance(given, bool):
        return Decimal(str(float(given))) if 0 < float(given) <= _MOST else None
    found = _AMOUNT.fullmatch(str(given).strip().casefold()[:100])
    if not found or found[2] not in powers or not re.match(r"\.?\d", found[1]):
        return None
    # A Decimal, since 1.1 * 1000 is no whole float.
    amount = Decimal(re.sub("[,_]", "", found[1])).scaleb(powers[found[2]])
    return amount if 0 < amount <= _MOST else None
