"""How a graph's inputs and outputs are connected to a Model's ports."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import CHUNK, FEEDBACK, TARGET_RETURN
from rlzoo.errors import RebuildError, RlzooError, shorten
from rlzoo.graph.operations import NORMAL_SAMPLES, SAMPLES
from rlzoo.onnx_model import further_inputs, inputs, names
from rlzoo.onnx_model.actions import ActionOutputs, ActionReader
from rlzoo.onnx_model.further_inputs import FURTHER_INPUT, STEP, read_for, with_counters
from rlzoo.onnx_model.graph import MOVING, OnnxGraph, attribute, input_names, output_names
from rlzoo.onnx_model.inputs import BatchedValue
from rlzoo.onnx_model.roles import Roles, advice, read_roles, stated_roles
from rlzoo.onnx_model.shapes import ValueShapes, measure
from rlzoo.questions import Question
from rlzoo.spaces.images import holds_pixels
from rlzoo.spaces.leaves import MASK, leaves_of, total_size
from rlzoo.spaces.padding import with_marks
from rlzoo.spaces.parse import read_space

RESET, PIXEL_SCALE = "reset", "call.pixel_scale"


@dataclass(frozen=True)
class OnnxAnswers:
    """What the user says about a file."""

    obs_space: Space[Any] | None = None
    act_space: Space[Any] | None = None
    returns: str | None = None
    rescale: bool | None = None
    pixel_scale: float | None = None
    #: What goes into inputs of one value that the observation lacks: a number, or `STEP`.
    further_input: float | str | None = None


@dataclass
class Wiring:
    graph: OnnxGraph
    measured: ValueShapes
    #: How many observations the file takes in a call.
    batch: int
    obs_space: Space[Any]
    acting: ActionOutputs
    #: By the names of the model's inputs, with `reset`. Noise replaces a node that samples.
    feeds: dict[str, BatchedValue] = field(default_factory=dict)
    #: Each state entry's input and output.
    state: dict[str, tuple[BatchedValue, BatchedValue]] = field(default_factory=dict)
    #: Of the graph's outputs.
    roles: Roles = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: What the pixels of some inputs are multiplied by, before the graph gets them.
    scales: dict[str, float] = field(default_factory=dict)
    #: The number that each of the `feeds` always gets for which the model has no input.
    fixed: dict[str, float] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
    #: Whether its actions depend on random numbers that rlzoo cannot supply.
    samples_itself: bool = False
    #: Why it cannot run, or what the user has to say first.
    obstacle: str = ""
    #: (N,) if its actions have an axis of N agents.
    agents: tuple[int, ...] = ()


def own_spaces(graph: OnnxGraph) -> tuple[Space[Any] | None, Space[Any] | None]:
    """The spaces that `rlzoo export` has recorded in the file, if it wrote the file."""
    obs, act = (graph.metadata.get(f"rlzoo.{side}") for side in ("obs", "act"))
    return (read_space(obs, "obs"), read_space(act, "act")) if obs and act else (None, None)


def _own_agents(graph: OnnxGraph, obs_space: Space[Any] | None) -> tuple[int, ...]:
    if (text := graph.metadata.get("rlzoo.agents")) is None or obs_space is None:
        return ()
    counts = [leaf.shape[:1] for leaf in leaves_of(obs_space) if leaf.shape]
    if agents := next((count for count in counts if str(count[0]) == text), ()):
        return agents
    raise RlzooError(f"it is for {shorten(text, 20)} agents, but its observation has no such axis.")


def wire(graph: OnnxGraph, stated: OnnxAnswers) -> Wiring:
    own_obs, own_act = own_spaces(graph)
    obs_space = own_obs if stated.obs_space is None else stated.obs_space
    if obs_space is not None and (marks := graph.metadata.get("rlzoo.padding")):
        obs_space = with_marks(obs_space, marks)
    act_space = own_act if stated.act_space is None else stated.act_space
    measured, batch = measure(graph, inputs.sized(graph, obs_space)), inputs.batch_size(graph)
    slot = partial(inputs.slot, measured, batch=batch)
    given = {info.name: slot(info.name) for info in graph.inputs}
    outputs = [info.name for info in graph.outputs]
    # The observation may have masks of its own, such as that of a set.
    read = [] if own_obs is None or obs_space is None else leaves_of(obs_space)
    observed = {leaf.key("obs") for leaf in read if not leaf.is_mask}
    mask = next((name for name in given if names.is_mask(name) and name not in observed), None)
    feeds = {} if mask is None else {MASK: given.pop(mask)}
    if own_obs is not None:
        own = [
            name
            for name in given
            if name == RESET or name.startswith((*FEEDBACK, TARGET_RETURN, "noise."))
        ]
        feeds |= {name: given.pop(name) for name in own}

    roles = stated_roles(graph, stated.returns) if stated.returns else {}
    fed_back = [name for name, role in roles.items() if role == "state"] if roles else outputs
    pairs, unsure = inputs.state_pairs(graph, measured, list(given), fed_back, stated=bool(roles))
    if unpaired := [name for name in fed_back if roles and name not in pairs.values()]:
        raise RlzooError(f"--returns calls {unpaired[0]} state, but no input has its shape.")
    state = {}
    for info in (info for info in graph.inputs if info.name in pairs):
        ends = (given.pop(info.name).name, pairs[info.name])
        before, after = (slot(name, axis=inputs.state_axis(info)) for name in ends)
        state[inputs.state_name(info.name)] = before, after

    seen = [found for found in given.values() if found.size]
    if not seen:
        raise RlzooError("it has no input that an observation could go into.")
    feeds |= {found.name: found for found in given.values() if not found.size}
    if obs_space is None:
        arrays = [found for found in seen if found.size > 1 or stated.further_input is None]
        obs_space = inputs.observation_space(arrays or seen)
    leaves = inputs.observed(seen, obs_space)
    further = [found.name for found in seen if found.name not in leaves and found.size == 1]
    if stated.further_input is not None and not further:
        raise RlzooError(
            f"{FURTHER_INPUT} has no effect: the observation lacks no input of one value."
        )
    if stated.further_input == STEP:
        returns = stated.returns and ",".join([stated.returns, *["state"] * len(further)])
        counted = replace(stated, returns=returns, further_input=None)
        return wire(with_counters(graph, further), counted)
    feeds |= {leaves[found.name].key("obs"): found for found in seen if found.name in leaves}
    unread = ActionOutputs(
        act_space or spaces.Box(-np.inf, np.inf, (slot(outputs[0]).size or 1,)), {}
    )
    wiring = Wiring(graph, measured, batch, obs_space, unread, feeds, state)
    wiring.agents = _own_agents(graph, own_obs)

    def one_agents(name: str) -> BatchedValue:
        return replace(slot(name), agents=math.prod(wiring.agents))

    wiring.roles = roles or dict.fromkeys(pairs.values(), "state")
    floats = [found for found in seen if own_obs is None and found.dtype.kind == "f"]
    floats = [found for found in floats if found.name in leaves]
    pixels = {leaves[f.name].key("obs"): f.name for f in floats if holds_pixels(leaves[f.name])}
    _scale_pixels(wiring, pixels, stated.pixel_scale)
    try:
        _require_clear(wiring, unsure)
        if not roles:
            actions = (name for name in outputs if name not in wiring.roles and own_act is not None)
            wiring.roles |= {n: CHUNK if n.startswith(CHUNK) else "action" for n in actions}
        if not roles and own_act is None:
            width = total_size(act_space) if act_space else None
            wiring.roles = read_roles(graph, list(map(slot, outputs)), wiring.roles, width)
        # rlzoo's own exports bring their actions into the space themselves.
        rescale = False if stated.rescale is None and own_act is not None else stated.rescale
        wiring.acting = ActionReader(graph, one_agents, act_space).read(wiring.roles, rescale)
        _require_fitting_mask(wiring)
    except RebuildError as obstacle:
        wiring.obstacle = str(obstacle)
        return wiring
    wiring.notes += wiring.acting.notes
    _feed_further(wiring, seen, stated.further_input)
    _feed_noise(wiring)
    return wiring


def _feed_further(wiring: Wiring, seen: list[BatchedValue], number: float | str | None) -> None:
    """Fill the inputs that the observation lacks, and those that no output of the model reads."""
    outputs = {n: [part.slot.name for part in own] for n, own in wiring.acting.outputs.items()}
    for_value = read_for(wiring.graph, outputs.pop("value", []))
    states = [after.name for _, after in wiring.state.values()]
    for_acting = read_for(wiring.graph, [*states, *(n for own in outputs.values() for n in own)])
    keys = {found.name: key for key, found in wiring.feeds.items()}
    if not any(found.name in for_acting for found in seen if found.name in keys):
        # A model needs an observation, even if its graph ignores that.
        for_acting |= keys.keys()
    asked = []
    for found in seen:
        name, value = found.name, 0.0
        if name in keys and name in for_acting | for_value:
            continue
        if name not in for_acting:
            wiring.feeds.pop(keys.get(name, ""), None)
            wiring.notes.append(
                f"Its action does not depend on its input {name}, which gets zeros."
            )
            if name in for_value:
                wiring.acting.outputs.pop("value", None)
        elif found.size > 1:
            raise inputs.misfit(seen, wiring.obs_space)
        elif number is None:
            asked.append(name)
        else:
            value = float(number)
        wiring.feeds[key := f"fixed.{name}"] = found
        wiring.fixed[key] = value
    if asked:
        wiring.questions.append(further_inputs.question(asked))


def _scale_pixels(wiring: Wiring, pixels: dict[str, str], scale: float | None) -> None:
    """`pixels` are the float inputs that get 0..255: the model's name for each, and the graph's."""
    if scale is not None:
        if not pixels:
            raise RlzooError(f"{PIXEL_SCALE} has no effect: no input of floats gets pixels.")
        wiring.scales = dict.fromkeys(pixels, scale)
    elif unscaled := [name for name in pixels.values() if not _is_scaled(wiring.graph, name)]:
        about = f"whether its input {unscaled[0]} takes pixels as 0..1, as in ML-Agents, or 0..255"
        wiring.questions.append(Question(about, PIXEL_SCALE, (1 / 255, 1)))


def _is_scaled(graph: OnnxGraph, name: str) -> bool:
    """Whether the graph multiplies or divides this input before any layer reads it."""
    scalings = (node for node in graph.nodes if node.op_type in ("Mul", "Div"))
    before = MOVING | {"Sub", "Add"}
    return any(
        graph.origin(given, before) == name for node in scalings for given in input_names(node)
    )


def _require_clear(wiring: Wiring, unsure: dict[str, str]) -> None:
    graph = wiring.graph
    if failure := wiring.measured.failure:
        free = any(isinstance(size, str) for t in graph.inputs for size in t.dims[1:])
        hint = " Its inputs have free sizes, which --obs gives." if free else ""
        raise RebuildError(f"{failure}.{hint}")
    if unsure:
        likely = {t.name: wiring.roles.get(t.name, "_") for t in graph.outputs}
        likely[next(name for name, role in likely.items() if role == "_")] = "action"
        sizes = set(map(wiring.measured.size, unsure))
        rest = [n for n, role in likely.items() if role == "_" and wiring.measured.size(n) in sizes]
        raise RebuildError(
            f"it does not say which of its outputs, if any, are fed back to "
            f"{shorten(', '.join(unsure), 200)}. {advice(likely | dict.fromkeys(rest, 'state'))} "
            "Each state then goes to the next input of its shape."
        )


def _require_fitting_mask(wiring: Wiring) -> None:
    mask, choices = wiring.feeds.get(MASK), ActionLayout(wiring.acting.act_space).logits
    choices *= math.prod(wiring.agents)
    if mask is not None and mask.size != choices:
        raise RebuildError(
            f"its input {mask.name} has {mask.size} flags, but the action has {choices} options. "
            "Give the action space with --act."
        )


def _feed_noise(wiring: Wiring) -> None:
    """Make unit normal samples inputs, so that zeros give the mode and a seed repeats a run."""
    graph, outputs = wiring.graph, wiring.acting.outputs
    values = [source.slot.name for sources in outputs.values() for source in sources]
    values += [after.name for _, after in wiring.state.values()]
    noise, left = [], []
    for node in (node for node in graph.upstream(values) if node.op_type in SAMPLES):
        unit = (attribute(node, "mean", 0), attribute(node, "scale", 1)) == (0, 1)
        if node.op_type in NORMAL_SAMPLES and unit and not graph.is_nested(node):
            noise.append(inputs.slot(wiring.measured, output_names(node)[0], wiring.batch))
        else:
            left.append(node.op_type)
    wiring.feeds |= {f"noise.{number}": found for number, found in enumerate(noise)}
    if left:
        wiring.samples_itself = True
        wiring.notes.append(
            f"The graph only samples: it makes its own random numbers ({left[0]}), so its "
            "actions are never deterministic and no seed repeats them. Export it again without "
            "sampling."
        )
    elif noise:
        wiring.notes.append(
            "The graph only samples. rlzoo supplies the normal noise that it would make, which is "
            "zero for a deterministic action."
        )
