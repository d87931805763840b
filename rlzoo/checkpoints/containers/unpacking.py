"""Running the C library of a file format in a process of its own, with bounded time and memory.

One changed bit can send HDF5 into an endless loop, and tensorstore inflates an index of any size.
This file and those that it runs import no torch, which would take longer than the reading.
"""

import faulthandler
import json
import os
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import psutil
import safetensors.numpy

from rlzoo import limits
from rlzoo.errors import RlzooError, first_line, shorten

_BYTES_PER_SECOND = 20 * 2**20
_WORKING_MEMORY = 2**29


class Unpacked(NamedTuple):
    arrays: dict[str, np.ndarray[Any, Any]]
    texts: dict[str, str]


class UnpackLimit:
    """Counts what a file of `packed` bytes declares, before any of it is read."""

    def __init__(self, packed: int) -> None:
        self.most_bytes = min(limits.CHECKPOINT_BYTES, limits.METADATA_BYTES + 100 * packed)
        self.size = self.tensors = 0

    def count(self, size: int) -> None:
        self.size, self.tensors = self.size + size, self.tensors + 1
        limits.within(self.tensors, limits.TENSORS, "its number of tensors")
        limits.within(self.size, self.most_bytes, "its unpacked size in bytes")


#: Takes the content of a file, or the path of a folder. It is the `unpack` of its module.
Unpack = Callable[[bytes, UnpackLimit], Unpacked]


def unpack_in_subprocess(module: str, source: bytes, packed: int) -> bytes:
    """The `answer` of that module for a source that takes `packed` bytes on the disk."""
    seconds = limits.UNPACK_SECONDS + packed // _BYTES_PER_SECOND
    # It imports from where this process does, and not from the folder of the checkpoint.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    ran = subprocess.run(
        [sys.executable, "-P", "-m", __name__, module, str(packed), str(seconds)],
        input=source,
        capture_output=True,
        env=environment | {"OPENBLAS_NUM_THREADS": "1"},
    )
    if ran.returncode == 0:
        return ran.stdout
    complaint = ran.stderr.decode(errors="replace").strip()
    if "Timeout (" in complaint:
        raise RlzooError(f"it is damaged: unpacking it took more than the limit of {seconds} s.")
    last_line = shorten(complaint.rpartition("\n")[2], 120) or f"status {ran.returncode}"
    raise RlzooError(f"it is damaged, or its reader could not run ({last_line}).")


def answer(unpack: Unpack, source: bytes, limit: UnpackLimit) -> bytes:
    """A line of JSON with the texts or an error, and then the arrays as safetensors."""
    try:
        arrays, texts = unpack(source, limit)
        plain = {n: x.astype(x.dtype.newbyteorder("="), "C", copy=False) for n, x in arrays.items()}
        return json.dumps({"texts": texts}).encode() + b"\n" + safetensors.numpy.save(plain)
    except RlzooError as error:
        message = str(error)
    except Exception as error:
        message = f"it is cut short or damaged ({shorten(first_line(error), 120)})."
    return json.dumps({"error": message}).encode()


def _main(module: str, packed: str, seconds: str) -> None:
    unpack, limit = import_module(module).unpack, UnpackLimit(int(packed))
    source = sys.stdin.buffer.read()
    if hasattr(psutil, "RLIMIT_DATA"):
        process = psutil.Process()
        room = process.memory_info().data + _WORKING_MEMORY + 4 * limit.most_bytes
        soft, hard = process.rlimit(psutil.RLIMIT_DATA)
        if soft == psutil.RLIM_INFINITY or room < soft:
            process.rlimit(psutil.RLIMIT_DATA, (room, hard))
    # Unlike a signal handler or a Python thread, this interrupts a loop in C.
    faulthandler.dump_traceback_later(float(seconds), exit=True)
    sys.stdout.buffer.write(answer(unpack, source, limit))


if __name__ == "__main__":
    _main(*sys.argv[1:])
