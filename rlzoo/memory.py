"""How much memory there is, and the error when a job needs more."""

from contextlib import suppress
from pathlib import Path

import psutil

from rlzoo.errors import TooLargeError
from rlzoo.text import size_text

MAKE_IT_SMALLER = "Make it or its spaces smaller. `rlzoo inspect` works at any size."
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available() -> int:
    """Bytes that this process can still allocate, under address-space and container caps too."""
    room = [psutil.virtual_memory().available]
    process = psutil.Process()
    used = process.memory_info()
    if hasattr(psutil, "RLIMIT_AS"):
        cap, _ = process.rlimit(psutil.RLIMIT_AS)
        if cap != psutil.RLIM_INFINITY:
            room.append(cap - used.vms)
    for name in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            room.append(int(Path(name).read_text()) - used.rss)
    return max(int(min(room)), 0)


def require(needed: int, what: str, way_out: str, room: int | None = None) -> None:
    """Raise if `needed` bytes do not fit in `room`, which is the free RAM unless given."""
    room = available() if room is None else room
    if needed > room:
        raise TooLargeError(
            f"{what} needs about {size_text(needed)} of memory, and {size_text(room)} is "
            f"available.\n{way_out}"
        )
