"""ONNX Runtime's sessions and its quantiser."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rlzoo.errors import RlzooError, first_line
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


def session(graph: bytes | str, threads: int | None = None, record: Path | None = None) -> Any:
    """An ONNX Runtime session on the CPU. Without `threads`, it uses as many as torch does.

    With `record`, it writes the graph as optimised to that file, and a profile beside it.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = 4
    if record is not None:
        options.enable_profiling = True
        options.optimized_model_filepath = options.profile_file_prefix = str(record)
    # Between calls the cores belong to the environment.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise RlzooError(f"ONNX Runtime cannot run this model: {first_line(error)}") from error
