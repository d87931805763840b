"""One call of a user's method as a graph, from which to learn how each result was computed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo.custom.calling.interception import (
    DRAWS,
    Interceptor,
    Place,
    Tap,
    function_name,
    operands,
)
from rlzoo.torch_tools.tolerance import Tolerance

OBS, DRAW = "<obs>", "<draw>"
#: Functions that keep the values and their order.
RESHAPING = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"),
    *("detach", "data", "cpu", "to", "float", "double", "expand", "expand_as", "getitem"),
    *("view_as", "type_as", "as_tensor", "tensor", "broadcast_tensors"),
}
RECURRENT = {
    f"{kind}{cell}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")
}
UNIFORM = ("rand", "rand_like")
_TO_HOST = ("numpy", "item", "tolist", "__array__", "__int__", "__float__")
_DECIDING = ("__bool__", "is_nonzero", "equal", "allclose")
_READS_ONLY_SHAPES = tuple(f"{x}_like" for x in ("zeros", "ones", "empty", "full", "randn", "rand"))
_READS_ONLY_THE_FIRST = ("expand_as", "view_as", "type_as", "to")


@dataclass(eq=False)
class Node:
    """One tensor: the result of a function, or a source such as an input or a parameter."""

    #: Without underscores at its ends, so that `add_` and `__add__` are `add`. "" for a source.
    function: str
    value: Tensor
    tap: Tap | None = None
    sources: list["Node"] = field(default_factory=list)
    #: The function's arguments, with a Node in the place of each tensor.
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: What it depends on: OBS, DRAW, and the names of parameters and buffers.
    origins: frozenset[str] = frozenset()

    def arg(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def ancestors(self) -> set["Node"]:
        """Itself included."""
        found, waiting = {self}, [self]
        while waiting:
            fresh = set(waiting.pop().sources) - found
            found |= fresh
            waiting += fresh
        return found

    def unshaped(self) -> "Node":
        """The node that these values come from, before any reshaping or copying."""
        node = self
        while node.function in RESHAPING and node.sources:
            if not same(node.sources[0].value, node.value, 0):
                break
            node = node.sources[0]
        return node


class Recorder(Interceptor):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        #: The tensors that became NumPy arrays or Python numbers.
        self.exits: list[Node] = []
        #: Where Python asked for the truth of a tensor that depends on the observation.
        self.decisions: list[Place] = []
        #: Where an observation came back from NumPy, by its name among the inputs.
        self.entries: dict[Tap, str] = {}
        #: Whether the code took len() of a batch, which fixes that size in an export.
        self.takes_length = False
        self.parameters = {name for name, _ in network.named_parameters()}
        self.learned = {name for name, p in network.named_parameters() if p.requires_grad}
        self.observations: Mapping[str, Tensor] = {}
        # Each tensor is kept beside its node, so that its id is not given to another.
        self._known: dict[int, tuple[Tensor, Node]] = {}
        for name, tensor in (*network.named_parameters(), *network.named_buffers()):
            self._remember(tensor, Node("", tensor, origins=frozenset([name])))

    def watch(self, observations: Mapping[str, Tensor]) -> None:
        self.observations = {name: x.clone() for name, x in observations.items()}
        for name, tensor in observations.items():
            self._remember(tensor, Node("", self.observations[name], origins=frozenset([OBS])))

    def node(self, tensor: Tensor, tap: Tap | None = None) -> Node:
        """The node of a tensor. One that was made out of sight becomes a source."""
        if id(tensor) not in self._known:
            self._remember(tensor, Node("", tensor, origins=self._entering(tensor, tap)))
        node = self._known[id(tensor)][1]
        node.tap = node.tap or tap
        return node

    def knows(self, tensor: Tensor, among: set[Node]) -> bool:
        return id(tensor) in self._known and self._known[id(tensor)][1] in among

    def draws_only_actions(self) -> bool:
        """Whether it sampled, and ran no dropout that its train mode turned on."""
        dropping = (n.arg(2, "training") for n in self.nodes if "dropout" in n.function)
        return any(DRAW in node.origins for node in self.nodes) and not any(dropping)

    def comparisons(self) -> list[Node]:
        """The flags that it computed from the observation."""
        flags = (node for node in self.nodes if node.value.dtype == torch.bool)
        return [node for node in flags if OBS in node.origins and DRAW not in node.origins]

    def called(self, *functions: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.function in functions)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        place, given = self.place(name), operands((args, kwargs))
        result = self.run(name, func, args, kwargs)
        made = given[:1] if name == "__setitem__" else operands(result)
        if name in _DECIDING and any(OBS in self.node(x).origins for x in given):
            self.decisions.append(place)
        if not (made or name in (*_TO_HOST, "__len__")):
            return result
        sources = [self.node(x, Tap(place, n, False)) for n, x in enumerate(given)]
        self.takes_length |= name == "__len__" and OBS in sources[0].origins
        if name in _TO_HOST:
            self.exits += sources
        shown = [self.node(x) if isinstance(x, Tensor) else x for x in (*args, *kwargs.values())]
        for position, tensor in enumerate(made):
            node = Node(name.strip("_"), tensor.detach().clone(), Tap(place, position, True))
            node.sources = _read(name, sources, position)
            node.args, node.kwargs = (
                shown[: len(args)],
                dict(zip(kwargs, shown[len(args) :], strict=True)),
            )
            node.origins = frozenset([DRAW] * (name in DRAWS)).union(
                *(s.origins for s in node.sources)
            )
            if not given:
                node.origins |= self._entering(tensor, node.tap)
            self.nodes.append(self._remember(tensor, node))
        return result

    def _remember(self, tensor: Tensor, node: Node) -> Node:
        self._known[id(tensor)] = tensor, node
        return node

    def _entering(self, tensor: Tensor, tap: Tap | None) -> frozenset[str]:
        """OBS, if the tensor holds an observation that went through NumPy."""
        for name, observed in self.observations.items():
            if tap and not tensor.is_meta and same(tensor, observed) and observed.any():
                self.entries[tap] = name
                return frozenset([OBS])
        return frozenset()


def draws_behind(nodes: list[Node]) -> list[Node]:
    """The draws that these depend on, but for noise that is multiplied by 0."""
    seen, waiting, draws = set(nodes), list(nodes), []
    while waiting:
        node = waiting.pop()
        if node.tap and node.tap.result and node.tap.place[0] in DRAWS:
            draws.append(node)
        elif not (node.function in ("mul", "rmul") and 0 in node.args):
            fresh = [s for s in node.sources if DRAW in s.origins and s not in seen]
            seen.update(fresh)
            waiting += fresh
    return draws


def _read(name: str, sources: list[Node], position: int) -> list[Node]:
    """The arguments whose values go into the result at this position."""
    if name == "broadcast_tensors":
        return [sources[position]]
    if name in _READS_ONLY_SHAPES or name.startswith("new"):
        return sources[1:]
    return sources[:1] if name in _READS_ONLY_THE_FIRST else sources


def same(a: Tensor, b: Tensor, tolerance: float = 1e-4) -> bool:
    """Whether two tensors hold the same values in the same order. Without values, they may."""
    if a.numel() != b.numel() or a.is_meta or b.is_meta:
        return a.numel() == b.numel()
    return Tolerance(tolerance, 0.1, per_entry=True).allows(a.flatten(), b.flatten())
