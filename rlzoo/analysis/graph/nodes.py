"""The graph of one pass: which calls, inputs and parameters each call reads."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import nn

from rlzoo.torch_tools.calls import Call

#: A layer's name, and a number that tells this call of it from others.
LayerCall = tuple[str, int]


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop of which one round was recorded."""

    rounds: int
    #: The calls of layers that the whole of it ran in.
    within: tuple[LayerCall, ...]


@dataclass(eq=False)
class Node:
    """A call, or without one a source: an input or a parameter."""

    name: str
    layer: str = ""
    call: Call | None = None
    sources: list["Node"] = field(default_factory=list)
    users: list["Node"] = field(default_factory=list)
    #: Over all the rounds of its `loop`. None when it cannot be counted.
    macs: int | None = 0
    parameter: nn.Parameter | None = None
    new_bytes: int = 0
    #: The calls of layers that it ran in, the outermost first.
    within: tuple[LayerCall, ...] = ()
    #: The shape of what it takes from each source, where that was recorded.
    source_shapes: list[tuple[int, ...]] = field(default_factory=list)
    loop: Loop | None = None

    def weight(self) -> "Node | None":
        """The parameter that this is, or that it is computed from alone, as `weight.T` is."""
        node = self
        while node.parameter is None and len(node.sources) == 1:
            node = node.sources[0]
        return None if node.parameter is None else node


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """These nodes and all that they are computed from."""
    found = set(nodes)
    waiting = list(found)
    while waiting:
        fresh = set(waiting.pop().sources) - found
        found |= fresh
        waiting += fresh
    return found
