"""A model's parameters, MACs and memory."""

from contextlib import suppress
from dataclasses import dataclass

from rlzoo import memory
from rlzoo.analysis.graph.trace import VMAP, Trace, ancestors, trace
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError
from rlzoo.torch_tools.sizes import count_values, weight_bytes


@dataclass(frozen=True)
class Params:
    """A shared tensor counts once."""

    total: int
    trainable: int
    inference: int


@dataclass(frozen=True)
class Macs:
    """For one observation at one step, without biases."""

    total: int
    inference: int


class Costs:
    """What one traced pass tells about a model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.trace = plain = trace(model)
        acting = _acting_outputs(model, plain)
        parameters = dict(model.named_parameters())
        used, needed = _reached(plain, acting)
        # Noise scales, and experts that one observation does not pick, show only in a wider pass.
        if used != parameters.keys():
            with suppress(RlzooError, RuntimeError, TypeError):
                more_used, more_needed = _reached(trace(model, widest=True), acting)
                used, needed = used | more_used, needed | more_needed
        if any(node.name == VMAP for node in plain.nodes):
            used = needed = set(parameters)
        self.used_parameters = used
        self.params = Params(
            sum(map(count_values, parameters.values())),
            sum(count_values(p) for p in parameters.values() if p.requires_grad),
            sum(count_values(parameters[name]) for name in needed),
        )
        self.macs = Macs(
            sum(node.macs or 0 for node in plain.nodes),
            sum(node.macs or 0 for node in plain.needed_for(acting).intersection(plain.nodes)),
        )
        self.weight_bytes = weight_bytes(model)
        #: All that a pass makes for one observation, which bounds what backward would keep.
        self.activation_bytes = sum(node.new_bytes for node in plain.nodes)
        leaves = model.input_leaves().values()
        self.input_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)

    def require_room(self, batch: int, seq: int) -> None:
        """Refuse a pass that cannot fit in memory, before anything is allocated for it."""
        memory.require(
            batch * seq * (self.activation_bytes + 4 * self.input_bytes),
            f"a pass of {self.model.name} over {batch:,} x {seq:,} steps",
            "Use a smaller --batch or --seq.",
        )


def _reached(trace: Trace, acting: list[str]) -> tuple[set[str], set[str]]:
    """The names of the parameters behind any result, and of those behind the acting outputs."""
    results = ancestors((*trace.outputs.values(), *trace.state_out.values()))
    used, needed = (
        {node.name for node in nodes if node.parameter is not None}
        for nodes in (results, trace.needed_for(acting))
    )
    return used, needed


def _acting_outputs(model: Model, trace: Trace) -> list[str]:
    if not model.acts:
        wanted = ("intrinsic_reward", "features")
        return [name for name in wanted if name in trace.outputs][:1] or list(trace.outputs)
    policy: list[str] = [name for name in ("logits", "mean", "log_std") if name in trace.outputs]
    return policy or ["q"]
