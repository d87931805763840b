"""What the rest of a script does with its network, from the source alone.

None of that code runs, and yet the network may have been trained with the arguments, attributes and
normalisers that it shows.
"""

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rlzoo.catalog.arguments import meaning, script_defaults
from rlzoo.custom.importing.neighbours import Neighbours
from rlzoo.custom.importing.outcomes import CONVERTING
from rlzoo.custom.importing.program import UserProgram
from rlzoo.custom.importing.pruning import Dependencies, Pruned
from rlzoo.custom.importing.source import SourceFile
from rlzoo.custom.importing.statements import FUNCTIONS, dotted, first, last, path_of
from rlzoo.vocabulary import CRITIC, NORMALISER, OBSERVATION, REWARD, says

#: For a value that only running the code would tell.
UNKNOWN: Any = object()
_TORCH = ("torch", "nn", "F")


class Stated(NamedTuple):
    """A value that something gives to an argument or an attribute of this name."""

    name: str
    #: As --set takes it, or UNKNOWN.
    value: Any
    #: Such as "line 12 of train.py".
    place: str


class ScriptUse:
    def __init__(self, file: Path, name: str) -> None:
        """`name` is that of the network's class or function in the file."""
        program = UserProgram(file, Neighbours(file, lend=False))
        self.name, self.entry, self.kept = name, program.entry, Pruned(program, [name]).kept
        everything = Dependencies(program, lambda _: True, lambda unit: unit.effects, {})
        everything.add(self.entry.units)
        self.units = sorted(everything.units, key=lambda unit: (unit.source.path, unit.index))
        self.tree = ast.Module(self.entry.body, [])

    def calls(self, parameters: Sequence[str]) -> Iterator[list[Stated]]:
        """The arguments of each call that builds the network."""
        for unit in self.entry.units:
            for node in ast.walk(unit.code) if unit not in self.kept else ():
                if isinstance(node, ast.Call) and last(path_of(node.func)) == self.name:
                    given = self._arguments(node, parameters).items()
                    place = _place(node, self.entry)
                    yield [Stated(name, self._value(value), place) for name, value in given]

    def assignments(self, classes: Collection[str]) -> Iterator[Stated]:
        """The attributes that are set after building. `classes` names the network's own."""
        for unit in self.units:
            code, is_own = unit.code, getattr(unit.code, "name", "") in classes
            if isinstance(code, ast.ClassDef) and is_own:
                parts: Sequence[ast.AST] = self._later_methods(code)
            else:
                parts = [code] if unit.source is self.entry and unit not in self.kept else []
            nodes = [node for part in parts for node in ast.walk(part)]
            caches = {store for node in nodes for store in _first_use(node)}
            for node in (node for node in nodes if node not in caches):
                for path, value in _assigned(node):
                    holder, _, name = path.rpartition(".")
                    is_other = meaning(last(holder)) == "settings" or (
                        holder == "self" and not is_own
                    )
                    if holder and not is_other:
                        known = UNKNOWN if value is None else _literal(value)
                        yield Stated(name, known, _place(node, unit.source))

    def normaliser(self, sizes: Collection[int]) -> str | None:
        """The place of a call outside the network that normalises observations of these sizes."""
        for unit in self.units:
            methods = {getattr(part, "name", "") for part in getattr(unit.code, "body", ())}
            if unit in self.kept or "forward" in methods:
                continue
            for node in ast.walk(unit.code):
                match node:
                    case ast.Assign(targets=[target], value=ast.Call() as call):
                        variable = last(dotted(target))
                    case ast.Call() as call:
                        variable = ""
                    case _:
                        continue
                if _normalises(variable, call, sizes):
                    return f"{_place(call, unit.source)} calls {last(dotted(call.func))}"
        return None

    def _later_methods(self, kind: ast.ClassDef) -> list[ast.stmt]:
        """The methods other than the constructor, and than those which only it calls."""
        methods = {part.name: part for part in kind.body if isinstance(part, FUNCTIONS)}
        building = [methods[name] for name in methods.keys() & {"__init__", "__post_init__"}]
        for method in building:
            called = (methods[name] for name in sorted(_names(_calls_in(method)) & methods.keys()))
            building += [other for other in called if other not in building]
        elsewhere = {call for unit in self.units for call in _calls_in(unit.code)}
        elsewhere -= {call for method in building for call in _calls_in(method)}
        again = _names(elsewhere) - {"__init__"}
        return [m for name, m in methods.items() if m not in building or name in again]

    def _arguments(self, call: ast.Call, parameters: Sequence[str]) -> Mapping[str, ast.expr]:
        found = {}
        for name, value in zip(parameters, call.args, strict=False):
            if isinstance(value, ast.Starred):
                break
            found[name] = value
        for keyword in call.keywords:
            match keyword.arg, self._followed(keyword.value):
                case str(name), _:
                    found[name] = keyword.value
                case None, ast.Dict(keys=keys, values=values):
                    pairs = zip(keys, values, strict=True)
                    found |= {
                        str(key.value): x for key, x in pairs if isinstance(key, ast.Constant)
                    }
                case None, ast.Call(func=ast.Name(id="dict"), keywords=named):
                    found |= {each.arg: each.value for each in named if each.arg}
        return found

    def _followed(self, node: ast.expr) -> ast.expr:
        """For a variable that the script sets only once, what it is set to."""
        if not isinstance(node, ast.Name):
            return node
        nodes = list(ast.walk(self.tree))
        stores = [x for x in nodes if isinstance(getattr(x, "ctx", None), ast.Store)]
        bound = [x.arg for x in nodes if isinstance(x, ast.arg)] + list(map(path_of, stores))
        values = [
            x.value for x in nodes if isinstance(x, ast.Assign) and path_of(x.targets[0]) == node.id
        ]
        return values[0] if values and bound.count(node.id) == 1 else node

    def _value(self, node: ast.expr) -> Any:
        node = self._followed(node)
        holder, _, name = path_of(node).rpartition(".")
        if meaning(last(holder)) == "settings":
            return script_defaults(self.tree).get(name, UNKNOWN)
        if not holder and any(isinstance(d, ast.ClassDef) for d in self.entry.definitions(name)):
            return name
        return _literal(node)


def _literal(node: ast.expr) -> Any:
    """A literal, or the name of one of torch's layers or functions."""
    if isinstance(node, ast.Call) and not (node.args or node.keywords):
        node = node.func
    if first(path_of(node)) in _TORCH and path_of(node) == dotted(node):
        return dotted(node)
    with suppress(ValueError, TypeError):
        value = ast.literal_eval(node)
        return list(value) if isinstance(value, tuple) else value
    return UNKNOWN


def _assigned(node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """The paths that the node changes, each with its new value if it is plainly assigned."""
    match node:
        case ast.Assign(targets=[target], value=value) if _only_moves(path_of(target), value):
            pass
        case ast.Assign(targets=[ast.Attribute() as target], value=value) if target.attr != "data":
            yield path_of(target), value
        case ast.Assign(targets=targets):
            for each in targets:
                yield from ((_changed(part), None) for part in getattr(each, "elts", [each]))
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
            yield _changed(target), None
        case ast.Call(func=ast.Attribute(value=target, attr=name)) if name.endswith("_"):
            yield _changed(target), None


def _first_use(node: ast.AST) -> list[ast.stmt]:
    """The statements that fill a cache, as in `if self.table is None: self.table = make()`."""
    if not isinstance(node, ast.If):
        return []
    tests = (part for part in ast.walk(node.test) if isinstance(part, ast.Compare))
    unset = {path_of(test.left) for test in tests if isinstance(test.ops[0], ast.Is)}
    return [part for part in node.body if any(path in unset for path, _ in _assigned(part))]


def _changed(target: ast.expr) -> str:
    return path_of(target).removesuffix(".[]").removesuffix(".data")


def _only_moves(path: str, value: ast.expr) -> bool:
    """As in `self.scale = self.scale.to(device)`, or `self.scale = fn(self.scale)`."""
    match value:
        case ast.Call(func=ast.Attribute(value=held, attr=name)) if name in CONVERTING:
            return path_of(held) == path
        case ast.Call(args=[held]):
            return path_of(held) == path
    return False


def _normalises(variable: str, call: ast.Call, sizes: Collection[int]) -> bool:
    """As `NormalizeObservation(env)` and `rms = RunningMeanStd(shape=(obs_dim,))` do."""
    name = last(dotted(call.func))
    text = f"{variable} {name}"
    is_off = any(word.arg == "norm_obs" and _literal(word.value) is False for word in call.keywords)
    if is_off or says(text, REWARD | CRITIC) or not says(text, NORMALISER - {"stat", "stats"}):
        return False
    given = [*call.args, *(word.value for word in call.keywords)] if name[:1].isupper() else []
    shapes = [shape for size in sizes for shape in (size, [size])]
    is_sized = any(_literal(x) in shapes or says(ast.unparse(x), OBSERVATION) for x in given)
    return is_sized or says(text, OBSERVATION | {"vec"})


def _calls_in(code: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(code) if isinstance(node, ast.Call)]


def _names(calls: Collection[ast.Call]) -> set[str]:
    return {last(dotted(call.func)) for call in calls}


def _place(node: ast.AST, source: SourceFile) -> str:
    return f"line {getattr(node, 'lineno', 1)} of {source.path.name}"
