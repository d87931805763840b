"""Devices, thread counts and float32 precision, each changed only for a block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rlzoo import limits
from rlzoo.errors import RlzooError, nearest, shorten


def why_no_cuda() -> str | None:
    """The reason that CUDA cannot be used, or None if it can."""
    if not torch.backends.cuda.is_built():
        return f"this torch ({torch.__version__}) is a CPU-only build"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device (check the driver and CUDA_VISIBLE_DEVICES)"
    return None


def present_devices() -> list[str]:
    return ["cpu"] if why_no_cuda() else ["cpu", "cuda"]


def resolve_device(device: str | torch.device) -> torch.device:
    """The device, or the reason that it cannot be used. There is no fallback."""
    name = str(device).strip().lower()
    kind, colon, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        hint = " Did you mean cuda?" if kind == "gpu" else nearest(kind, ("cpu", "cuda"))
        raise RlzooError(f"unknown device {shorten(name)!r}.{hint} Use cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    if reason := why_no_cuda():
        raise RlzooError(
            f"CUDA is not available: {reason}.\n"
            "Use the device cpu, or a CUDA build of torch on a machine with a GPU."
        )
    if index and int(index) >= (count := torch.cuda.device_count()):
        raise RlzooError(f"there is no {name}: the CUDA devices are numbered 0 to {count - 1}.")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def free_memory(device: torch.device) -> int | None:
    """Bytes that a GPU can still give, counting torch's own cache; None for the CPU."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def thread_count(count: int) -> int:
    """Refuse a count far above the cores: OpenMP ends the process if it cannot start them all."""
    return limits.count("threads", count, min(max(4 * (os.cpu_count() or 1), 16), limits.THREADS))


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count is None or count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _precision_settings() -> dict[str, Any]:
    cudnn: Any = torch.backends.cudnn
    return {"matmul": torch.backends.cuda.matmul, "conv": cudnn.conv, "rnn": cudnn.rnn}


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn TF32 off, which cuDNN's convs and RNNs use by default, so that CUDA matches the CPU.

    It must be restored: torch.export raises while cuDNN is set to "ieee".
    """
    # Reading a setting gives what it inherits, so only those that need it are touched.
    changed = []
    settings: list[Any] = [torch.backends, *_precision_settings().values()]
    for setting in settings:
        if setting is torch.backends or setting.fp32_precision == "tf32":
            changed.append((setting, setting.fp32_precision))
            setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting, precision in reversed(changed):
            setting.fp32_precision = precision


def tf32_in_use() -> dict[str, bool]:
    return {name: s.fp32_precision == "tf32" for name, s in _precision_settings().items()}
