"""One of the two networks, as far as it can be known: from a Model, or from a file's tensors."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlzoo.analysis.graph.costs import Costs
from rlzoo.analysis.graph.layers import layer_rows
from rlzoo.analysis.layer_settings import class_name, settings_of
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.contract.model import Model, require_model
from rlzoo.torch_tools.modes import without_validation
from rlzoo.torch_tools.tensors import non_finite


@dataclass(frozen=True)
class Layer:
    """Its counts are its own, without those of layers inside it."""

    name: str
    type: str
    settings: list[str]
    params: int
    macs: int | None
    #: Whether acting needs it, or may.
    acting: bool = True


@dataclass(frozen=True)
class Side:
    name: str
    layers: list[Layer]
    #: Each layer's weights and running statistics, by their own names.
    tensors: Mapping[str, Mapping[str, Tensor]]
    params: int
    macs: int | None = None
    #: The same for what acting needs.
    inference_params: int | None = None
    inference_macs: int | None = None
    bounds: Mapping[str, str] = field(default_factory=dict)
    #: The weights that hold NaN or infinity.
    spoilt: list[str] = field(default_factory=list)
    model: Model | None = None
    #: Why there is no model.
    obstacle: str = ""
    #: About the memory that a pass over one observation takes.
    pass_bytes: int = 0


def side_of(model: Model) -> Side:
    require_model(model)
    costs, modules = Costs(model), dict(model.named_modules())
    tensors = _by_layer(model.state_dict())
    called = dict.fromkeys(node.layer for node in costs.trace.nodes)
    rows = layer_rows(model, costs.trace, called, None, {})
    children = Counter(row.name.rpartition(".")[0] for row in rows)
    with without_validation():
        deciding = [name for name, port in costs.trace.model.output_ports.items() if port.acting]
    acting = {node.layer for node in costs.trace.needed_for(deciding)}
    acting |= {name.rpartition(".")[0] for name in costs.acting_parameters}
    layers = []
    for row in rows:
        name = row.name if row.depth else ""
        module, holds = modules[name], row.params or row.macs or name in tensors
        if holds or (name in called and not children[name]):
            macs = row.macs if model.runs or row.macs else None
            kind, settings = class_name(module), settings_of(module)
            layers.append(Layer(name, kind, settings, row.params, macs, name in acting))
    # Some code computes the value first, and some the action.
    layers.sort(key=lambda layer: not layer.acting)
    parameters = {n: p for n, p in model.named_parameters() if _has_values(p)}
    return Side(
        model.name,
        layers,
        tensors,
        costs.params.total,
        costs.macs.total,
        costs.params.inference,
        costs.macs.inference,
        costs.bounds,
        list(non_finite(parameters)),
        model,
        pass_bytes=costs.pass_bytes(1, 1),
    )


def side_of_file(checkpoint: Checkpoint, name: str, obstacle: str) -> Side:
    """For a file whose network cannot be rebuilt, or not from what is known."""
    tensors = _by_layer(checkpoint.tensors)
    layers = []
    for layer, held in tensors.items():
        # The order in a file is its writer's.
        sizes = [held[key].shape for key in sorted(held, key=lambda key: (-held[key].dim(), key))]
        shapes = ["x".join(map(str, size)) or "1" for size in sizes]
        layers.append(Layer(layer, "", shapes, sum(size.numel() for size in sizes), None))
    spoilt = list(non_finite(checkpoint.tensors))
    return Side(name, layers, tensors, checkpoint.params, spoilt=spoilt, obstacle=obstacle)


def _by_layer(state: Mapping[str, object]) -> dict[str, dict[str, Tensor]]:
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, x in state.items():
        if isinstance(x, Tensor) and _has_values(x) and x.is_floating_point():
            layer, _, own = name.rpartition(".")
            found[layer][own] = x.detach()
    return dict(found)


def _has_values(x: Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(x) or x.is_meta)
