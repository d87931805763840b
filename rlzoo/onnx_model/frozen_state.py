"""Recurrent cells whose hidden state is a constant, since the export did not make it an input."""

from rlzoo.onnx_model.graph import Graph, Node
from rlzoo.onnx_model.shapes import Measured

# The places of the inputs that hold each operator's state.
_STATE_INPUTS = {
    **dict.fromkeys(("RNN", "GRU"), (5,)),
    **dict.fromkeys(("LSTM", "DynamicQuantizeLSTM"), (5, 6)),
}


def has_frozen_state(node: Node, graph: Graph, measured: Measured) -> bool:
    """Whether this takes a single recurrent step, from a state that no call can change."""
    if node.kind in _STATE_INPUTS:
        shape = measured.shape(node.input(0)) or ()
        time_axis = node.setting("layout", 0)
        # Over several steps it reads a history, which may well start from zeros.
        one_step = shape[time_axis : time_axis + 1] == (1,)
        states = map(node.input, _STATE_INPUTS[node.kind])
        return one_step and not graph.varying.issuperset(states)
    if node.kind != "Add" or len(node.inputs) != 2:
        return False
    orders = (node.inputs, node.inputs[::-1])
    frozen = any(_mixes_in_a_constant(graph, measured, *order) for order in orders)
    return frozen and not _is_carried_on(graph, node)


def _mixes_in_a_constant(graph: Graph, measured: Measured, kept: str, new: str) -> bool:
    """Whether `kept + new` is the update of a cell that is written out, with a constant as state.

    An LSTM's is f * c + i * tanh(g). A GRU's is z * h + (1 - z) * n, or z * (h - n) + n.
    """
    factors = _inputs(graph, kept, "Mul")
    others = [name for name in factors if graph.kind_of(name) != "Sigmoid"]
    if len(others) != 1 or not graph.varying.issuperset((kept, new)):
        return False
    if graph.kind_of(new) == "Tanh":
        state, *candidate = _inputs(graph, others[0], "Sub") or [""]
        is_update = candidate == [new]
    else:
        state, gated = others[0], _inputs(graph, new, "Mul")
        is_update = graph.varying.issuperset(gated) and "Tanh" in map(graph.kind_of, gated)
    return is_update and state not in graph.varying and measured.size(state) > 1


def _is_carried_on(graph: Graph, update: Node) -> bool:
    """Whether a later step of the same call takes this one's result as its state."""
    users = (user for name in update.outputs for user in graph.users[name])
    return any(
        user.kind == "Sub" or (user.kind == "Mul" and "Sigmoid" in map(graph.kind_of, user.inputs))
        for user in users
    )


def _inputs(graph: Graph, value: str, kind: str) -> list[str]:
    """What a value is made from, if an operation of this kind makes it."""
    return graph.makers[value].inputs if graph.kind_of(value) == kind else []
