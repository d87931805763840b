"""Everything that `rlzoo inspect` shows about a model."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any

from rlzoo import limits
from rlzoo.analysis.counting.costs import Costs, Decision, ImaginedStep, Macs, Params, imagined_step
from rlzoo.analysis.counting.layers import Layer, layer_rows, layer_times
from rlzoo.analysis.counting.shapes import Shapes, output_shapes
from rlzoo.analysis.findings.finding import Finding
from rlzoo.analysis.findings.table import find
from rlzoo.contract.model import Model, require_model
from rlzoo.errors import RlzooError, first_line, shorten
from rlzoo.graph.declared import Bound, FilePort
from rlzoo.spaces.describe import describe
from rlzoo.spaces.training_env import RobotTask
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
    #: The figures that are not exact, such as {"macs.total": "lower"}.
    bounds: dict[str, Bound]
    #: The inputs and outputs of a file that runs as it is.
    ports: list[FilePort] = field(default_factory=list)
    #: None for a model that has no transition.
    imagined_step: ImaginedStep | None = None
    #: None for a model that acts by one pass at each step.
    decision: Decision | None = None
    #: What must be answered before it acts, each with `about`, `key` and `flags`.
    questions: list[dict[str, str]] = field(default_factory=list)
    #: What the code around it must still do on a robot.
    robot: list[RobotTask] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def summarize(
    model: Model, *, batch: int = 1, seq: int = 1, depth: int | None = None, time: bool = False
) -> Summary:
    """Count a model's parameters, MACs and memory, and look for likely faults in it.

    `batch` and `seq` set the shapes and the memory of activations; MACs are always for one
    observation at one step. `depth` limits the levels of layers that are listed. With `time`, each
    layer is also timed on the CPU.

    Returns a Summary with all that `rlzoo inspect` shows. Its `to_dict()` is that command's JSON.

    >>> summary = summarize(rlzoo.wrap(nn.Linear(4, 2), "4", "2"))
    >>> summary.params.total, summary.macs.total
    (10, 8)
    """
    require_model(model)
    limits.count("batch", batch, limits.BATCH)
    limits.count("seq", seq, limits.SEQUENCE)
    if depth is not None:
        limits.count("depth", depth, limits.LAYERS)
    costs = Costs(model)
    if time:
        if not float_reference(model).is_cpu:
            raise RlzooError("times per layer are measured on the CPU. Move the model there first.")
        costs.require_room(batch, seq)
    shapes = output_shapes(costs, batch, seq)
    times = layer_times(model, batch, seq) if time else {}
    notes = [*(q.sentence for q in model.open_questions), *model.notes, *_notes(costs, shapes)]
    try:
        imagined, imagined_bounds = imagined_step(costs.trace)
    except RlzooError as error:
        imagined, imagined_bounds = None, {}
        notes.append(
            "An imagined step is not counted, since `imagine` does not start from the outputs and "
            f"the state of a call: {first_line(error)}"
        )
    return Summary(
        model.name,
        describe(model.obs_space),
        describe(model.act_space) if model.acts or not model.declared_graph else "not known",
        dict(model.options),
        batch,
        seq,
        costs.params,
        costs.macs,
        Memory(costs.weight_bytes, batch * seq * costs.activation_bytes),
        {name: [batch, *port.shape] for name, port in costs.trace.model.state_ports.items()},
        layer_rows(model, costs.trace, shapes, depth, times),
        notes,
        find(costs),
        costs.bounds | imagined_bounds,
        list(model.declared_graph.ports) if model.declared_graph else [],
        imagined,
        costs.decision,
        [question.to_dict() for question in model.open_questions],
        list(model.training_env.run.robot),
    )


def _notes(costs: Costs, shapes: Shapes) -> Iterator[str]:
    if costs.model.wraps_module and costs.model.acts:
        needs = {name: name in costs.acting_parameters for name in costs.model.counted_parameters()}
        acting, others = _whole_parts(needs, True), _whole_parts(needs, False)
        if acting and others:
            yield f"Acting needs {shorten(acting, 200)}, and not {shorten(others, 200)}."
    if costs.model.runs and costs.model.acts and not costs.trace.model.has_log_prob:
        yield "It has no log-probability: it gives actions, and no density over them."
    if costs.decision and costs.decision.passes > 1:
        yield "A layer's MACs cover all its calls: the denoising steps, and any that training adds."
    elif _repeats_for_training(costs):
        yield "A layer's MACs cover all its calls, with those that only training makes."
    if costs.on_meta:
        yield "It is large, so it was traced without values, on the meta device."
    if costs.model.declared_graph is not None:
        return
    if unknown := [name for name, shape in shapes.items() if name and shape is None]:
        yield (
            f"The output of {shorten(', '.join(unknown), 200)} is left blank: only a whole pass of "
            "this size would tell its shape. A smaller --batch or --seq shows it."
        )
    if costs.bounds.get("params.total") == "lower" and not costs.trace.unregistered:
        yield "Quantised or frozen weights are no longer parameters, and are not counted."


def _repeats_for_training(costs: Costs) -> bool:
    loops = any(node.loop for node in costs.trace.nodes)
    return bool(costs.decision or loops) and costs.macs.total > costs.macs.inference


def _whole_parts(needs: dict[str, bool], needed: bool) -> str:
    """The largest submodules whose parameters are all needed for acting, or all not."""

    def enclosing(name: str) -> list[str]:
        return list(accumulate(name.split("."), "{}.{}".format))

    mixed = {part for name, need in needs.items() if need != needed for part in enclosing(name)}
    parts = (next((p for p in enclosing(name) if p not in mixed), "") for name in needs)
    return ", ".join(part.removeprefix("module.") for part in dict.fromkeys(parts) if part)
