"""Whose code is behind a call, read from the stack.

The stack is read only when a file is about to change, so a step of a network pays nothing, and a
new place that calls a user's code is covered without knowing it.
"""

import inspect
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import FrameType
from weakref import WeakKeyDictionary

from rlzoo.blame import is_installed

#: How the names of the modules start that rlzoo makes of a user's files.
PRIVATE = "_rlzoo_"
# Whatever these call is the user's network, even if it comes from an installed package.
_CALL_NETWORKS = "rlzoo.custom."
# These call installed environments too, which may need to start their simulators.
_CALL_ENVIRONMENTS = tuple(f"rlzoo.envs.{name}" for name in ("making", "adapters", "wrappers"))
# They start compilers, or programs that only describe the machine.
_TOOLS = (
    *("torch._inductor", "torch._dynamo", "torch.utils.cpp_extension", "triton", "numba"),
    *("rlzoo.runtime.c", "platform", "uuid", "ctypes.util", "matplotlib.font_manager"),
)
_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
    if hasattr(signal, name)
]

#: The user's files that ran because rlzoo imported them.
imported_files: set[str] = set()
#: The threads that the user's code started, each with the line that did.
threads: "WeakKeyDictionary[threading.Thread, Caller]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Caller:
    """A line of a user's code that is running on rlzoo's behalf."""

    file: str
    #: As a message names it.
    place: str
    #: The modules that are running inside that line, the innermost first.
    modules: tuple[str, ...] = ()
    #: Whether one of them is an installed package's.
    in_library: bool = False
    #: Whether an installed package is being imported.
    importing: bool = False

    @property
    def in_tool(self) -> bool:
        names = (f"{module}." for module in self.modules)
        return any(name.startswith(f"{tool}.") for name in names for tool in _TOOLS)


def guarded_caller() -> Caller | None:
    """The user's line behind this call. None for rlzoo's own work, and for a Python caller's."""
    inner: list[FrameType] = []
    own: list[FrameType] = []
    imported = called_out = False
    of_library = None
    for frame in stack():
        module, file = module_of(frame), frame.f_code.co_filename
        if module.startswith("rlzoo."):
            calls_networks = module.startswith(_CALL_NETWORKS)
            if imported or (own and (calls_networks or module in _CALL_ENVIRONMENTS)):
                return _caller(inner, own)
            # A line of the user's may still follow, as behind an import that waited.
            if calls_networks and called_out and not of_library:
                of_library = _caller(inner, own)
        elif not imported and _interrupts(frame):
            return of_library
        elif is_users(file):
            own.append(frame)
            imported = imported or file in imported_files
        called_out = not module.startswith("rlzoo.")
        if not own:
            inner.append(frame)
    if of_library:
        return of_library
    if starter := threads.get(threading.current_thread()):
        found = _caller(inner, own)
        return found if own else replace(found, file=starter.file, place=starter.place)
    # With nothing below it, a script's function is running at exit, or in a bare thread.
    at_bottom = own and own[-1].f_back is None and module_of(own[-1]).startswith(PRIVATE)
    return _caller(inner, own) if at_bottom else None


def stack() -> Iterator[FrameType]:
    """The frames of this thread from the innermost, without the guard's own."""
    frame = inspect.currentframe()
    while frame is not None:
        if not module_of(frame).startswith("rlzoo.guard."):
            yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@cache
def is_users(file: str) -> bool:
    return not file.startswith("<") and not is_installed(Path(file))


def _interrupts(frame: FrameType) -> bool:
    """Whether this is the Python caller's own program, which happens to run above rlzoo's frames.

    Its finalizers, log handlers and signal handlers do, and what they save must not be lost.
    """
    code, module = frame.f_code, module_of(frame)
    if module.startswith(PRIVATE):
        return False
    if code.co_name == "__del__" or (module, code.co_name) == ("weakref", "__call__"):
        return True
    if (module, code.co_name) == ("logging", "callHandlers"):
        return True
    if not is_users(code.co_filename):
        return False
    handlers = map(signal.getsignal, _SIGNALS)
    return any(getattr(handler, "__code__", None) is code for handler in handlers)


def _caller(inner: list[FrameType], own: list[FrameType]) -> Caller:
    installed = [frame for frame in inner if _is_librarys(frame)]
    # A network from an installed package has no frame of the user's own.
    frames = own or installed[-1:] or inner[-1:]
    place = _place(frames[0]) if frames else "your code"
    if len(own) > 1 and _place(own[-1]) != place:
        place += f" (reached from {_place(own[-1])})"
    return Caller(
        frames[0].f_code.co_filename if frames else "",
        place,
        tuple(map(module_of, inner)),
        in_library=bool(installed),
        importing=any(frame.f_code.co_name == "<module>" for frame in installed),
    )


def _is_librarys(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return "site-packages" in file or "dist-packages" in file


def _place(frame: FrameType) -> str:
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
