"""Copying a module that may hold tensors besides its parameters and buffers."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from rlzoo.errors import RlzooError, first_line
from rlzoo.torch_tools.nested import tensors_in

M = TypeVar("M", bound=nn.Module)

#: The attributes that every module has.
MODULE_REGISTERS = frozenset(vars(nn.Module()))
_DEEPEST_HELPER = 3
_DEEPEST_SETTINGS = 8


def attribute_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """What one module holds in plain attributes, which no state dict has."""
    for name, value in vars(module).items():
        if name not in MODULE_REGISTERS and isinstance(value, Tensor | list | tuple | dict):
            yield from tensors_in(value, name).items()


def shallow_copy(module: M) -> M:
    """A new module on the same children and tensors, whose children can be swapped on their own."""
    twin: Any = copy.copy(module)
    # Otherwise the two would share the dicts in which a module lists its children and hooks.
    state = twin.__getstate__().items()
    twin.__setstate__(
        {name: value.copy() for name, value in state if isinstance(value, dict | set)}
    )
    return cast(M, twin)


def copied(model: M, name: str, *, shared: bool = False, live: bool = False) -> M:
    """A deep copy; with `shared`, on the same parameters.

    deepcopy refuses the results of earlier calls, which weight_norm and many users leave on a
    module. They are detached, and with `live` made to take gradients again.
    """
    memo: dict[int, Any] = {id(p): p for p in model.parameters()} if shared else {}
    for module in model.modules():
        for tensor in _left_behind(module):
            if not tensor.is_leaf:
                memo[id(tensor)] = tensor.detach().clone().requires_grad_(live)
    parts = {id(x) for x in (*model.modules(), *model.parameters(), *model.buffers())}
    functions = {id(f): f for m in model.modules() for f in _closures(m, parts)}
    memo |= {key: _with_own_cells(f) for key, f in functions.items()}
    try:
        twin = deep_copy(model, memo)
    except (RuntimeError, TypeError, KeyError) as error:
        raise RlzooError(f"{name} cannot be copied: {first_line(error)}") from error
    for key in functions:
        for cell in memo[key].__closure__:
            if (held := _content(cell)) is not None:
                cell.cell_contents = memo.get(id(held), held)
    return twin


def deep_copy(model: M, memo: dict[int, Any]) -> M:
    """copy.deepcopy, also of dicts that raise KeyError when it asks them for `__deepcopy__`."""
    held = (x for module in model.modules() for x in vars(module).values())
    dicts = {id(found): found for x in held for found in _attribute_dicts(x)}
    memo |= {key: type(found).__new__(type(found)) for key, found in dicts.items()}
    twin = copy.deepcopy(model, memo)
    for key, found in dicts.items():
        for name, value in found.items():
            memo[key][name] = copy.deepcopy(value, memo)
        for name, value in vars(found).items():
            vars(memo[key])[name] = copy.deepcopy(value, memo)
    return twin


def _attribute_dicts(value: object, depth: int = 0) -> Iterator[dict[Any, Any]]:
    """The dicts with `__getattr__ = dict.__getitem__` in this value, or in its own dicts."""
    if not isinstance(value, dict) or depth > _DEEPEST_SETTINGS:
        return
    try:
        hasattr(value, "__deepcopy__")
    except KeyError:
        yield value
    for inner in value.values():
        yield from _attribute_dicts(inner, depth + 1)


def _left_behind(holder: object, depth: int = 0) -> Iterator[Tensor]:
    """The tensors in a module's attributes, and in helpers such as its last distribution."""
    for name, value in vars(holder).items():
        if name in MODULE_REGISTERS and isinstance(holder, nn.Module):
            continue
        items = value.values() if isinstance(value, dict) else [value]
        for item in value if isinstance(value, list | tuple) else items:
            if isinstance(item, Tensor | list | tuple | dict):
                yield from tensors_in(item).values()
            elif depth < _DEEPEST_HELPER and hasattr(item, "__dict__") and not callable(item):
                yield from _left_behind(item, depth + 1)


def _closures(module: nn.Module, parts: set[int]) -> Iterator[FunctionType]:
    """Functions such as `lambda x: self.norm(x)`, which deepcopy would leave on the original."""
    for value in vars(module).values():
        for held in value if isinstance(value, list | tuple) else [value]:
            cells = held.__closure__ if isinstance(held, FunctionType) else None
            if any(id(_content(cell)) in parts for cell in cells or ()):
                yield held


def _content(cell: CellType) -> Any:
    """None for a variable that has no value yet."""
    with suppress(ValueError):
        return cell.cell_contents


def _with_own_cells(f: FunctionType) -> FunctionType:
    cells = tuple(CellType(_content(cell)) for cell in f.__closure__ or ())
    twin = FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__, cells)
    twin.__kwdefaults__ = f.__kwdefaults__
    vars(twin).update(vars(f))
    return twin
