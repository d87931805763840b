"""Compiled steps in the user's cache folder. One that cannot be read or kept is built anew."""

import hashlib
import json
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from rlzoo.errors import RlzooError
from rlzoo.files import atomic_write, read_bytes, user_path
from rlzoo.version import __version__

_LARGEST = 2**28


@dataclass(frozen=True)
class Built:
    """A library, and what its table of addresses holds: `inputs`, `weights`, then `work`."""

    library: bytes
    inputs: list[str]
    weights: list[str]
    #: The dtype and length of each work array.
    work: dict[str, tuple[str, int]]
    #: The work array that holds each output, and where it starts.
    outputs: dict[str, tuple[str, int]]
    #: Whether anything must be computed again when the weights change.
    derives: bool


def folder() -> Path:
    import platformdirs

    root = os.environ.get("RLZOO_CACHE_DIR") or platformdirs.user_cache_dir("rlzoo", False)
    return user_path(root) / "native"


def key_for(fingerprint: str) -> str:
    """Also of the CPU, since machines may share a home, and of all that writes the C."""
    tools = [
        __version__,
        torch.__version__,
        *map(metadata.version, ("onnxscript", "emx-onnx-cgen")),
    ]
    own = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.*"))]
    system = [platform.system(), platform.machine(), platform.libc_ver(), _cpu()]
    return hashlib.sha256(repr([fingerprint, tools, own, system]).encode()).hexdigest()[:40]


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
