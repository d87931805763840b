"""ONNX Runtime's sessions."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from rlzoo.errors import RlzooError, first_line


def session(
    graph: bytes | str,
    threads: int | None = None,
    record: Path | None = None,
    *,
    optimise: bool = True,
    without: Collection[str] = (),
) -> Any:
    """An ONNX Runtime session on the CPU. Without `threads`, it uses as many as torch does.

    With `record`, it writes the graph as optimised to that file, and a profile beside it.
    `without` names optimisers that it leaves out.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if record is not None:
        options.enable_profiling = True
        options.optimized_model_filepath = options.profile_file_prefix = str(record)
    # Between calls the cores belong to the environment.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        # Its fallback would print to stdout, and then try the CPU a second time.
        return onnxruntime.InferenceSession(
            graph,
            options,
            providers=["CPUExecutionProvider"],
            enable_fallback=False,
            disabled_optimizers=set(without),
        )
    except Exception as error:
        raise RlzooError(f"ONNX Runtime cannot run this model: {first_line(error)}") from error
