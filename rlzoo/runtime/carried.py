"""What an Actor carries from one step to the next: memory, previous action and chunks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rlzoo.contract.model import Model
from rlzoo.contract.ports import with_role
from rlzoo.errors import RlzooError
from rlzoo.runtime.arguments import STATE_KEPT, conformed
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.chunks import LEFT, Chunks
from rlzoo.torch_tools.tensors import Array, Arrays, non_finite


class CarriedState:
    def __init__(self, model: Model, buffers: Buffers, chunks: Chunks | None) -> None:
        actions = [(p.name, p.leaf) for p in with_role(model.input_ports, "prev_action") if p.leaf]
        #: Where each leaf of the previous action is kept, and the output that it comes from.
        self.previous = [(buffers.arrays[name], leaf.key("action")) for name, leaf in actions]
        self._tensors = buffers.state | {n: torch.from_numpy(buffers.arrays[n]) for n, _ in actions}
        self._choices = {name: leaf.bounds for name, leaf in actions if leaf.categorical}
        if chunks:
            arrays = chunks.held | {LEFT: chunks.left}
            self._tensors |= {name: torch.from_numpy(array) for name, array in arrays.items()}
        self._chunks = chunks
        self._needed = {name for name, port in model.state_ports.items() if port.acting}
        self._critic = [x for name, x in buffers.state.items() if name not in self._needed]
        # An entry that starts out infinite, as a running maximum does, may be set so.
        self._unbounded = non_finite(buffers.state)

    def read(self) -> Arrays:
        return {name: value.cpu().numpy().copy() for name, value in self._tensors.items()}

    def write(self, state: Mapping[str, Any]) -> None:
        """All of it or none. What acting can do without becomes zero if it is left out."""
        arrays = {name: np.zeros_like(array) for name, array in self.read().items()}
        if not isinstance(state, Mapping) or not self._needed <= state.keys() <= arrays.keys():
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise RlzooError(f"the state must be a dict with {list(arrays)}, not {found}.")
        for name, value in state.items():
            label, array = f"the state entry {name!r}", arrays[name]
            array[...] = conformed(label, value, array)
            if (np.isnan(array) if name in self._unbounded else ~np.isfinite(array)).any():
                raise RlzooError(f"{label} holds NaN or an infinity. {STATE_KEPT}")
            low, high = self._choices.get(name, (array, array))
            # Before the first step it holds zeros, whatever the first choice is.
            if (((array < low) | (array > high)) & (array != 0)).any():
                raise RlzooError(f"{label} holds a choice that the space lacks. {STATE_KEPT}")
        if self._chunks:
            self._chunks.require_playable(arrays[LEFT], state)
        for name, array in arrays.items():
            self._tensors[name].copy_(torch.from_numpy(array))

    def reset_critic(self, reset: Array) -> None:
        """For a step in which no critic ran, and which therefore did not clear its memory."""
        if self._critic and np.count_nonzero(reset):
            for memory in self._critic:
                memory[torch.from_numpy(reset)] = 0
