"""Spaces of Gymnasium, or of the older Gym, out of what `read_pickle` returns."""

import re
from typing import Any

from gymnasium import Space, spaces

from rlzoo import limits
from rlzoo.checkpoints.pickled_values import as_array, as_setting
from rlzoo.checkpoints.pickles import PickledName, PickledObject, as_dict
from rlzoo.spaces import primitives
from rlzoo.spaces.leaves import leaves_of, size_of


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
