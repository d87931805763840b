"""The audit hook, which stops a change to a user's file that no substitute made harmless.

Python cannot remove such a hook. It lets everything pass that is not a guarded user's call.
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

from rlzoo.errors import shorten
from rlzoo.guard import shadows
from rlzoo.guard.callers import imported_files, is_users, module_of, stack
from rlzoo.guard.reports import stop
from rlzoo.guard.substitutes import WRITING, caller_now, protected, shown, starts_program


def audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS:
        _EVENTS[event](*args)


def _changes(*paths: object) -> None:
    innermost = next(map(module_of, stack()), "")
    for given in paths:
        if innermost == "importlib._bootstrap_external":
            _caches_bytecode(str(given))
        elif found := protected(given):
            stop(found[0], f"change {shown(found[1])}")


def _caches_bytecode(path: str) -> None:
    ours = any(module_of(frame).startswith("rlzoo.") for frame in stack())
    if ours and "__pycache__" in path and is_users(path):
        # Python imports all the same.
        raise PermissionError(path)


def _opens(path: object, mode: object, flags: int) -> None:
    if flags & WRITING and not isinstance(path, int) and not os.path.isdir(str(path)):  # noqa: PTH112
        _changes(path)


def _connects(database: object) -> None:
    name, _, query = str(database).removeprefix("file:").partition("?")
    if name not in ("", ":memory:") and "mode=ro" not in query and "mode=memory" not in query:
        _changes(name)


def _makes_temporary(path: str) -> None:
    made, folder = shadows.as_path(path), Path(tempfile.gettempdir()).resolve()
    if made and made.parent in (folder, Path("/dev/shm")) and caller_now():
        shadows.temporary.add(made)


def _executes(code: object) -> None:
    if isinstance(code, CodeType) and is_users(file := code.co_filename):
        inside = (module_of(frame) for frame in stack())
        if file not in imported_files and any(name.startswith(_IMPORTERS) for name in inside):
            imported_files.add(file)


def _starts(program: object) -> None:
    starts_program(f"the program {shorten(os.fsdecode(program), 60)}")  # type: ignore[arg-type]


_IMPORTERS = ("rlzoo.custom.", "rlzoo.envs.")
_ON_ONE_PATH = (
    *("remove", "rmdir", "mkdir", "truncate", "chmod", "chown", "chflags", "utime"),
    *("setxattr", "removexattr"),
)
_EVENTS: dict[str, Callable[..., None]] = {
    "open": _opens,
    **{f"os.{name}": lambda path, *_: _changes(path) for name in _ON_ONE_PATH},
    **{f"os.{name}": lambda src, dst, *_: _changes(src, dst) for name in ("rename", "link")},
    "os.symlink": lambda src, dst, *_: _changes(dst),
    "_winapi.CopyFile2": lambda src, dst, *_: _changes(dst),
    "sqlite3.connect": _connects,
    "tempfile.mkstemp": _makes_temporary,
    "tempfile.mkdtemp": _makes_temporary,
    "subprocess.Popen": lambda program, args, *_: _starts(program or args),
    "os.spawn": lambda mode, program, *_: _starts(program),
    **{
        f"os.{name}": lambda program, *_: _starts(program)
        for name in ("system", "exec", "posix_spawn", "startfile")
    },
    **{f"os.{name}": lambda: starts_program("a process") for name in ("fork", "forkpty")},
    "exec": _executes,
}
