"""Zip files and state dicts within rlzoo's limits."""

import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from rlzoo import limits
from rlzoo.errors import RlzooError, shorten


def open_zip(source: Path | IO[bytes]) -> zipfile.ZipFile:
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


def checked_tensors(tensors: dict[Any, Any]) -> dict[str, Tensor]:
    """A state dict whose tensors are dense and no larger than the bytes behind them."""
    limits.within(len(tensors), limits.TENSORS, "its number of tensors")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or tensor.layout != torch.strided or tensor.is_meta:
            raise TypeError("a state dict was expected")
        if tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes():
            raise RlzooError(f"the tensor {shorten(name)} claims more values than it holds.")
    return {name: tensor.detach() for name, tensor in tensors.items()}
