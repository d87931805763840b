"""The statements that compute a graph, with its intermediate values laid out in work arrays."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np
import onnx

from rlzoo.runtime.c.graph import Graph, unsupported
from rlzoo.runtime.c.kernels import Call, Kernels
from rlzoo.runtime.c.rewrites import rewrite
from rlzoo.runtime.snapshot import named_weights
from rlzoo.runtime.step import Step
from rlzoo.runtime.tracing import WEIGHT_PREFIX, to_onnx
from rlzoo.torch_tools.tensors import Inputs

_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# These change nothing if their result has as many values as their input.
_VIEWS_IF_WHOLE = ("Expand", "Split")
_FLOATS = {"float16": "_Float16", "float32": "float", "float64": "double", "bool": "bool"}


def step_graph(step: Step, feeds: Inputs) -> Graph:
    """At the batch size of `feeds`. `weights` has the Step's tensors under their own names."""
    names = {WEIGHT_PREFIX + name for name in named_weights(step)}
    graph = Graph(to_onnx(step, feeds, portable=False), names)
    graph.weights = {name.removeprefix(WEIGHT_PREFIX): v for name, v in graph.weights.items()}
    rewrite(graph)
    return graph


def c_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind not in "iu" and dtype.name not in _FLOATS:
        raise unsupported(f"on {dtype.name}")
    return _FLOATS.get(dtype.name, f"{dtype.name}_t")


@dataclass(frozen=True)
class Place:
    """Where a value starts. Each dtype has its own array, as C's aliasing rules ask."""

    dtype: np.dtype[Any]
    start: int
    end: int


class Routine:
    """A value's place is used again after the last call that reads it. Outputs keep theirs."""

    def __init__(
        self, graph: Graph, model: onnx.ModelProto, kernels: Kernels, alignment: int = 1
    ) -> None:
        """`alignment` is in bytes."""
        self._graph, self._alignment = graph, alignment
        self.inputs = [value.name for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]
        self._same: dict[str, str] = {}
        self._calls = []
        made: set[str] = set()
        for call in kernels.calls(model):
            source = self._root(call.reads[0]) if call.reads else ""
            # An output is a copy of an input, which the caller may write over.
            if self._only_renames(call) and (source in made or call.writes[0] not in self.outputs):
                self._same[call.writes[0]] = source
            else:
                self._calls.append(call)
                made.update(call.writes)
        #: The number of values in the work array of each dtype.
        self.work: dict[np.dtype[Any], int] = {}
        self._places = self._lay_out({self._root(name) for name in self.outputs})

    def place(self, name: str) -> Place:
        return self._places[self._root(name)]

    def address(self, name: str, work: str) -> str:
        """`work` is what comes before a dtype in the name of a work array."""
        place = self.place(name)
        return f"{work}{place.dtype.name} + {place.start}"

    def statements(self, given: Mapping[str, str], work: str) -> list[str]:
        """`given` has the address of each input that does not go by its own name."""

        # A void pointer would do in C, but a C++ compiler is often given the file.
        def pointer(word: str, kind: str) -> str:
            root = self._root(word)
            if root in self._places:
                return f"({kind})({self.address(root, work)})"
            return f"({kind}){given.get(root, root)}" if word in self._graph.values else word

        return [f"{c.function}({', '.join(starmap(pointer, c.arguments))});" for c in self._calls]

    def _root(self, name: str) -> str:
        return self._same.get(name, name)

    def _size(self, name: str) -> int:
        return math.prod(self._graph.shape(name))

    def _only_renames(self, call: Call) -> bool:
        if call.operation in _VIEWS:
            return True
        if len(call.writes) != 1 or not call.reads or call.reads[0] not in self._graph.values:
            return False
        before, after = call.reads[0], call.writes[0]
        if call.operation == "Transpose":
            return sum(length > 1 for length in self._graph.shape(before)) <= 1
        return call.operation in _VIEWS_IF_WHOLE and self._size(before) == self._size(after)

    def _lay_out(self, kept: Collection[str]) -> dict[str, Place]:
        last = {self._root(name): i for i, call in enumerate(self._calls) for name in call.reads}
        places: dict[str, Place] = {}
        alive: list[str] = []
        for number, call in enumerate(self._calls):
            alive = [name for name in alive if name in kept or last.get(name, -1) >= number]
            for name in call.writes:
                places[name] = self._first_gap(name, [places[other] for other in alive])
                alive.append(name)
        return places

    def _first_gap(self, name: str, taken: list[Place]) -> Place:
        dtype, start = self._graph.values[name].dtype, 0
        unit = max(1, self._alignment // dtype.itemsize)
        size = max(1, -(-self._size(name) // unit)) * unit
        for other in sorted((p for p in taken if p.dtype == dtype), key=lambda p: p.start):
            if start + size <= other.start:
                break
            start = other.end
        self.work[dtype] = max(self.work.get(dtype, 0), start + size)
        return Place(dtype, start, start + size)


def function(signature: str, statements: list[str]) -> str:
    return "\n".join([f"{signature} {{", *(f"    {line}" for line in statements), "}"])
