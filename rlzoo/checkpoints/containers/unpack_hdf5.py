"""The datasets and text attributes of an HDF5 file. It runs under `unpacking.py`."""

import io
import math
from typing import Any

import h5py
import numpy as np

from rlzoo import limits
from rlzoo.checkpoints.containers.unpacking import Unpacked, UnpackLimit
from rlzoo.errors import RlzooError, shorten

# For any other filter, HDF5 would look for a plugin to load.
_OWN_FILTERS = {
    h5py.h5z.FILTER_DEFLATE,
    h5py.h5z.FILTER_SHUFFLE,
    h5py.h5z.FILTER_FLETCHER32,
    h5py.h5z.FILTER_LZF,
}
_WAY_OUT = "Save the weights again, as one plain file."


def unpack(data: bytes, limit: UnpackLimit) -> Unpacked:
    """Datasets go by their path, and attributes by `GROUP/NAME`, with a line for each entry.

    Each group is an empty text under `GROUP/`, since a group with nothing in it has a meaning too.
    """
    # The index of a group can name a filter as well.
    while h5py.h5pl.size():
        h5py.h5pl.remove(0)
    datasets, texts, text_size = {}, {}, 0
    with h5py.File(io.BytesIO(data)) as file:
        waiting = [("", file)]
        for prefix, group in waiting:
            limits.within(prefix.count("/"), limits.CHECKPOINT_DEPTH, "the nesting of its groups")
            texts[prefix] = ""
            for name in group.attrs:
                texts[prefix + name] = text = _text(group.attrs, name)
                text_size += len(text)
                limits.within(text_size, limits.METADATA_BYTES, "the size of its settings in bytes")
            for name in group:
                if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                    raise RlzooError(
                        f"its {shorten(prefix + name)} is a link, which rlzoo does not follow. "
                        + _WAY_OUT
                    )
                child = group[name]
                if isinstance(child, h5py.Group):
                    waiting.append((f"{prefix}{name}/", child))
                    limits.within(len(waiting), limits.TENSORS, "its number of groups")
                elif isinstance(child, h5py.Dataset):
                    _require_self_contained(child, prefix + name)
                    # A chunk is inflated whole, also where it is larger than its dataset.
                    values = max(math.prod(shape or ()) for shape in (child.shape, child.chunks))
                    limit.count(values * child.dtype.itemsize)
                    datasets[prefix + name] = child
        numbers = {n: x for n, x in datasets.items() if x.dtype.kind in "biuf" and x.size}
        return Unpacked({name: _values(x, name) for name, x in numbers.items()}, texts)


def _require_self_contained(dataset: Any, name: str) -> None:
    if dataset.is_virtual or dataset.external:
        raise RlzooError(f"its {shorten(name)} takes its values from other files. {_WAY_OUT}")
    storage = dataset.id.get_create_plist()
    if any(storage.get_filter(n)[0] not in _OWN_FILTERS for n in range(storage.get_nfilters())):
        raise RlzooError(f"its {shorten(name)} needs a filter other than gzip or LZF. {_WAY_OUT}")


def _values(dataset: Any, name: str) -> np.ndarray[Any, Any]:
    if not dataset.id.get_storage_size():
        # HDF5 would give zeros.
        raise RlzooError(f"the values of its {shorten(name)} were never written.")
    return np.asarray(dataset[()])


def _text(attributes: Any, name: str) -> str:
    if not h5py.check_string_dtype(attributes.get_id(name).dtype):
        return ""
    entries = np.ravel(attributes[name])
    return "\n".join(x.decode() if isinstance(x, bytes) else str(x) for x in entries)
