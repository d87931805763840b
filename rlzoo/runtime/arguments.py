"""Checking what a caller hands to an Actor, and writing it to the buffers."""

from typing import Any

import numpy as np
import torch

from rlzoo.contract.model import Model
from rlzoo.contract.ports import Port, with_role
from rlzoo.errors import NonFiniteError, RlzooError
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.step import RESET, value_inputs
from rlzoo.spaces.leaves import PaddedLeaf
from rlzoo.spaces.padding import padded_batch
from rlzoo.torch_tools.tensors import Array, Arrays

STATE_KEPT = "The Actor's state is as it was."


class Arguments:
    """Writes the arguments of a call. Arrays of the right shape and dtype skip most checks."""

    def __init__(self, model: Model, buffers: Buffers) -> None:
        arrays, ports = buffers.arrays, model.input_ports
        acting = _read_ports(model, record=False)
        #: What a call reads of the observation, without and with the value.
        self._read = (_leaves(acting, arrays), _leaves(_read_ports(model, record=True), arrays))
        self._alone = acting[0] if len(acting) == 1 else None
        rewards = [arrays[port.name] for port in with_role(ports, "prev_reward")]
        self._reward = rewards[0] if rewards else None
        # A model that reads neither still has them checked, so that loops work with any model.
        self.reset = arrays.get(RESET, np.zeros(buffers.batch, bool))
        self._optional = {
            "reset": self.reset,
            "reward": rewards[0] if rewards else np.zeros(buffers.batch),
        }
        for port in with_role(ports, "mask"):
            self._optional["mask"] = arrays[port.name]
        #: The optional inputs that still hold what an earlier call gave.
        self.written: set[str] = set()

    def whole_observation(self) -> Array | None:
        """Its buffer, if the observation is one array whose values need no check of their range."""
        observed, choices = self._read[False]
        whole = [target for _, path, target, *_ in observed if path == ()]
        return whole[0] if whole and not choices else None

    def write(self, obs: Any, reset: Any, mask: Any, reward: Any, record: bool = False) -> None:
        observed, choices = self._read[record]
        for port, path, target, shape, dtype in observed:
            value = obs
            if path is None:
                value = padded_batch(port.leaf, obs)
            elif path and (type(obs) is dict or not self._is_alone(port, obs)):
                try:
                    for key in path:
                        value = value[key]
                except (LookupError, TypeError):
                    raise _absent(port) from None
            if type(value) is not np.ndarray or value.shape != shape or value.dtype is not dtype:
                value = conformed(port.name, value, target, port)
            target[...] = value
        for name, target, low, high in choices:
            outside = (target < low) | (target > high)
            if np.count_nonzero(outside):
                raise RlzooError(f"{name} holds {target[outside][0]}, which is not in its space.")
        if self.written or reset is not None or reward is not None or mask is not None:
            for name, value in (("reset", reset), ("reward", reward), ("mask", mask)):
                if value is not None or name in self.written:
                    self._write_optional(name, value)
            if reward is not None and self._reward is not None:
                self._check_reward(self._reward)

    def _is_alone(self, port: Port, obs: Any) -> bool:
        """Whether `obs` is this leaf's own array, which will do if acting reads no other."""
        if isinstance(obs, np.ndarray | torch.Tensor):
            bare = not getattr(obs.dtype, "names", None)
        else:
            # A list may also stand for a Tuple.
            bare = isinstance(obs, list) and bool(port.leaf and isinstance(port.leaf.path[0], str))
        if bare and not port.acting:
            raise _absent(port)
        return bare and port is self._alone

    def _write_optional(self, name: str, value: Any) -> None:
        """Set an optional input, or clear what an earlier call left in it."""
        target = self._optional.get(name)
        if target is None:
            raise RlzooError("a mask needs discrete actions, and this model has none.")
        if value is None:
            target.fill(0)
            self.written.discard(name)
            return
        usual = type(value) is np.ndarray and value.shape == target.shape
        if not usual or value.dtype != target.dtype:
            value = conformed(name, value, target)
        target[...] = value
        self.written.add(name)

    def _check_reward(self, reward: Array) -> None:
        if (largest := reward.item(reward.argmax())) != largest:
            # No reward comes with the first observation of an episode, so NaN may stand for it.
            reward[np.isnan(reward) & self.reset] = 0
            _require_no_nan("reward", reward)


class NanScreen:
    """Refuses a NaN in the observation that the buffers hold."""

    def __init__(self, model: Model, buffers: Buffers, record: bool) -> None:
        self._leaves: list[tuple[str, Array, Array, Any]] = []
        for port in _read_ports(model, record):
            if (target := buffers.arrays[port.name]).dtype.kind == "f" and target.size:
                flat = target.reshape(-1)
                # A memoryview is indexed sooner than an array, but knows no float16.
                values = flat if target.dtype == np.float16 else flat.data
                self._leaves.append((port.name, target, flat, values))

    def check(self) -> None:
        for name, target, flat, values in self._leaves:
            # argmax stops at a NaN.
            if (found := values[flat.argmax()]) != found:
                _require_no_nan(name, target)


def _read_ports(model: Model, record: bool) -> list[Port]:
    ports = model.input_ports
    valued = [ports[name] for name in value_inputs(model)] if record else []
    return [port for port in with_role(ports, "obs") if port.acting] + valued


def _absent(port: Port) -> RlzooError:
    if port.acting:
        return RlzooError(f"the observation has no {port.name}. It must be nested as the space is.")
    return RlzooError(
        f"the observation has no {port.name}, which `step` needs for the value. Give the whole "
        "observation, call actor(obs), or make the Actor from model.for_inference()."
    )


def _leaves(ports: list[Port], arrays: Arrays) -> tuple[list[Any], list[Any]]:
    """How to write each of these ports, and the bounds of those that hold choices.

    It is worked out once, since every lookup shows in a short step.
    """
    leaves = [(port, port.leaf, arrays[port.name]) for port in ports if port.leaf]
    return (
        [
            (port, None if isinstance(leaf, PaddedLeaf) else leaf.path, x, x.shape, x.dtype)
            for port, leaf, x in leaves
        ],
        [(port.name, target, *leaf.bounds) for port, leaf, target in leaves if leaf.categorical],
    )


def conformed(name: str, value: Any, target: Array, port: Port | None = None) -> Array:
    """`value` as an array that can be written to `target` with nothing broadcast or cut off."""
    if isinstance(value, torch.Tensor):
        # NumPy has no bfloat16.
        value = value.detach().to("cpu", torch.float32 if value.dtype == torch.bfloat16 else None)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        held = f" that holds {_sample_of(array)}" if array.ndim and array.size else ""
        raise RlzooError(f"{name} must be an array of numbers, not {type(value).__name__}{held}.")
    if port is not None and array.shape != target.shape:
        array = port.arranged(torch.from_numpy(array.copy())).numpy()
    if array.shape != target.shape:
        unbatched = array.shape == target.shape[1:]
        raise RlzooError(
            f"{name} has shape {array.shape}, but this Actor needs {target.shape}: "
            f"num_envs={len(target)} comes first."
            + (" For a single environment, add the axis: x[None]." if unbatched else "")
        )
    return array if np.can_cast(array.dtype, target.dtype) else _narrowed(name, array, target.dtype)


def _narrowed(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            narrow = array.astype(dtype)
    except FloatingPointError:
        raise RlzooError(f"{name} holds values too large for {dtype}. {STATE_KEPT}") from None
    if dtype.kind == "f" or not np.count_nonzero(narrow != array):
        return narrow
    if dtype.kind == "b":
        raise RlzooError(f"{name} must be bool, or hold only 0 and 1.")
    raise RlzooError(
        f"{name} holds {array.dtype} values that do not fit the space's {dtype}. "
        "Pass them as the environment gives them; the model scales."
    )


def _sample_of(array: Array) -> str:
    """The type of the first entry that is no number."""
    kinds = (type(x).__name__ for x in array.ravel().tolist() if not isinstance(x, int | float))
    return next(kinds, "Python objects")


def _require_no_nan(name: str, values: Array) -> None:
    if len(places := np.argwhere(np.isnan(values))):
        raise NonFiniteError(f"{name} holds NaN in environment {places[0][0]}. {STATE_KEPT}")
