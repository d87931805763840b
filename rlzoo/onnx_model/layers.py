"""A graph's operations as named layers with their weights, and as a declared graph."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import takewhile

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from rlzoo.graph.declared import Bound, DeclaredGraph, DeclaredLayer, FilePort, Operation
from rlzoo.onnx_model.graph import (
    MOVING,
    OnnxGraph,
    attribute,
    input_name,
    input_names,
    output_names,
    source_names,
)
from rlzoo.onnx_model.inputs import slot
from rlzoo.onnx_model.macs import PRODUCTS, count_macs, factors_of, is_known
from rlzoo.onnx_model.parameters import GraphParameters
from rlzoo.onnx_model.shapes import ValueShapes
from rlzoo.onnx_model.wiring import Wiring
from rlzoo.torch_tools.tensors import Array

_PARTS = re.compile(r"[./]")
_ROLE_WORDS = {"_": "not used", "log_prob": "not used"}
# The places of the inputs that hold each operator's state.
_STATE_INPUTS = {
    **dict.fromkeys(("RNN", "GRU"), (5,)),
    **dict.fromkeys(("LSTM", "DynamicQuantizeLSTM"), (5, 6)),
}


def declare(
    wiring: Wiring, parameters: GraphParameters, nodes: Sequence[ir.Node], taken: Collection[str]
) -> tuple[dict[str, DeclaredLayer], DeclaredGraph]:
    """The layers, by names that are not `taken`, and the graph of these nodes.

    What only moves values is no layer.
    """
    graph, measured, batch = wiring.graph, wiring.measured, wiring.batch
    read = {name for node in nodes for name in (*source_names(node), *output_names(node))}
    owned: dict[ir.Node, list[str]] = defaultdict(list)
    for name, node in parameters.owners.items():
        if name in read:
            owned[node].append(name)
    macs = {node: count_macs(graph, node, measured) for node in nodes}
    computing = {
        n for n in nodes if n.op_type not in MOVING and graph.varying.intersection(output_names(n))
    }
    shown = [node for node in nodes if owned[node] or macs[node] != 0 or node in computing]
    names = dict(zip(shown, _names(shown, owned, taken), strict=True))
    layers, weights = {}, {}
    for node, name in names.items():
        out = slot(measured, output_names(node)[0], batch)
        # A cell's output has axes for time and for direction.
        row = out.row[-1:] if out.size in out.row[-1:] else out.row
        shape = list(row) if out.name in measured.values else None
        layer = layers[name] = DeclaredLayer(node.op_type, list(_settings(node, wiring)), shape)
        for value, own in zip(owned[node], _weight_names(owned[node]), strict=True):
            layer.register_parameter(own, _frozen(parameters.value(value)))
            weights[f"{name}.{own}"] = value

    def operation(node: ir.Node) -> Operation:
        count = macs[node]
        if count and not graph.varying.isdisjoint(output_names(node)):
            count //= batch
        size = sum(map(measured.bytes, output_names(node))) // batch if node in computing else 0
        name = names.get(node, "")
        rounds = max((measured.rounds.get(value, 1) for value in output_names(node)), default=1)
        values = source_names(node), output_names(node)
        return Operation(node.op_type, name, *values, count, size, graph.is_nested(node), rounds)

    running = graph.upstream((info.name for info in graph.outputs), to_run=True)
    outputs = {"file": [name for node in running for name in output_names(node)]}
    for name, sources in wiring.acting.outputs.items():
        outputs[name] = [source.slot.name for source in sources]
    return layers, DeclaredGraph(
        list(map(operation, nodes)),
        weights,
        {name: found.name for name, found in wiring.feeds.items()},
        {name: before.name for name, (before, _) in wiring.state.items()},
        {name: after.name for name, (_, after) in wiring.state.items()},
        outputs,
        list(_ports(wiring)),
        _bounds(wiring, parameters, nodes),
        [name for node, name in names.items() if has_frozen_state(node, graph, measured)],
    )


def _bounds(
    wiring: Wiring, parameters: GraphParameters, nodes: Sequence[ir.Node]
) -> dict[str, Bound]:
    # An operation that is not known may hold weights in any input, or in its attributes.
    all_known = all(map(is_known, nodes))
    bounds: dict[str, Bound] = {}
    if parameters.doubtful or not all_known:
        figures = ("params.total", "params.inference", "memory.weights_bytes")
        bounds |= dict.fromkeys(figures, "lower")
    if all_known and not wiring.acting.outputs:
        bounds |= dict.fromkeys(("params.inference", "macs.inference"), "upper")
    return bounds


def _ports(wiring: Wiring) -> Iterator[FilePort]:
    roles = {found.name: name for name, found in wiring.feeds.items()}
    roles |= {wiring.feeds[key].name: f"always {x:g}" for key, x in wiring.fixed.items()}
    roles |= {before.name: f"state {name}" for name, (before, _) in wiring.state.items()}
    for info in wiring.graph.inputs:
        role = roles.get(info.name, "not used")
        yield FilePort("input", info.name, str(info.dtype), list(info.dims), role)
    roles = {name: _ROLE_WORDS.get(role, role) for name, role in wiring.roles.items()}
    roles |= {after.name: f"next state {name}" for name, (_, after) in wiring.state.items()}
    for info in wiring.graph.outputs:
        role = roles.get(info.name, "not known")
        yield FilePort("output", info.name, str(info.dtype), list(info.dims), role)


def _names(
    nodes: list[ir.Node], owned: dict[ir.Node, list[str]], taken: Collection[str]
) -> Iterator[str]:
    """The module path of each layer's weights if the exporter kept it, or else its kind.

    Slashes take the place of dots, which would nest the layers and lose the graph's order.
    """
    paths = [_path(owned[node]) for node in nodes]
    named = [path[:-1] for path in paths if path]
    shared = len(_shared_start(named)) if len(named) > 1 else 0
    # One word is kept before a bare number.
    if shared and any(path[shared].isdigit() for path in paths if path):
        shared -= 1
    counts: dict[str, int] = defaultdict(int)
    for node, path in zip(nodes, paths, strict=True):
        name = "/".join(path[shared:]) or _PARTS.sub("_", node.op_type.lower())
        counts[name] += 1
        alone = path and counts[name] == 1 and name not in taken
        yield name if alone else f"{name}#{counts[name]}"


def _path(weights: list[str]) -> list[str]:
    paths = [_PARTS.split(name.strip("/"))[:-1] for name in weights if "::" not in name]
    return _shared_start([path for path in paths if path])


def _shared_start(paths: list[list[str]]) -> list[str]:
    columns = zip(*paths, strict=False)
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns)]


def _weight_names(values: list[str]) -> list[str]:
    last = [_PARTS.split(value)[-1] for value in values]
    plain = all(re.fullmatch(r"(weight|bias|log_)\w*", name) for name in last)
    if plain and len(set(last)) == len(last):
        return last
    return [f"weight_{number}" for number in range(len(values))]


def _frozen(array: Array) -> nn.Parameter:
    """NumPy's bfloat16 and the 8-bit floats come from an add-on that torch does not read."""
    usual = array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1
    copy = np.array(array, array.dtype if usual else np.float32)
    return nn.Parameter(torch.from_numpy(copy), requires_grad=False)


def _settings(node: ir.Node, wiring: Wiring) -> Iterator[str]:
    if (
        node.op_type not in PRODUCTS
        or node.op_type in ("Einsum", "Attention")
        or not output_names(node)
    ):
        return
    data, weight, out = map(wiring.measured.shape, (*factors_of(node)[:2], output_names(node)[0]))
    if not (data and weight and out):
        return
    if "Conv" in node.op_type and min(len(data), len(out)) > 1:
        strides = attribute(node, "strides", [1])
        kernel, stride = ("x".join(map(str, x)) for x in (weight[2:], dict.fromkeys(strides)))
        yield kernel if stride == "1" else f"{kernel} stride {stride}"
        yield f"{data[1]} to {out[1]}"
    elif factors_of(node)[1] not in wiring.graph.varying:
        yield f"{data[-1]} to {out[-1]}"


def has_frozen_state(node: ir.Node, graph: OnnxGraph, measured: ValueShapes) -> bool:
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


def _mixes_in_a_constant(graph: OnnxGraph, measured: ValueShapes, kept: str, new: str) -> bool:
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
