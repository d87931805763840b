"""Observations from Python, from `--data` and from an environment, as one stream of chunks."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlzoo.analysis.given_data import require_other_inputs
from rlzoo.contract.model import Model
from rlzoo.contract.ports import Port, with_role
from rlzoo.data.reading import data_request, has_memory
from rlzoo.envs.adapters import Env
from rlzoo.errors import NonFiniteError, RlzooError, first_line, shorten
from rlzoo.runtime.actor import Actor
from rlzoo.runtime.rollout import experience
from rlzoo.spaces.data import stream_data
from rlzoo.spaces.leaves import PaddedLeaf
from rlzoo.spaces.padding import padded_batch
from rlzoo.torch_tools.tensors import Tensors


@dataclass(frozen=True)
class Chunk:
    """[B, T, ...] inputs and [B, T] resets. Each row goes on from that row of the chunk before."""

    inputs: Tensors
    reset: Tensor
    #: For made-up inputs, [B]: the relative difference that rounding may add in each row.
    rounding: Tensor | None = None


@dataclass(frozen=True)
class Stream:
    total: int
    #: Takes about how many observations a chunk should hold.
    chunks: Callable[[int], Iterator[Chunk]]
    #: Filled as the chunks are read.
    notes: list[str] = field(default_factory=list)


def from_data(model: Model, source: str) -> Stream:
    total, blocks = stream_data(*data_request(model, source))
    notes: list[str] = []

    def chunks(rows: int) -> Iterator[Chunk]:
        for arrays in blocks(rows, notes):
            inputs = {name: torch.from_numpy(array)[None] for name, array in arrays.items()}
            require_other_inputs(model, inputs)
            size = next(iter(inputs.values())).shape[:2]
            yield Chunk(inputs, inputs.pop("reset", torch.zeros(size, dtype=torch.bool)))

    return Stream(total, chunks, notes)


def from_env(model: Model, env: Env, steps: int, seed: int, deterministic: bool) -> Stream:
    notes: list[str] = []

    def chunks(rows: int) -> Iterator[Chunk]:
        played = experience(_policy(model, seed, deterministic, notes), model, env, steps, seed)
        while batch := list(itertools.islice(played, rows)):
            # An environment may give a mask at some steps only.
            names = dict.fromkeys(name for step in batch for name in step)
            blank = np.ones(model.layout.mask_shape, bool)
            stacked = {n: np.stack([step.get(n, blank) for step in batch]) for n in names}
            inputs = {name: torch.from_numpy(x)[None] for name, x in stacked.items()}
            yield Chunk(inputs, inputs.pop("reset"))

    return Stream(steps, chunks, notes)


def _policy(model: Model, seed: int, deterministic: bool, notes: list[str]) -> Callable[..., Any]:
    """The model's actions, or None where it has none to give."""
    actor = None
    if not model.acts:
        notes.append(f"{model.name} is no policy, so the environment was played at random.")
    else:
        backend = "eager" if model.declared_graph is None else "auto"
        try:
            actor = Actor(model, backend=backend, deterministic=deterministic, seed=seed)
        except RlzooError as error:
            notes.append(f"The environment was played at random, since {error}")
    said = "Where the model's action was not finite, a random one was taken."

    def act(obs: Any, **others: Any) -> Any:
        try:
            return actor(obs, **others) if actor else None
        except NonFiniteError:
            if said not in notes:
                notes.append(said)
            return None

    return act


def from_values(model: Model, observations: Any, reset: Any) -> Stream:
    """Arrays or tensors that lead with [N] or [B, T]: nested as the space is, or by input name."""
    ports = {name: port for name, port in model.input_ports.items() if port.role != "noise"}
    acting = [port for port in with_role(ports, "obs") if port.acting]
    found = {name: _find(observations, port, acting == [port]) for name, port in ports.items()}
    values = {name: _with_rows(x, ports[name]) for name, x in found.items() if x is not None}
    if missing := [port.name for port in acting if port.required and port.name not in values]:
        raise RlzooError(
            f"the observations have no {shorten(', '.join(missing), 200)}. Give arrays with a row "
            "for each observation, nested as the space is."
        )
    require_other_inputs(model, values)
    leading = {
        name: tuple(x.shape[: x.ndim - len(ports[name].shape)]) for name, x in values.items()
    }
    if reset is not None:
        values["reset"] = _array(reset, "reset")
        leading["reset"] = tuple(values["reset"].shape)
    if len(set(leading.values())) > 1:
        shown = ", ".join(f"{name} has {shape}" for name, shape in leading.items())
        raise RlzooError(f"all must have the same leading axes, but {shorten(shown, 300)}.")
    shape = next(iter(leading.values()))
    if 0 in shape:
        raise RlzooError("there are no observations.")
    if len(shape) == 1:
        values, shape = {name: x[None] for name, x in values.items()}, (1, *shape)
    lanes, time = shape

    def chunks(rows: int) -> Iterator[Chunk]:
        # Sequences advance together. Without memory the order is of no account.
        width = lanes if has_memory(model) else min(lanes, max(rows // time, 1))
        length = max(rows // width, 1)
        for lane, start in itertools.product(range(0, lanes, width), range(0, time, length)):
            part = (slice(lane, lane + width), slice(start, start + length))
            inputs = {name: _tensor(x[part]) for name, x in values.items()}
            flags = inputs.pop("reset", torch.zeros(next(iter(inputs.values())).shape[:2]))
            yield Chunk({n: x.to(ports[n].dtype) for n, x in inputs.items()}, flags.bool())

    return Stream(lanes * time, chunks)


def _find(observations: Any, port: Port, alone: bool) -> Any:
    if isinstance(observations, Mapping) and port.name in observations:
        named = observations[port.name]
        if not isinstance(named, Mapping):
            return named
    if port.role != "obs" or port.leaf is None:
        return None
    if isinstance(port.leaf, PaddedLeaf):
        if isinstance(observations, list):
            return [port.leaf.pick(one) for one in observations]
        return padded_batch(port.leaf, observations)
    if isinstance(observations, np.ndarray | Tensor) or not port.leaf.path:
        return observations if alone and not isinstance(observations, Mapping) else None
    try:
        # A list of whole observations, as a loop collects them.
        if isinstance(observations, list) and isinstance(observations[0], Mapping | tuple):
            return [port.leaf.pick(one) for one in observations]
        return port.leaf.pick(observations)
    except (LookupError, TypeError):
        return None


def _with_rows(value: Any, port: Port) -> Any:
    x = _array(value, port.name)
    x = x[None] if tuple(x.shape) == port.shape else x
    if (axes := x.ndim - len(port.shape)) in (1, 2) and tuple(x.shape[axes:]) != port.shape:
        x = port.arranged(_tensor(x))
    if axes not in (1, 2) or tuple(x.shape[axes:]) != port.shape:
        wanted = "".join(f", {size}" for size in port.shape)
        raise RlzooError(
            f"{port.name} has shape {tuple(x.shape)}, but the model takes [N{wanted}] for N "
            f"observations, or [B, T{wanted}] for B sequences."
        )
    return x


def _array(value: Any, name: str) -> Any:
    """Without a copy, where it is an array or a tensor already."""
    if isinstance(value, Tensor):
        return value.detach()
    try:
        if isinstance(value, Sequence) and value and isinstance(value[0], Tensor):
            return torch.stack(list(value)).detach()
        array = np.asarray(value)
    except (ValueError, RuntimeError, TypeError) as error:
        raise RlzooError(f"{name} is no array: {first_line(error)}") from error
    if array.dtype.kind not in "biuf":
        raise RlzooError(f"{name} must be an array of numbers, not {shorten(repr(value))}.")
    return array


def _tensor(x: Any) -> Tensor:
    """A copy, since a user's network may change its input in place."""
    if isinstance(x, Tensor):
        return x.clone()
    return torch.from_numpy(np.array(x, x.dtype.newbyteorder("="), order="C"))
