"""What a finding is."""

from dataclasses import dataclass

from rlzoo.graph.nodes import Node


@dataclass(frozen=True)
class Finding:
    code: str
    layer: str
    message: str


#: What a finder yields for each fault: the layer's name, and the message.
Fault = tuple[str, str]


def fault_at(node: Node, text: str) -> Fault:
    """A fault whose message begins with the name of the node's layer."""
    return node.layer, f"{name_of(node)} {text}"


def name_of(node: Node) -> str:
    return node.layer or f"The model's own {node.name}"
