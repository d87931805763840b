"""What each top-level statement of a script reads, writes and calls, from its source alone."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
BLOCKS = (ast.If, ast.With, ast.Try)
LOOPS = (ast.For, ast.While)
_SCOPES = (*FUNCTIONS, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPED = (*_SCOPES, *_COMPREHENSIONS, ast.ClassDef)
CONTAINER_METHODS = {name for kind in (dict, list, set) for name in dir(kind) if name[0] != "_"}
CONTAINER_METHODS |= {"add_argument", "set_defaults"}
_ONLY_READING = ("print", "pprint", "len", "info", "debug", "warning", "warn")


@dataclass
class Effects:
    """Names are the module's own; `calls` are dotted, as they are written."""

    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    #: Objects that get an item or an attribute.
    changes: set[str] = field(default_factory=set)
    #: Objects in a call whose result is dropped, which is therefore made for its effect.
    touches: set[str] = field(default_factory=set)
    calls: set[str] = field(default_factory=set)
    #: Names that are declared `global`.
    shared: set[str] = field(default_factory=set)

    def add(self, other: "Effects", local: Iterable[str] = ()) -> None:
        for part in ("reads", "binds", "changes", "touches", "shared"):
            getattr(self, part).update(getattr(other, part).difference(local))
        self.calls |= other.calls


def effects(node: ast.AST, *, when_called: bool = False) -> Effects:
    """Of running `node`. Functions in it add only their reads, unless `when_called`."""
    found = Effects()
    pending = [node]
    while pending:
        part = pending.pop()
        _note(part, found, when_called)
        if isinstance(part, _SCOPED):
            _note_scope(part, found, when_called)
        elif not isinstance(part, ast.Name):
            pending += ast.iter_child_nodes(part)
    return found


def _note(node: ast.AST, found: Effects, when_called: bool) -> None:
    match node:
        case ast.Name(id=name):
            (found.reads if isinstance(node.ctx, ast.Load) else found.binds).add(name)
        case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
            found.changes.add(root(node))
        case ast.AugAssign(target=target):
            found.reads.add(root(target))
        case ast.Call(func=function):
            found.calls.add(dotted(function))
        case ast.Expr(value=ast.Call() as call) if last(dotted(call.func)) not in _ONLY_READING:
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            found.touches |= {root(x) for x in (call.func, *([] if when_called else given))}
            if isinstance(call.func, ast.Attribute) and call.func.attr in CONTAINER_METHODS:
                found.changes.add(root(call.func))
        case ast.alias(name=name, asname=other):
            found.binds.add(other or name.partition(".")[0])
        case ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
            found.binds.add(name)
        case ast.Global(names=names):
            found.shared.update(names)


def _note_scope(node: ast.AST, found: Effects, when_called: bool) -> None:
    if isinstance(node, DEFINITIONS):
        found.binds.add(node.name)
        found.calls |= {dotted(decorator) for decorator in node.decorator_list}
    inner = Effects()
    for child in ast.iter_child_nodes(node):
        inner.add(effects(child, when_called=when_called))
    if isinstance(node, _SCOPES):
        local = inner.binds - inner.shared
        found.add(inner if when_called else Effects(inner.reads), local)
        # A default is evaluated outside, as in `def f(width=width)`.
        for default in filter(None, [*node.args.defaults, *node.args.kw_defaults]):
            found.reads |= effects(default).reads
    elif isinstance(node, ast.ClassDef):
        # Methods do not see the class's names, so nothing that is read counts as local.
        inner.binds = set()
        found.add(inner)
    else:
        found.add(inner, inner.binds)


def dotted(node: ast.AST) -> str:
    """`a.b.c` for `a.b(1)[2].c`."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=value, attr=name):
            return f"{dotted(value)}.{name}"
        case ast.Call(func=value) | ast.Subscript(value=value):
            return dotted(value)
    return ""


def root(node: ast.AST) -> str:
    return dotted(node).partition(".")[0]


def last(name: str) -> str:
    return name.rpartition(".")[2]


def bodies(block: ast.stmt) -> list[list[ast.stmt]]:
    """The lists of statements in an `if`, a `with` or a `try`."""
    own = [getattr(block, name, []) for name in ("body", "orelse", "finalbody")]
    return [*own, *(handler.body for handler in getattr(block, "handlers", ()))]


def flat(body: list[ast.stmt], around: Effects) -> Iterator[tuple[ast.stmt, Effects]]:
    """Each statement that is no block, with its effects and those of the blocks' headers."""
    for statement in body:
        found = Effects()
        found.add(around)
        if isinstance(statement, BLOCKS):
            tests = [statement.test] if isinstance(statement, ast.If) else []
            for header in (*tests, *getattr(statement, "items", ())):
                own = effects(header)
                found.add(Effects(own.reads, own.binds))
            for inner in bodies(statement):
                yield from flat(inner, found)
        else:
            found.add(effects(statement))
            yield statement, found


def is_main_guard(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If):
        return False
    test = statement.test
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        test = test.values[0]
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")
