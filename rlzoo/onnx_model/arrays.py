"""What is done around a graph is written once, for NumPy arrays and for tensors.

Arrays are quicker to act on. Tensors let an export follow the same steps.
"""

from typing import Any

import numpy as np
import torch

from rlzoo.torch_tools.tensors import torch_dtype

#: A NumPy array or a tensor.
Values = Any


def library_of(values: Values) -> Any:
    """NumPy or torch, for the functions that both have."""
    return np if isinstance(values, np.ndarray) else torch


def as_dtype(values: Values, dtype: Any) -> Values:
    """`dtype` is NumPy's or, for a tensor, either library's."""
    if isinstance(values, np.ndarray):
        return values.astype(dtype, copy=False)
    return values.to(dtype if isinstance(dtype, torch.dtype) else torch_dtype(np.dtype(dtype)))
