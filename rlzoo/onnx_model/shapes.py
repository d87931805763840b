"""The shape of every value in a graph, from one call on zeros."""

import math
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from rlzoo import limits, memory
from rlzoo.errors import RlzooError, first_line
from rlzoo.onnx_model.files import subgraphs
from rlzoo.onnx_model.graph import OnnxGraph, Shape, TensorInfo, output_names
from rlzoo.onnx_model.sessions import session
from rlzoo.torch_tools.tensors import Array, Arrays

#: Sets the added outputs apart from the graph's own values.
PREFIX = "rlzoo.shape_of:"
# Before that opset, a Scan had a batch axis of its own.
_FIRST_OPSET = 9


@dataclass(frozen=True)
class ValueShapes:
    #: By the name of the value. Those in branches, and in loops other than a Scan, are missing.
    values: Mapping[str, TensorInfo]
    #: Why the call failed, if it did. Only the shapes that ONNX can infer are known then.
    failure: str = ""
    #: How often each value in the body of a Scan is computed.
    rounds: Mapping[str, int] = field(default_factory=dict)

    def shape(self, name: str) -> Shape | None:
        return tuple(map(int, self.values[name].dims)) if name in self.values else None

    def size(self, name: str) -> int:
        """0 if it is not known."""
        return math.prod(self.shape(name) or ()) if name in self.values else 0

    def bytes(self, name: str) -> int:
        return self.size(name) and self.size(name) * self.values[name].dtype.itemsize


def measure(graph: OnnxGraph, inputs: list[TensorInfo]) -> ValueShapes:
    """Find the shapes by running the graph on `inputs`, which have fixed sizes.

    Shape inference alone loses track of shapes that are computed.
    """
    made = [
        name for node in graph.nodes if not graph.is_nested(node) for name in output_names(node)
    ]
    made = [name for name in made if name not in graph.constants]
    part = graph.part(inputs, made or [info.name for info in graph.outputs])
    known = {name: TensorInfo(name, x.dtype, x.shape) for name, x in graph.constants.items()}
    known |= {info.name: info for info in (*_inferred(part), *inputs)}
    inferred = ValueShapes(known)
    needed = sum(map(inferred.bytes, known.keys() - graph.constants.keys()))
    expose_shapes(part, graph)
    try:
        memory.require(2 * needed, "one call of it", "")
        results = _call(part, inputs)
    except RlzooError as error:
        return replace(inferred, failure=str(error).strip().rstrip("."))
    inside = shapes_inside(part, results)
    known |= {n: TensorInfo(n, x.dtype, x.shape) for n, x in results.items() if PREFIX not in n}
    known |= {info.name: info for info in inside}
    return ValueShapes(known, rounds={info.name: count for info, count in inside.items()})


def _inferred(part: onnx.ModelProto) -> Iterator[TensorInfo]:
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        graph = onnx.shape_inference.infer_shapes(part).graph
        for value in (*graph.value_info, *graph.output):
            tensor = value.type.tensor_type
            sizes = [d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim]
            if tensor.elem_type and tensor.HasField("shape") and min(sizes, default=0) >= 0:
                dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
                yield TensorInfo(value.name, dtype, tuple(sizes))


def _call(part: onnx.ModelProto, inputs: list[TensorInfo]) -> Arrays:
    running = session(part.SerializeToString(), optimise=False)
    feeds = {t.name: np.zeros(tuple(map(int, t.dims)), t.dtype) for t in inputs}
    options = onnxruntime.RunOptions()
    # A Loop may never end.
    timer = threading.Timer(limits.ONNX_CALL_SECONDS, setattr, (options, "terminate", True))
    timer.start()
    try:
        results = running.run(None, feeds, options)
    except Exception as error:
        if options.terminate:
            raise RlzooError(f"one call takes over {limits.ONNX_CALL_SECONDS} seconds") from error
        raise RlzooError(f"ONNX Runtime fails on it: {first_line(error)}") from error
    finally:
        timer.cancel()
    named = zip((value.name for value in part.graph.output), results, strict=True)
    return {name: x for name, x in named if isinstance(x, np.ndarray)}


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
