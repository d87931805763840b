"""The graph of one trial call of a user's method, which shows how each result was computed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo.graph.calls import TorchCall, operands
from rlzoo.graph.nodes import CallSite, Node, TensorLocation, reachable
from rlzoo.graph.operations import (
    KEEP_ORDER,
    MULTIPLIES,
    REPEATS,
    SAMPLES,
    SLICES,
    TO_HOST,
    TRUTH_TESTS,
)
from rlzoo.graph.recorder import Recorder
from rlzoo.torch_tools.tensors import cloned
from rlzoo.torch_tools.tolerance import Tolerance

#: Among a node's origins, these stand for the observation and for a random sample.
OBS, RANDOM = "<obs>", "<random>"
#: A slice or a repeat keeps every value in its place if it only drops or adds an axis of size 1.
MAY_KEEP_ORDER = KEEP_ORDER | SLICES | REPEATS


class TrialRecorder(Recorder):
    """Records the calls that an Interceptor shows it, with a node for each tensor.

    A node's value is a copy, since a later step may work in place. Among the arguments of its
    call, a node stands in the place of each tensor.
    """

    def __init__(self, network: nn.Module, observations: Mapping[str, Tensor]) -> None:
        super().__init__(network)
        #: The tensors that became NumPy arrays or Python numbers.
        self.exits: list[Node] = []
        #: Where Python asked for the truth of a tensor that depends on the observation.
        self.decisions: list[CallSite] = []
        #: Where an observation came back from NumPy, with its name among the inputs.
        self.entries: dict[TensorLocation, str] = {}
        #: Whether the code took len() of a batch, which fixes that size in an export.
        self.takes_length = False
        self.parameters = {name for name, _ in network.named_parameters()}
        self.learned = {name for name, p in network.named_parameters() if p.requires_grad}
        self.observations = cloned(observations)
        for name, tensor in (*network.named_parameters(), *network.named_buffers()):
            self.node_of(tensor).origins = frozenset([name])
        for name, tensor in observations.items():
            node = self.node_of(tensor)
            node.value, node.origins = self.observations[name], frozenset([OBS])

    def node_of(self, tensor: Tensor) -> Node:
        """A tensor that was made out of sight becomes a source."""
        if id(tensor) not in self._known:
            return self.add_source(tensor, Node(""))
        return self._known[id(tensor)][1]

    def add_source(self, tensor: Tensor, node: Node) -> Node:
        node.origins = _origins(node.sources)
        return super().add_source(tensor, node)

    def has_made(self, tensor: Tensor) -> bool:
        node = self.node_of(tensor)
        return bool(node.call or node.sources)

    def observe(self, call: TorchCall, site: CallSite) -> None:
        given = operands([call.args, call.kwargs])
        if call.name in TRUTH_TESTS and any(OBS in self.node_of(x).origins for x in given):
            self.decisions.append(site)
        if not (call.results or call.name in TO_HOST or call.name == "len"):
            return
        nodes = [self._argument(x, TensorLocation(site, n, False)) for n, x in enumerate(given)]
        if call.name == "len":
            self.takes_length |= OBS in nodes[0].origins
        elif call.name in TO_HOST:
            self.exits += nodes
        args = tuple(map(self._with_node, call.args))
        kwargs = {name: self._with_node(x) for name, x in call.kwargs.items()}
        for position, part in enumerate(call.for_each_result()):
            node = self.add_call(part)
            node.value = part.out.detach().clone()
            node.call = replace(part, args=args, kwargs=kwargs)
            node.location = TensorLocation(site, position, True)
            if not given:
                node.origins |= self._as_entry(node.value, node.location)

    def new_node(self, call: TorchCall) -> Node:
        node = super().new_node(call)
        node.origins = _origins(node.sources)
        if call.name in SAMPLES:
            node.origins |= {RANDOM}
        return node

    def called(self, *functions: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.name in functions)

    def samples_behind(self, nodes: list[Node]) -> list[Node]:
        """The random samples that these nodes depend on, except noise that is multiplied by 0."""

        def random_sources(node: Node) -> list[Node]:
            if node.name in SAMPLES or (node.name in MULTIPLIES and 0 in node.arguments):
                return []
            return [source for source in node.sources if RANDOM in source.origins]

        behind = reachable(nodes, random_sources)
        return [node for node in self.nodes if node in behind and node.name in SAMPLES]

    def samples_only_actions(self) -> bool:
        """Whether the method sampled, and ran no dropout that its train mode turned on."""
        dropping = (node.arg(2, "training") for node in self.nodes if "dropout" in node.name)
        return any(RANDOM in node.origins for node in self.nodes) and not any(dropping)

    def comparisons(self) -> list[Node]:
        """The tensors of bools that the method computed from the observation."""
        flags = (node for node in self.nodes if node.value.dtype == torch.bool)
        return [node for node in flags if OBS in node.origins and RANDOM not in node.origins]

    def _with_node(self, value: Any) -> Any:
        return self.node_of(value) if isinstance(value, Tensor) else value

    def _argument(self, tensor: Tensor, location: TensorLocation) -> Node:
        is_new = id(tensor) not in self._known
        node = self.node_of(tensor)
        if is_new:
            node.origins = self._as_entry(tensor, location)
        node.location = node.location or location
        return node

    def _as_entry(self, tensor: Tensor, location: TensorLocation) -> frozenset[str]:
        """The origins of a new tensor: OBS, if it holds an observation that went through NumPy."""
        for name, observed in self.observations.items():
            if not tensor.is_meta and same(tensor, observed) and observed.any():
                self.entries[location] = name
                return frozenset([OBS])
        return frozenset()


def before_reshaping(node: Node) -> Node:
    """The node that these values come from, before any reshaping or copying."""
    while node.name in MAY_KEEP_ORDER and node.sources:
        if not same(node.sources[0].value, node.value, 0):
            break
        node = node.sources[0]
    return node


def _origins(sources: list[Node]) -> frozenset[str]:
    return frozenset[str]().union(*(source.origins for source in sources))


def same(a: Tensor, b: Tensor, tolerance: float = 1e-4) -> bool:
    """Whether two tensors hold the same values in the same order. Without values, they may."""
    if a.numel() != b.numel() or a.is_meta or b.is_meta:
        return a.numel() == b.numel()
    return Tolerance(tolerance, 0.1, per_entry=True).allows(a.flatten(), b.flatten())
