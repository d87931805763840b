"""Tensors out of what `read_pickle` returns for a file of torch.save."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlzoo.checkpoints.pickles import PickledName, PickledObject, PickledReference
from rlzoo.errors import RlzooError, shorten

#: A storage's key -> its bytes, as the same tensor each time.
ReadStorage = Callable[[str], Tensor]

_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "QInt8": torch.int8,
    "QUInt8": torch.uint8,
    "QInt32": torch.int32,
    "Untyped": torch.uint8,
}
_WRAPPED = ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")


def is_tensor(value: PickledObject) -> bool:
    return value.kind.startswith("_rebuild_") and value.maker.module.startswith("torch.")


def storage_dtype(storage: PickledReference) -> torch.dtype:
    return _DTYPES[storage.key[1].name.removesuffix("Storage")]


def as_tensor(value: PickledObject, storage: ReadStorage) -> Tensor:
    """Whatever device it was on. Tensors that shared memory still do."""
    kind, args = value.kind.removeprefix("_rebuild_"), value.args
    if kind in _WRAPPED:
        return as_tensor(args[0], storage)
    if kind in ("from_type", "from_type_v2"):
        return as_tensor(PickledObject(args[0], args[2]), storage)
    if kind not in ("tensor", "tensor_v2", "tensor_v3", "qtensor"):
        raise RlzooError(
            f"it holds a kind of tensor that rlzoo does not read ({shorten(kind, 40)}). "
            "Save dense tensors with their values."
        )
    reference, offset, shape, strides = args[:4]
    dtype = _dtype(args[6]) if kind == "tensor_v3" else storage_dtype(reference)
    values = torch.empty(0, dtype=dtype).set_(storage(reference.key[2]).untyped_storage())
    # Unlike set_ with a shape, as_strided refuses a view that leaves its storage.
    tensor = values.as_strided(shape, strides, offset)
    return _dequantised(tensor, args[4], storage) if kind == "qtensor" else tensor


def _dtype(name: PickledName) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.name), torch.dtype):
        raise TypeError("a dtype was expected")
    return dtype


def _dequantised(levels: Tensor, scheme: list[Any], storage: ReadStorage) -> Tensor:
    if levels.nbytes > levels.untyped_storage().nbytes():
        raise ValueError("a tensor claims more values than it holds")
    _, scale, zero, *axis = scheme
    if axis:
        shape = [size if at == axis[0] else 1 for at, size in enumerate(levels.shape)]
        scale, zero = (as_tensor(each, storage).view(shape).float() for each in (scale, zero))
    values: Tensor = (levels.float() - zero) * scale
    return values
