"""Calling a user's function or class, with its arguments filled from the spaces."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium import Space, spaces

from rlzoo.catalog.options.values import nest
from rlzoo.custom.importing import import_factory
from rlzoo.errors import RlzooError, nearest
from rlzoo.torch_tools.modes import running

_OBS = ("state_dim", "state_size", "num_inputs", "obs_dim", "obs_size", "input_dim")
_ACT = ("action_dim", "act_dim", "action_size", "num_actions", "n_actions")


@dataclass(frozen=True)
class Construction:
    #: What the factory returned: an nn.Module, an rlzoo.Model or a plain object.
    network: object
    #: Whether the call was factory(obs_space, act_space, **options).
    by_spaces: bool
    notes: tuple[str, ...]


def constructions(
    reference: str, options: Mapping[str, Any], obs_space: Space[Any], act_space: Space[Any]
) -> Iterator[Construction]:
    """The ways in which the factory constructs, the likeliest first. Raises if there is none."""
    factory = import_factory(reference)
    arguments = nest(options)
    name = reference.rpartition(":")[2]
    try:
        signature = inspect.signature(factory)
    except ValueError:
        signature = inspect.signature(lambda *spaces, **options: None)
    sizes = {
        key: spaces.flatdim(obs_space if key in _OBS else act_space)
        for key in signature.parameters
        if key in _OBS + _ACT
    }
    given = () if sizes or not signature.parameters else (obs_space, act_space)
    try:
        signature.bind(*given, **(sizes | arguments))
    except TypeError as error:
        known = list(signature.parameters)[2:]
        hint = "".join(nearest(key, known) for key in arguments if key not in known)
        raise RlzooError(
            f"cannot call {name}({', '.join(signature.parameters)}) as "
            f"factory(obs_space, act_space, **options): {error}.{hint}"
        ) from None
    with running(name):
        network = factory(*given, **(sizes | arguments))
    yield Construction(getattr(network, "_orig_mod", network), bool(given), ())
