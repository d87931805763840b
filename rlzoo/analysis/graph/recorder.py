"""Recording torch calls as nodes, each with its layer and its MACs.

A TorchFunctionMode sees nn.LSTM and functional calls alike, and turns off the fused attention path.
It does not see inside TorchScript, for which `InsideTorchScript` is added.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlzoo.analysis.graph.macs import count_macs
from rlzoo.analysis.graph.nodes import LayerCall, Loop, Node
from rlzoo.torch_tools.calls import Call, as_in_python, identify, new_bytes, writes_in_place
from rlzoo.torch_tools.loops import Body, first_round
from rlzoo.torch_tools.nested import tensors_in
from rlzoo.torch_tools.tensors import Inputs

VMAP = "torch.vmap"

# These take only a shape or a dtype from their first argument, or from all but their first.
_IGNORES_FIRST = ("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like")
_READS_ONLY_FIRST = ("expand_as", "view_as", "reshape_as", "type_as", "to")


class Recorder(TorchFunctionMode):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        #: The layers that are running, the innermost last.
        self._running: tuple[LayerCall, ...] = ()
        self._loop: Loop | None = None
        self._numbers = itertools.count()
        self.scripted = {
            name for name, m in network.named_modules() if isinstance(m, torch.jit.ScriptModule)
        }
        #: Tensors that no recorded call made and that are no source, with the layer that read each.
        self.outsiders: dict[int, tuple[str, Tensor]] = {}
        # Each tensor is kept beside its node, so that its id is not given to another.
        self._makers: dict[int, tuple[Tensor, Node]] = {}
        for name, parameter in network.named_parameters():
            self.source(parameter, Node(name, name.rpartition(".")[0], parameter=parameter))

    @property
    def layer(self) -> str:
        return self._running[-1][0] if self._running else ""

    def enter(self, layer: str) -> None:
        self._running += ((layer, next(self._numbers)),)

    def leave(self, layer: str, result: Any) -> None:
        self._running = self._running[:-1]

    def run_loop(self, body: Body, x: Tensor, tables: Sequence[Tensor]) -> Tensor:
        """Record one round, with the MACs of all."""
        outer = self._loop
        self._loop = Loop(len(tables[0]) * (outer.rounds if outer else 1), self._running)
        try:
            return first_round(body, x, tables)
        finally:
            self._loop = outer

    def source(self, tensor: Tensor, node: Node) -> Node:
        self._makers[id(tensor)] = tensor, node
        return node

    def makers(self, tensors: Inputs) -> dict[str, Node]:
        """The node of each tensor that has one. The others are noted as outsiders."""
        found = {}
        for name, tensor in tensors.items():
            if id(tensor) in self._makers:
                found[name] = self._makers[id(tensor)][1]
            else:
                self.outsiders.setdefault(id(tensor), (self.layer, tensor))
        return found

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name, from_torch = identify(func)
        name, args = as_in_python(name, tuple(args))
        made = list(tensors_in(result).values())
        if name in ("setitem", "numpy", "array"):
            made = [args[0]]
        if name == "broadcast_tensors" and len(args) == len(made):
            # Each result comes from one argument, as a Normal's mean does not from its std.
            for given, out in zip(args, made, strict=True):
                self._record(func, Call(name, (given,), {}, out), from_torch, [out])
        elif made:
            self._record(func, Call(name, args, kwargs, made[0]), from_torch, made)
        return result

    def _record(self, func: Any, call: Call, from_torch: bool, made: list[Tensor]) -> None:
        read = _tensors_read(call)
        given = list(read.values())
        sources = self.makers(read)
        node = Node(call.name, self.layer, call, list(sources.values()), within=self._running)
        node.source_shapes = [() if read[n].is_nested else read[n].shape for n in sources]
        node.macs, node.new_bytes = count_macs(call, from_torch), new_bytes(func, made, given)
        if node.macs and torch._C._functorch.is_batchedtensor(call.out):
            # Inside vmap the shapes hide an axis, and the graph breaks at its borders.
            node.name, node.macs = VMAP, None
        if self._loop:
            node.loop, node.macs = self._loop, node.macs and node.macs * self._loop.rounds
        if node.macs != 0 and node.layer in self.scripted:
            node.layer = _owner_of_weights(node)
        for source in node.sources:
            source.users.append(node)
        for tensor in made:
            base = tensor._base
            written = writes_in_place(func) and any(tensor is x for x in given)
            if written and base is not None and id(base) in self._makers:
                # Writing to a view changes the tensor that it is a view of.
                self.source(base, Node("setitem", sources=[self._makers[id(base)][1], node]))
            self.source(tensor, node)
        self.nodes.append(node)


class InsideTorchScript(TorchDispatchMode):
    """Makes each of TorchScript's kernel calls from Python, where a TorchFunctionMode sees it.

    The kernels behind a Python call are not seen twice: that mode is off while it handles one.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled during a trace, and guarding against that would import torch._dynamo.
        return False

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


def _tensors_read(call: Call) -> Inputs:
    args = call.args
    if call.name in _IGNORES_FIRST or call.name.startswith("new_"):
        args = args[1:]
    return tensors_in([args[:1] if call.name in _READS_ONLY_FIRST else args, call.kwargs])


def _owner_of_weights(product: Node) -> str:
    """No hook tells which layer inside a TorchScript module is running, but its weights do."""
    owners = (weight.layer for source in product.sources if (weight := source.weight()))
    return next((name for name in owners if name.startswith(f"{product.layer}.")), product.layer)
