"""The types of option values, each forgiving the ways in which people write it."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field

from rlzoo import limits
from rlzoo.catalog.options.calls import ACTIVATIONS, INITIALISERS, Signatures, parse_call
from rlzoo.catalog.options.declaration import Widens

T = TypeVar("T")


def _listed(value: Any) -> Any:
    return [value] if type(value) is int else value


def _unset(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in ("none", "auto", "unset") else value


def _word(value: Any) -> Any:
    return value.lower().replace("_", "-") if isinstance(value, str) else value


def _kind_or_auto(value: Any) -> Any:
    return "none" if value is None else "auto" if value == "unset" else _word(value)


def _call(table: Signatures, absent: str) -> Callable[[Any], Any]:
    def canonical(value: Any) -> Any:
        # torch's own classes and functions (nn.Tanh, nn.init.zeros_) stand for their names.
        if callable(value) and getattr(value, "__module__", "").startswith("torch.nn"):
            value = getattr(value, "__name__", value)
        value = absent if value is None else value
        return str(parse_call(value, table)) if isinstance(value, str) else value

    return canonical


def _or_inherit(validator: Callable[[Any], Any]) -> BeforeValidator:
    return BeforeValidator(
        lambda value: None if value in (None, "auto", "unset") else validator(value)
    )


def _filters(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    rows = [value] if value and type(value[0]) is int else value
    if not 0 < len(rows) <= limits.LAYERS:
        raise ValueError(f"give between 1 and {limits.LAYERS:,} filters")
    for number, row in enumerate(rows, 1):
        if not _is_filter(row):
            raise ValueError(
                f"filter {number} must be [channels, kernel, stride] with an optional padding. "
                "Kernel and stride are positive integers or [rows, columns]; padding is same, "
                "valid or a number."
            )
    return [[_word(item) for item in row] for row in rows]


def _is_filter(row: Any) -> bool:
    def size(item: Any, least: int = 1) -> bool:
        return type(item) is int and least <= item <= limits.WIDTH

    def sizes(item: Any) -> bool:
        return size(item) or (isinstance(item, list) and len(item) == 2 and all(map(size, item)))

    return (
        isinstance(row, list)
        and len(row) in (3, 4)
        and size(row[0])
        and all(map(sizes, row[1:3]))
        and all(_word(pad) in ("same", "valid") or size(pad, 0) for pad in row[3:])
    )


def _pools(value: Any) -> Any:
    for number, row in enumerate(value if isinstance(value, list) else (), 1):
        is_whole = isinstance(row, list) and all(type(item) is int for item in row)
        is_pool = is_whole and len(row) == 3 and 0 < min(row[:2]) <= max(row) <= limits.WIDTH
        if row != [] and not (is_pool and 0 <= 2 * row[2] <= row[0]):
            raise ValueError(
                f"pool {number} must be [kernel, stride, padding], with a padding of at most half "
                "the kernel, or [] for none."
            )
    return value


def _names(value: Any) -> Any:
    if isinstance(value, bool) or value is None:
        return value
    return [str(item) for item in (value if isinstance(value, list) else [value])]


#: A number of things that `fit` leaves alone, such as quantiles.
Count = Annotated[int, Field(ge=1, le=limits.WIDTH)]
Counts = Annotated[list[Count], Field(max_length=limits.LAYERS), BeforeValidator(_listed)]
#: The size of a layer, which `fit` scales.
Width = Annotated[Count, Widens()]
Depth = Annotated[int, Field(ge=1, le=limits.LAYERS)]
Real = Annotated[float, Field(ge=-1e30, le=1e30)]
#: Stands in for an epsilon of 0, which no option takes. It changes no float32 that could be a std.
LEAST_POSITIVE = 1e-30
Positive = Annotated[float, Field(ge=LEAST_POSITIVE, le=1e30)]
Widths = Annotated[list[Width], Field(max_length=limits.LAYERS), BeforeValidator(_listed)]
Maybe = Annotated[T | None, BeforeValidator(_unset)]
Word = Annotated[T, BeforeValidator(_word)]
KindOrAuto = Annotated[T, BeforeValidator(_kind_or_auto)]
KeyNames = Annotated[T, BeforeValidator(_names)]
Filters = Annotated[list[list[Any]], BeforeValidator(_filters)]
Pools = Annotated[list[list[int]], Field(max_length=limits.LAYERS), BeforeValidator(_pools)]
Activation = Annotated[str, BeforeValidator(_call(ACTIVATIONS, "none"))]
Init = Annotated[str, BeforeValidator(_call(INITIALISERS, "default"))]
ActivationOverride = Annotated[str | None, _or_inherit(_call(ACTIVATIONS, "none"))]
InitOverride = Annotated[str | None, _or_inherit(_call(INITIALISERS, "default"))]
