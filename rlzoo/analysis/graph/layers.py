"""The layer tree: order and shapes from torchinfo, parameters and MACs from rlzoo's own count."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torchinfo
from torch import nn
from torchinfo.torchinfo import clear_cached_forward_pass

from rlzoo.analysis.graph.trace import Trace
from rlzoo.contract.model import Model
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.sizes import count_values


@dataclass(frozen=True)
class Layer:
    """`params` and `macs` are its own, so that they add up; `subtree_*` include its children's.

    A layer at the depth limit owns all that lies below it.
    """

    name: str
    type: str
    depth: int
    #: None for a layer that is not called.
    output_shape: list[int] | None
    params: int
    macs: int
    subtree_params: int
    subtree_macs: int
    #: Operations of this layer whose MACs are unknown.
    uncounted: list[str]
    time_s: float | None = None


class _Pass(nn.Module):
    """Gives torchinfo a call with no arguments to copy and a result that it can measure."""

    def __init__(self, model: Model, batch: int, seq: int) -> None:
        super().__init__()
        self.model = model
        self.arguments = (model.example_inputs(batch, seq), model.initial_state(batch), None)

    def forward(self, _: int) -> None:
        self.model(*self.arguments)


def output_shapes(model: Model, batch: int, seq: int) -> dict[str, list[int]] | None:
    """Each called layer's shape, in the order of the calls; None if torchinfo cannot follow."""
    names = {module: name for name, module in model.named_modules()}
    with probing(model, model.name):
        run = _Pass(model, batch, seq).eval()
        try:
            layers = torchinfo.summary(run, input_data=[0], verbose=0, mode="eval").summary_list
        except RuntimeError:
            # Its hooks reject some types of output. If the fault is the model's, this raises it.
            run(0)
            return None
        finally:
            clear_cached_forward_pass()
    shapes: dict[str, Any] = {}
    for layer in layers:
        if layer.executed and layer.module in names:
            shapes.setdefault(names[layer.module], layer.output_size)
    return shapes


def layer_rows(
    model: Model,
    trace: Trace,
    shapes: Mapping[str, list[int]],
    depth: int | None,
    times: Mapping[str, float],
) -> list[Layer]:
    modules = dict(model.named_modules())
    params: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        params[name.rpartition(".")[0]] += count_values(parameter)
    macs: Counter[str] = Counter()
    unknown: dict[str, list[str]] = {}
    for node in trace.nodes:
        macs[node.layer] += node.macs or 0
        for layer in _lineage(node.layer) if node.macs is None else ():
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
                    type(modules[name]).__name__,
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


def _depth(name: str) -> int:
    return name.count(".") + 1 if name else 0


def _lineage(name: str) -> Iterator[str]:
    """The name, and those of the modules above it."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def _with_children(own: Counter[str]) -> Counter[str]:
    total: Counter[str] = Counter()
    for name, count in own.items():
        total.update(dict.fromkeys(_lineage(name), count))
    return total


def _in_order(modules: Mapping[str, nn.Module], shapes: Mapping[str, Any]) -> list[str]:
    """Depth first; siblings in the order of their first call, and those never called last."""
    rank: dict[str, int] = {}
    for name in (*shapes, *modules):
        for layer in _lineage(name):
            rank.setdefault(layer, len(rank))
    return sorted(modules, key=lambda name: [rank[layer] for layer in _lineage(name)][::-1])
