"""What each input of a graph is for, and where its batch axis lies."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo import limits
from rlzoo.errors import RlzooError, shorten
from rlzoo.onnx_model import names
from rlzoo.onnx_model.further_inputs import counter_name
from rlzoo.onnx_model.graph import MOVING, OnnxGraph, Shape, TensorInfo, input_name, input_names
from rlzoo.onnx_model.shapes import ValueShapes
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf, leaves_of
from rlzoo.spaces.training_env import OTHER_SPACE

# The places of a cell's first states among its inputs, and of the last ones among its outputs.
_CELL_STATES = {"LSTM": {5: 1, 6: 2}, "GRU": {5: 1}, "RNN": {5: 1}}


@dataclass(frozen=True)
class BatchedValue:
    """A value that goes in or comes out, with its shape in a call of the file's batch size."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    #: None if it has no batch axis.
    axis: int | None
    #: How many agents a row holds values for. `size` counts those of one.
    agents: int = 1

    @property
    def row(self) -> Shape:
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.axis)

    @property
    def size(self) -> int:
        return math.prod(self.row) // self.agents


def batch_size(graph: OnnxGraph) -> int:
    """The number of observations that the file takes in a call; 1 if that is free."""
    leading = [info.dims[0] for info in graph.inputs if len(info.dims) > 1]
    size = leading[0] if leading else 1
    shared = all(size in t.dims for t in graph.inputs) and any(
        t.dims[:1] == (size,) for t in graph.outputs
    )
    return size if isinstance(size, int) and size > 0 and shared else 1


def sized(graph: OnnxGraph, obs_space: Space[Any] | None) -> list[TensorInfo]:
    """The inputs with each free size filled in, from the observation space or else as 1."""
    given = _leaves_for([t.name for t in graph.inputs], obs_space) if obs_space else {}
    found = []
    for info in graph.inputs:
        if info.dtype.kind not in "biuf":
            raise RlzooError(f"its input {shorten(info.name)} is not an array of plain numbers.")
        shape = given[info.name].shape if info.name in given else ()
        # A free first axis is the batch, unless it is the only one.
        known = shape[-max(len(info.dims) - 1, 1) :]
        fill = (*[1] * len(info.dims), *known)[len(known) :]
        dims = (n if isinstance(n, int) else m for n, m in zip(info.dims, fill, strict=True))
        found.append(replace(info, dims=tuple(dims)))
    values = sum(math.prod(map(int, info.dims)) for info in found)
    limits.within(values, limits.SPACE_VALUES, "the number of values in its inputs")
    return found


def slot(measured: ValueShapes, name: str, batch: int, *, axis: int | None = None) -> BatchedValue:
    """Describe a value. Its batch axis is the first of that size, unless `axis` has it too."""
    shape = measured.shape(name) or ()
    places = [place for place, size in enumerate(shape) if size == batch]
    dtype = measured.values[name].dtype if name in measured.values else np.dtype(object)
    return BatchedValue(name, dtype, shape, axis if axis in places else next(iter(places), None))


def state_axis(info: TensorInfo) -> int:
    """The free axis, or else that of torch's [layers, batch, size]."""
    free = [axis for axis, size in enumerate(info.dims) if isinstance(size, str)]
    return free[0] if free else int(len(info.dims) == 3)


def state_pairs(
    graph: OnnxGraph, measured: ValueShapes, inputs: list[str], outputs: list[str], *, stated: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """Pair each input of the hidden state with the output that is fed back to it.

    Names decide, and then the cell that reads and writes the two. Shapes and order decide only if
    the user has `stated` that the outputs are state. Returns those pairs, and the pairs that only
    look alike.
    """
    pairs: dict[str, str] = {}

    def left() -> list[tuple[str, str]]:
        free = [name for name in outputs if name not in pairs.values()]
        every = [(a, b) for a in inputs if a not in pairs for b in free]
        return [(a, b) for a, b in every if measured.size(a) == measured.size(b)]

    def take(likely: Iterable[tuple[str, str]]) -> None:
        for before, after in likely:
            # The last input that is left can only be the observation.
            if before not in pairs and after not in pairs.values() and len(pairs) < len(inputs) - 1:
                pairs[before] = after

    take((a, b) for a, b in left() if b == counter_name(a))
    take((a, b) for a, b in left() if a.startswith("state.") and b == f"next_{a}")
    # Neither `prev_action` and `action` nor `obs` and `next_obs` are state.
    named = [(a, b) for a, b in left() if stated or not names.output_role(b)]
    take((a, b) for a, b in named if names.stem(a) == names.stem(b) not in ("", "obs"))
    take(pair for pair in _through_cells(graph) if pair in left())
    # The first input is the observation, whatever its shape.
    alike = [(a, b) for a, b in left() if a != inputs[0]]
    if stated:
        take(alike)
        return pairs, {}
    fed = {name: graph.downstream([name]) for name, _ in alike}
    alike = [(a, b) for a, b in alike if b in fed[a] and not names.output_role(b)]
    return pairs, dict(alike) if len(outputs) - len(pairs) > 1 else {}


def observation_space(slots: list[BatchedValue]) -> Space[Any]:
    """One array, or a Dict by the inputs' names."""
    boxes = {found.name: _box(found) for found in slots}
    return spaces.Dict(dict(boxes)) if len(boxes) > 1 else next(iter(boxes.values()))


def observed(slots: list[BatchedValue], space: Space[Any]) -> dict[str, Leaf]:
    """The leaf that each input is fed from. Some inputs may have none."""
    shapes = {_squeezed(leaf.shape) for leaf in leaves_of(space)}
    # A lone array goes to the first input that it fits.
    rows = {found.name: _squeezed(found.row) for found in slots}
    leaves = _leaves_for(sorted(rows, key=lambda name: rows[name] not in shapes), space)
    if not leaves or any(_squeezed(leaf.shape) != rows[name] for name, leaf in leaves.items()):
        raise misfit(slots, space)
    return leaves


def misfit(slots: list[BatchedValue], space: Space[Any]) -> RlzooError:
    return RlzooError(
        f"it takes the observation {shorten(describe(observation_space(slots)), 200)}, not "
        f"{shorten(describe(space), 200)}.\n{OTHER_SPACE}"
    )


def _leaves_for(inputs: list[str], space: Space[Any]) -> dict[str, Leaf]:
    leaves = [leaf for leaf in leaves_of(space) if leaf.readable]
    spellings = {f"{start}{f.name}": f for start in ("obs.", "obs_", "") for f in leaves}
    found = {name: spellings[name] for name in inputs if name in spellings}
    plain = [leaf for leaf in leaves if not leaf.is_mask]
    return found or dict(zip(inputs, plain if len(plain) == 1 else (), strict=False))


def _through_cells(graph: OnnxGraph) -> Iterable[tuple[str, str]]:
    def made_of(output: str) -> set[str]:
        node = graph.makers.get(value := graph.origin(output, MOVING))
        parts = input_names(node) if node and node.op_type == "Concat" else [value]
        return {graph.origin(part, MOVING) for part in parts}

    results = {info.name: made_of(info.name) for info in graph.outputs}
    for node in graph.nodes:
        for before, after in _CELL_STATES.get(node.op_type, {}).items():
            written = [value.name for value in node.outputs[after : after + 1]]
            for output in (name for name, parts in results.items() if parts.intersection(written)):
                yield graph.origin(input_name(node, before), MOVING), output


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _box(found: BatchedValue) -> spaces.Box:
    # [batch, time, features] is how a recurrent network takes one step.
    shape = found.row[1:] if len(found.row) == 2 and found.row[0] == 1 else found.row
    kind: Any = found.dtype.type
    if found.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, np.promote_types(kind, np.float32).type)
    # How many choices an index has is not recorded, and every table has a row 0.
    return spaces.Box(0, 255 if found.dtype == np.uint8 else 1, shape, kind)


def state_name(name: str) -> str:
    """`h` for `h_in` and for rlzoo's own `state.h`."""
    return re.sub(r"^state\.|_in$", "", name) or name
