"""One of a user's files, as the top-level statements that can be run or left out one by one."""

import __future__

import ast
import copy
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from rlzoo.catalog.notebooks import code_in
from rlzoo.custom.importing.actions import CodeActions, actions
from rlzoo.custom.importing.statements import (
    BLOCKS,
    DEFINITIONS,
    FUNCTIONS,
    IMPORTS,
    Effects,
    dotted,
    effects,
    first,
    is_main_guard,
)

_PLAIN = (ast.Assign, ast.AnnAssign, ast.Expr, ast.Pass)
_IDLE = re.compile(
    "dataclass|field|property|setter|staticmethod|classmethod|abstractmethod|no_grad|inference_mode"
    "|namedtuple|TypeVar|getLogger|device|is_available|int|float|tuple|dict"
)
_PARSING = re.compile(r".*\.parse_(known_|intermixed_)?args")


@dataclass(eq=False)
class Unit:
    """A top-level statement, also one inside an `if`, a `with` or a `try`; or such a header."""

    source: "SourceFile"
    statement: ast.stmt
    #: Its place in the order of the file.
    index: int
    #: The headers of the blocks around it.
    around: tuple["Unit", ...]
    #: Whether it stands under the main guard.
    in_main: bool
    #: In an `except` or an `else`, the statements that were tried.
    tried: tuple["Unit", ...] = ()

    @cached_property
    def code(self) -> ast.AST:
        """Of a block, only the header."""
        match self.statement:
            case ast.If(test=test):
                return test
            case ast.With(items=items):
                return ast.With(items, [])
            case ast.Try(handlers=handlers):
                return ast.Tuple([handler.type for handler in handlers if handler.type], ast.Load())
        return self.statement

    @cached_property
    def effects(self) -> Effects:
        found = effects(self.code)
        # `with open(...) as f` has its own f, whatever other blocks have bound to that name.
        headers = {name for header in self.around for name in header.effects.binds}
        found.now = {path for path in found.now if first(path) not in headers}
        return found

    @property
    def actions(self) -> CodeActions:
        return actions(self.code)

    @cached_property
    def is_idle(self) -> bool:
        """Whether it only defines things: running it changes nothing else, and takes no time."""
        own, statement = self.actions, self.statement
        if not isinstance(statement, (*DEFINITIONS, *IMPORTS, *BLOCKS, *_PLAIN)):
            return False
        return not (own.loops or own.assigns) and all(_IDLE.fullmatch(c.name) for c in own.calls)

    @property
    def lines(self) -> str:
        start, end = self.statement.lineno, self.statement.end_lineno
        return (
            str(start) if start == end or isinstance(self.statement, BLOCKS) else f"{start}-{end}"
        )


@dataclass(frozen=True)
class Import:
    #: The module that has to be imported.
    module: str
    level: int
    #: The way to the value that is bound, from the top of `module`.
    path: str


@dataclass(eq=False)
class SourceFile:
    path: Path
    text: bytes
    body: list[ast.stmt] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)
    #: By the name that they bind, also inside functions. `*` has those that bind all.
    imports: dict[str, list[Import]] = field(default_factory=dict)
    #: The lines of the imports whose failure the script handles itself.
    guarded: set[int] = field(default_factory=set)
    flags: int = 0
    seeds: bool = False
    #: Whether `body` differs from what Python would run.
    rewritten: bool = False

    @cached_property
    def binders(self) -> dict[str, list[Unit]]:
        found: dict[str, list[Unit]] = {}
        for unit in self.units:
            for name in unit.effects.binds:
                found.setdefault(name, []).append(unit)
        return found

    @cached_property
    def views(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for unit in self.units:
            for name in unit.actions.views.keys() - unit.actions.local:
                found.setdefault(name, set()).update(unit.actions.views[name])
        return found

    def definitions(self, name: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]:
        statements = (unit.statement for unit in self.binders.get(name, ()))
        return [statement for statement in statements if isinstance(statement, DEFINITIONS)]


def read_source(path: Path) -> SourceFile:
    return _parsed(path, code_in(path))


@lru_cache(512)
def _parsed(path: Path, text: bytes) -> SourceFile:
    source, tree = SourceFile(path, text), ast.parse(text, path)
    source.flags = compile(tree, path, "exec", dont_inherit=True).co_flags
    source.flags &= __future__.annotations.compiler_flag
    for node in list(ast.walk(tree)):
        _read_node(node, source)
    source.body = tree.body
    _add_units(source, tree.body, (), in_main=False)
    return source


def _read_node(node: ast.AST, source: SourceFile) -> None:
    match node:
        case ast.Import(names=names):
            for alias in names:
                bound = Import(alias.name, 0, alias.name if alias.asname else first(alias.name))
                source.imports.setdefault(alias.asname or first(alias.name), []).append(bound)
        case ast.ImportFrom(module=module, names=names, level=level):
            for alias in names:
                path = f"{module or ''}.{alias.name}".strip(".*")
                bound = Import(path, level, path)
                source.imports.setdefault(alias.asname or alias.name, []).append(bound)
        case ast.Try(body=body) | ast.With(body=body):
            inside = (part for statement in body for part in ast.walk(statement))
            source.guarded |= {part.lineno for part in inside if isinstance(part, IMPORTS)}
        case ast.ClassDef(body=body):
            # It would run on each trial copy, and at exit.
            kept = [s for s in body if not (isinstance(s, FUNCTIONS) and s.name == "__del__")]
            source.rewritten |= len(kept) < len(body)
            node.body = kept or [ast.copy_location(ast.Pass(), node)]
        case ast.Call(func=function):
            source.seeds |= "seed" in dotted(function).lower()
            if _PARSING.fullmatch(dotted(function)):
                # `parser.parse_args()` becomes `__parse_defaults__(parser.parse_args)`.
                node.args.insert(0, function)
                node.func = ast.copy_location(ast.Name("__parse_defaults__", ast.Load()), node)
                source.rewritten = True


def _add_units(
    source: SourceFile,
    body: list[ast.stmt],
    around: tuple[Unit, ...],
    in_main: bool,
    tried: tuple[Unit, ...] = (),
) -> None:
    for statement in body:
        unit = Unit(source, statement, len(source.units), around, in_main, tried)
        source.units.append(unit)
        if not isinstance(statement, BLOCKS):
            continue
        inside = (*around, unit)
        _add_units(source, statement.body, inside, in_main or is_main_guard(statement), tried)
        own = source.units[unit.index + 1 :] if isinstance(statement, ast.Try) else []
        for other in _other_bodies(statement):
            _add_units(source, other, inside, in_main, (*tried, *own))


def _other_bodies(block: ast.stmt) -> Iterator[list[ast.stmt]]:
    yield from (handler.body for handler in getattr(block, "handlers", ()))
    yield from (getattr(block, name, []) for name in ("orelse", "finalbody"))


def only(kept: Collection[ast.stmt], statement: ast.stmt) -> ast.stmt:
    """A copy of a block with only the statements in `kept`. Any other statement is as it was."""
    if not isinstance(statement, (*BLOCKS, ast.ExceptHandler)):
        return statement
    block = copy.copy(statement)
    for name in ("body", "orelse", "finalbody"):
        if body := getattr(block, name, None):
            rest = [only(kept, inner) for inner in body if inner in kept]
            setattr(block, name, rest or [ast.copy_location(ast.Pass(), statement)])
    if isinstance(block, ast.Try):
        block.handlers = [only(kept, handler) for handler in block.handlers]  # type: ignore[arg-type,misc]
    return block
