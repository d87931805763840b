"""One forward pass as a graph of torch calls, in little memory whatever the model's size."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo import memory
from rlzoo.contract.model import Model
from rlzoo.contract.ports import with_role
from rlzoo.errors import RlzooError, TooLargeError
from rlzoo.graph.nodes import Graph, Node, ancestors, reachable
from rlzoo.graph.recorder import Recorder
from rlzoo.graph.size_limits import SMALL_PASS, PassLimit, PassTooLarge
from rlzoo.text import size_text
from rlzoo.torch_tools.copies import attribute_tensors, copied, deep_copy
from rlzoo.torch_tools.modes import probing, running, without_validation
from rlzoo.torch_tools.tensors import Tensors, float_reference

_WIDE_BATCH = 16
#: Making random inputs takes about this many times their own memory.
RANDOM_INPUT_COPIES = 4


@dataclass
class Trace(Graph):
    """The graph of one pass, with the model that made it and the values that it gave."""

    #: The model that ran: the one given, or a copy of it.
    model: Model
    #: The values of the outputs.
    results: Tensors
    #: Tensors that are meant to be trained but are no parameters, with the layer that read each.
    unregistered: list[tuple[str, Tensor]]
    #: Tensors that the model does not hold and that no recorded call made.
    unexplained: list[Tensor]


def trace(model: Model, *, every_path: bool = False) -> Trace:
    """Record a pass of one observation at one step, in eval mode.

    A large pass starts over on the meta device. With `every_path`, a copy runs in train mode
    instead: on a batch, with a reset and with all the model's noise inputs.
    """
    if model.declared_graph is not None:
        graph = model.declared_graph.as_graph(model, model.input_ports)
        return Trace(**vars(graph), model=model, results={}, unregistered=[], unexplained=[])
    try:
        return _trace(model, every_path, SMALL_PASS)
    except PassTooLarge:
        pass
    try:
        with running(model.name):
            return _trace(on_meta(model), every_path, SMALL_PASS)
    except (RlzooError, PassTooLarge) as error:
        why_not = str(error) or "it makes large tensors on the CPU."
    room = memory.available()
    try:
        return _trace(model, every_path, room / 2)
    except PassTooLarge:
        raise TooLargeError(
            f"one pass of {model.name} does not fit in the {size_text(room)} of memory that is "
            f"available. The meta device needs none, but there it fails:\n{why_not}"
        ) from None


def input_bytes(model: Model) -> int:
    """The size of the example inputs for one observation."""
    given = (port for port in model.input_ports.values() if port.role not in ("mask", "noise"))
    return sum(torch.Size(port.shape).numel() * port.dtype.itemsize for port in given)


def _trace(model: Model, every_path: bool, size: float) -> Trace:
    batch = _WIDE_BATCH if every_path else 1
    if (
        not float_reference(model).is_meta
        and batch * RANDOM_INPUT_COPIES * input_bytes(model) > size
    ):
        raise PassTooLarge
    if every_path:
        # Train mode may change the buffers.
        model = copied(model, model.name, shared=True)
    if not any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        found = _record(model, every_path, size, in_scripts=False)
        # A scripted function gives itself away only by its result, which comes from nowhere.
        if not found.unexplained or _is_built_in(model):
            return found
        del found
    return _record(model, every_path, size, in_scripts=True)


def _is_built_in(model: Model) -> bool:
    """Whether all of its code is rlzoo's or torch's, in which nothing is scripted."""
    return (
        has_only_known_layers(model)
        and model.recipe is not None
        and not model.recipe.runs_user_code
    )


def has_only_known_layers(model: Model) -> bool:
    """Whether each module is of one of rlzoo's or torch's classes."""
    return all(type(m).__module__.startswith(("rlzoo.", "torch.nn.")) for m in model.modules())


def _record(model: Model, every_path: bool, size: float, *, in_scripts: bool) -> Trace:
    batch = _WIDE_BATCH if every_path else 1
    inputs, device = model.example_inputs(batch, 1), float_reference(model).device
    reset = torch.arange(batch, device=device)[:, None] == 0 if every_path else None
    inputs |= model.sample_noise(batch, 1, torch.Generator().manual_seed(0))
    for port in with_role(model.input_ports, "noise") if every_path else ():
        inputs[port.name] = torch.ones(batch, 1, *port.shape, device=device)
    recorder = Recorder(model)
    given = {name: recorder.add_source(value, Node(name)) for name, value in inputs.items()}
    if reset is not None:
        recorder.add_source(reset, Node("reset"))
    with (
        probing(model, model.name),
        # A distribution would refuse the NaN that a finding is there to name.
        without_validation(),
        torch.random.fork_rng(devices=[]),
        recorder.following_layers(),
    ):
        model.train(every_path)
        with PassLimit(size), recorder.recording(inside_torchscript=in_scripts):
            # Recorded too, since the first state may be learned.
            state = model.initial_state(batch)
            before = recorder.nodes_of(state)
            recorder.nodes.clear()
            outputs, after = model(inputs, state, reset)
    outputs = {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
    results = recorder.nodes_of(outputs), recorder.nodes_of(after)
    unknown = _sorted_out(model, list(recorder.unknown_tensors.values()))
    live = ancestors(node for part in results for node in part.values())
    nodes = [node for node in recorder.nodes if node in live or not model.discards_results]
    return Trace(nodes, given, before, *results, model, outputs, *unknown)


def _sorted_out(
    model: Model, unknown: list[tuple[str, Tensor]]
) -> tuple[list[tuple[str, Tensor]], list[Tensor]]:
    """Split the unknown tensors into a Trace's `unregistered` and `unexplained`."""
    attributes = (x for module in model.modules() for _, x in attribute_tensors(module))
    held = set(map(id, itertools.chain(attributes, model.buffers())))
    parameters = set(map(id, model.parameters()))
    unregistered = [
        (layer, x)
        for layer, x in unknown
        if x.requires_grad
        and (id(x) in held or isinstance(x, nn.Parameter))
        and parameters.isdisjoint(map(id, _gradient_collectors(x)))
    ]
    return unregistered, [x for _, x in unknown if id(x) not in held]


def _gradient_collectors(tensor: Tensor) -> list[Tensor]:
    """The leaves of the autograd graph that made the tensor."""

    def earlier(step: Any) -> list[Any]:
        return [before for before, _ in step.next_functions] if step else []

    steps: set[Any] = reachable([tensor.grad_fn], earlier)
    return [step.variable for step in steps if hasattr(step, "variable")]


def on_meta(model: Model) -> Model:
    """A copy whose tensors have shapes and no values."""
    # The bounds of a large space are as large as several observations.
    spaces = [model.obs_space, *(leaf.space for leaf in model.obs_leaves)]
    twins: dict[int, Any] = {id(space): space for space in spaces}
    held = (x for module in model.modules() for _, x in attribute_tensors(module))
    for x in itertools.chain(model.parameters(), model.buffers(), held):
        if not nn.parameter.is_lazy(x):
            twin = x.detach().to("meta").requires_grad_(x.requires_grad)
            twins[id(x)] = nn.Parameter(twin, x.requires_grad) if type(x) is nn.Parameter else twin
    outline = deep_copy(model, twins)
    for module in outline.modules():
        # These copy their tensors for themselves.
        if isinstance(module, torch.jit.ScriptModule):
            own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
            for name, x in own:
                setattr(module, name, x.detach().to("meta"))
    return outline
