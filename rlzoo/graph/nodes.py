"""The graph of one pass: which calls, inputs and parameters each call reads."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from rlzoo.graph.calls import TorchCall

T = TypeVar("T", bound=Hashable)
#: A layer's name, and a number that tells this call of it from others.
LayerVisit = tuple[str, int]
#: A file and the number of a line in it.
SourceLine = tuple[str, int]
_NO_VALUE = torch.empty(0, device="cpu")


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop of which one round was recorded."""

    rounds: int
    #: The calls of layers that the whole loop ran in.
    within: tuple[LayerVisit, ...]


class CallSite(NamedTuple):
    """Where a torch function is called. A later run of the same code calls it at the same site."""

    function: str
    #: The lines of the calls that led to it, the innermost first.
    lines: tuple[SourceLine, ...]
    #: How often those lines have called it so far.
    visit: int


class TensorLocation(NamedTuple):
    """The tensor at this position among the arguments of a call, or among its results."""

    site: CallSite
    position: int
    is_result: bool


@dataclass(eq=False)
class Node:
    """A call of a torch function, or a source: an input, a parameter or a constant."""

    #: The name of the function, or of the source.
    name: str
    layer: str = ""
    #: None for a source, and in a graph that torch does not compute.
    call: TorchCall | None = None
    sources: list["Node"] = field(default_factory=list)
    #: The tensor that a source is, or the first result of a call.
    value: Tensor = _NO_VALUE
    parameter: nn.Parameter | None = None

    # Filled in by a pass that is counted.
    users: list["Node"] = field(default_factory=list)
    #: Over all the rounds of its `loop`. None when they cannot be counted.
    macs: int | None = 0
    new_bytes: int = 0
    #: The calls of layers that it ran in, the outermost first.
    within: tuple[LayerVisit, ...] = ()
    #: The shape of what it takes from each source.
    source_shapes: list[tuple[int, ...]] = field(default_factory=list)
    loop: Loop | None = None

    # Filled in by a trial call of a user's method.
    #: Where a later call of the method can capture the same tensor.
    location: TensorLocation | None = None
    #: The names of the parameters, buffers and other sources that it depends on.
    origins: frozenset[str] = frozenset()

    @property
    def arguments(self) -> list[Any]:
        """The arguments of its call, the positional ones first."""
        return [*self.call.args, *self.call.kwargs.values()] if self.call else []

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        return self.call.arg(position, name, default) if self.call else default

    def weight(self) -> "Node | None":
        """The parameter that this is, or that it is computed from alone, as `weight.T` is."""
        node = self
        while node.parameter is None and len(node.sources) == 1:
            node = node.sources[0]
        return None if node.parameter is None else node


@dataclass
class Graph:
    """One step of a network, from its inputs and hidden state to its outputs and next state."""

    #: In the order of the calls.
    nodes: list[Node]
    inputs: dict[str, Node]
    state_in: dict[str, Node]
    outputs: dict[str, Node]
    state_out: dict[str, Node]

    def live(self) -> set[Node]:
        """The nodes that any output or state entry is computed from."""
        return ancestors((*self.outputs.values(), *self.state_out.values()))

    def needed_for(self, outputs: Iterable[str]) -> set[Node]:
        """The nodes that these outputs need, in this step or through the state in later ones."""
        carried_from = {
            self.state_in[name]: [node]
            for name, node in self.state_out.items()
            if name in self.state_in
        }
        wanted = (self.outputs[name] for name in outputs if name in self.outputs)
        return reachable(wanted, lambda node: node.sources + carried_from.get(node, []))


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """These nodes and all that they are computed from."""
    return reachable(nodes, lambda node: node.sources)


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """The starts, their neighbours, the neighbours of those, and so on."""
    found = set(starts)
    waiting = list(found)
    while waiting:
        new = set(neighbours(waiting.pop())) - found
        found |= new
        waiting += new
    return found
