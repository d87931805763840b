"""The shapes inside a Scan, which a call does not give out unless the Scan is made to."""

from collections import Counter
from collections.abc import Iterator, Mapping

import onnx
from onnx import TensorProto, helper

from rlzoo.onnx_model.files import subgraphs
from rlzoo.onnx_model.graph import (
    Array,
    OnnxGraph,
    TensorInfo,
    output_names,
)

#: Sets the added outputs apart from the graph's own values.
PREFIX = "rlzoo.shape_of:"
# Before that opset, a Scan had a batch axis of its own.
_FIRST_OPSET = 9


def expose_shapes(part: onnx.ModelProto, graph: OnnxGraph) -> None:
    """Give `part` an output of [rounds, axes] for each tensor in the body of each of its Scans."""
    if any(not x.domain and x.version < _FIRST_OPSET for x in part.opset_import):
        return
    scans = [node for node in part.graph.node if node.op_type == "Scan" and not node.domain]
    bodies = [(scan, body) for scan in scans for body in subgraphs(scan)]
    # Two bodies may use one name, each for a value of its own.
    uses = Counter(name for node in graph.nodes for name in output_names(node))
    uses.update(value.name for _, body in bodies for value in body.input)
    for scan, body in bodies:
        names = [name for name in _tensors_in(body) if uses[name] == 1]
        for name in names:
            inner = f"{PREFIX}{name}/round"
            body.node.append(helper.make_node("Shape", [name], [inner]))
            body.output.append(helper.make_tensor_value_info(inner, TensorProto.INT64, None))
            scan.output.append(PREFIX + name)
            part.graph.output.add(name=PREFIX + name)
        for setting in scan.attribute:
            if setting.name in ("scan_output_axes", "scan_output_directions"):
                setting.ints.extend([0] * len(names))


def shapes_inside(part: onnx.ModelProto, results: Mapping[str, Array]) -> dict[TensorInfo, int]:
    """The values whose shape is the same in every round, with the number of rounds.

    They are taken for float32 where the file does not record their type.
    """
    bodies = (body for node in part.graph.node for body in subgraphs(node))
    declared = (value for body in bodies for value in (*body.input, *body.value_info, *body.output))
    kinds = {value.name: value.type.tensor_type.elem_type for value in declared}
    found = {}
    for output, rows in results.items():
        if output.startswith(PREFIX) and len(rows) and (rows == rows[0]).all():
            name = output.removeprefix(PREFIX)
            dtype = helper.tensor_dtype_to_np_dtype(kinds.get(name) or TensorProto.FLOAT)
            found[TensorInfo(name, dtype, tuple(rows[0].tolist()))] = len(rows)
    return found


def _tensors_in(body: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in body.input)
    for node in body.node:
        if not (subgraphs(node) or "Sequence" in node.op_type or "Optional" in node.op_type):
            yield from filter(None, node.output)
