"""The values that a user's objects hold besides layers: finding, setting and restoring them."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from rlzoo.custom.calling.holder import is_users, owner
from rlzoo.errors import RlzooError, first_line, shorten
from rlzoo.torch_tools.copies import MODULE_REGISTERS
from rlzoo.torch_tools.private import buffers_of, children_of, version_of
from rlzoo.vocabulary import LOG_STD, MEAN, NORMALISER, SPREAD, meaning, says

#: The dotted path of an object, and the name of its attribute.
AttributeKey = tuple[str, str]

#: The options under this prefix set an attribute of the network once it is built.
SELF = "self."

_NO_HELPERS = (nn.Module, type, FunctionType, MethodType, ModuleType, gymnasium.Env)
# Larger tensors and longer lists are replay buffers, to which acting at most appends.
_LARGEST_KEPT, _LONGEST_KEPT = 1_000_000, 10_000
_STATISTIC = (NORMALISER | MEAN | SPREAD | LOG_STD) | meaning(
    "norm mu count counter sum sumsq avg max min"
)
#: A number is an array without axes.
AttributeValue = Tensor | np.ndarray[Any, Any]
_SETTABLE = (Tensor, np.ndarray, np.number, float, int, list, type(None))


def holder_at(network: nn.Module, path: str) -> Any:
    found: Any = network
    for name in filter(None, path.split(".")):
        parts = dict(found.named_children()) if isinstance(found, nn.Module) else {}
        found = parts[name] if name in parts else getattr(owner(found), name)
    return owner(found)


def attributes(network: nn.Module) -> dict[AttributeKey, Any]:
    found: dict[AttributeKey, Any] = {}
    for path, holder in _holders(network):
        own = {name: value for name, value in vars(holder).items() if name not in MODULE_REGISTERS}
        own |= dict(holder.named_buffers(recurse=False)) if isinstance(holder, nn.Module) else {}
        found |= {
            (path, n): v for n, v in own.items() if not isinstance(v, nn.Module | nn.Parameter)
        }
    return found


def dotted(key: AttributeKey) -> str:
    return ".".join(filter(None, key))


def is_statistic(key: AttributeKey) -> bool:
    """Whether the attribute holds running statistics, which change too but are no hidden state."""
    return says(dotted(key), _STATISTIC)


def _holders(network: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each object of the user's own classes, with its helpers, such as a normaliser or a buffer."""
    owners = {name: owner(m) for name, m in network.named_modules() if is_users(owner(m))}
    seen = set(map(id, owners.values()))
    for path, holder in owners.items():
        yield path, holder
        for name, value in list(vars(holder).items()):
            helps = is_users(value) and not isinstance(value, _NO_HELPERS)
            if helps and id(value) not in seen and hasattr(value, "__dict__"):
                seen.add(id(value))
                yield dotted((path, name)), value


@contextmanager
def left_unchanged(network: nn.Module) -> Iterator[list[AttributeKey]]:
    """Undo what the block does to attributes. Yields a list that then names the changed ones."""
    before = attributes(network)
    changed: list[AttributeKey] = []
    restorers = {key: _restorer(value) for key, value in before.items()}
    modes = [(m, m.training) for m in network.modules() if hasattr(m, "training")]
    try:
        yield changed
    finally:
        for key, value in attributes(network).items():
            if key not in before:
                delattr(holder_at(network, key[0]), key[1])
            elif value is not before[key]:
                setattr(holder_at(network, key[0]), key[1], before[key])
            else:
                continue
            changed.append(key)
        changed += [key for key, restore in restorers.items() if restore() and key not in changed]
        for module, training in modes:
            module.training = training


def _restorer(value: Any) -> Callable[[], bool]:
    """A function that puts the present contents back, and says whether they had changed."""
    kept: Any

    def tensor() -> bool:
        if changed := version_of(value) != version:
            value.detach().copy_(kept)
        return bool(changed)

    def array() -> bool:
        if changed := value.tobytes() != kept.tobytes():
            value[...] = kept
        return bool(changed)

    def short_list() -> bool:
        if changed := list(map(id, value)) != list(map(id, kept)):
            value.clear()
            value.extend(kept)
        return changed

    def long_list() -> bool:
        changed = len(value) > kept
        while len(value) > kept:
            value.pop()
        return bool(changed)

    if isinstance(value, Tensor) and value.numel() < _LARGEST_KEPT and not value.is_inference():
        version, kept = version_of(value), value.clone()
        return tensor
    if isinstance(value, np.ndarray) and value.size < _LARGEST_KEPT:
        kept = value.copy()
        return array
    if isinstance(value, list | deque):
        short = len(value) < _LONGEST_KEPT
        kept = list(value) if short else len(value)
        return short_list if short else long_list
    return lambda: False


def place_of(network: object, name: str) -> dict[Any, Any] | None:
    """The dict that holds this dotted attribute, if that is one that numbers can be put into."""
    if (holder := _holder_of(network, name)) is None:
        return None
    value = holder[name.rpartition(".")[2]]
    is_settable = isinstance(value, _SETTABLE) and not isinstance(value, bool | nn.Parameter)
    return holder if is_settable else None


def _holder_of(network: object, name: str) -> dict[Any, Any] | None:
    value: Any = network
    holder = None
    for key in name.split("."):
        holder = next((own for own in _dicts(owner(value)) if key in own), None)
        if holder is None:
            return None
        value = holder[key]
    return holder


def attribute(network: object, name: str) -> Any:
    place = place_of(network, name)
    assert place is not None
    return place[name.rpartition(".")[2]]


def set_attributes(network: object, values: Mapping[str, AttributeValue]) -> None:
    """Each in the form that the attribute has: a tensor, an array, a list or a number."""
    for name, value in values.items():
        if (place := place_of(network, name)) is None:
            raise RlzooError(f"the code has no attribute {shorten(name)} for its saved value.")
        key = name.rpartition(".")[2]
        place[key] = _like(place[key], value)


def set_options(network: object, values: Mapping[str, Any]) -> None:
    """Set attributes to what was typed. A list becomes a tensor for one that is None."""
    for name, value in values.items():
        if (holder := _holder_of(network, name)) is None:
            raise RlzooError(f"--set {SELF}{shorten(name)}: the network has no such attribute.")
        own = holder[key := name.rpartition(".")[2]]
        try:
            if isinstance(own, Tensor | np.ndarray):
                holder[key] = _like(own, torch.as_tensor(value).expand(own.shape))
            elif own is None and isinstance(value, list):
                holder[key] = torch.tensor(value, dtype=torch.float32)
            elif isinstance(own, int | float) and not isinstance(value, int | float):
                raise TypeError(f"it is a number, and {shorten(repr(value))} is none")
            else:
                holder[key] = value
        except (TypeError, ValueError, RuntimeError) as error:
            raise RlzooError(f"cannot set {SELF}{name}: {first_line(error)}") from None


def _dicts(value: Any) -> list[dict[Any, Any]]:
    """Where an object keeps its attributes. Properties are left alone, since they run code."""
    if isinstance(value, dict):
        return [value]
    if isinstance(value, nn.Module):
        return [vars(value), buffers_of(value), children_of(value)]
    return [] if callable(value) else [getattr(value, "__dict__", {})]


def _like(own: Any, value: AttributeValue) -> Any:
    if isinstance(own, Tensor | np.ndarray):
        tensor, like = torch.as_tensor(value), torch.as_tensor(own)
        tensor = tensor.reshape(like.shape) if tensor.numel() == like.numel() else tensor
        tensor = tensor.to(like.device, like.dtype if like.is_floating_point() else None, copy=True)
        return tensor if isinstance(own, Tensor) else tensor.numpy()
    if isinstance(own, list) or not value.shape:
        return value.tolist()
    return value.clone() if isinstance(value, Tensor) else value.copy()
