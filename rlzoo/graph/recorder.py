"""Recording torch calls as nodes, each with its layer and its MACs.

A TorchFunctionMode sees nn.LSTM and functional calls alike, and turns off the fused attention path.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlzoo.graph.calls import TorchCall, operands
from rlzoo.graph.macs import count_macs
from rlzoo.graph.nodes import LayerVisit, Loop, Node
from rlzoo.torch_tools.hooks import watching
from rlzoo.torch_tools.loops import LoopBody, first_round, loops_run_by
from rlzoo.torch_tools.private import DispatchMode, is_inside_vmap, view_base
from rlzoo.torch_tools.tensors import Inputs

VMAP = "torch.vmap"


class Recorder(TorchFunctionMode):
    """Builds the graph of the torch calls that a network makes while the recorder is active."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.nodes: list[Node] = []
        self.scripted = {
            name for name, m in network.named_modules() if isinstance(m, torch.jit.ScriptModule)
        }
        #: Tensors that no recorded call made and that are no source, with the layer that read each.
        self.unknown_tensors: dict[int, tuple[str, Tensor]] = {}
        # Each tensor is kept beside its node, so that its id is not given to another.
        self._known: dict[int, tuple[Tensor, Node]] = {}
        # The layers that are running, the innermost last.
        self._running: tuple[LayerVisit, ...] = ()
        self._loop: Loop | None = None
        self._numbers = itertools.count()
        for name, parameter in network.named_parameters():
            self.add_source(parameter, Node(name, name.rpartition(".")[0], parameter=parameter))

    @property
    def layer(self) -> str:
        return self._running[-1][0] if self._running else ""

    @contextmanager
    def following_layers(self, *, one_round: bool = True) -> Iterator[None]:
        """Note the layer of each call. With `one_round`, a loop's first round stands for all."""
        loops = loops_run_by(self._run_loop) if one_round else nullcontext()
        with watching(self.network, self._enter_layer, self._leave_layer), loops:
            yield

    @contextmanager
    def recording(self, *, inside_torchscript: bool = False) -> Iterator[None]:
        """Record the calls of the block.

        TorchScript's kernels are seen only if a dispatch mode calls them from Python. Those behind
        a Python call are not seen twice, since the recorder is off while it handles that call.
        """
        with self, DispatchMode() if inside_torchscript else nullcontext():
            yield

    def add_source(self, tensor: Tensor, node: Node) -> Node:
        """From here on, calls that read the tensor get this node as a source."""
        node.value = tensor
        self._known[id(tensor)] = tensor, node
        return node

    def node_of(self, tensor: Tensor) -> Node | None:
        """None for a tensor that no recorded call made and that is no source."""
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        self.unknown_tensors.setdefault(id(tensor), (self.layer, tensor))
        return None

    def nodes_of(self, tensors: Inputs) -> dict[str, Node]:
        return {name: node for name, x in tensors.items() if (node := self.node_of(x))}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        call = TorchCall.of(func, args, kwargs, result)
        if call.name in ("numpy", "array"):
            # NumPy may go on to multiply, which makes the counts a lower bound.
            call = replace(call, results=[args[0]])
        if call.name == "broadcast_tensors":
            for part in call.for_each_result():
                self.record(part)
        elif call.results:
            self.record(call)
        return result

    def record(self, call: TorchCall) -> Node:
        """Add the call's node, with its costs."""
        read = [x for x in call.tensors_read() if self.node_of(x)]
        node = self.add_call(call)
        node.source_shapes = [() if x.is_nested else x.shape for x in read]
        node.macs, node.new_bytes = count_macs(call), call.new_bytes()
        if node.macs and is_inside_vmap(call.out):
            # Inside vmap the shapes hide an axis, and the graph breaks at its borders.
            node.name, node.macs = VMAP, None
        if self._loop:
            node.loop = self._loop
            if node.macs:
                node.macs *= self._loop.rounds
        if node.macs != 0 and node.layer in self.scripted:
            node.layer = _owner_of_weights(node)
        for source in node.sources:
            source.users.append(node)
        return node

    def add_call(self, call: TorchCall) -> Node:
        """Add the call's node, and make it the source of its results."""
        node = self.new_node(call)
        written = operands([call.args, call.kwargs]) if call.in_place else []
        for tensor in call.results:
            base = view_base(tensor) if any(tensor is x for x in written) else None
            if base is not None and id(base) in self._known:
                # Writing to a view changes the tensor that it is a view of.
                self.add_source(base, Node("setitem", sources=[self._known[id(base)][1], node]))
            self._known[id(tensor)] = tensor, node
        self.nodes.append(node)
        return node

    def new_node(self, call: TorchCall) -> Node:
        sources = [node for x in call.tensors_read() if (node := self.node_of(x))]
        return Node(call.name, self.layer, call, sources, call.out, within=self._running)

    def _enter_layer(self, layer: str) -> None:
        self._running += ((layer, next(self._numbers)),)

    def _leave_layer(self, layer: str, result: Any) -> None:
        self._running = self._running[:-1]

    def _run_loop(self, body: LoopBody, x: Tensor, tables: Sequence[Tensor]) -> Tensor:
        outer = self._loop
        self._loop = Loop(len(tables[0]) * (outer.rounds if outer else 1), self._running)
        try:
            return first_round(body, x, tables)
        finally:
            self._loop = outer


def _owner_of_weights(product: Node) -> str:
    """No hook tells which layer inside a TorchScript module is running, but its weights do."""
    owners = (weight.layer for source in product.sources if (weight := source.weight()))
    return next((name for name in owners if name.startswith(f"{product.layer}.")), product.layer)
