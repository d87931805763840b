"""The versions and hardware behind a run."""

import os
import platform
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil
import torch

from rlzoo.runtime.devices import exact_float32, tf32_in_use, why_no_cuda
from rlzoo.version import __version__


def describe_environment() -> dict[str, Any]:
    no_cuda = why_no_cuda()
    with exact_float32():
        tf32 = tf32_in_use()
    gpus = (
        [] if no_cuda else list(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    )
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "rlzoo": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": _version("numpy"),
        "onnxruntime": _version("onnxruntime"),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": gpus,
        "cuda": None if no_cuda else torch.version.cuda,
        "cudnn": None if no_cuda else torch.backends.cudnn.version(),
        "no_cuda_reason": no_cuda,
        "tf32": tf32,
    }


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _cpu() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
