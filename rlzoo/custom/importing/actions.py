"""What a statement or a function's body calls and assigns to, from its source alone."""

import ast
from dataclasses import dataclass, field
from functools import lru_cache

from rlzoo.custom.importing.statements import (
    ANY_ITEM,
    COMPREHENSIONS,
    FUNCTIONS,
    LOOPS,
    dotted,
    first,
    last,
    step_of,
)

#: The path of all of a module's names.
EVERYTHING = "*"
# Their results hold the very objects that they were given.
_PASSING_ON = {"zip", "enumerate", "reversed", "sorted", "list", "tuple", "iter", "next", "chain"}
_COPYING = {"copy", "deepcopy", "clone", "item", "tolist", "format"}


@dataclass(frozen=True)
class CallExpression:
    function: ast.expr
    #: By position or by keyword.
    arguments: dict[int | str | None, ast.expr]
    #: Whether its result is dropped, so that it is made for its effect.
    dropped: bool
    looped: bool

    @property
    def name(self) -> str:
        return last(dotted(self.function))


@dataclass
class CodeActions:
    calls: list[CallExpression] = field(default_factory=list)
    #: The paths of the items and attributes that it assigns to.
    assigns: set[str] = field(default_factory=set)
    #: For each name that it binds, the paths that may lead to the same object.
    views: dict[str, set[str]] = field(default_factory=dict)
    returns: set[str] = field(default_factory=set)
    #: In a function, its parameters and its own variables.
    local: set[str] = field(default_factory=set)
    #: In a function, the global names that it binds.
    rebinds: set[str] = field(default_factory=set)
    loops: bool = False
    #: Whether it has a loop that only an interrupt would end.
    endless: bool = False


@lru_cache(4096)
def actions(node: ast.AST, *, called: bool = False) -> CodeActions:
    """Of running a statement; with `called`, of calling a function and those defined in it."""
    reader = _Reader(called)
    for part in [node.args, *node.body] if called and isinstance(node, FUNCTIONS) else [node]:
        reader.read(part, looped=False)
    found = reader.found
    found.rebinds = reader.shared & reader.bound
    found.local = reader.bound - reader.shared if called else reader.own_scopes
    return found


def objects(node: ast.AST | None) -> set[str]:
    """The paths of what the value of an expression may be, or may be a part of."""
    match node:
        case ast.Name(id=name):
            return {name}
        case ast.Call(func=ast.Name(id="globals" | "locals" | "vars"), args=[]):
            return {EVERYTHING}
        case ast.Call(func=ast.Name(id="vars"), args=[inner]) | ast.Starred(value=inner):
            return objects(inner)
        case ast.Attribute(value=inner, attr="__dict__") | ast.NamedExpr(value=inner):
            return objects(inner)
        case ast.Call(func=ast.Name(id="getattr"), args=[inner, *_]):
            return _below(objects(inner), ANY_ITEM)
        case ast.Call(func=function) if last(dotted(function)) in _COPYING:
            return set()
        case ast.Call(func=function, args=parts) if last(dotted(function)) in _PASSING_ON:
            return set().union(*map(objects, parts))
        case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.Call(func=inner):
            return _below(objects(inner), step_of(node))
        case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.BoolOp(values=parts):
            return set().union(*map(objects, parts))
        case ast.Dict(values=parts):
            return set().union(*map(objects, parts))
        case ast.IfExp(body=one, orelse=other):
            return objects(one) | objects(other)
    return set()


def _below(paths: set[str], step: str) -> set[str]:
    return {f"{path}.{step}" for path in paths}


def _is_endless(node: ast.AST) -> bool:
    match node:
        case ast.While(test=ast.Constant(value=value)) if value:
            exits = (ast.Break, ast.Return, ast.Raise, ast.Yield)
            return not any(isinstance(part, exits) for part in ast.walk(node))
    return False


class _Reader:
    def __init__(self, called: bool) -> None:
        self.called, self.found = called, CodeActions()
        self.bound: set[str] = set()
        self.shared: set[str] = set()
        #: The variables of comprehensions.
        self.own_scopes: set[str] = set()
        self.loop_variables: set[str] = set()

    def read(self, node: ast.AST, looped: bool, dropped: bool = False) -> None:
        self._note(node, looped, dropped)
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, (*FUNCTIONS, ast.Lambda)) and not self.called:
            parts = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
            parts += getattr(node, "decorator_list", [])
        repeats = isinstance(node, (*LOOPS, *COMPREHENSIONS))
        self.found.loops |= repeats
        self.found.endless |= _is_endless(node)
        passes_on = isinstance(node, (ast.Tuple, ast.IfExp, ast.BoolOp, *COMPREHENSIONS))
        for part in parts:
            self.read(
                part, looped or repeats, isinstance(node, ast.Expr) or (dropped and passes_on)
            )

    def _note(self, node: ast.AST, looped: bool, dropped: bool) -> None:
        found = self.found
        match node:
            case ast.Call():
                given: dict[int | str | None, ast.expr] = dict(enumerate(node.args))
                given.update((keyword.arg, keyword.value) for keyword in node.keywords)
                found.calls.append(CallExpression(node.func, given, dropped, looped))
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self.bound.add(node.name)
                found.calls += [
                    CallExpression(each, {}, True, looped) for each in node.decorator_list
                ]
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                self.bound.add(name)
            case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                found.assigns |= objects(node)
            case ast.AugAssign(target=ast.Name(id=name)) if name in self.loop_variables:
                # As in `for p in net.parameters(): p *= 2`.
                found.assigns.add(f"{name}.{ANY_ITEM}")
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._view(target, objects(value))
            case ast.AnnAssign(target=target) | ast.NamedExpr(target=target):
                self._view(target, objects(node.value))
            case ast.withitem(optional_vars=ast.expr() as target):
                self._view(target, objects(node.context_expr))
            case ast.For(target=target) | ast.comprehension(target=target):
                names = self._view(target, _below(objects(node.iter), ANY_ITEM))
                self.loop_variables |= names
                if isinstance(node, ast.comprehension):
                    self.own_scopes |= names
            case ast.Return(value=value):
                found.returns |= objects(value)
            case ast.Global(names=declared):
                self.shared.update(declared)

    def _view(self, target: ast.AST, paths: set[str]) -> set[str]:
        stored = (part for part in ast.walk(target) if isinstance(part, ast.Name))
        names = {part.id for part in stored if isinstance(part.ctx, ast.Store)}
        for name in names:
            self.found.views.setdefault(name, set()).update(p for p in paths if first(p) != name)
        return names
