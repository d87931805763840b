"""What to look for in a user's data on behalf of a model."""

import numpy as np
import torch
from gymnasium import spaces

from rlzoo.contract.model import Model
from rlzoo.contract.ports import FEEDBACK, Port, acting_leaves, with_role
from rlzoo.data.logs import with_input_names
from rlzoo.spaces.arrays import Array, Arrays, open_arrays
from rlzoo.spaces.data import Arrange
from rlzoo.spaces.leaves import Leaf


def has_memory(model: Model) -> bool:
    """Whether a step depends on those before, so that rows are the steps of an episode."""
    return bool(model.state_ports or with_role(model.input_ports, *FEEDBACK))


def data_request(
    model: Model, source: str | Arrays
) -> tuple[Arrays, list[Leaf], dict[str, Leaf], Arrange, list[Leaf]]:
    """The arguments of `read_data` and `stream_data`."""
    ports = {name: port for name, port in model.input_ports.items() if port.role != "noise"}
    others = {name: _leaf_of(port) for name, port in ports.items() if port.role != "obs"}
    others["reset"] = _leaf_of(Port("reset", "mask", dtype=torch.bool))

    def arrange(name: str, rows: Array) -> Array:
        return ports[name].arranged(torch.from_numpy(rows)).numpy() if name in ports else rows

    found = with_input_names(open_arrays(source), [*ports, "reset"], recurrent=has_memory(model))
    critics = [leaf for name in model.critic_inputs if (leaf := ports[name].leaf)]
    return found, acting_leaves(ports), others, arrange, critics


def _leaf_of(port: Port) -> Leaf:
    if port.leaf:
        return port.leaf
    if port.dtype == torch.bool:
        return Leaf((), spaces.Box(0, 1, port.shape, np.bool_))  # type: ignore[arg-type]
    return Leaf((), spaces.Box(-np.inf, np.inf, port.shape))
