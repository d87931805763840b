"""Recurrent cells whose hidden state is a constant, since the export did not make it an input."""

from functools import partial

import onnx_ir as ir

from rlzoo.onnx_model.graph import (
    OnnxGraph,
    attribute,
    input_name,
    input_names,
    output_names,
)
from rlzoo.onnx_model.shapes import Measured

# The places of the inputs that hold each operator's state.
_STATE_INPUTS = {
    **dict.fromkeys(("RNN", "GRU"), (5,)),
    **dict.fromkeys(("LSTM", "DynamicQuantizeLSTM"), (5, 6)),
}


def has_frozen_state(node: ir.Node, graph: OnnxGraph, measured: Measured) -> bool:
    """Whether this takes a single recurrent step, from a state that no call can change."""
    if node.op_type in _STATE_INPUTS:
        shape = measured.shape(input_name(node, 0)) or ()
        time_axis = attribute(node, "layout", 0)
        # Over several steps it reads a history, which may well start from zeros.
        one_step = shape[time_axis : time_axis + 1] == (1,)
        states = map(partial(input_name, node), _STATE_INPUTS[node.op_type])
        return one_step and not graph.varying.issuperset(states)
    if node.op_type != "Add" or len(input_names(node)) != 2:
        return False
    orders = (input_names(node), input_names(node)[::-1])
    frozen = any(_mixes_in_a_constant(graph, measured, *order) for order in orders)
    return frozen and not _is_carried_on(graph, node)


def _mixes_in_a_constant(graph: OnnxGraph, measured: Measured, kept: str, new: str) -> bool:
    """Whether `kept + new` is the update of a cell that is written out, with a constant as state.

    An LSTM's is f * c + i * tanh(g). A GRU's is z * h + (1 - z) * n, or z * (h - n) + n.
    """
    factors = _inputs(graph, kept, "Mul")
    others = [name for name in factors if graph.op_type(name) != "Sigmoid"]
    if len(others) != 1 or not graph.varying.issuperset((kept, new)):
        return False
    if graph.op_type(new) == "Tanh":
        state, *candidate = _inputs(graph, others[0], "Sub") or [""]
        is_update = candidate == [new]
    else:
        state, gated = others[0], _inputs(graph, new, "Mul")
        is_update = graph.varying.issuperset(gated) and "Tanh" in map(graph.op_type, gated)
    return is_update and state not in graph.varying and measured.size(state) > 1


def _is_carried_on(graph: OnnxGraph, update: ir.Node) -> bool:
    """Whether a later step of the same call takes this one's result as its state."""
    users = (user for name in output_names(update) for user in graph.users[name])
    return any(
        user.op_type == "Sub"
        or (user.op_type == "Mul" and "Sigmoid" in map(graph.op_type, input_names(user)))
        for user in users
    )


def _inputs(graph: OnnxGraph, value: str, kind: str) -> list[str]:
    """What a value is made from, if an operation of this kind makes it."""
    return input_names(graph.makers[value]) if graph.op_type(value) == kind else []
