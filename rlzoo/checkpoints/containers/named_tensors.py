"""The tensors in what `read_torch_file` returns, under the names that a state dict gives them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlzoo import limits
from rlzoo.checkpoints.containers.pickled_values import JAX_ARRAYS, as_array
from rlzoo.checkpoints.containers.pickles import PickledName, PickledObject
from rlzoo.custom.calling.attributes import AttributeValue
from rlzoo.errors import RlzooError, shorten
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.vocabulary import OPTIMISER_KEYS

_HOLDERS = (dict, list, PickledObject)
_ARRAYS = ("_reconstruct", "_frombuffer", *JAX_ARRAYS)
_DEEPEST_VALUE = 4
# A longer list is a log or a replay buffer.
_LONGEST_TUPLE = 6


class _Child(NamedTuple):
    name: str
    value: Any
    is_buffer: bool = False


def named_tensors(content: Any) -> Tensors:
    """The tensors in dicts and in modules that were saved whole, at any depth, by dotted name.

    An optimiser's are left out, and so are loose ones in a list or an object, such as a replay
    buffer's.
    """
    return checked_tensors({found.name: found.value for found in _tensors(content)})


def named_buffers(content: Any) -> set[str]:
    """The names that are known to be buffers, as they are in a module that was saved whole."""
    return {found.name for found in _tensors(content) if found.is_buffer}


def arrays_as_tensors(content: Any) -> Any:
    """A copy of nested dicts and lists, with a tensor for each NumPy or JAX array of numbers."""
    # A pickle may name one value any number of times, and build many arrays on the same bytes.
    done: dict[int, Any] = {}
    size = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal size
        if id(value) in done or depth > limits.CHECKPOINT_DEPTH:
            return done.get(id(value))
        done[id(value)] = None
        result, is_array = value, isinstance(value, PickledObject) and value.kind in _ARRAYS
        if isinstance(fields := _pytree_fields(value) or value, dict):
            result = {key: convert(item, depth + 1) for key, item in fields.items()}
        elif isinstance(value, list):
            result = [convert(item, depth + 1) for item in value]
        elif is_array and isinstance(array := _as_value(value), np.ndarray):
            size += array.nbytes
            limits.within(size, limits.CHECKPOINT_BYTES, "the size of its tensors in bytes")
            result = torch.from_numpy(array)
        done[id(value)] = result
        return result

    return convert(content, 0)


def _pytree_fields(value: Any) -> Any:
    """The dict that a FrozenDict, a record of Brax's or a TrainState stands for, or None."""
    if not isinstance(value, PickledObject):
        return None
    if value.kind == "FrozenDict":
        return value.args[0] if value.args else value.state["_dict"]
    is_train_state = isinstance(value.state, dict) and "params" in value.state
    is_record = isinstance(value.maker, PickledName) and value.maker.module.startswith("brax.")
    return value.state if is_train_state or is_record else None


def without_optimiser(tensors: Tensors) -> Tensors:
    """For dotted names: without the state that an optimiser keeps for each parameter."""
    parts = (name.rpartition(".") for name in tensors)
    states = {holder for holder, _, own in parts if holder and own in OPTIMISER_KEYS}
    return {name: x for name, x in tensors.items() if name.rpartition(".")[0] not in states}


def in_layer_order(tensors: Tensors) -> Tensors:
    """Sorted as an nn.Sequential is: `net.2` before `net.10`, and a weight before its bias."""

    def position(name: str) -> tuple[list[str], bool, str]:
        module, _, own = name.rpartition(".")
        padded = re.sub(r"\d+", lambda number: number[0].zfill(12), module)
        return padded.split("."), own != "weight", own

    return {name: tensors[name] for name in sorted(tensors, key=position)}


def loose_values(content: Any) -> dict[str, AttributeValue]:
    """What dicts, tuples and objects hold besides layers: arrays, numbers and lists of numbers too.

    Scripts keep a normaliser's statistics in any of these forms.
    """
    found: dict[str, AttributeValue] = {}
    waiting: list[tuple[tuple[str, ...], Any]] = [((), content)]
    # A pickle may name one value any number of times.
    seen: dict[int, AttributeValue | None] = {id(content): None}
    for path, holder in waiting:
        entries = holder.items or holder.state if isinstance(holder, PickledObject) else holder
        if (
            isinstance(entries, list)
            and len(entries) <= _LONGEST_TUPLE
            and seen[id(holder)] is None
        ):
            entries = dict(enumerate(entries))
        if not isinstance(entries, dict) or is_optimiser(entries):
            continue
        for key, value in entries.items():
            if id(value) not in seen:
                seen[id(value)] = _as_value(value)
                if len(path) < _DEEPEST_VALUE:
                    waiting.append(((*path, str(key)), value))
            if (known := seen[id(value)]) is not None:
                found[".".join((*path, str(key)))] = known
    return found


def _as_value(value: Any) -> AttributeValue | None:
    if isinstance(value, bool):
        return None
    # An array of objects, or a number that no tensor can hold, is nothing that a network reads.
    with suppress(RlzooError, TypeError, ValueError, LookupError, AttributeError, OverflowError):
        if isinstance(value, Tensor):
            return checked_tensors({"": value})[""]
        if isinstance(value, PickledObject) and value.kind in (*_ARRAYS, "scalar"):
            return as_array(value).copy()
        if all(isinstance(x, int | float) for x in (value if isinstance(value, list) else [value])):
            return array if (array := np.array(value)).dtype.kind in "if" else None
    return None


def module_attributes(value: Any) -> dict[Any, Any]:
    """The attributes of an nn.Module that was saved whole; none for anything else."""
    state = value.state if isinstance(value, PickledObject) else None
    return state if isinstance(state, dict) and "_modules" in state else {}


def _tensors(content: Any) -> Iterator[_Child]:
    ways = _ways_to_tensors(content)
    visits, tensors = count(1), count(1)
    # The same state dict or module may stand under several names; another object only once.
    closed: set[int] = set()

    def visit(holder: Any, path: tuple[str, ...]) -> Iterator[_Child]:
        limits.within(len(path), limits.CHECKPOINT_DEPTH, "the nesting of its dicts")
        closed.add(id(holder))
        for name, value, is_buffer in ways[id(holder)]:
            limits.within(next(visits), limits.PICKLE_STEPS, "the number of its entries")
            if isinstance(value, Tensor):
                limits.within(next(tensors), limits.TENSORS, "its number of tensors")
                yield _Child(".".join((*path, name)), value, is_buffer)
            elif id(value) not in closed:
                yield from visit(value, (*path, name))
        if not isinstance(holder, PickledObject) or module_attributes(holder):
            closed.remove(id(holder))

    return visit(content, ()) if id(content) in ways else iter(())


def _ways_to_tensors(content: Any) -> dict[int, list[_Child]]:
    """For each holder that leads to a tensor, by its id, the children that do."""
    children: dict[int, list[_Child]] = {}
    parents: dict[int, list[int]] = defaultdict(list)
    waiting, fruitful = [content], []
    while waiting:
        if id(holder := waiting.pop()) in children:
            continue
        children[id(holder)] = _children(holder)
        for child in children[id(holder)]:
            parents[id(child.value)].append(id(holder))
            if isinstance(child.value, Tensor):
                fruitful.append(id(child.value))
            else:
                waiting.append(child.value)
    for found in fruitful:
        fruitful += parents.pop(found, [])
    leads = set(fruitful)
    return {
        holder: [child for child in own if id(child.value) in leads]
        for holder, own in children.items()
        if holder in leads
    }


def _children(holder: Any) -> list[_Child]:
    if attributes := module_attributes(holder):
        unsaved = attributes.get("_non_persistent_buffers_set", [])
        # Before protocol 4, a set is a call with a list.
        unsaved = unsaved.args[0] if isinstance(unsaved, PickledObject) else unsaved
        unsaved = {name for name in unsaved if isinstance(name, str)}
        return [
            _Child(child.name, child.value, part == "_buffers")
            for part in ("_parameters", "_buffers", "_modules")
            for child in _entries(attributes.get(part), (Tensor, PickledObject))
            if child.name not in unsaved
        ]
    if isinstance(holder, PickledObject):
        return _entries(holder.items, (Tensor, *_HOLDERS)) or _entries(holder.state, _HOLDERS)
    return _entries(holder, _HOLDERS if isinstance(holder, list) else (Tensor, *_HOLDERS))


def _entries(holder: Any, kinds: tuple[type, ...]) -> list[_Child]:
    if not isinstance(holder, dict | list) or is_optimiser(holder):
        return []
    pairs = holder.items() if isinstance(holder, dict) else enumerate(holder)
    return [
        _Child(str(key), value)
        for key, value in pairs
        if isinstance(key, str | int) and isinstance(value, kinds)
    ]


def checked_tensors(tensors: dict[Any, Any]) -> dict[str, Tensor]:
    """A state dict whose tensors are dense and no larger than the bytes behind them."""
    limits.within(len(tensors), limits.TENSORS, "its number of tensors")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or tensor.layout != torch.strided or tensor.is_meta:
            raise TypeError("a state dict was expected")
        if tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes():
            raise RlzooError(f"the tensor {shorten(name)} claims more values than it holds.")
    return {name: tensor.detach() for name, tensor in tensors.items()}


def is_optimiser(value: Any) -> bool:
    return isinstance(value, dict) and any(key in value for key in OPTIMISER_KEYS)
