"""Arrays, tensors, spaces and activations out of what `read_pickle` returns.

A value of an unexpected form raises TypeError or LookupError, which `reading` reports.
"""

import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rlzoo import limits
from rlzoo.catalog.options.calls import ACTIVATIONS, parse_call
from rlzoo.checkpoints.pickles import Made, Name, mapping
from rlzoo.errors import Obstacle, RlzooError, first_line, shorten
from rlzoo.spaces import primitives
from rlzoo.spaces.leaves import leaves_of, size_of


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong while a file is taken apart is a fault of the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RlzooError as error:
        if str(path) in str(error):
            raise
        raise RlzooError(f"cannot read {path}: {error}") from error
    except Exception as error:
        raise RlzooError(
            f"cannot read {path}: it is cut short, damaged or of another kind "
            f"({shorten(first_line(error), 120)})."
        ) from error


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


def torch_file(data: bytes) -> Any:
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


def is_statistic(name: str) -> bool:
    """Whether a state dict's entry is a buffer of torch's batch norm, not a parameter."""
    return name.endswith(("running_mean", "running_var", "num_batches_tracked"))


def array(value: Any) -> np.ndarray[Any, Any]:
    """A NumPy array or scalar, or a Python number."""
    if isinstance(value, bool | int | float):
        return np.array(value)
    order: Any = "C"
    if value.kind == "_frombuffer":
        data, kind, shape, order = value.args[:4]
    elif value.kind == "scalar":
        (kind, data), shape = value.args, []
    elif value.kind == "_reconstruct":
        _, shape, kind, fortran, data = value.state
        order = "F" if fortran else "C"
    else:
        raise TypeError("an array was expected")
    if isinstance(data, Made):
        # Protocol 2 writes bytes as a call that encodes text.
        data = data.args[0].encode("latin-1") if data.args else b""
    flat = np.frombuffer(data, dtype(kind))
    shaped = flat.reshape(shape, order="F" if order == "F" else "C")
    if order == "K":
        shaped = shaped.transpose(value.args[4])
    return shaped.astype(flat.dtype.newbyteorder("="), copy=False)


def dtype(value: Made) -> np.dtype[Any]:
    code: str = value.args[0]
    if value.kind != "dtype" or not re.fullmatch(r"[biuf][1248]", code):
        raise TypeError("a numeric dtype was expected")
    return np.dtype((">" if value.state[1] == ">" else "<") + code)


def plain(value: Any, depth: int = 0) -> Any:
    """A small setting: numbers, text and short lists of them, with NumPy values as Python's."""
    if isinstance(value, list) and depth < 3 and len(value) <= (limits.LAYERS if not depth else 8):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, Made) and (found := array(value)).size <= limits.LAYERS:
        return found.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError("a plain setting was expected")


def space(value: Any) -> Space[Any]:
    """A space of Gymnasium or of the older Gym."""
    found = _SpaceReader().read(value, 0)
    leaves_of(found)
    return found


class _SpaceReader:
    def __init__(self) -> None:
        self.visited = 0
        self.values = 0

    def read(self, value: Made, depth: int) -> Space[Any]:
        # A pickle can refer to one object many times, so the count of visits is what is bounded.
        self.visited += 1
        limits.within(self.visited, 2 * limits.SPACE_LEAVES, "the number of parts of a space")
        limits.within(depth, limits.SPACE_DEPTH, "the nesting of a space")
        known = isinstance(value.maker, Name) and value.maker.module.startswith("gym")
        kind, state = value.kind if known else "", mapping(value)
        if kind == "Dict":
            children = mapping(state["spaces"]).items()
            return spaces.Dict([(key, self.read(child, depth + 1)) for key, child in children])
        if kind == "Tuple":
            return spaces.Tuple([self.read(child, depth + 1) for child in state["spaces"]])
        if (leaf := self._leaf(kind, state)) is None:
            name = re.sub(r"[^A-Za-z]", "", value.kind[:60]).removesuffix("Space")
            leaf = primitives.Opaque(f"{name}Space")
        self.values += size_of(leaf)
        limits.within(self.values, limits.SPACE_VALUES, "the number of values in a space")
        return leaf

    def _leaf(self, kind: str, state: dict[Any, Any]) -> Space[Any] | None:
        if kind == "Box":
            low, high = array(state["low"]), array(state["high"])
            return spaces.Box(low.copy(), high.copy(), low.shape, low.dtype.type)
        if kind == "Discrete":
            return primitives.discrete(plain(state["n"]), plain(state.get("start", 0)))
        if kind == "MultiDiscrete":
            sizes, start = array(state["nvec"]), array(state.get("start", 0))
            return primitives.multi_discrete(sizes.tolist(), sizes.dtype.name, start.tolist())
        return primitives.multi_binary(plain(state["n"])) if kind == "MultiBinary" else None


def activation(value: Any) -> str:
    """An activation's name, a torch.nn class, or a functools.partial of one, as an option."""
    arguments = ""
    if isinstance(value, Made) and value.kind == "partial":
        value, positional, named, _ = value.state
        given = [str(plain(item)) for item in plain(positional)]
        given += [f"{key}={plain(item)}" for key, item in (named or {}).items() if key != "inplace"]
        arguments = f"({', '.join(given)})"
    if isinstance(value, Name) and value.module.startswith("torch.nn.modules."):
        value = value.name + arguments
    if value is None or isinstance(value, str):
        with suppress(ValueError):
            return str(parse_call(value or "none", ACTIVATIONS))
    raise Obstacle(f"its activation is {describe_class(value)}, which rlzoo does not have")


def describe_class(value: Any) -> str:
    """What to call a class or function, also one that was pickled with its code."""
    if isinstance(value, Name | str):
        return shorten(value)
    for _ in range(3):
        arguments = value.args if isinstance(value, Made) and isinstance(value.args, list) else []
        if name := next((item for item in arguments[:2] if isinstance(item, str)), None):
            return f"{shorten(name)} (defined in the training script)"
        value = arguments[0] if arguments else None
    return "code of the training script"
