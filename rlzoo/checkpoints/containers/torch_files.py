"""Files of torch.save as data, without torch.load: nothing that one names is imported or called.

Such a file is a pickle, and apart from it the values of its tensors, in storages. A storage is
read only when a tensor needs it, so an optimiser's state stays on the disk.
"""

import io
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from rlzoo import limits
from rlzoo.checkpoints.containers.contents import open_zip
from rlzoo.checkpoints.containers.named_tensors import is_optimiser
from rlzoo.checkpoints.containers.pickled_values import as_bytes
from rlzoo.checkpoints.containers.pickles import (
    PickledName,
    PickledObject,
    PickledReference,
    read_pickle,
)
from rlzoo.errors import RlzooError, shorten

# The number that starts the format from before it was a zip file, as a pickle spells it.
OLD_FORMAT = b"\x8a\nl\xfc"
_CHUNK = 2**22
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


def is_torchscript(members: Iterable[str]) -> bool:
    return any(name.endswith("/constants.pkl") for name in members)


def read_torch_file(source: Path | bytes, record: str = "data") -> Any:
    """What `read_pickle` gives, with tensors on the CPU and OrderedDicts as dicts.

    Any other object stays a PickledObject, and so does every tensor of an optimiser. TorchScript
    has a second `record`, its constants.
    """
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        zipped = file.read(2) == b"PK"
        file.seek(0)
        return _read_zip(file, record) if zipped else _with_tensors(*_read_old_format(file))


def read_plain_pickle(data: bytes) -> Any:
    """The same for what pickle.dump wrote, where each storage is a small file of torch.save."""
    storages: dict[str, Tensor] = {}
    held = 0

    @cache
    def embedded(call: PickledObject) -> PickledReference:
        nonlocal held
        reference, storage = _read_old_format(io.BytesIO(as_bytes(call.args[0])))
        storages[key := str(len(storages))] = storage(reference.key[2])
        held += storages[key].nbytes
        limits.within(held, len(data), "the size of its tensors in bytes")
        return PickledReference([*reference.key[:2], key])

    def replace(value: Any) -> Any:
        is_storage = isinstance(value, PickledObject) and value.kind == "_load_from_bytes"
        return embedded(value) if is_storage else value

    content = _replace_all(read_pickle(data), replace, skip=is_optimiser)
    return _with_tensors(content, storages.__getitem__)


def _read_zip(file: IO[bytes], record: str) -> Any:
    with open_zip(file) as archive:
        names = archive.namelist()
        pickles = [name for name in names if name.endswith("/data.pkl")]
        if not pickles:
            raise RlzooError("it is not a file of torch.save.")
        folder = min(pickles, key=len).removesuffix("data.pkl")
        for member in archive.infolist():
            # torch can be told to compute no checksums, and then writes zeros.
            member.CRC = member.CRC or None  # type: ignore[assignment]
        if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") == b"big":
            raise RlzooError("it was saved on a big-endian machine. Load and save it with torch.")

        def storage(key: str) -> Tensor:
            member = archive.getinfo(f"{folder}{record}/{key}")
            with archive.open(member) as values:
                return _read_values(values, member.file_size)

        content = read_pickle(archive.read(f"{folder}{record}.pkl"), limits.TORCH_PICKLE_STEPS)
        return _with_tensors(content, cache(storage))


def _read_old_format(file: IO[bytes]) -> tuple[Any, ReadStorage]:
    """The file has three short pickles, the content, the storages' keys, then the storages."""
    *_, content, keys = (read_pickle(file, limits.TORCH_PICKLE_STEPS) for _ in range(5))
    dtypes: dict[str, torch.dtype] = {}

    def note_dtype(value: Any) -> Any:
        if isinstance(value, PickledReference) and value.key[0] == "storage":
            dtypes[value.key[2]] = _storage_dtype(value)
        return value

    _replace_all(content, note_dtype, skip=lambda _: False)
    places, at, end = {}, file.tell(), file.seek(0, io.SEEK_END)
    for key in keys:
        file.seek(at)
        size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        places[key] = at + 8, size
        if (at := at + 8 + size) > end:
            raise EOFError("a tensor's values are missing")

    def storage(key: str) -> Tensor:
        start, size = places[key]
        file.seek(start)
        return _read_values(file, size)

    return content, cache(storage)


def _read_values(file: IO[bytes], size: int) -> Tensor:
    values = torch.empty(size, dtype=torch.uint8)
    view = values.numpy().data
    for start in range(0, size, _CHUNK):
        # A short read does not fit the slice, and raises.
        view[start : start + _CHUNK] = file.read(min(_CHUNK, size - start))
    return values


def _with_tensors(content: Any, storage: ReadStorage) -> Any:
    @cache
    def plain(value: PickledObject) -> Any:
        if value.kind in ("OrderedDict", "defaultdict"):
            # Python 2 gave an OrderedDict its items as an argument.
            pairs = value.args[0] if value.args and isinstance(value.args[0], list) else []
            return {key: item for key, item in pairs if isinstance(key, str)} or value.items
        return _as_tensor(value, storage) if _is_tensor(value) else value

    def replace(value: Any) -> Any:
        if isinstance(value, PickledReference) and value.key[0] == "module":
            # The old format keeps a module's class together with its source.
            return value.key[1]
        return plain(value) if isinstance(value, PickledObject) else value

    return _replace_all(content, replace, skip=is_optimiser)


def _replace_all(content: Any, replace: Callable[[Any], Any], skip: Callable[[Any], bool]) -> Any:
    """Replace every value in place, without recursion: a pickle may be deep, or hold itself."""
    root = [content]
    waiting: list[Any] = [root]
    seen: set[int] = set()
    while waiting:
        holder = waiting.pop()
        slots: Any = vars(holder) if isinstance(holder, PickledObject) else holder
        for key in range(len(slots)) if isinstance(slots, list) else slots:
            slots[key] = child = replace(slots[key])
            is_holder = isinstance(child, list | dict | PickledObject)
            if is_holder and id(child) not in seen and not skip(child):
                seen.add(id(child))
                waiting.append(child)
    return root[0]


def _is_tensor(value: PickledObject) -> bool:
    """One on the meta device has no values. TensorDict saves such templates beside real ones."""
    is_tensor = value.kind.startswith("_rebuild_") and value.maker.module.startswith("torch.")
    inner = value.args[0] if is_tensor and value.kind.startswith("_rebuild_parameter") else value
    return is_tensor and "_meta_" not in inner.kind


def _storage_dtype(storage: PickledReference) -> torch.dtype:
    return _DTYPES[storage.key[1].name.removesuffix("Storage")]


def _as_tensor(value: PickledObject, storage: ReadStorage) -> Tensor:
    """The tensor on the CPU, whatever device it was on. Tensors that shared storage still do."""
    kind, args = value.kind.removeprefix("_rebuild_"), value.args
    if kind in _WRAPPED:
        return _as_tensor(args[0], storage)
    if kind in ("from_type", "from_type_v2"):
        return _as_tensor(PickledObject(args[0], args[2]), storage)
    if kind not in ("tensor", "tensor_v2", "tensor_v3", "qtensor"):
        raise RlzooError(
            f"it holds a kind of tensor that rlzoo does not read ({shorten(kind, 40)}). "
            "Save dense tensors with their values."
        )
    reference, offset, shape, strides = args[:4]
    dtype = _dtype(args[6]) if kind == "tensor_v3" else _storage_dtype(reference)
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
        scale, zero = (_as_tensor(each, storage).view(shape).float() for each in (scale, zero))
    values: Tensor = (levels.float() - zero) * scale
    return values
