"""Devices, thread counts and float32 precision, each changed only for a block."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch

from rlzoo import limits
from rlzoo.errors import RlzooError, nearest, shorten
from rlzoo.torch_tools.modes import process_wide
from rlzoo.torch_tools.placement import has_float64

CPU = torch.device("cpu")
_KINDS = ("cpu", "cuda", "mps", "xpu", "mtia")


def why_no_cuda() -> str | None:
    """The reason that CUDA cannot be used, or None if it can."""
    if not torch.backends.cuda.is_built():
        return f"this torch ({torch.__version__}) is a CPU-only build"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device (check the driver and CUDA_VISIBLE_DEVICES)"
    return None


def present_devices() -> list[str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return ["cpu", *([accelerator.type] if accelerator else [])]


def resolve_device(device: str | torch.device) -> torch.device:
    """The device, or the reason that it cannot be used. There is no fallback."""
    name = str(device).strip().lower()
    kind, colon, index = name.partition(":")
    built_for = torch.accelerator.current_accelerator()
    kinds = (*_KINDS, *([built_for.type] if built_for else []))
    if kind not in kinds or (colon and not index.isdecimal()):
        hint = " Did you mean cuda?" if kind == "gpu" else nearest(kind, kinds)
        raise RlzooError(
            f"unknown device {shorten(name)!r}.{hint} Use cpu, cuda, cuda:N, mps or xpu."
        )
    if kind == "cpu":
        return CPU
    label = kind.upper()
    if reason := why_no_cuda() if kind == "cuda" else _why_absent(kind):
        raise RlzooError(
            f"{label} is not available: {reason}.\n"
            f"Use the device cpu, or a build of torch for {label} on a machine that has one."
        )
    if index and int(index) >= (count := torch.accelerator.device_count()):
        raise RlzooError(f"there is no {name}: the {label} devices are numbered 0 to {count - 1}.")
    return torch.device(kind, int(index) if index else torch.accelerator.current_device_index())


def _why_absent(kind: str) -> str | None:
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or built_for.type != kind:
        return f"this torch ({torch.__version__}) is built without it"
    return None if torch.accelerator.is_available() else "torch finds no such device"


def untested_note(device: str | torch.device) -> str | None:
    """What to tell the user of an accelerator that the tests do not cover."""
    kind = torch.device(device).type
    if kind in ("cpu", "cuda"):
        return None
    narrowed = "" if has_float64(torch.device(device)) else ", with float32 in place of float64"
    return f"{kind} is untested: it runs on eager through torch.accelerator{narrowed}"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def free_memory(device: torch.device) -> int | None:
    """Bytes that an accelerator can still give, counting torch's own cache.

    None for the CPU, and for an accelerator that does not tell.
    """
    if device.type != "cpu":
        with suppress(RuntimeError):
            used = torch.accelerator.memory_allocated(device)
            cached = torch.accelerator.memory_reserved(device) - used
            return torch.accelerator.get_memory_info(device)[0] + cached
    return None


def thread_count(count: int) -> int:
    """Refuse a count far above the cores: OpenMP ends the process if it cannot start them all."""
    return limits.count("threads", count, min(max(4 * (os.cpu_count() or 1), 16), limits.THREADS))


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    """torch keeps a count for each thread, so those that already use it keep their own."""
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


@process_wide
@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn TF32 off, which cuDNN's convs and RNNs use by default, so that CUDA matches the CPU.

    This holds for every thread, so it is for a command's own run and not for an Actor's calls.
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


def exact_on(device: torch.device) -> AbstractContextManager[object]:
    """`exact_float32` where there is TF32 to turn off. On the CPU a block can still export."""
    return exact_float32() if device.type == "cuda" else nullcontext()


def tf32_in_use() -> dict[str, bool]:
    return {name: s.fp32_precision == "tf32" for name, s in _precision_settings().items()}
