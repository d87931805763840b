"""Checking what a caller hands to an Actor. Arrays of the right shape and dtype skip all this."""

from typing import Any

import numpy as np
import torch

from rlzoo.contract.ports import Port
from rlzoo.errors import RlzooError
from rlzoo.runtime.buffers import Array


def conformed(name: str, value: Any, target: Array, port: Port | None = None) -> Array:
    """`value` as an array that can be written to `target` with nothing broadcast or cut off."""
    try:
        array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise RlzooError(f"{name} must be an array of numbers, not {type(value).__name__}.")
    if port is not None and array.shape != target.shape:
        array = port.arranged(torch.from_numpy(array.copy())).numpy()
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
