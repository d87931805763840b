"""ONNX Runtime's quantiser."""

import contextlib
import io
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from rlzoo.runtime.tracing import quiet
from rlzoo.torch_tools.tensors import Inputs

if TYPE_CHECKING:
    import onnx

# Full-range weights overflow the 16-bit sums of CPUs without VNNI.
_WEIGHTS = {"per_channel": True, "reduce_range": True}
# After a conv these work on its integers, so that a stack of convs need not return to floats.
_BETWEEN_CONVS = ("Relu", "MaxPool", "Pad")


def has_convs(graph: "onnx.ModelProto") -> bool:
    return any(node.op_type == "Conv" for node in graph.graph.node)


def quantised(graph: "onnx.ModelProto", feeds: Iterable[Inputs] | None = None) -> "onnx.ModelProto":
    """Weights as int8. Dense layers quantise their inputs as they come.

    ONNX Runtime's conv of that kind is slower than its float one. So convs take the ranges that
    `feeds` give them, and without those stay float.
    """
    import onnx
    import onnxscript.optimizer
    from onnxruntime import quantization

    with quiet(), tempfile.TemporaryDirectory() as folder:
        graph = onnxscript.optimizer.optimize(
            graph, input_size_limit=2**31, output_size_limit=2**31
        )
        path = Path(folder, "int8.onnx")
        if feeds is not None and has_convs(graph):
            _quantise_convs(graph, feeds, path)
            graph = onnx.load(path)
        # The quantiser transposes weights and then trips over their recorded shapes.
        del graph.graph.value_info[:]
        quantization.quantize_dynamic(
            graph,
            path,
            op_types_to_quantize=["MatMul"],
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            **_WEIGHTS,
        )
        return onnx.load(path)


def _quantise_convs(graph: "onnx.ModelProto", feeds: Iterable[Inputs], path: Path) -> None:
    from onnxruntime import quantization

    nodes, results = [], set[str]()
    for number, node in enumerate(graph.graph.node):
        node.name = f"{node.op_type}_{number}"
        if node.op_type == "Conv" or (node.op_type in _BETWEEN_CONVS and node.input[0] in results):
            nodes.append(node.name)
            results.update(node.output)
    names = [port.name for port in graph.graph.input]
    arrays = ({name: given[name].numpy() for name in names} for given in feeds)
    with contextlib.redirect_stdout(io.StringIO()):
        quantization.quantize_static(
            graph,
            path,
            SimpleNamespace(get_next=lambda: next(arrays, None)),
            op_types_to_quantize=["Conv", *_BETWEEN_CONVS],
            nodes_to_quantize=nodes,
            activation_type=quantization.QuantType.QUInt8,
            **_WEIGHTS,
        )
