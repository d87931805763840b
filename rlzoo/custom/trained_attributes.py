"""Trained values that a user's object keeps in plain attributes, where no state dict has them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo.custom.calling.holder import owner
from rlzoo.errors import RlzooError, shorten
from rlzoo.torch_tools.private import (
    buffers_of,
    children_of,
)

#: A number is an array without axes.
Value = Tensor | np.ndarray[Any, Any]
_SETTABLE = (Tensor, np.ndarray, np.number, float, int, list, type(None))


def place_of(network: object, name: str) -> dict[Any, Any] | None:
    """The dict that holds this dotted attribute, if that is one that numbers can be put into."""
    value: Any = network
    holder = None
    for key in name.split("."):
        holder = next((own for own in _dicts(owner(value)) if key in own), None)
        if holder is None:
            return None
        value = holder[key]
    is_settable = isinstance(value, _SETTABLE) and not isinstance(value, bool | nn.Parameter)
    return holder if is_settable else None


def attribute(network: object, name: str) -> Any:
    place = place_of(network, name)
    assert place is not None
    return place[name.rpartition(".")[2]]


def set_attributes(network: object, values: Mapping[str, Value]) -> None:
    """Each in the form that the attribute has: a tensor, an array, a list or a number."""
    for name, value in values.items():
        if (place := place_of(network, name)) is None:
            raise RlzooError(f"the code has no attribute {shorten(name)} for its saved value.")
        key = name.rpartition(".")[2]
        place[key] = _like(place[key], value)


def _dicts(value: Any) -> list[dict[Any, Any]]:
    """Where an object keeps its attributes. Properties are left alone, since they run code."""
    if isinstance(value, dict):
        return [value]
    if isinstance(value, nn.Module):
        return [vars(value), buffers_of(value), children_of(value)]
    return [] if callable(value) else [getattr(value, "__dict__", {})]


def _like(own: Any, value: Value) -> Any:
    if isinstance(own, Tensor | np.ndarray):
        tensor, like = torch.as_tensor(value), torch.as_tensor(own)
        tensor = tensor.reshape(like.shape) if tensor.numel() == like.numel() else tensor
        tensor = tensor.to(like.device, like.dtype if like.is_floating_point() else None, copy=True)
        return tensor if isinstance(own, Tensor) else tensor.numpy()
    if isinstance(own, list) or not value.shape:
        return value.tolist()
    return value.clone() if isinstance(value, Tensor) else value.copy()
