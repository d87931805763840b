"""ONNX Runtime's quantiser."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from rlzoo.runtime.tracing import quiet

if TYPE_CHECKING:
    import onnx


def quantised(graph: "onnx.ModelProto") -> "onnx.ModelProto":
    """Dense weights as int8, with activations quantised as they come.

    Convs stay float: ONNX Runtime's dynamic int8 conv is slower than its float one.
    """
    import onnx
    import onnxscript.optimizer
    from onnxruntime import quantization

    with quiet(), tempfile.TemporaryDirectory() as folder:
        graph = onnxscript.optimizer.optimize(
            graph, input_size_limit=2**31, output_size_limit=2**31
        )
        # The quantiser transposes weights and then trips over their recorded shapes.
        del graph.graph.value_info[:]
        path = Path(folder, "int8.onnx")
        quantization.quantize_dynamic(
            graph,
            path,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            # Full-range weights overflow the 16-bit sums of CPUs without VNNI.
            reduce_range=True,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        return onnx.load(path)
