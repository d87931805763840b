"""Checking what a caller hands to an Actor. Arrays of the right shape and dtype skip all this."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rlzoo.catalog.factories import FACTORIES
from rlzoo.errors import RlzooError, shorten
from rlzoo.nn.model import Model
from rlzoo.runtime.buffers import Array
from rlzoo.spaces.describe import describe

# How the keys end of options that change no tensor's shape.
_BEHAVIOUR = (
    *("activation", "scale", "offset", "flatten", "layout", "temperature", "rescale"),
    *("_min", "_max", "_bound", "_clip", "_eps", "expln", "head.kind", "core.memory"),
)


def conformed(name: str, value: Any, target: Array, transposable: bool = False) -> Array:
    """`value` as an array that can be written to `target` with nothing broadcast or cut off."""
    try:
        array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise RlzooError(f"{name} must be an array of numbers, not {type(value).__name__}.")
    if transposable and array.shape != target.shape and array.ndim == 4:
        turned = (np.moveaxis(array, -1, 1), np.moveaxis(array, 1, -1))
        array = next((other for other in turned if other.shape == target.shape), array)
    if array.shape != target.shape:
        unbatched = array.shape == target.shape[1:]
        raise RlzooError(
            f"{name} has shape {array.shape}, but this Actor needs {target.shape}: "
            f"num_envs={len(target)} comes first."
            + (" For a single environment, add the axis: x[None]." if unbatched else "")
        )
    if target.dtype == bool and array.dtype != bool and ((array != 0) & (array != 1)).any():
        raise RlzooError(f"{name} must be bool, or hold only 0 and 1.")
    if target.dtype.kind in "iu" and not np.can_cast(array.dtype, target.dtype):
        with np.errstate(invalid="ignore"):
            if (array.astype(target.dtype) != array).any():
                raise RlzooError(
                    f"{name} holds {array.dtype} values that do not fit the space's "
                    f"{target.dtype}. Pass them as the environment gives them; the model scales."
                )
    return array


def require_within(name: str, choices: Array, low: Array, high: Array) -> None:
    outside = (choices < low) | (choices > high)
    if np.count_nonzero(outside):
        raise RlzooError(f"{name} holds {choices[outside][0]}, which is not in its space.")


def require_same_weights(ours: Model, theirs: Model) -> Mapping[str, torch.Tensor]:
    """Their state dict, if it has each of our tensors and acts through no other."""
    if not isinstance(theirs, Model):
        raise RlzooError(f"load_weights takes an rlzoo.Model, not {type(theirs).__name__}.")
    own, given = ours.state_dict(), theirs.state_dict()
    for name in (*own, *theirs.for_inference().state_dict()):
        shapes = [tuple(d[name].shape) if name in d else "absent" for d in (given, own)]
        if shapes[0] != shapes[1]:
            raise RlzooError(
                f"load_weights needs the Actor's architecture, but {name} is {shapes[0]} in the "
                f"given model and {shapes[1]} in the Actor's. Nothing was loaded."
            )
    if theirs.act_space != ours.act_space:
        raise RlzooError(
            f"load_weights needs the Actor's action space, {shorten(describe(ours.act_space))}, "
            f"but the given model has {shorten(describe(theirs.act_space))}. Nothing was loaded."
        )
    behaviour = _behaviour(ours)
    for key, value in _behaviour(theirs).items():
        if (expected := behaviour.get(key, value)) != value:
            raise RlzooError(
                f"load_weights needs the Actor's architecture, but {key} is {value} in the given "
                f"model and {expected} in the Actor's. Nothing was loaded."
            )
    return {name: given[name] for name in own}


def _behaviour(model: Model) -> dict[str, Any]:
    """The built-in options that change what the same weights compute."""
    if model.recipe is None or model.recipe.factory not in FACTORIES:
        return {}
    stated = model.recipe.options
    return {key: stated[key] for key in model.options if key.endswith(_BEHAVIOUR)}
