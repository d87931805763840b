"""The values that a user's objects hold besides layers, and undoing what a call does to them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from torch import Tensor, nn

from rlzoo.custom.calling.holder import is_users, owner
from rlzoo.torch_tools.private import (
    version_of,
)
from rlzoo.vocabulary import LOG_STD, MEAN, NORMALISER, SPREAD, meaning, says

#: The dotted path of an object, and the name of its attribute.
Key = tuple[str, str]

_REGISTERS = frozenset(vars(nn.Module()))
_NO_HELPERS = (nn.Module, type, FunctionType, MethodType, ModuleType, gymnasium.Env)
# Larger tensors and longer lists are replay buffers, to which acting at most appends.
_LARGEST_KEPT, _LONGEST_KEPT = 1_000_000, 10_000
_STATISTIC = (NORMALISER | MEAN | SPREAD | LOG_STD) | meaning(
    "norm mu count counter sum sumsq avg max min"
)


def holder_at(network: nn.Module, path: str) -> Any:
    found: Any = network
    for name in filter(None, path.split(".")):
        parts = dict(found.named_children()) if isinstance(found, nn.Module) else {}
        found = parts[name] if name in parts else getattr(owner(found), name)
    return owner(found)


def attributes(network: nn.Module) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    for path, holder in _holders(network):
        own = {name: value for name, value in vars(holder).items() if name not in _REGISTERS}
        own |= dict(holder.named_buffers(recurse=False)) if isinstance(holder, nn.Module) else {}
        found |= {
            (path, n): v for n, v in own.items() if not isinstance(v, nn.Module | nn.Parameter)
        }
    return found


def dotted(key: Key) -> str:
    return ".".join(filter(None, key))


def is_statistic(key: Key) -> bool:
    """Running statistics are written and read again too, but are no memory of an episode."""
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
def left_unchanged(network: nn.Module) -> Iterator[list[Key]]:
    """Undo what a call rebinds, adds, appends or overwrites. The list then names what that was."""
    before = attributes(network)
    changed: list[Key] = []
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
        return bool([value.pop() for _ in range(len(value) - kept)])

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
