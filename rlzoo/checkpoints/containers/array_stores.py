"""The containers that need an extra: HDF5, Orbax's folders and Flax's msgpack."""

import json
import os
from collections.abc import Sized
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rlzoo import limits
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.folders import files_inside
from rlzoo.checkpoints.containers.named_tensors import named_tensors
from rlzoo.checkpoints.containers.unpacking import unpack_in_subprocess
from rlzoo.errors import RlzooError, require_extra
from rlzoo.files import read_bytes
from rlzoo.torch_tools.tensors import Tensors

HDF5, ORBAX = "HDF5", "Orbax"
# The msgpack extension types in which Flax keeps an array, and a NumPy scalar.
_ARRAY, _SCALAR = 1, 3


def read_hdf5(path: Path, data: bytes) -> Contents:
    """Datasets go by their paths. `metadata` has the attributes, and `GROUP/` for each group."""
    require_extra("keras", "an HDF5 file, as Keras saves it,", "h5py")
    tensors, texts = _unpacked("unpack_hdf5", data, len(data))
    return Contents(path, HDF5, tensors, texts, flat=True, sorts_names=True)


def is_orbax(folder: Path) -> bool:
    return folder.is_dir() and (folder / "_METADATA").is_file()


def read_orbax(folder: Path) -> Contents:
    require_extra("orbax", "an Orbax folder", "tensorstore")
    size = sum(file.stat().st_size for file in files_inside(folder))
    tensors, _ = _unpacked("unpack_orbax", os.fsencode(folder), size)
    if (aggregate := folder / "checkpoint").is_file():
        # Up to 2024, Orbax kept small arrays together in this file.
        tensors = named_tensors(read_msgpack(aggregate).tree) | tensors
    return Contents(folder, ORBAX, tensors, flat=True, sorts_names=True)


def _unpacked(module: str, source: bytes, size: int) -> tuple[Tensors, dict[str, str]]:
    answer = unpack_in_subprocess(f"{__package__}.{module}", source, size)
    line, _, arrays = answer.partition(b"\n")
    header = json.loads(line)
    if "error" in header:
        raise RlzooError(header["error"])
    return dict(sorted(safetensors.torch.load(arrays).items())), header["texts"]


def read_msgpack(path: Path) -> Contents:
    """What flax.serialization.to_bytes wrote. It gives a list as a dict with the keys "0", "1"."""
    require_extra("flax", "a msgpack file, as Flax saves it,", "msgpack")
    import msgpack

    entries = arrays = 0
    most = {"max_array_len": limits.CONFIG_VALUES, "max_map_len": limits.CONFIG_VALUES}

    def counted(holder: Sized) -> Sized:
        nonlocal entries
        entries += 1 + len(holder)
        limits.within(entries, limits.PICKLE_STEPS, "the number of its entries")
        return holder

    def extension(code: int, data: bytes) -> Any:
        nonlocal arrays
        if code not in (_ARRAY, _SCALAR):
            return None
        arrays += 1
        limits.within(arrays, limits.TENSORS, "its number of tensors")
        tensor = _tensor(*msgpack.unpackb(data, list_hook=counted, object_hook=counted, **most))
        return tensor.item() if code == _SCALAR else tensor

    data = read_bytes(path, limits.CHECKPOINT_BYTES)
    tree = msgpack.unpackb(data, ext_hook=extension, list_hook=counted, object_hook=counted, **most)
    return Contents(path, "msgpack", tree, sorts_names=True)


def _tensor(shape: list[int], dtype_name: str, values: bytes) -> Tensor:
    dtype = vars(torch).get(dtype_name)
    if not isinstance(dtype, torch.dtype) or not isinstance(values, bytes):
        raise TypeError("an array of numbers was expected")
    flat = torch.frombuffer(bytearray(values), dtype=dtype) if values else torch.empty(0)
    return flat.reshape(shape)
