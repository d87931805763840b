"""A model's loops as ONNX's Scan. Unrolled, a hundred denoising steps take many minutes to export.

One round is traced between two marker nodes. What lies between them then moves into the Scan.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlzoo.torch_tools.loops import LoopBody

if TYPE_CHECKING:
    import onnx

_DOMAIN = "rlzoo"


def marked_round(body: LoopBody, x: Tensor, tables: Sequence[Tensor]) -> Tensor:
    carried, *rows = torch.onnx.ops.symbolic_multi_out(
        f"{_DOMAIN}::Enter",
        [x, *tables],
        dtypes=[value.dtype for value in (x, *tables)],
        shapes=[x.shape, *(table.shape[1:] for table in tables)],
        version=1,
    )
    ends = [body(carried, *rows), carried]
    return torch.onnx.ops.symbolic(
        f"{_DOMAIN}::Leave", ends, dtype=x.dtype, shape=x.shape, version=1
    )


def roll_up(model: "onnx.ModelProto") -> None:
    graph = model.graph
    for result in [node.output[0] for node in graph.node if _is(node, "Leave")]:
        _roll_up(graph, result)
    for number in reversed(range(len(model.opset_import))):
        if model.opset_import[number].domain == _DOMAIN:
            del model.opset_import[number]


def _roll_up(graph: "onnx.GraphProto", result: str) -> None:
    from onnx import helper

    nodes = list(graph.node)
    leave = next(node for node in nodes if result in node.output)
    last, carried = leave.input
    enter = next(node for node in nodes if carried in node.output)
    inside, outer = set(enter.output), []
    inner: list[onnx.NodeProto] = []
    for node in nodes:
        if node is leave:
            types = {info.name: info for info in graph.value_info if info.name in inside}
            body = helper.make_graph(
                inner,
                f"{result}/round",
                [types.pop(name) for name in enter.output],
                [types.pop(last)],
                value_info=list(types.values()),
            )
            tables = len(enter.input) - 1
            outer.append(
                helper.make_node(
                    "Scan", enter.input, [result], leave.name, body=body, num_scan_inputs=tables
                )
            )
        elif not inside.isdisjoint(node.input):
            inner.append(node)
            inside.update(filter(None, node.output))
        elif node is not enter:
            outer.append(node)
    known = [info for info in graph.value_info if info.name not in inside]
    infos = len(graph.value_info)
    graph.node.extend(outer)
    graph.value_info.extend(known)
    del graph.node[: len(nodes)], graph.value_info[:infos]


def _is(node: "onnx.NodeProto", marker: str) -> bool:
    return (node.domain, node.op_type) == (_DOMAIN, marker)
