"""Arrays, settings, activations and spaces out of what `read_pickle` returns.

A value of an unexpected form raises TypeError or LookupError, which is reported as a damaged file.
"""

import re
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from torch import Tensor

from rlzoo import limits
from rlzoo.catalog.options.calls import ACTIVATIONS, parse_call
from rlzoo.checkpoints.containers.pickles import PickledName, PickledObject, as_dict
from rlzoo.errors import RebuildError, shorten
from rlzoo.spaces import primitives
from rlzoo.spaces.leaves import leaves_of, size_of

JAX_ARRAYS = ("_reconstruct_array", "reconstruct_device_array")


def as_array(value: Any) -> np.ndarray[Any, Any]:
    """A NumPy array or scalar, a tensor, or a Python number."""
    if isinstance(value, Tensor):
        return value.numpy()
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
    elif value.kind in JAX_ARRAYS:
        # It has the call that makes a NumPy array, and that array's state.
        return as_array(PickledObject(*value.args[:3]))
    else:
        raise TypeError("an array was expected")
    flat = np.frombuffer(as_bytes(data), _as_dtype(kind))
    shaped = flat.reshape(shape, order="F" if order == "F" else "C")
    if order == "K":
        shaped = shaped.transpose(value.args[4])
    return shaped.astype(flat.dtype.newbyteorder("="), copy=False)


def as_bytes(value: Any) -> Any:
    """Bytes, which protocol 2 writes as a call that encodes text."""
    if isinstance(value, PickledObject):
        return value.args[0].encode("latin-1") if value.args else b""
    return value


def _as_dtype(value: PickledObject) -> np.dtype[Any]:
    code: str = value.args[0]
    if value.kind != "dtype" or not re.fullmatch(r"[biuf][1248]", code):
        raise TypeError("a numeric dtype was expected")
    return np.dtype((">" if value.state[1] == ">" else "<") + code)


def as_setting(value: Any, depth: int = 0) -> Any:
    """A small setting: numbers, text and short lists of them, with NumPy values as Python's."""
    if isinstance(value, list) and depth < 3 and len(value) <= (limits.LAYERS if not depth else 8):
        return [as_setting(item, depth + 1) for item in value]
    if isinstance(value, PickledObject) and (found := as_array(value)).size <= limits.LAYERS:
        return found.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError("a plain setting was expected")


def as_activation(value: Any) -> str:
    """An activation's name, a torch.nn class, or a functools.partial of one, as an option."""
    arguments = ""
    if isinstance(value, PickledObject) and value.kind == "partial":
        value, positional, named, _ = value.state
        given = [str(as_setting(item)) for item in as_setting(positional)]
        given += [
            f"{key}={as_setting(item)}" for key, item in (named or {}).items() if key != "inplace"
        ]
        arguments = f"({', '.join(given)})"
    if isinstance(value, PickledName) and value.module.startswith("torch.nn.modules."):
        value = value.name + arguments
    if value is None or isinstance(value, str):
        with suppress(ValueError):
            return str(parse_call(value or "none", ACTIVATIONS))
    raise RebuildError(f"its activation is {describe_class(value)}, which rlzoo does not have")


def describe_class(value: Any) -> str:
    """What to call a class or function, also one that was pickled with its code."""
    if isinstance(value, PickledName | str):
        return shorten(value)
    for _ in range(3):
        arguments = (
            value.args if isinstance(value, PickledObject) and isinstance(value.args, list) else []
        )
        if name := next((item for item in arguments[:2] if isinstance(item, str)), None):
            return f"{shorten(name)} (defined in the training script)"
        value = arguments[0] if arguments else None
    return "code of the training script"


def as_space(value: Any) -> Space[Any]:
    found = _SpaceReader().read(value, 0)
    leaves_of(found)
    return found


class _SpaceReader:
    def __init__(self) -> None:
        self.visited = 0
        self.values = 0

    def read(self, value: PickledObject, depth: int) -> Space[Any]:
        # A pickle can refer to one object many times, so the count of visits is what is bounded.
        self.visited += 1
        limits.within(self.visited, 2 * limits.SPACE_LEAVES, "the number of parts of a space")
        limits.within(depth, limits.SPACE_DEPTH, "the nesting of a space")
        known = isinstance(value.maker, PickledName) and value.maker.module.startswith("gym")
        kind, state = value.kind if known else "", as_dict(value)
        if kind == "Dict":
            children = as_dict(state["spaces"]).items()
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
            low, high = as_array(state["low"]), as_array(state["high"])
            return spaces.Box(low.copy(), high.copy(), low.shape, low.dtype.type)
        if kind == "Discrete":
            return primitives.discrete(as_setting(state["n"]), as_setting(state.get("start", 0)))
        if kind == "MultiDiscrete":
            sizes, start = as_array(state["nvec"]), as_array(state.get("start", 0))
            return primitives.multi_discrete(sizes.tolist(), sizes.dtype.name, start.tolist())
        return primitives.multi_binary(as_setting(state["n"])) if kind == "MultiBinary" else None
