"""Opening zip files and torch.save's files within rlzoo's limits, and running nothing from them."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlzoo import limits
from rlzoo.errors import RlzooError, shorten


def open_zip(source: Path | io.BytesIO) -> zipfile.ZipFile:
    """The archive, unless its content is too large or packed in a way that hides its size."""
    archive = zipfile.ZipFile(source)
    members = archive.infolist()
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise RlzooError("it uses a compression other than deflate. Zip it again.")
    unpacked = sum(member.file_size for member in members)
    limits.within(unpacked, limits.CHECKPOINT_BYTES, "its unpacked size in bytes")
    packed = sum(member.compress_size for member in members)
    limits.within(unpacked, limits.METADATA_BYTES + 100 * packed, "its unpacked size in bytes")
    return archive


def read_torch_file(data: bytes) -> Any:
    """What torch.save wrote, if it holds only tensors and plain values."""
    if zipfile.is_zipfile(io.BytesIO(data)):
        with open_zip(io.BytesIO(data)) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise RlzooError("it is TorchScript, which is code. Give rlzoo the weights.")
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise RlzooError(
            "it holds Python objects besides tensors, and rlzoo runs nothing from a file. "
            "Save a state dict, or name the network's code as file.py:factory."
        ) from error


def checked_tensors(tensors: dict[Any, Any]) -> dict[str, Tensor]:
    """A state dict whose tensors are dense and no larger than the bytes behind them."""
    limits.within(len(tensors), limits.TENSORS, "its number of tensors")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or tensor.layout != torch.strided or tensor.is_meta:
            raise TypeError("a state dict was expected")
        if tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes():
            raise RlzooError(f"the tensor {shorten(name)} claims more values than it holds.")
    return {name: tensor.detach() for name, tensor in tensors.items()}
