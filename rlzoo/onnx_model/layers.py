"""A graph's operations as named layers with their weights, and as a declared graph."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from rlzoo.graph.declared import Bound, DeclaredGraph, DeclaredLayer, FilePort, Operation
from rlzoo.onnx_model.frozen_state import has_frozen_state
from rlzoo.onnx_model.graph import (
    MOVING,
    Array,
    attribute,
    output_names,
    source_names,
)
from rlzoo.onnx_model.inputs import slot
from rlzoo.onnx_model.macs import PRODUCTS, count_macs, factors_of, is_known
from rlzoo.onnx_model.parameters import Parameters
from rlzoo.onnx_model.wiring import Wiring

_PARTS = re.compile(r"[./]")
_ROLE_WORDS = {"_": "not used", "log_prob": "not used"}


def declare(
    wiring: Wiring, parameters: Parameters, nodes: Sequence[ir.Node], taken: Collection[str]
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


def _bounds(wiring: Wiring, parameters: Parameters, nodes: Sequence[ir.Node]) -> dict[str, Bound]:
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
    paths = [_path(node, owned[node]) for node in nodes]
    named = [path[:-1] for path in paths if path]
    shared = len(_shared_start(named)) if len(named) > 1 else 0
    # One word is kept before a bare number.
    shared -= shared and any(path[shared].isdigit() for path in paths if path)
    counts: dict[str, int] = defaultdict(int)
    for node, path in zip(nodes, paths, strict=True):
        name = "/".join(path[shared:]) or _PARTS.sub("_", node.op_type.lower())
        counts[name] += 1
        alone = path and counts[name] == 1 and name not in taken
        yield name if alone else f"{name}#{counts[name]}"


def _path(node: ir.Node, weights: list[str]) -> list[str]:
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
