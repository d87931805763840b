"""When the guard is in force.

The audit hook is added when a user's code is first loaded, and stays. The substitutes are in place
only while one of rlzoo's calls runs, so that the process then has its own functions back.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlzoo.guard.audit import audit
from rlzoo.guard.reports import collecting_notes, is_off
from rlzoo.guard.substitutes import SUBSTITUTES, Function


class _Replacement:
    """One attribute of a module or a class, and the substitute that takes its place."""

    def __init__(self, holder: Any, name: str, target: str) -> None:
        self.holder, self.name, self.target = holder, name, target
        self.original: Any = None
        self.guarded: Any = None

    def put_in_place(self) -> None:
        # The process may have set another function since the last call, or removed it.
        if (current := vars(self.holder).get(self.name)) is None:
            self.original = None
            return
        if current is not self.original:
            real, substitute = getattr(self.holder, self.name), SUBSTITUTES[self.target]
            if inspect.isclass(self.holder) or inspect.isfunction(real):
                self.guarded = _function(real, substitute)
            else:
                self.guarded = _Builtin(real, substitute, self.target)
            self.original = current
        setattr(self.holder, self.name, self.guarded)

    def undo(self) -> None:
        if self.original is not None:
            setattr(self.holder, self.name, self.original)


class _Guard:
    """The first block to start puts the substitutes in place, and the last to end removes them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks = 0
        self._replacements: dict[str, _Replacement] = {}

    def __enter__(self) -> None:
        with self._lock:
            self._blocks += 1
            if self._blocks == 1:
                for replacement in self._replacements.values():
                    replacement.put_in_place()

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                for replacement in self._replacements.values():
                    replacement.undo()

    def enable(self) -> None:
        """Call this before a user's code runs, and after its imports, which may bring a writer."""
        if is_off():
            return
        _add_audit_hook()
        with self._lock:
            for target in SUBSTITUTES.keys() - self._replacements.keys():
                module, _, path = target.partition(":")
                owner, _, name = path.rpartition(".")
                holder = sys.modules.get(module)
                holder = getattr(holder, owner, None) if owner else holder
                if name in getattr(holder, "__dict__", ()):
                    self._replacements[target] = _Replacement(holder, name, target)
                    if self._blocks:
                        self._replacements[target].put_in_place()


#: `with guard:` goes around whatever may call a user's code. It is idle until `guard.enable()`.
guard = _Guard()


@contextmanager
def reporting() -> Iterator[list[str]]:
    """Guard the block and collect the notes. If it was stopped, raise, whoever caught that."""
    with guard, collecting_notes() as notes:
        yield notes


@functools.cache
def _add_audit_hook() -> None:
    # It tries each folder by writing a file.
    tempfile.gettempdir()
    # A module that Python imports in the usual way may take its `save_file` at once.
    for module in ("safetensors.torch", "safetensors.numpy"):
        importlib.import_module(module)
    sys.addaudithook(audit)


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
