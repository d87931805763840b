"""The containers that rlzoo opens, each known by its first bytes and not by its name."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch

from rlzoo import limits
from rlzoo.checkpoints.containers import array_stores
from rlzoo.checkpoints.containers.contents import Contents, open_zip
from rlzoo.checkpoints.containers.named_tensors import checked_tensors
from rlzoo.checkpoints.containers.torch_files import (
    OLD_FORMAT,
    is_torchscript,
    read_plain_pickle,
    read_torch_file,
)
from rlzoo.data.sources import StoredArray
from rlzoo.errors import RlzooError
from rlzoo.files import read_bytes, require_file

ONNX, C = "ONNX", "C"
# Protobuf's tags: that of ONNX's version, which comes first, and of the fields that may follow.
_ONNX_VERSION, _ONNX_NEXT = b"\x08", b"\x12\x1a\x22\x28\x32\x3a\x42"
#: How many values at the start of a file must look like weights for it to count as a dump.
_DUMP_VALUES = 64


class Signature(NamedTuple):
    """Enough of a file to tell its container by."""

    first_bytes: bytes
    zip_members: tuple[str, ...]


class Container(NamedTuple):
    recognises: Callable[[Signature], bool]
    read: Callable[[Path], Contents]


def open_contents(path: Path) -> Contents | None:
    """What a file or folder holds. Returns None for a file in no container that rlzoo knows."""
    if array_stores.is_orbax(path):
        return array_stores.read_orbax(path)
    if path.is_dir():
        files = sorted(child.name for child in path.iterdir() if child.is_file())
        return Contents(path, "folder", members=tuple(files))
    signature = _signature(path)
    # Only by its name, so that no file which passes for weights is ever run.
    if path.suffix.lower() == ".c":
        return Contents(path, C)
    _refuse_without_header(path)
    for container in CONTAINERS:
        if container.recognises(signature):
            return container.read(path)
    _refuse_by_name(signature.first_bytes)
    return None


def _signature(path: Path) -> Signature:
    require_file(path, limits.CHECKPOINT_BYTES)
    with path.open("rb") as file:
        first_bytes = file.read(16)
    # Two bytes would not do: a safetensors file starts with a length, which may spell PK.
    if not first_bytes.startswith(b"PK\x03\x04"):
        return Signature(first_bytes, ())
    with zipfile.ZipFile(path) as archive:
        return Signature(first_bytes, tuple(archive.namelist()))


def _refuse_without_header(path: Path) -> None:
    """Raise for bare float32 values, whose first bytes may by chance be those of any container."""
    sizes = np.abs(np.fromfile(path, "<f4", _DUMP_VALUES))
    like_weights = (sizes == 0) | ((sizes > 1e-12) & (sizes < 1e3))
    if len(sizes) == _DUMP_VALUES and sizes.any() and like_weights.all():
        raise RlzooError(
            "it is a headerless dump of float32 values, as PufferLib's weights and the data "
            "of a TensorFlow checkpoint are, and says nothing of its layers. Give the "
            "checkpoint that it was made from, or an ONNX export."
        )


def _refuse_by_name(first_bytes: bytes) -> None:
    """Raise for the kinds of file that rlzoo can name, but not read."""
    if not first_bytes:
        raise RlzooError("it is empty.")
    if first_bytes == b"version https://":
        raise RlzooError("it is a Git LFS pointer, and not the file itself. Run `git lfs pull`.")
    if first_bytes[4:8] == b"TFL3":
        raise RlzooError(
            "it is a TensorFlow Lite model, which rlzoo does not read. Convert it to ONNX."
        )


def _is_safetensors(signature: Signature) -> bool:
    """Such a file starts with the length of its JSON header, and then the header."""
    length, brace = signature.first_bytes[:8], signature.first_bytes[8:9]
    return brace == b"{" and int.from_bytes(length, "little") < limits.METADATA_BYTES


def _read_safetensors(path: Path) -> Contents:
    with safetensors.safe_open(path, "pt") as file:
        names, metadata = file.keys(), file.metadata() or {}
        limits.within(len(names), limits.TENSORS, "its number of tensors")
        tensors = checked_tensors({name: file.get_tensor(name) for name in names})
    return Contents(path, "safetensors", tensors, metadata, flat=True, sorts_names=True)


def _is_torch_file(signature: Signature) -> bool:
    """TorchScript is left to its framework, as a zip."""
    if members := signature.zip_members:
        return any(name.endswith("/data.pkl") for name in members) and not is_torchscript(members)
    return _is_pickle(signature) and OLD_FORMAT in signature.first_bytes


def _read_torch_file(path: Path) -> Contents:
    return Contents(path, "torch.save", read_torch_file(path))


def _is_pickle(signature: Signature) -> bool:
    return signature.first_bytes.startswith(b"\x80")


def _read_pickle(path: Path) -> Contents:
    tree = read_plain_pickle(read_bytes(path, limits.CHECKPOINT_BYTES))
    if isinstance(tree, dict) and isinstance(tree.get("torch"), bytes):
        # d3rlpy keeps a whole file of torch.save inside.
        tree["torch"] = read_torch_file(tree["torch"])
    return Contents(path, "pickle", tree)


def _is_npz(signature: Signature) -> bool:
    return any(name.endswith(".npy") for name in signature.zip_members)


def _read_npz(path: Path) -> Contents:
    with open_zip(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    limits.within(len(members), limits.TENSORS, "its number of tensors")
    tree: dict[str, Any] = {}
    for member in members:
        name, array = member.removesuffix(".npy"), StoredArray(path, member)()
        # NumPy makes an array of a plain whole number too, such as the step of training.
        is_counter = "." not in name and array.ndim == 0 and array.dtype.kind in "iu"
        native = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
        tree[name] = int(array) if is_counter else torch.from_numpy(native)
    return Contents(path, "npz", tree, flat=True)


def _is_zip(signature: Signature) -> bool:
    return bool(signature.zip_members)


def _read_zip(path: Path) -> Contents:
    with open_zip(path) as archive:
        members = tuple(archive.namelist())
    if any(name.endswith("/archive_format") for name in members):
        raise RlzooError(
            "it is a torch.export program, which rlzoo writes but does not read, since loading "
            "one may run code. Give the checkpoint that it was made from, or an ONNX export."
        )
    return Contents(path, "zip", members=members)


def _is_hdf5(signature: Signature) -> bool:
    return signature.first_bytes.startswith(b"\x89HDF\r\n\x1a\n")


def _read_hdf5(path: Path) -> Contents:
    return array_stores.read_hdf5(path, read_bytes(path, limits.CHECKPOINT_BYTES))


def _is_msgpack(signature: Signature) -> bool:
    """Such a file starts a map, whose first key is a short name."""
    start = re.match(rb"(?s)(?:[\x81-\x8f]|\xde..)([\xa1-\xbf])(.*)", signature.first_bytes)
    return bool(start and re.fullmatch(rb"[ -~]+", start[2][: start[1][0] - 0xA0]))


def _is_onnx(signature: Signature) -> bool:
    start = signature.first_bytes
    return start[:1] == _ONNX_VERSION and start[1:2] < b"\x40" and start[2:3] in _ONNX_NEXT


#: The first that recognises a file opens it.
CONTAINERS = (
    Container(_is_safetensors, _read_safetensors),
    Container(_is_torch_file, _read_torch_file),
    Container(_is_pickle, _read_pickle),
    Container(_is_npz, _read_npz),
    Container(_is_zip, _read_zip),
    Container(_is_hdf5, _read_hdf5),
    Container(_is_msgpack, array_stores.read_msgpack),
    # The onnx package is an extra, so the file's framework reads the graph.
    Container(_is_onnx, lambda path: Contents(path, ONNX)),
)
