"""The shape of each layer's output, for a batch and a sequence of any size."""

import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.counting.trace import has_only_known_layers, on_meta
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError
from rlzoo.graph.declared import DeclaredLayer
from rlzoo.graph.size_limits import SMALL_PASS, PassLimit, PassTooLarge
from rlzoo.torch_tools.hooks import watching
from rlzoo.torch_tools.loops import first_round, loops_run_by
from rlzoo.torch_tools.modes import probing, running, without_validation
from rlzoo.torch_tools.nested import tensors_in
from rlzoo.torch_tools.tensors import float_reference

#: For each layer that is called, in the order of the first calls. None where it is not known.
Shapes = dict[str, list[int] | None]

# A model may loop over the steps, and beyond this many that takes seconds.
_MOST_STEPS, _MOST_STEPS_ON_META = 1024, 16
# A call there takes up to a millisecond, so a loop is soon cut short.
_SPARE_CALLS_ON_META = 500


def output_shapes(costs: Costs, batch: int, seq: int) -> Shapes:
    """Each layer's output shape, from a whole pass of that size only if that is cheap.

    The shapes of our layers and torch's grow linearly, so small passes give them. A user's code may
    do anything at a larger size, so it gets a pass on the meta device, cut short if it loops.
    """
    if costs.model.declared_graph is not None:
        layers = costs.model.named_children()
        rows = {name: layer.shape for name, layer in layers if isinstance(layer, DeclaredLayer)}
        return {name: None if row is None else [batch, seq, *row] for name, row in rows.items()}
    if batch * seq == 1:
        return _run(costs.trace.model, 1, 1)
    if seq <= (_MOST_STEPS_ON_META if costs.on_meta else _MOST_STEPS):
        with suppress(PassTooLarge):
            if costs.on_meta or costs.pass_bytes(batch, seq) <= SMALL_PASS:
                calls = _most_calls(costs) if costs.on_meta else math.inf
                limit = PassLimit(2 * SMALL_PASS, calls)
                return _run(costs.trace.model, batch, seq, limit)
    model = costs.model
    if has_only_known_layers(model):
        return _extended(costs, batch, seq)
    seen: Shapes = {}
    with suppress(PassTooLarge, RlzooError), running(model.name):
        return _run(on_meta(model), batch, seq, PassLimit(SMALL_PASS, _most_calls(costs)), seen)
    # Of the layers that it did not reach, the contract vouches for those that give an output.
    outputs = [[batch, seq, *port.shape] for port in costs.trace.model.output_ports.values()]
    vouched = [*outputs, *([*shape, 1] for shape in outputs)]
    vouched += [[batch * seq, *shape[2:]] for shape in vouched]
    return {
        name: seen.get(name) or (shape if shape in vouched else None)
        for name, shape in _extended(costs, batch, seq).items()
    }


def _most_calls(costs: Costs) -> int:
    return 2 * len(costs.trace.nodes) + _SPARE_CALLS_ON_META


def _run(
    model: Model, batch: int, seq: int, limit: PassLimit | None = None, into: Shapes | None = None
) -> Shapes:
    """`into` keeps the shapes so far, should the pass be cut short."""
    shapes: Shapes = {} if into is None else into

    def leave(name: str, result: Any) -> None:
        if shapes[name] is None:
            shapes[name] = _shape_of(result)

    with (
        probing(model, model.name),
        without_validation(),
        torch.random.fork_rng(devices=[]),
        watching(model, shapes.setdefault, leave),
        loops_run_by(first_round),
    ):
        inputs = model.example_inputs(batch, seq)
        with limit or PassLimit(float("inf")):
            model(inputs, model.initial_state(batch), None)
    return shapes


def _shape_of(result: Any) -> list[int]:
    """The one shape that stands for a result: that of a dict's last entry or a tuple's first."""
    # A TensorDict has no truth value, and its length is that of its batch.
    if isinstance(result, Mapping) and list(result.keys()):
        result = list(result.values())[-1]
    while isinstance(result, list | tuple | dict) and result:
        result = next(iter(result.values() if isinstance(result, dict) else result))
    first = next(iter(tensors_in(result).values()), None)
    return [] if first is None else list(first.shape)


def _extended(costs: Costs, batch: int, seq: int) -> Shapes:
    """Extrapolate each axis as a + b*batch + c*seq + d*batch*seq, and check it by one more pass."""
    # A size of 1 is kept as it is, since layers often take another path for it.
    batches, seqs = ((2, 3) if size > 1 else (1,) for size in (batch, seq))
    trial = (4 if batch > 1 else 1, 5 if seq > 1 else 1)
    model = costs.trace.model
    if costs.pass_bytes(*trial) > SMALL_PASS and not float_reference(model).is_meta:
        with suppress(RlzooError), running(model.name):
            _run(outline := on_meta(model), 1, 1)
            model = outline
    if not float_reference(model).is_meta:
        costs.require_room(*trial)
    corners = {size: _run(model, *size) for size in itertools.product(batches, seqs)}

    def shape_at(name: str, batch: int, seq: int) -> list[int] | None:
        found = [shapes.get(name) or [] for shapes in corners.values()]
        if len(set(map(len, found))) > 1:
            return None
        weights = [_weight(b, batch) * _weight(t, seq) for b, t in corners]
        axes = zip(*found, strict=True)
        return [sum(w * n for w, n in zip(weights, axis, strict=True)) for axis in axes]

    return {
        name: shape_at(name, batch, seq) if shape_at(name, *trial) == shape else None
        for name, shape in _run(model, *trial).items()
    }


def _weight(known: int, wanted: int) -> int:
    """The weight of the value at size `known`, in the line through the values at 2 and 3."""
    return {1: 1, 2: 3 - wanted, 3: wanted - 2}[known]
