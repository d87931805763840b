"""Compiled steps in the user's cache folder. One that cannot be read or kept is built anew."""

import functools
import hashlib
import json
import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch

from rlzoo import compiler
from rlzoo.errors import RlzooError
from rlzoo.files import atomic_write, read_bytes, user_path
from rlzoo.runtime.c.toolchain import flags_for_this_cpu
from rlzoo.version import __version__

_LARGEST = 2**28


@dataclass(frozen=True)
class Built:
    """A library and what its table of addresses holds, or why the Step has no C."""

    library: bytes = b""
    #: The number of addresses.
    arrays: int = 0
    weights: Sequence[str] = ()
    outputs: Sequence[str] = ()
    #: The dtype and length of each array of packed weights, and of each thread's work arrays.
    derived: Sequence[tuple[str, int]] = ()
    work: Sequence[tuple[str, int]] = ()
    #: Where each of the Step's checks lies in the float32 work array.
    checks: Mapping[str, int] = field(default_factory=dict)
    failure: str = ""


def folder() -> Path:
    import platformdirs

    root = os.environ.get("RLZOO_CACHE_DIR") or platformdirs.user_cache_dir("rlzoo", False)
    return user_path(root) / "native"


def key_for(fingerprint: str, dtype: str, live: bool) -> str:
    """Also of the CPU, since machines may share a home, and of all that writes the C."""
    system = [platform.system(), platform.machine(), platform.libc_ver(), _cpu()]
    parts = [fingerprint, dtype, live, _tools(), system, flags_for_this_cpu()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


@functools.cache
def _tools() -> list[str]:
    folders = (Path(__file__).parent, Path(compiler.__file__).parent)
    files = sorted(path for folder in folders for path in folder.rglob("*.[hp]*"))
    code = b"".join(path.read_bytes() for path in files if path.suffix in (".h", ".py"))
    versions = [__version__, torch.__version__, metadata.version("onnxscript")]
    return [*versions, hashlib.sha256(code).hexdigest()]


def read(key: str) -> Built | None:
    try:
        seal, _, content = read_bytes(folder() / key, _LARGEST).partition(b"\n")
    except RlzooError:
        return None
    # Loading a damaged library would not fail, but crash.
    if seal != _seal(key, content):
        return None
    fields, _, library = content.partition(b"\n")
    return Built(library, **json.loads(fields))


def write(key: str, built: Built) -> None:
    fields = {name: value for name, value in vars(built).items() if name != "library"}
    content = json.dumps(fields).encode() + b"\n" + built.library
    with suppress(OSError, RlzooError):
        folder().mkdir(0o700, parents=True, exist_ok=True)
        with atomic_write(folder() / key) as scratch:
            scratch.write_bytes(_seal(key, content) + b"\n" + content)


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).hexdigest().encode()


def _cpu() -> list[str]:
    """Its instruction sets or, where those are unknown, the machine's name."""
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return sorted(line.split())
    return [platform.node(), torch.backends.cpu.get_cpu_capability()]
