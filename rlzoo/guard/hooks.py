"""Putting the guard in place: the substitutes, and an audit hook for whatever passes them by.

Both stay for the life of the process, since a user's threads and finalizers outlive any call.
"""

import functools
import importlib
import inspect
import os
import pkgutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

from rlzoo.errors import shorten
from rlzoo.guard import shadows
from rlzoo.guard.callers import imported_files, is_users, module_of, stack
from rlzoo.guard.reports import is_off, stop
from rlzoo.guard.substitutes import (
    SUBSTITUTES,
    WRITING,
    Function,
    caller_now,
    protected,
    shown,
    starts_program,
)

_waiting = dict(SUBSTITUTES)


def install() -> None:
    """Guard from here on. Call it again after an import, which may have brought a new writer."""
    if is_off():
        return
    _add_audit_hook()
    for target in list(_waiting):
        module, _, path = target.partition(":")
        *parents, name = path.split(".")
        holder = functools.reduce(
            lambda x, n: getattr(x, n, None), parents, sys.modules.get(module)
        )
        if (
            holder is not None
            and hasattr(holder, name)
            and (substitute := _waiting.pop(target, None))
        ):
            real = getattr(holder, name)
            is_method = bool(parents) or inspect.isfunction(real)
            made = _function(real, substitute) if is_method else _Builtin(real, substitute, target)
            setattr(holder, name, made)


@functools.cache
def _add_audit_hook() -> None:
    # It tries each folder by writing a file.
    tempfile.gettempdir()
    # A module that Python imports in the usual way may take its `save_file` at once.
    for module in ("safetensors.torch", "safetensors.numpy"):
        importlib.import_module(module)
    sys.addaudithook(_audit)


def _function(real: Function, substitute: Function) -> Function:
    @functools.wraps(real)
    def guarded(*args: Any, **named: Any) -> Any:
        return substitute(real, *args, **named)

    return guarded


class _Builtin:
    """It equals the built-in that it stands for, pickles, and never becomes a bound method."""

    def __init__(self, real: Function, substitute: Function, target: str) -> None:
        functools.update_wrapper(self, real)
        self._real, self._substitute, self._target = real, substitute, target

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return self._substitute(self._real, *args, **named)

    def __eq__(self, other: object) -> bool:
        return self._real is getattr(other, "_real", other)

    def __hash__(self) -> int:
        return hash(self._real)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._target,)


def _audit(event: str, args: tuple[Any, ...]) -> None:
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
