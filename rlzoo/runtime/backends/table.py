"""Which back ends can run where, and which of them is fastest."""

import time
from collections.abc import Callable, Mapping, Sequence

import torch

from rlzoo.errors import RlzooError, choose, installed, require_extra
from rlzoo.runtime.backends.in_torch import Captured, Compiled, Eager, Program
from rlzoo.runtime.backends.onnx import Onnx
from rlzoo.runtime.buffers import Buffers
from rlzoo.runtime.step import Step
from rlzoo.runtime.tracing import ONNX_MODULES

BACKENDS: dict[str, Callable[[Step, Buffers, Sequence[str], int | None, str], Program]] = {
    "eager": Eager,
    "onnx": Onnx,
    "compile": Compiled,
    "cudagraph": Captured,
}
_ROUNDS, _ROUND_SECONDS = 5, 0.01


def backend_name(name: str) -> str:
    return choose("back end", name, ("auto", *BACKENDS))


def require_usable(backend: str, device: torch.device, dtype: str) -> None:
    on_gpu = device.type == "cuda"
    if backend == "cudagraph" and not on_gpu:
        raise RlzooError("cudagraph needs a CUDA device.")
    if dtype == "int8" and (on_gpu or backend not in ("onnx", "auto")):
        raise RlzooError("int8 needs the onnx back end, on the CPU.")
    if backend == "onnx" or dtype == "int8":
        if on_gpu:
            raise RlzooError("the onnx back end runs on the CPU only; on CUDA use cudagraph.")
        if dtype == "bfloat16":
            raise RlzooError("ONNX Runtime has no bfloat16 kernels for the CPU; use eager.")
        require_extra("onnx", "the onnx back end", *ONNX_MODULES)


def candidates(device: torch.device, dtype: str) -> list[str]:
    """What `auto` tries. It leaves out compile, whose first call takes too long."""
    if dtype == "int8":
        return ["onnx"]
    if device.type == "cuda":
        return ["eager", "cudagraph"]
    return ["eager", "onnx"] if installed(*ONNX_MODULES) and dtype != "bfloat16" else ["eager"]


def race(programs: Mapping[str, Program]) -> dict[str, float]:
    """Seconds per call of each, from a few interleaved rounds."""
    best = dict.fromkeys(programs, float("inf"))
    for _ in range(_ROUNDS):
        for name, program in programs.items():
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS or not calls:
                program.run()
                calls += 1
            best[name] = min(best[name], elapsed / calls)
    return best
