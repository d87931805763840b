"""Holding the arguments of `imagine` to what a transition model reads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlzoo.contract.actions import ActionLayout
from rlzoo.errors import RlzooError
from rlzoo.torch_tools.tensors import Inputs, Tensors


def checked_entry(state: Inputs, name: str, shape: tuple[int, ...]) -> Tensor:
    """The entry of `state` that a step starts from, [..., *shape]."""
    value = state.get(name) if isinstance(state, Mapping) else None
    if not isinstance(value, Tensor) or value.shape[value.dim() - len(shape) :] != shape:
        wanted = ", ".join(map(str, ("...", *shape)))
        raise RlzooError(
            f"the state needs `{name}` [{wanted}], from a call's outputs or from an imagined step."
        )
    return value


def checked_action(
    layout: ActionLayout, action: Any, leading: tuple[int, ...], device: torch.device
) -> Tensors:
    """An action that is nested as its space is, as the inputs that ActionFeatures reads."""
    taken = {}
    for leaf in layout.leaves:
        name, shape = leaf.key("action"), (*leading, *leaf.shape)
        try:
            taken[name] = torch.as_tensor(leaf.pick(action), device=device)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            raise RlzooError(
                f"{name} must be a tensor or an array of shape {shape}, in an action that is "
                "nested as its space is."
            ) from error
        if taken[name].shape != shape:
            raise RlzooError(f"{name} has shape {tuple(taken[name].shape)}, but needs {shape}.")
    return taken
