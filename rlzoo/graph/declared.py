"""The graph that a network declares if torch does not compute it, and so cannot trace it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import nn

from rlzoo.graph.nodes import Graph, Node

Bound = Literal["lower", "upper", "assumed"]


class DeclaredLayer(nn.Module):
    """Stands for one operation in the tree of layers, and holds its weights. It is never called."""

    def __init__(self, kind: str, settings: list[str], shape: list[int] | None) -> None:
        super().__init__()
        self.kind = kind
        self.settings = settings
        #: Of its output, for one observation at one step.
        self.shape = shape


@dataclass(frozen=True)
class Operation:
    """`reads` and `writes` name values of the graph. The figures are for one observation."""

    kind: str
    layer: str
    reads: Sequence[str]
    writes: Sequence[str]
    #: None when they cannot be counted.
    macs: int | None
    new_bytes: int
    #: Whether it lies in a branch or a loop, whose values cannot be given out.
    nested: bool = False
    #: How often a loop repeats it, where that is known. `macs` covers them all.
    rounds: int = 1


@dataclass(frozen=True)
class FilePort:
    """An input or output as the file has it, and what it is taken for."""

    side: Literal["input", "output"]
    name: str
    dtype: str
    #: Text stands for a size that is free.
    shape: list[int | str]
    role: str


@dataclass(frozen=True)
class DeclaredGraph:
    """A flat list of operations, which can be copied and pickled with its model."""

    #: Each comes after those that it reads from.
    operations: Sequence[Operation]
    #: The value that each parameter, input and state entry is, by their names in the model.
    parameters: Mapping[str, str]
    inputs: Mapping[str, str]
    state_in: Mapping[str, str]
    state_out: Mapping[str, str]
    #: The values that each output is made of, and under `file` all that the file computes.
    outputs: Mapping[str, Sequence[str]]
    ports: Sequence[FilePort]
    #: The figures that are not exact, besides those that follow from uncounted operations.
    bounds: Mapping[str, Bound]
    #: The recurrent layers whose state is a constant.
    frozen_cells: Sequence[str] = ()

    def as_graph(self, network: nn.Module, input_names: Iterable[str]) -> Graph:
        """The nodes that a Recorder would have made, if torch computed the network."""
        inputs = {name: Node(name) for name in (*input_names, *self.inputs)}
        state_in = {name: Node(name) for name in self.state_in}
        makers = {value: inputs[name] for name, value in self.inputs.items()}
        makers |= {value: state_in[name] for name, value in self.state_in.items()}
        for name, parameter in network.named_parameters():
            makers[self.parameters[name]] = Node(name, name.rpartition(".")[0], parameter=parameter)

        def reading(name: str, values: Iterable[str]) -> Node:
            node = Node(name, sources=[makers[value] for value in values if value in makers])
            for source in node.sources:
                source.users.append(node)
            return node

        nodes = []
        for operation in self.operations:
            node = reading(operation.kind, operation.reads)
            node.layer, node.macs = operation.layer, operation.macs
            node.new_bytes = operation.new_bytes
            nodes.append(node)
            for value in operation.writes:
                makers.setdefault(value, node)
        outputs = {name: reading(name, values) for name, values in self.outputs.items()}
        state_out = {name: reading(name, [value]) for name, value in self.state_out.items()}
        return Graph(nodes, inputs, state_in, outputs, state_out)
