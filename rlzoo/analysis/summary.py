"""Everything that `rlzoo inspect` shows about a model."""

from dataclasses import asdict, dataclass
from typing import Any

from rlzoo import limits
from rlzoo.analysis.findings.table import Finding, find
from rlzoo.analysis.graph.costs import Costs, Macs, Params
from rlzoo.analysis.graph.layers import Layer, layer_rows, output_shapes
from rlzoo.analysis.graph.times import layer_times
from rlzoo.contract.model import Model, require_model
from rlzoo.errors import RlzooError
from rlzoo.spaces.describe import describe
from rlzoo.torch_tools.tensors import float_reference


@dataclass(frozen=True)
class Memory:
    weights_bytes: int
    #: For this batch and sequence length, if every intermediate result were kept.
    activations_bytes: int


@dataclass(frozen=True)
class Summary:
    model: str
    obs: str
    act: str
    options: dict[str, Any]
    batch: int
    seq: int
    params: Params
    macs: Macs
    memory: Memory
    state: dict[str, list[int]]
    layers: list[Layer]
    notes: list[str]
    findings: list[Finding]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def summarize(
    model: Model, *, batch: int = 1, seq: int = 1, depth: int | None = None, time: bool = False
) -> Summary:
    """Layers, exact counts, memory and findings. MACs are per observation, whatever the batch."""
    require_model(model)
    limits.count("batch", batch, limits.BATCH)
    limits.count("seq", seq, limits.SEQUENCE)
    if depth is not None:
        limits.count("depth", depth, limits.LAYERS)
    costs = Costs(model)
    notes = list(model.notes)
    like = float_reference(model)
    if like.is_meta:
        notes.append("It is large, so it was traced without weights, on the meta device.")
    else:
        costs.require_room(batch, seq)
    if time and not like.is_cpu:
        raise RlzooError("times per layer are measured on the CPU. Move the model there first.")
    shapes = output_shapes(model, batch, seq)
    if shapes is None:
        shapes = costs.trace.shapes
        if batch * seq > 1:
            notes.append("torchinfo cannot follow its outputs, so shapes are for one observation.")
    times = layer_times(model, batch, seq) if time else {}
    return Summary(
        model.name,
        describe(model.obs_space),
        describe(model.act_space),
        dict(model.options),
        batch,
        seq,
        costs.params,
        costs.macs,
        Memory(costs.weight_bytes, batch * seq * costs.activation_bytes),
        {name: [batch, *shape] for name, shape in model.state_shapes().items()},
        layer_rows(model, costs.trace, shapes, depth, times),
        notes,
        find(model, costs.trace, costs.used_parameters),
    )
