"""The names that a piece of a script reads and binds, from its source alone.

A path spells the way to a value: `cfg.net.width` for `cfg["net"].width`, with `()` for a call and
`[]` for an item whose key is computed, as in `net.parameters.().[]`.
"""

import ast
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
BLOCKS = (ast.If, ast.With, ast.Try)
LOOPS = (ast.For, ast.While)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
CALLED, ANY_ITEM = "()", "[]"
#: Calls that only report, store or play, and leave a network and its settings as they are.
OBSERVING = re.compile(
    r"p?print\w*|len|info|debug|warn(ing)?|error|log\w*|(save|dump|write|export|plot|show)\w*"
    r"|add_(scalars?|text|graph|histogram|images?|video|hparams)|flush|close|render|reset|seed"
    r"|mkdir|rmdir|unlink|touch|rename|to_(csv|json|pickle|parquet)|tofile|summary"
)


@dataclass
class Effects:
    """Names are the module's own."""

    #: The paths that running it reads.
    now: set[str] = field(default_factory=set)
    #: The paths that its functions read, whenever they are called.
    later: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    #: Names that are declared `global`.
    shared: set[str] = field(default_factory=set)

    @property
    def reads(self) -> set[str]:
        return set(map(first, self.now | self.later))


def effects(node: ast.AST, *, deciding: bool = False) -> Effects:
    """Of running `node`. With `deciding`, what is only logged or counted up is not read."""
    found = Effects()
    pending = [node]
    while pending:
        part = pending.pop()
        if isinstance(part, (*DEFINITIONS, ast.Lambda, *COMPREHENSIONS)):
            _note_scope(part, found, deciding)
        else:
            pending += _note(part, found, deciding)
    return found


def _note(node: ast.AST, found: Effects, deciding: bool) -> Iterable[ast.AST]:
    """Returns the parts of the node that are still to be read."""
    match node:
        case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
            found.binds.add(name)
        case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call() if path := path_of(node):
            found.now.add(path)
            return _operands(node)
        case ast.AugAssign(target=ast.Name(id=name)) if not deciding:
            found.now.add(name)
        case ast.Expr(value=ast.Call() as call) if deciding:
            name = last(dotted(call.func))
            if OBSERVING.fullmatch(name) and path_of(call.func) != f"self.{name}":
                return ()
            if name == "append":
                return call.args
        case ast.alias(name=name, asname=other):
            found.binds.add(other or first(name))
        case ast.arg(arg=name) | ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
            found.binds.add(name)
        case ast.Global(names=names):
            found.shared.update(names)
    return ast.iter_child_nodes(node)


def _operands(node: ast.AST) -> list[ast.AST]:
    """The arguments and the keys along a path."""
    match node:
        case ast.Attribute(value=inner):
            return _operands(inner)
        case ast.Subscript(value=inner, slice=key):
            return [*_operands(inner), key]
        case ast.Call(func=inner):
            return [*_operands(inner), *node.args, *node.keywords]
    return []


def _note_scope(node: ast.AST, found: Effects, deciding: bool) -> None:
    if isinstance(node, DEFINITIONS):
        found.binds.add(node.name)
    inside, outside = list(ast.iter_child_nodes(node)), list[ast.AST]()
    if isinstance(node, (*FUNCTIONS, ast.Lambda)):
        # Defaults, annotations and decorators are evaluated where the function is defined.
        parameters = [part for part in ast.walk(node.args) if isinstance(part, ast.arg)]
        outside += filter(None, [*node.args.defaults, *node.args.kw_defaults])
        outside += filter(
            None, [*(p.annotation for p in parameters), getattr(node, "returns", None)]
        )
        outside += getattr(node, "decorator_list", [])
        body = node.body if isinstance(node.body, list) else [node.body]
        inside = [*(ast.arg(parameter.arg) for parameter in parameters), *body]
    elif isinstance(node, COMPREHENSIONS):
        outside.append(node.generators[0].iter)
    inner = [effects(part, deciding=deciding) for part in inside]
    local = {n for own in inner for n in own.binds} - {n for own in inner for n in own.shared}
    if isinstance(node, ast.ClassDef):
        # Methods do not see the class's names, so nothing that is read counts as local.
        local = set()
    elif local:
        # What a function imports is followed as the file's own imports are.
        local -= {a.asname or first(a.name) for a in ast.walk(node) if isinstance(a, ast.alias)}
    when = found.later if isinstance(node, (*FUNCTIONS, ast.Lambda)) else found.now
    for own in inner:
        when.update(path for path in own.now if first(path) not in local)
        found.later.update(path for path in own.later if first(path) not in local)
    for own in (effects(part, deciding=deciding) for part in outside):
        found.now |= own.now
        found.later |= own.later


def path_of(node: ast.AST) -> str:
    """Empty for an expression that does not start from a name."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.Call(func=inner):
            start = path_of(inner)
            return start and f"{start}.{step_of(node)}"
    return ""


def step_of(node: ast.AST) -> str:
    match node:
        case ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(key))) if key.isidentifier():
            return key
    return CALLED if isinstance(node, ast.Call) else ANY_ITEM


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


def first(path: str) -> str:
    return path.partition(".")[0]


def last(path: str) -> str:
    return path.rpartition(".")[2]


def is_main_guard(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If):
        return False
    test = statement.test
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        test = test.values[0]
    return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")
