"""The tree of layers, each with its shape, its parameters, its MACs and its time."""

import statistics
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from rlzoo.analysis.counting.shapes import Shapes
from rlzoo.analysis.counting.trace import Trace
from rlzoo.contract.groups import lies_in, lineage
from rlzoo.contract.model import Model
from rlzoo.graph.declared import DeclaredLayer
from rlzoo.torch_tools.hooks import watching
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.sizes import count_values

_WARM_UP, _LEAST_PASSES, _SECONDS = 2, 5, 0.5


@dataclass(frozen=True)
class Layer:
    """`params` and `macs` are its own, so that they add up; `subtree_*` include its children's.

    A layer at the depth limit owns all that lies below it.
    """

    name: str
    type: str
    depth: int
    #: None for a layer that is not called from Python, or whose shape is not known.
    output_shape: list[int] | None
    params: int
    macs: int
    subtree_params: int
    subtree_macs: int
    #: Operations of this layer whose MACs are unknown.
    uncounted: list[str]
    time_s: float | None = None


def layer_rows(
    model: Model, trace: Trace, shapes: Shapes, depth: int | None, times: Mapping[str, float]
) -> list[Layer]:
    modules = {n: m for n, m in model.named_modules() if not lies_in(n, model.target_networks)}
    params: Counter[str] = Counter()
    for name, parameter in model.counted_parameters().items():
        params[name.rpartition(".")[0]] += count_values(parameter)
    macs: Counter[str] = Counter()
    unknown: dict[str, list[str]] = {}
    for node in trace.nodes:
        macs[node.layer] += node.macs or 0
        for layer in lineage(node.layer) if node.macs is None else ():
            if layer == node.layer or _depth(layer) == depth:
                unknown.setdefault(layer, []).append(node.name)
    below_params, below_macs = _with_children(params), _with_children(macs)
    rows = []
    for name in _in_order(modules, shapes):
        if depth is not None and _depth(name) > depth:
            continue
        last = _depth(name) == depth
        own = (below_params[name], below_macs[name]) if last else (params[name], macs[name])
        if name or any(own) or name in unknown:
            rows.append(
                Layer(
                    name or "(model)",
                    _type_of(modules[name]),
                    _depth(name),
                    shapes.get(name),
                    *own,
                    below_params[name],
                    below_macs[name],
                    list(dict.fromkeys(unknown.get(name, ()))),
                    times.get(name),
                )
            )
    return rows


def _type_of(module: nn.Module) -> str:
    return module.kind if isinstance(module, DeclaredLayer) else type(module).__name__


def _depth(name: str) -> int:
    return name.count(".") + 1 if name else 0


def _with_children(own: Counter[str]) -> Counter[str]:
    total: Counter[str] = Counter()
    for name, count in own.items():
        total.update(dict.fromkeys(lineage(name), count))
    return total


def _in_order(modules: Mapping[str, nn.Module], shapes: Mapping[str, Any]) -> list[str]:
    """Depth first; siblings in the order of their first call, and those never called last."""
    rank: dict[str, int] = {}
    for name in (*shapes, *modules):
        for layer in lineage(name):
            rank.setdefault(layer, len(rank))
    return sorted(modules, key=lambda name: [rank[layer] for layer in lineage(name)][::-1])


def layer_times(model: Model, batch: int, seq: int) -> dict[str, float]:
    """Median seconds in each called layer, its children included, for one eager pass on the CPU."""
    model.require_torch("timed layer by layer")
    passes: list[Counter[str]] = []
    starts: list[int] = []

    def enter(name: str) -> None:
        starts.append(time.perf_counter_ns())

    def leave(name: str, result: Any) -> None:
        passes[-1][name] += time.perf_counter_ns() - starts.pop()

    with probing(model, model.name), watching(model, enter, leave):
        arguments = (model.example_inputs(batch, seq), model.initial_state(batch), None)
        end = time.perf_counter() + _SECONDS
        while len(passes) < _WARM_UP + _LEAST_PASSES or time.perf_counter() < end:
            passes.append(Counter())
            model(*arguments)
    return {
        name: statistics.median(p[name] for p in passes[_WARM_UP:]) / 1e9 for name in passes[-1]
    }
