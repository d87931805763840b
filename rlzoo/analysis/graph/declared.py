"""The nodes of a model that declares its graph, in place of those that a pass would record."""

from collections.abc import Iterable

from rlzoo.analysis.graph.nodes import Node
from rlzoo.contract.declared import DeclaredGraph
from rlzoo.contract.model import Model

ByName = dict[str, Node]


def declared_nodes(
    model: Model, graph: DeclaredGraph
) -> tuple[list[Node], ByName, ByName, ByName, ByName]:
    """The operations, inputs, first state, outputs and next state, as a Trace has them."""
    inputs = {name: Node(name) for name in (*model.input_ports, *graph.inputs)}
    state_in = {name: Node(name) for name in graph.state_in}
    makers = {value: inputs[name] for name, value in graph.inputs.items()}
    makers |= {value: state_in[name] for name, value in graph.state_in.items()}
    for name, parameter in model.named_parameters():
        makers[graph.parameters[name]] = Node(name, name.rpartition(".")[0], parameter=parameter)

    def reading(name: str, values: Iterable[str]) -> Node:
        node = Node(name, sources=[makers[value] for value in values if value in makers])
        for source in node.sources:
            source.users.append(node)
        return node

    nodes = []
    for operation in graph.operations:
        nodes.append(node := reading(operation.kind, operation.reads))
        node.layer, node.macs, node.new_bytes = operation.layer, operation.macs, operation.new_bytes
        for value in operation.writes:
            makers.setdefault(value, node)
    outputs = {name: reading(name, values) for name, values in graph.outputs.items()}
    state_out = {name: reading(name, [value]) for name, value in graph.state_out.items()}
    return nodes, inputs, state_in, outputs, state_out
