"""Real observations, for calibrating a lower precision and measuring its drift."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from rlzoo.catalog.options.values import flatten
from rlzoo.contract.model import Model
from rlzoo.contract.ports import acting_leaves
from rlzoo.data.reading import data_request
from rlzoo.spaces.arrays import Array, from_lists
from rlzoo.spaces.data import read_data
from rlzoo.torch_tools.tensors import Tensors


def given_rows(model: Model, data: Any) -> tuple[Tensors, list[str]]:
    """[rows, ...] by input, and warnings. `data` is what --data takes, or the arrays themselves."""
    source: Any
    if isinstance(data, str | os.PathLike):
        source = os.fspath(data)
    else:
        named = flatten(data) if isinstance(data, Mapping) else {"obs": data}
        source = {name: partial(_array, name, value) for name, value in named.items()}
    read = read_data(*data_request(model, source))
    return {name: torch.from_numpy(array) for name, array in read.arrays.items()}, read.warnings


def made_up_images(model: Model, rows: int = 64) -> Tensors:
    """Stand-ins for the uint8 images that a model reads; none if it has an image of other values.

    Noise alone averages out inside a kernel, and real images would then leave the calibrated
    range. So these are blocks of many sizes, half of them in the two extreme values.
    """
    leaves = [leaf for leaf in acting_leaves(model.input_ports) if len(leaf.shape) > 1]
    if any(leaf.dtype != np.uint8 or not leaf.continuous for leaf in leaves):
        return {}
    rng, found = np.random.default_rng(0), {}
    for leaf in leaves:
        low, high = (bound.astype(np.float32) for bound in leaf.bounds)
        images = []
        for row in range(rows):
            size = 2 ** (row // 2 % 8)
            # Short axes hold colours or frames, which differ in some images and agree in others.
            blocks = [np.arange(n) // (size if n > 16 or row // 16 % 2 else 1) for n in leaf.shape]
            shares = rng.random([index[-1] + 1 for index in blocks])[np.ix_(*blocks)]
            images.append(low + (high - low) * (shares.round() if row % 2 else shares))
        found[leaf.key("obs")] = torch.from_numpy(np.stack(images).round().astype(np.uint8))
    return found


def _array(name: str, value: Any) -> Array:
    lists = value.detach().cpu().numpy() if torch.is_tensor(value) else value
    return np.asarray(from_lists(name, lists))
