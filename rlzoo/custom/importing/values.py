"""Reading and setting the values of a script that has run, by their paths."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import reduce
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from rlzoo.custom.importing.program import Target
from rlzoo.custom.importing.source import Source
from rlzoo.custom.importing.stand_ins import Absent, Deferred
from rlzoo.errors import RlzooError, first_line

MISSING: Any = object()
Namespaces = Callable[[Source], MutableMapping[str, Any]]


def weights_in(value: Any, depth: int = 2) -> list[torch.Tensor]:
    """The parameters of a network, or of the networks that an object holds."""
    if issubclass(type(value), nn.Module):
        return list(value.parameters())
    if issubclass(type(value), torch.Tensor):
        return [value] if value.requires_grad else []
    if not depth or issubclass(type(value), Absent | Deferred | type | ModuleType):
        return []
    if type(value) in (list, tuple, dict):
        parts = list(value.values() if type(value) is dict else value)[:64]
    else:
        parts = list(getattr(value, "__dict__", {}).values())
    return [weights for part in parts for weights in weights_in(part, depth - 1)]


def _part(holder: Any, name: str) -> Any:
    if holder is MISSING or issubclass(type(holder), Absent | Deferred):
        return MISSING
    if isinstance(holder, Mapping) and name in holder:
        return holder[name]
    return getattr(holder, name, MISSING)


def value_at(target: Target, namespaces: Namespaces) -> Any:
    assert target.source is not None
    name, *steps = target.path.split(".")
    return reduce(_part, steps, namespaces(target.source).get(name, MISSING))


def set_at(target: Target, value: Any, namespaces: Namespaces) -> None:
    assert target.source is not None
    inside, _, name = target.path.rpartition(".")
    holder = (
        value_at(target._replace(path=inside), namespaces) if inside else namespaces(target.source)
    )
    if (before := value_at(target, namespaces)) is MISSING:
        raise RlzooError(f"--set {target.path}: the script's {inside} has no {name}.")
    try:
        if isinstance(before, torch.Tensor):
            value = before.new_tensor(value).expand_as(before).clone()
        elif isinstance(before, np.ndarray):
            value = np.broadcast_to(np.asarray(value, before.dtype), before.shape).copy()
        elif isinstance(before, tuple):
            value = tuple(value)
        elif isinstance(before, int | float) and not isinstance(value, int | float):
            raise TypeError(f"it is a number, and {value!r} is none")
        if isinstance(holder, MutableMapping):
            holder[name] = value
        else:
            setattr(holder, name, value)
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise RlzooError(f"cannot set {target.path}: {first_line(error)}") from None
