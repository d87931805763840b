"""What an Actor aims for, or how much it explores: one number, or one for each environment."""

from numbers import Real
from typing import Any

import numpy as np
import torch

from rlzoo.errors import RlzooError, shorten
from rlzoo.torch_tools.tensors import Array

Level = float | Array


def checked_level(name: str, value: Any, most: float, num_envs: int, least: float = 0) -> Level:
    """A float, or a read-only copy: a change in place would not reach the back end."""
    given = value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value
    levels = np.array(given, object)
    if not all(isinstance(level, Real) and least <= float(level) <= most for level in levels.flat):
        raise RlzooError(
            f"{name} must be between {least:g} and {most:g}, not {shorten(repr(value))}."
        )
    if not levels.ndim:
        return float(levels.item())
    if levels.shape not in ((num_envs,), (num_envs, 1)):
        raise RlzooError(
            f"{name} has shape {levels.shape}, but must be one number, or one for each of the "
            f"{num_envs:,} environments."
        )
    levels = levels.astype(float).reshape(-1)
    levels.flags.writeable = False
    return levels
