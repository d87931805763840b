"""A model's parameters, MACs and memory, and what a decision and an imagined step cost."""

import math
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch

from rlzoo import memory
from rlzoo.analysis.counting.trace import RANDOM_INPUT_COPIES, Trace, input_bytes, trace
from rlzoo.contract.model import Model
from rlzoo.contract.ports import acting_names
from rlzoo.errors import RlzooError
from rlzoo.graph.declared import Bound
from rlzoo.graph.nodes import Node, ancestors
from rlzoo.graph.recorder import VMAP, Recorder
from rlzoo.memory import MAKE_IT_SMALLER
from rlzoo.spaces.leaves import assemble, sample_leaf
from rlzoo.torch_tools.modes import probing, without_validation
from rlzoo.torch_tools.placement import tensor_on
from rlzoo.torch_tools.sizes import count_values, packed_parameters, views_among, weight_bytes
from rlzoo.torch_tools.tensors import float_reference

_TOTALS = ("params.total", "macs.total", "memory.weights_bytes")
# About half a minute of a CPU.
_MOST_MACS, _LEAST_STEPS = 10**12, 32


@dataclass(frozen=True)
class Params:
    """Counts of parameters, in which a shared tensor counts once."""

    total: int
    trainable: int
    inference: int


@dataclass(frozen=True)
class Macs:
    """Multiply-accumulates for one observation at one step, without biases."""

    total: int
    inference: int


class Costs:
    """What a traced pass tells about a model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.trace = plain = trace(model)
        self.on_meta = float_reference(plain.model).is_meta
        with without_validation():
            acting = acting_names(plain.model.output_ports)
        parameters = model.counted_parameters()
        for_acting = plain.needed_for(acting)
        views, packed = views_among(dict(model.named_parameters())), packed_parameters(model)

        def read_by(nodes: set[Node]) -> set[str]:
            names = {node.name for node in nodes if node.parameter is not None}
            layers = {node.layer for node in nodes}
            names |= {name for name in packed if name.rpartition(".")[0] in layers}
            return {name if name in parameters else views.get(name, name) for name in names}

        used, needed = read_by(plain.live()), read_by(for_acting)
        # Noise scales, and experts that one observation does not pick, show only in a wider pass.
        if used != parameters.keys():
            with suppress(RlzooError, RuntimeError, TypeError):
                wide = trace(plain.model, every_path=True)
                used |= read_by(wide.live())
                needed |= read_by(wide.needed_for(acting))
        #: The figures that are not exact, such as {"macs.total": "lower"}.
        self.bounds = _bounds(plain, for_acting)
        if any(node.name == VMAP for node in plain.nodes):
            # The graph breaks at vmap's borders, so any parameter may be needed.
            used = needed = set(parameters)
            self.bounds |= {"params.inference": "upper", "macs.inference": "lower"}
        if model.idle_parts:
            self.bounds["macs.total"] = "lower"
        if not plain.outputs:
            needed = set(parameters)
            self.bounds |= {"params.inference": "upper", "macs.inference": "lower"}
        # Weights that were loaded have confirmed every size.
        if model.assumes_sizes and not model.loaded:
            self.bounds |= dict.fromkeys(_TOTALS, "assumed")
        self.used_parameters, self.acting_parameters = used, needed
        self.params = Params(
            sum(map(count_values, parameters.values())),
            sum(count_values(p) for p in parameters.values() if p.requires_grad),
            sum(count_values(parameters[name]) for name in needed if name in parameters),
        )
        self.macs = Macs(
            sum(node.macs or 0 for node in plain.nodes),
            sum(node.macs or 0 for node in for_acting.intersection(plain.nodes)),
        )
        self.decision = decision_of(plain, for_acting)
        self.weight_bytes = weight_bytes(model)
        #: All that a pass makes for one observation, which bounds what backward would keep.
        self.activation_bytes = sum(node.new_bytes for node in plain.nodes)
        self.input_bytes = input_bytes(model)

    def update_macs(self) -> int:
        """Forward and backward through the outputs that training needs, for one observation."""
        nodes = set(self.trace.nodes)
        if self.model.training_outputs:
            nodes &= self.trace.needed_for(self.model.training_outputs)
        # Backward takes two products for each of forward's. What a loop samples is only a target.
        return sum((node.macs or 0) * (1 if node.loop else 3) for node in nodes)

    def pass_bytes(self, batch: int, seq: int) -> int:
        """About the most memory that a pass on random inputs takes."""
        return batch * seq * (self.activation_bytes + RANDOM_INPUT_COPIES * self.input_bytes)

    def rows_within(self, size: int) -> int:
        """How many observations a pass can take in this many bytes; at least one."""
        return max(size // max(self.pass_bytes(1, 1), 1), 1)

    def require_room(self, batch: int, seq: int) -> None:
        """Refuse a pass that cannot fit in memory, before anything is allocated for it."""
        smaller = "Use a smaller --batch or --seq." if batch * seq > 1 else MAKE_IT_SMALLER
        what = f"a pass of {self.model.name} over {batch:,} x {seq:,} steps"
        memory.require(self.pass_bytes(batch, seq), what, smaller)


def _bounds(trace: Trace, for_acting: set[Node]) -> dict[str, Bound]:
    uncounted = {node for node in trace.nodes if node.macs is None}
    short = ["macs.total"] if uncounted else []
    if uncounted & for_acting:
        short.append("macs.inference")
    if trace.unregistered or _has_built_in_weights(trace):
        short += ["params.total", "params.inference", "memory.weights_bytes"]
    declared = trace.model.declared_graph
    return {**dict.fromkeys(short, "lower"), **(declared.bounds if declared else {})}


def _has_built_in_weights(trace: Trace) -> bool:
    """Weights that no layer gives out: torch.jit.freeze's constants, or packed ones in a script."""
    unpacked = {name.rpartition(".")[0] for name in packed_parameters(trace.model)}
    constants = set(map(id, trace.unexplained))
    modules = dict(trace.model.named_modules())
    for node in trace.nodes:
        scripted = isinstance(modules[node.layer], torch.jit.ScriptModule)
        args = node.call.args if node.call and scripted else ()
        hidden = "quantized" in node.name and node.layer not in unpacked
        if hidden or any(id(x) in constants and x.dim() > 1 for x in args):
            return True
    return False


@dataclass(frozen=True)
class Decision:
    """The cost of one decision, where that takes many passes or lasts for many steps."""

    macs: int
    #: The rounds of its loops, such as denoising steps; 1 without any.
    passes: int
    #: The steps of an environment that it lasts for.
    chunk: int
    #: The mean over those, with what the steps between two decisions cost. Rounded up.
    macs_per_step: int


def decision_of(trace: Trace, for_acting: set[Node]) -> Decision | None:
    """Returns None for a model that acts by one pass at each step."""
    model, nodes = trace.model, for_acting.intersection(trace.nodes)
    if not (model.acts and model.runs):
        return None
    passes = sum(loop.rounds for loop in {node.loop for node in nodes} if loop) or 1
    if model.declared_graph is not None and model.implicit:
        passes = max((x.rounds for x in model.declared_graph.operations), default=1)
    if passes == 1 and not model.chunk_length:
        return None
    chunk, macs = model.chunk_length or 1, sum(node.macs or 0 for node in nodes)
    if type(model).next_state is not Model.next_state or not model.state_ports:
        nodes &= ancestors(trace.state_out.values())
    waiting = sum(node.macs or 0 for node in nodes)
    return Decision(macs, passes, chunk, math.ceil(Fraction(macs + (chunk - 1) * waiting, chunk)))


def affordable_steps(usual: int, macs: int) -> int:
    """How many steps of that cost a command takes, unless it is told a number."""
    return min(usual, max(_MOST_MACS // max(macs, 1), _LEAST_STEPS))


@dataclass(frozen=True)
class ImaginedStep:
    """The cost of one call of `imagine` on one latent and one action, with all that it predicts."""

    macs: int
    params: int


def imagined_step(real: Trace) -> tuple[ImaginedStep | None, dict[str, Bound]]:
    """The cost, and whether it is a bound. The step starts from the outputs and state of a call."""
    model = real.model
    if not model.imagines:
        return None, {}
    rng, device = np.random.default_rng(0), float_reference(model).device
    action = {
        leaf.path: tensor_on(torch.from_numpy(sample_leaf(leaf, (1,), rng)), device)
        for leaf in model.layout.leaves
    }
    recorder = Recorder(model)
    with probing(model, model.name), without_validation(), torch.random.fork_rng(devices=[]):
        start = {name: value[:, -1] for name, value in real.results.items()}
        start |= model.initial_state(1)
        with recorder.following_layers(one_round=False), recorder.recording():
            results = model.imagine(start, assemble(model.act_space, action.__getitem__))
    made = ancestors(node for part in results for node in recorder.nodes_of(part).values())
    read = {node.name for node in made if node.parameter is not None}
    params = sum(count_values(p) for name, p in model.counted_parameters().items() if name in read)
    step = ImaginedStep(sum(node.macs or 0 for node in recorder.nodes), params)
    exact = all(node.macs is not None for node in recorder.nodes) and not recorder.scripted
    return step, {} if exact else {"imagined_step.macs": "lower"}
