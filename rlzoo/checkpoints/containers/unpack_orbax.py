"""The arrays of an Orbax folder, which are zarr arrays. It runs under `unpacking.py`."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from rlzoo import limits
from rlzoo.checkpoints.containers.folders import files_inside
from rlzoo.checkpoints.containers.unpacking import Unpacked, UnpackLimit
from rlzoo.errors import RlzooError, shorten
from rlzoo.files import read_bytes

_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")


def unpack(path: bytes, limit: UnpackLimit) -> Unpacked:
    """Each array goes by its place in the tree that was saved, joined by dots."""
    folder = Path(os.fsdecode(path))
    metadata = json.loads(read_bytes(folder / "_METADATA", limits.METADATA_BYTES))
    context = tensorstore.Context({"data_copy_concurrency": {"limit": 1}})
    # A manifest can name any path, so tensorstore gets a copy of the folder and never the disk.
    store = tensorstore.KvStore.open("memory://", context=context).result()
    for file in files_inside(folder):
        store[file.relative_to(folder).as_posix()] = file.read_bytes()
    kvstore: dict[str, Any] = {"driver": "memory"}
    if metadata.get("use_ocdbt") or (folder / "manifest.ocdbt").exists():
        kvstore = {"driver": "ocdbt", "base": kvstore}
    is_zarr3 = bool(metadata.get("use_zarr3"))
    spec = {
        "driver": "zarr3" if is_zarr3 else "zarr",
        # Only there did Orbax leave out chunks of zeros. Elsewhere a missing chunk is lost data.
        "fill_missing_data_reads": (
            is_zarr3 and not metadata.get("store_array_data_equal_to_fill_value")
        ),
    }
    arrays = {}
    for name in _array_names(metadata):
        try:
            place = {"kvstore": kvstore | {"path": f"{name}/"}}
            stored = tensorstore.open(spec | place, read=True, context=context).result()
            # A chunk is inflated whole, also where it is larger than its array.
            chunk: Any = stored.chunk_layout.read_chunk.shape or ()
            values = max(math.prod(stored.shape), math.prod(chunk))
            limit.count(values * stored.dtype.numpy_dtype.itemsize)
            array = np.asarray(stored.read().result())
        except RlzooError:
            raise
        except ValueError as error:
            raise RlzooError(
                f"its array {shorten(name)} is damaged, or not in the folder "
                f"({shorten(error, 100)})."
            ) from error
        arrays[name] = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    return Unpacked(arrays, {})


def _array_names(metadata: dict[str, Any]) -> list[str]:
    names = []
    for entry in metadata["tree_metadata"].values():
        keys, value = entry["key_metadata"], entry["value_metadata"]
        limits.within(len(keys), limits.CHECKPOINT_DEPTH, "the nesting of its dicts")
        if value["value_type"] in _ARRAY_TYPES and not value.get("skip_deserialize"):
            names.append(".".join(str(key["key"]) for key in keys))
    limits.within(len(names), limits.TENSORS, "its number of tensors")
    return names
