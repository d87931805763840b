"""Ports: the declared inputs, outputs and hidden-state entries of a model."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from rlzoo.spaces.leaves import Leaf, sample_leaf
from rlzoo.torch_tools.placement import tensor_on
from rlzoo.torch_tools.tensors import Tensors, torch_dtype

Role = Literal[
    "obs",
    "next_obs",
    "action",
    "prev_action",
    "prev_reward",
    "target_return",
    "mask",
    "noise",
    "target",
    "state",
    "output",
]
#: The return to aim for in an episode. A model takes from it the rewards that it is given.
TARGET_RETURN: Role = "target_return"
#: The inputs that are one number.
SCALARS: tuple[Role, ...] = ("prev_reward", TARGET_RETURN)
#: The inputs that carry something over from the step before, and that a reset therefore clears.
FEEDBACK: tuple[Role, ...] = ("prev_action", "prev_reward")
#: The output that holds the actions for this step and the next ones: [actions, entries].
CHUNK = "action_chunk"


@dataclass(frozen=True)
class Port:
    """One tensor. `shape` is without the batch axis, and without the time axis if it has one."""

    name: str
    role: Role
    shape: tuple[int, ...] = ()
    #: float32 stands for the model's own precision, wherever no space says otherwise.
    dtype: torch.dtype = torch.float32
    #: Whether acting reads it or, for an output, is decided by it. Only training needs the others.
    acting: bool = True
    #: Whether `forward` raises without this input.
    required: bool = True
    #: The part of a space that it carries.
    leaf: Leaf | None = None
    #: For a state entry of sampled one-hots: the noise input whose larger values favour a class.
    drawn_by: str | None = None

    @classmethod
    def of_leaf(cls, leaf: Leaf, role: Role, *, acting: bool = True, required: bool = True) -> Self:
        dtype = torch_dtype(leaf.dtype)
        return cls(leaf.key(role), role, leaf.shape, dtype, acting, required, leaf)

    def arranged(self, value: Tensor) -> Tensor:
        """A value whose last axes are not `shape`, rearranged if this port takes that form too."""
        return value


Ports = Mapping[str, Port]


def by_name(ports: Iterable[Port]) -> Ports:
    return {port.name: port for port in ports}


def with_role(ports: Ports, *roles: Role) -> list[Port]:
    return [port for port in ports.values() if port.role in roles]


def acting_leaves(ports: Ports) -> list[Leaf]:
    """The observation keys that acting reads."""
    return [port.leaf for port in with_role(ports, "obs") if port.leaf and port.acting]


def acting_names(ports: Ports) -> list[str]:
    return [name for name, port in ports.items() if port.acting]


def fed_only(ports: Ports, fed: Collection[str]) -> Ports:
    """The ports, of which the observation keys that are not `fed` may be left out."""
    return by_name(
        replace(port, acting=False, required=False)
        if port.role == "obs" and name not in fed
        else port
        for name, port in ports.items()
    )


def output(name: str, *shape: int, acting: bool = True) -> Port:
    return Port(name, "output", shape, acting=acting)


def example_values(
    ports: Ports, masks: Collection[Leaf], leading: tuple[int, int], seed: int, device: torch.device
) -> Tensors:
    """Random values for the input ports, without noise. The observation's `masks` are all ones."""
    rng = np.random.default_rng(seed)
    inputs = {}
    for name, port in ports.items():
        shape = (*leading, *port.shape)
        if port.role in ("mask", "noise"):
            continue
        if device.type == "meta":
            inputs[name] = torch.empty(shape, dtype=port.dtype, device=device)
        elif port.leaf is None:
            inputs[name] = torch.from_numpy(rng.standard_normal(shape, np.float32))
        elif port.leaf in masks:
            inputs[name] = torch.ones(shape, dtype=port.dtype)
        else:
            inputs[name] = torch.from_numpy(sample_leaf(port.leaf, leading, rng))
    return {name: tensor_on(value, device) for name, value in inputs.items()}
