"""Copying a module that may hold tensors besides its parameters and buffers."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from rlzoo.errors import RlzooError, first_line
from rlzoo.torch_tools.nested import tensors_in

M = TypeVar("M", bound=nn.Module)

_REGISTERS = frozenset(vars(nn.Module()))


def attribute_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """What one module holds in plain attributes, which no state dict has."""
    for name, value in vars(module).items():
        if name not in _REGISTERS and isinstance(value, Tensor | list | tuple | dict):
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
        for _, tensor in attribute_tensors(module):
            if not tensor.is_leaf:
                memo[id(tensor)] = tensor.detach().clone().requires_grad_(live)
    try:
        return copy.deepcopy(model, memo)
    except (RuntimeError, TypeError) as error:
        raise RlzooError(f"{name} cannot be copied: {first_line(error)}") from error
