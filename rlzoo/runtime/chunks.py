"""Playing action chunks out, for each environment on its own."""

from collections.abc import Callable, Collection

import numpy as np

from rlzoo.contract.model import Model
from rlzoo.contract.ports import CHUNK
from rlzoo.errors import RlzooError
from rlzoo.runtime.arguments import STATE_KEPT
from rlzoo.torch_tools.tensors import Array, Arrays

#: The entry of an Actor's state that counts the actions still to be played.
LEFT = "actions_left"


class Chunks:
    """The actions that a model has decided on, and how many of them each environment has left."""

    def __init__(self, model: Model, batch: int) -> None:
        self.length = model.chunk_length
        self.left = np.zeros(batch, np.int64)
        self._names = {leaf.key("action"): leaf.key(CHUNK) for leaf in model.layout.leaves}
        #: [batch, length, ...] for each leaf of the action.
        self.held: Arrays = {
            leaf.key(CHUNK): np.zeros((batch, self.length, *leaf.shape), leaf.dtype)
            for leaf in model.layout.leaves
        }
        self._rows = np.arange(batch)

    def play(self, reset: Array, decide: Callable[[], Arrays], wait: Callable[[], None]) -> Arrays:
        """The next actions. It calls one of the two, and changes nothing if that raises."""
        needing = reset | (self.left == 0)
        if np.count_nonzero(needing):
            decided = decide()
            for name, held in self.held.items():
                held[needing] = decided[name][needing]
            self.left[needing] = self.length
        else:
            wait()
        places = self.length - self.left
        self.left -= 1
        return {name: self.held[chunk][self._rows, places] for name, chunk in self._names.items()}

    def require_playable(self, left: Array, given: Collection[str]) -> None:
        """Refuse a state whose count of actions has no such actions behind it."""
        if ((left < 0) | (left > self.length)).any():
            fault = f"must be from 0 to {self.length}"
        elif left.any() and (missing := [name for name in self.held if name not in given]):
            fault = f"counts actions of {missing[0]!r}, which is missing"
        else:
            return
        raise RlzooError(f"the state entry {LEFT!r} {fault}. {STATE_KEPT}")
