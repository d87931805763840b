"""Objects in place of what a script could not import, or need not import yet.

They live only in the namespaces of the user's own files, never in `sys.modules`.
"""

import operator
import re
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from itertools import takewhile
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from rlzoo.errors import MissingError, UserCodeError

#: While a `def` or a `class` statement runs, the notes of its script. Decorators, defaults and
#: annotations may then use what is absent, and what they make of it is absent in turn.
defining: ContextVar[list[str] | None] = ContextVar("defining", default=None)

# Decorators that register, check types or speed up, and leave the results as they are.
_TRANSPARENT = re.compile(
    r"register\w*|typechecked|jaxtyped|beartype|overrides?|n?jit|profile|deprecated|\w+API"
)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (bool, int, float, str, len, iter, format)},
    **{
        n: getattr(operator, f"__{n}__") for n in (*_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{n: getattr(operator, n) for n in ("call", "index", "neg", "getitem", "setitem", "contains")},
    **{f"r{n}": lambda a, b, n=n: getattr(operator, f"__{n}__")(b, a) for n in _ARITHMETIC},
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "subclasscheck": lambda kind, other: issubclass(other, kind),
    "enter": lambda value: value.__enter__(),
    "exit": lambda value, *error: value.__exit__(*error),
    "fspath": lambda value: value.__fspath__(),
}
# What `typing` and `dataclasses` ask of an annotation.
_IN_DEFINITIONS = ("call", "getitem", "or", "ror")


class AbsentError(MissingError, UserCodeError):
    """Code used a package, or a value of its script, that is not there."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason or message


class Absent:
    """Its attributes are absent too. Any use of it as a value is an error that says why."""

    def __init__(self, name: str, reason: str) -> None:
        vars(self).update(_name=name, _reason=reason)

    def __getattribute__(self, name: str) -> Any:
        if name == "__init__":
            return absent(f"{self._name}.{name}", self._reason)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "__version__":
            raise AttributeError(name)
        return absent(f"{self._name}.{name}", self._reason)

    def __repr__(self) -> str:
        return f"<absent {self._name}>"

    def __hash__(self) -> int:
        return id(self)

    def __deepcopy__(self, memo: object) -> "Absent":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return absent, (self._name, self._reason)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        # Behind a real module it overrides nothing, so what it would add fails aloud when used.
        notes = defining.get()
        earlier = takewhile(lambda base: base is not self, bases)
        if notes is None or not any(
            isinstance(b, type) and issubclass(b, nn.Module) for b in earlier
        ):
            self._refuse()
        notes.append(f"The base class {self._name} is absent, and taken to add no layer.")
        return ()

    def _operate(self, operation: str, *arguments: Any, **named: Any) -> Any:
        notes = defining.get()
        if notes is not None and operation in ("eq", "ne"):
            return (self is arguments[0]) == (operation == "eq")
        if notes is None or operation not in _IN_DEFINITIONS:
            self._refuse()
        decorates = operation == "call" and arguments and hasattr(arguments[0], "__qualname__")
        if decorates and _TRANSPARENT.fullmatch(self._name.rpartition(".")[2]):
            notes.append(f"The decorator {self._name} is absent, and taken to change nothing.")
            return arguments[0]
        return self

    def _refuse(self) -> NoReturn:
        frame = next(f for f in reversed(traceback.extract_stack()) if f.filename != __file__)
        raise AbsentError(
            f"{frame.filename}, line {frame.lineno} needs {self._name}, but {self._reason}"
            f"\n    {frame.line}",
            self._reason,
        )


def absent(name: str, reason: str) -> Absent:
    # torch reports a wrong argument by the name of its type, so that name has to explain.
    return type(f"{name} ({reason})", (Absent,), {})(name, reason)  # type: ignore[no-any-return]


def reason_for(value: Absent) -> str:
    return str(value._reason)


class Deferred:
    """A slow import, which happens if it is ever used."""

    def __init__(self, load: Callable[[], Any]) -> None:
        vars(self)["_load"] = cache(load)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._load(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._load(), name, value)

    def __hash__(self) -> int:
        return id(self)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[Any, ...]:
        base = self._load()
        return base.__mro_entries__((base,)) if isinstance(base, Absent) else (base,)

    def _operate(self, operation: str, *arguments: Any, **named: Any) -> Any:
        return _OPERATIONS[operation](self._load(), *arguments, **named)


def _method(operation: str) -> Callable[..., Any]:
    return lambda self, /, *arguments, **named: self._operate(operation, *arguments, **named)


for _operation in _OPERATIONS:
    setattr(Absent, f"__{_operation}__", _method(_operation))
    setattr(Deferred, f"__{_operation}__", _method(_operation))


class AsGym(ModuleType):
    """A module of Gymnasium under Gym's name. What Gymnasium dropped is absent."""

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__.replace("gymnasium", "gym", 1))
        self.__wrapped__ = module

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and not hasattr(self.__wrapped__, name):
            reason = "the package gym is not installed, and Gymnasium has no such name."
            return absent(f"{self.__name__}.{name}", reason)
        found = getattr(self.__wrapped__, name)
        ours = isinstance(found, ModuleType) and found.__name__.startswith("gymnasium")
        return AsGym(found) if ours else found
