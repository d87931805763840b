"""One forward pass as a graph of torch calls, each with its layer and its MACs.

It uses a TorchFunctionMode: that sees nn.LSTM and functional calls alike, turns off the fused
attention path, and unlike a dispatch mode does not import torch._dynamo.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlzoo.analysis.graph.macs import Call, count_macs
from rlzoo.contract.model import Model
from rlzoo.torch_tools.copies import attribute_tensors, copied
from rlzoo.torch_tools.modes import probing
from rlzoo.torch_tools.nested import tensors_in
from rlzoo.torch_tools.tensors import Inputs, float_reference

VMAP = "torch.vmap"

# These take only a shape or a dtype from the tensors at these positions.
_IGNORES_FIRST = ("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like")
_IGNORES_SECOND = ("expand_as", "view_as", "reshape_as", "type_as", "to")
_WIDE_BATCH = 16


@dataclass(eq=False)
class Node:
    """A call, or without one a source: an input, a state entry or a parameter."""

    name: str
    layer: str = ""
    call: Call | None = None
    sources: list["Node"] = field(default_factory=list)
    users: list["Node"] = field(default_factory=list)
    #: None when it cannot be counted.
    macs: int | None = 0
    parameter: nn.Parameter | None = None
    new_bytes: int = 0


@dataclass
class Trace:
    #: In the order of the calls.
    nodes: list[Node]
    inputs: dict[str, Node]
    state_in: dict[str, Node]
    outputs: dict[str, Node]
    state_out: dict[str, Node]
    #: The first output shape of each layer that ran.
    shapes: dict[str, list[int]]
    #: Tensors that take gradients but are no parameters, each with the layer that read it.
    unregistered: list[tuple[str, Tensor]]

    def needed_for(self, outputs: Iterable[str]) -> set[Node]:
        """What these outputs are computed from, in this step or through the state in later ones."""
        found = ancestors(self.outputs[name] for name in outputs if name in self.outputs)
        while (
            carried := {
                node for name, node in self.state_out.items() if self.state_in.get(name) in found
            }
            - found
        ):
            found |= ancestors(carried)
        return found


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    found = set(nodes)
    waiting = list(found)
    while waiting:
        fresh = set(waiting.pop().sources) - found
        found |= fresh
        waiting += fresh
    return found


def trace(model: Model, *, widest: bool = False) -> Trace:
    """One observation at one step, in eval mode.

    `widest` goes down every path instead: a copy in train mode, on several rows, with a reset and
    with the model's noise inputs.
    """
    batch = _WIDE_BATCH if widest else 1
    inputs, device = model.example_inputs(batch, 1), float_reference(model).device
    reset = None
    if widest:
        # Train mode may change the buffers.
        model = copied(model, model.name, shared=True)
        reset = torch.arange(batch, device=device)[:, None] == 0
        shapes = model.noise_shapes().items()
        inputs |= {name: torch.ones(batch, 1, *shape, device=device) for name, shape in shapes}
    recorder = _Recorder()
    for name, parameter in model.named_parameters():
        recorder.source(parameter, Node(name, name.rpartition(".")[0], parameter=parameter))
    given = {name: recorder.source(value, Node(name)) for name, value in inputs.items()}
    with probing(model, model.name), torch.random.fork_rng(devices=[]), recorder.following(model):
        model.train(widest)
        with recorder:
            # Recorded too, since the first state may be learned.
            state = model.initial_state(batch)
            before = recorder.made(state)
            recorder.nodes.clear()
            outputs, after = model(inputs, state, reset)
    results = recorder.made(outputs), recorder.made(after)
    unregistered = _unregistered(model, recorder.strangers.values())
    return Trace(recorder.nodes, given, before, *results, recorder.shapes, unregistered)


def _unregistered(
    model: Model, strangers: Iterable[tuple[str, Tensor]]
) -> list[tuple[str, Tensor]]:
    """Those that are meant to be trained, and that no parameter stands behind."""
    held = {id(x) for module in model.modules() for _, x in attribute_tensors(module)}
    known = {id(parameter) for parameter in model.parameters()}
    return [
        (layer, x)
        for layer, x in strangers
        if (id(x) in held or isinstance(x, nn.Parameter)) and known.isdisjoint(map(id, _roots(x)))
    ]


def _roots(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that would collect its gradient."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        step: Any = waiting.pop()
        if step is not None and step not in seen:
            seen.add(step)
            waiting += [before for before, _ in step.next_functions]
            if hasattr(step, "variable"):
                yield step.variable


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.shapes: dict[str, list[int]] = {}
        self.layers = [""]
        # Tensors that take gradients, and that neither the pass made nor the model declares.
        self.strangers: dict[int, tuple[str, Tensor]] = {}
        # Each tensor is kept beside its node, so that its id is not given to another.
        self.makers: dict[int, tuple[Tensor, Node]] = {}

    def source(self, tensor: Tensor, node: Node) -> Node:
        self.makers[id(tensor)] = tensor, node
        return node

    def made(self, tensors: Inputs) -> dict[str, Node]:
        return {n: self.makers[id(x)][1] for n, x in tensors.items() if id(x) in self.makers}

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """Keep track of which layer is running. TorchScript modules take no hooks."""
        names = {module: name for name, module in model.named_modules()}

        def leave(module: nn.Module, _: Any, result: Any) -> None:
            first = next(iter(tensors_in(result).values()), None)
            self.shapes.setdefault(self.layers.pop(), [] if first is None else list(first.shape))

        handles = []
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):
                handles.append(
                    module.register_forward_pre_hook(lambda m, _: self.layers.append(names[m]))
                )
                handles.append(module.register_forward_hook(leave))
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name, from_torch = _identify(func)
        made = list(tensors_in(result).values())
        if name in ("setitem", "numpy", "array"):
            made = [args[0]]
        if not made:
            return result
        read = args[1:] if name in _IGNORES_FIRST or name.startswith("new_") else args
        given = list(tensors_in([args[:1] if name in _IGNORES_SECOND else read, kwargs]).values())
        call = Call(name, tuple(args), kwargs, made[0])
        node = Node(name, self.layers[-1], call, macs=count_macs(call, from_torch))
        if node.macs and torch._C._functorch.is_batchedtensor(made[0]):
            # Inside vmap the shapes hide an axis, and the graph breaks at its borders.
            node.name, node.macs = VMAP, None
        node.sources = [self.makers[id(x)][1] for x in given if id(x) in self.makers]
        for x in given:
            if id(x) not in self.makers and x.requires_grad:
                self.strangers.setdefault(id(x), (node.layer, x))
        if isinstance(func, torch.ScriptMethod):
            # What it reads cannot be seen, so every parameter below this layer may be read.
            weights = (n for _, n in self.makers.values() if n.parameter is not None)
            node.sources += [n for n in weights if n.layer.startswith(node.layer)]
        for source in node.sources:
            source.users.append(node)
        for tensor in made:
            in_place = any(tensor is x for x in given)
            if not in_place and not _is_view(tensor, given):
                node.new_bytes += tensor.numel() * tensor.element_size()
            base = tensor._base
            if in_place and _writes(func) and base is not None and id(base) in self.makers:
                # Writing to a view changes the tensor that it is a view of.
                self.source(base, Node("setitem", sources=[self.makers[id(base)][1], node]))
            self.source(tensor, node)
        self.nodes.append(node)
        return result


def _identify(func: Any) -> tuple[str, bool]:
    """A function's bare name (`add` for `add_` and `__add__`), and whether it is torch's own."""
    if isinstance(func, torch.ScriptMethod | torch.jit.ScriptFunction):
        return f"TorchScript {func.name}", False
    if qualified := getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", None):
        namespace, _, name = qualified.partition("::")
        return (name.strip("_"), True) if namespace == "aten" else (qualified, False)
    name = getattr(func, "__name__", type(func).__name__)
    if name == "__get__":
        name = func.__self__.__name__
    return name.strip("_"), (getattr(func, "__module__", None) or "torch").partition(".")[
        0
    ] == "torch"


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))


def _is_view(tensor: Tensor, given: list[Tensor]) -> bool:
    return tensor._base is not None and any(
        tensor._base is x or tensor._base is x._base for x in given
    )
