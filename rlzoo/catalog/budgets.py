"""Limits on what a model may cost, as people write them: 250k, 1.5M, 40us, 16KB."""

import re
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Literal

from rlzoo.errors import RlzooError, shorten
from rlzoo.text import duration_text

Given = str | float | None

_COUNTS = {"": "1", "k": "1e3", "m": "1e6", "g": "1e9", "b": "1e9", "t": "1e12"}
_TIMES = {"ns": "1e-9", "us": "1e-6", "μs": "1e-6", "ms": "1e-3", "s": "1"}
# A data sheet's kilobyte is 1,024 bytes.
_SIZES = {
    **dict.fromkeys(("", "b", "bytes"), "1"),
    **dict.fromkeys(("k", "kb", "kib"), "1024"),
    **dict.fromkeys(("m", "mb", "mib"), "1048576"),
}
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


def read_size(what: str, given: Given) -> int:
    """A number of bytes."""
    amount = _amount(given, _SIZES)
    if amount is None or amount < 1:
        raise RlzooError(
            f"{what} takes a size such as 16KB, 1.5MB or 2048, not {shorten(repr(given))}."
        )
    return int(amount)


def read_share(what: str, given: Given) -> float:
    """A share above 0 and up to 1, from 95% or 0.95."""
    amount = _amount(given, {"": "1", "%": "0.01"})
    if amount is None or amount > 1:
        raise RlzooError(
            f"{what} takes a share up to 100%, such as 95% or 0.95, not {shorten(repr(given))}."
        )
    return float(amount)


def _amount(given: object, units: dict[str, str]) -> Decimal | None:
    if isinstance(given, Real) and not isinstance(given, bool):
        return Decimal(str(float(given))) if 0 < float(given) <= _MOST else None
    found = _AMOUNT.fullmatch(str(given).strip().casefold()[:100])
    if not found or found[2] not in units or not re.match(r"\.?\d", found[1]):
        return None
    # A Decimal, since 1.1 * 1000 is no whole float.
    amount = Decimal(re.sub("[,_]", "", found[1])) * Decimal(units[found[2]])
    return amount if 0 < amount <= _MOST else None
