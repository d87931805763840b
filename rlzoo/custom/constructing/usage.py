"""How a user's constructor, and the code that it calls, uses each value that it is given."""

import ast
import inspect
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from rlzoo.blame import is_installed
from rlzoo.catalog.notebooks import code_in
from rlzoo.custom.importing.statements import dotted, effects, last
from rlzoo.vocabulary import UPDATING, meaning, says

_TRAINING = UPDATING | meaning("training learning loss losses optimizer optimiser restore decay")
# What being passed to a library's function shows of a value.
_KIND_BY_CALLEE = {
    "sequence": "len|prod|product|tuple|list|reduce|Size",
    "linear": "Linear|LSTM|GRU|LSTMCell|GRUCell|Embedding",
    "conv": r"Conv\dd",
    "number": "range|int|float",
    "whole": "vars|dict|asdict",
}


@dataclass
class Usage:
    """`kinds` are those of `_KIND_BY_CALLEE`, and "called", "keyed" and "acting"."""

    kinds: set[str] = field(default_factory=set)
    #: Its attributes and its items under a literal key.
    parts: dict[str, "Usage"] = field(default_factory=dict)
    #: Whether it is read with no default, by code that builds or acts.
    required: bool = False
    assigned: bool = False
    #: The names of the functions that read it.
    readers: set[str] = field(default_factory=set)

    def part(self, name: str) -> "Usage":
        return self.parts.setdefault(name, Usage())


def usage_of(factory: Any, name: str) -> Usage:
    """How the factory uses its parameter `name`. "self" stands for the object's own attributes."""
    tracer, usage = _Tracer(), Usage()
    for function in _methods(factory) if name == "self" else [_constructor(factory)]:
        tracer.follow(function, factory, name, usage)
    return usage


def usage_of_global(definitions: Iterable[Any], name: str) -> Usage:
    """How these functions and classes use a variable of the script."""
    tracer, usage = _Tracer(), Usage()
    for owner in definitions:
        for function in _methods(owner) if inspect.isclass(owner) else [owner]:
            if (node := _source_of(function)) and name in effects(node).reads:
                tracer.follow(function, owner, name, usage)
    return usage


def parameters_of(factory: Any) -> dict[str, inspect.Parameter]:
    """The factory's parameters, and its base class's if it hands on `*args` and `**kwargs`."""
    try:
        if inspect.isclass(factory) and (constructor := _constructor(factory)):
            return dict(list(inspect.signature(constructor).parameters.items())[1:])
        return dict(inspect.signature(factory).parameters)
    except ValueError:
        return dict(inspect.signature(lambda *spaces, **options: None).parameters)


def _constructor(factory: Any) -> Any:
    if not inspect.isclass(factory):
        return factory
    own = [method for method in _methods(factory) if method.__name__ == "__init__"]
    if not own or own[0] is not inspect.unwrap(factory.__init__):
        return None
    codes = ((method, method.__code__) for method in own)
    named = (
        m for m, code in codes if code.co_argcount > 1 or not code.co_flags & inspect.CO_VARARGS
    )
    return next(named, own[0])


def _methods(kind: type) -> list[FunctionType]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    plain = (member.fget if isinstance(member, property) else member for member in members)
    unwrapped = (inspect.unwrap(member) for member in plain if isinstance(member, FunctionType))
    return [method for method in unwrapped if _source_of(method)]


@lru_cache(1024)
def _source(function: FunctionType) -> ast.FunctionDef | None:
    code = function.__code__
    if is_installed(Path(code.co_filename)):
        return None
    for node in _functions(syntax_of(code.co_filename)):
        if (
            min([node.lineno, *(part.lineno for part in node.decorator_list)])
            == code.co_firstlineno
        ):
            return node
    return None


def _source_of(function: Any) -> ast.FunctionDef | None:
    plain = inspect.unwrap(function) if type(function) is FunctionType else None
    return _source(plain) if type(plain) is FunctionType else None


@lru_cache(1024)
def _parents(function: ast.AST) -> dict[ast.AST, ast.AST]:
    return {child: part for part in ast.walk(function) for child in ast.iter_child_nodes(part)}


def syntax_of(file: str) -> ast.Module:
    """Parse a file. The result is empty if it cannot be read."""
    with suppress(OSError, SyntaxError, ValueError):
        return _parsed(code_in(Path(file)))
    return _parsed(b"")


@lru_cache(32)
def _parsed(source: bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


@lru_cache(32)
def _functions(tree: ast.Module) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


class _Tracer:
    def __init__(self) -> None:
        self.seen: set[tuple[Any, str]] = set()

    def follow(self, function: Any, owner: Any, name: str, usage: Usage) -> None:
        """Add the uses of the expression `name`, such as `args` or `self.args`, in a function."""
        node = _source_of(function)
        if node is None or (function, name) in self.seen:
            return
        self.seen.add((function, name))
        parents = _parents(node)
        for use in parents:
            is_read = isinstance(use, ast.Name | ast.Attribute) and isinstance(use.ctx, ast.Load)
            if is_read and dotted(use) == name and ast.unparse(use) == name:
                self._classify(use, parents, function, owner, usage)

    def _classify(
        self, use: ast.AST, parents: dict[ast.AST, ast.AST], function: Any, owner: Any, usage: Usage
    ) -> None:
        usage.readers.add(function.__name__)
        if not says(function.__name__, _TRAINING):
            usage.required = True
        if function.__name__ == "forward":
            usage.kinds.add("acting")
        parent = parents[use]
        call = parents[parent] if isinstance(parent, ast.keyword) else parent
        match parent:
            case ast.Attribute(attr=key) | ast.Subscript(slice=ast.Constant(value=str(key))):
                outer = parents[parent]
                if isinstance(parent, ast.Subscript):
                    usage.kinds.add("keyed")
                if not isinstance(parent.ctx, ast.Load):
                    usage.part(key).assigned = True
                elif key in ("__dict__", "items", "copy"):
                    usage.kinds.add("whole")
                elif key in ("get", "pop") and isinstance(outer, ast.Call) and outer.args:
                    usage.part(str(getattr(outer.args[0], "value", "")))
                else:
                    self._classify(parent, parents, function, owner, usage.part(key))
            case ast.Subscript(value=value) | ast.For(iter=value) | ast.Starred(value=value):
                usage.kinds.add("sequence" if value is use else "number")
            case ast.Assign(targets=[ast.Tuple()]):
                usage.kinds.add("sequence")
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                alias = ast.unparse(target)
                shared = alias.startswith("self.") and inspect.isclass(owner)
                for method in _methods(owner) if shared else [function]:
                    self.follow(method, owner, alias, usage)
            case ast.Tuple(elts=values) if isinstance(both := parents[parent], ast.Assign):
                for name, value in zip(getattr(both.targets[0], "elts", ()), values, strict=False):
                    if value is use and inspect.isclass(owner):
                        usage.readers |= _readers_of(owner, ast.unparse(name))
            case ast.BinOp():
                usage.kinds.add("number")
            case ast.List() | ast.Tuple() if isinstance(parents[parent], ast.BinOp | ast.Call):
                usage.kinds.add("number")
            case ast.keyword(arg=None):
                usage.kinds.add("whole")
            case ast.Call(func=callee) if callee is use:
                usage.kinds.add("called")
            case _ if isinstance(call, ast.Call):
                self._passed(use, call, function, owner, usage)

    def _passed(
        self, use: ast.AST, call: ast.Call, function: Any, owner: Any, usage: Usage
    ) -> None:
        name = last(dotted(call.func))
        if name in ("getattr", "hasattr") and len(call.args) > 1 and call.args[0] is use:
            usage.part(str(getattr(call.args[1], "value", "")))
        usage.kinds |= {
            kind for kind, known in _KIND_BY_CALLEE.items() if re.fullmatch(known, name)
        }
        for callee, kind, skipped in _callees(call, function, owner):
            if node := _source_of(callee):
                names = [argument.arg for argument in node.args.args][skipped:]
                pairs = [
                    *zip(names, call.args, strict=False),
                    *((k.arg, k.value) for k in call.keywords),
                ]
                for parameter, value in pairs:
                    if value is use and parameter:
                        self.follow(callee, kind, parameter, usage)


def _readers_of(kind: type, attribute: str) -> set[str]:
    """The names of the methods that mention this attribute, such as `self.tau`."""
    sources = filter(None, map(_source_of, _methods(kind)))
    return {node.name for node in sources if attribute in map(dotted, ast.walk(node))}


def _callees(call: ast.Call, function: Any, owner: Any) -> Iterator[tuple[Any, Any, int]]:
    """The user's function behind a call, its class, and how many parameters Python fills in."""
    first, *rest = dotted(call.func).split(".")
    if first in ("self", "super") and inspect.isclass(owner) and len(rest) == 1:
        named = [method for method in _methods(owner) if method.__name__ == rest[0]]
        later = named[named.index(function) + 1 :] if function in named else named
        yield from ((method, owner, 1) for method in later[:1])
        return
    found = inspect.unwrap(function).__globals__.get(first)
    for name in rest:
        found = vars(found).get(name) if issubclass(type(found), ModuleType | type) else None
    if issubclass(type(found), type):
        yield _constructor(found), found, 1
    elif type(found) is FunctionType:
        yield found, owner, 0
