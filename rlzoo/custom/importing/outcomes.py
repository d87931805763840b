"""What running a statement does to the variables of a program, through all that it calls."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import nn

from rlzoo.catalog.arguments import meaning
from rlzoo.custom.importing.actions import EVERYTHING, CallExpression, CodeActions, actions, objects
from rlzoo.custom.importing.program import UserProgram, VariablePath, behind
from rlzoo.custom.importing.source import SourceFile, Unit
from rlzoo.custom.importing.statements import (
    ANY_ITEM,
    CALLED,
    FUNCTIONS,
    OBSERVING,
    dotted,
    first,
    last,
)

# Of a library's methods, those that change their object; of its functions, their first argument.
_CHANGING = re.compile(
    r"[a-z]\w*[^_]_|append|extend|insert|update\w*|pop|popitem|remove|clear|sort|reverse|fill|add"
    r"|(set|load|merge|register|add_|read_)\w*|shuffle|copyto|delattr|apply|fit|vector_to_parameters"
)
CONVERTING = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "eval"}
_DRAWING = re.compile(r".*(rand|normal|uniform|orthogonal).*|torch\.nn\.[A-Z]\w*")
_WEIGHTS = re.compile(r"parameters|weight|state_dict")
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# An object of unknown class may have these from a library, whatever the user's methods do.
_COMMON = {name for kind in (dict, list, set, nn.Module) for name in dir(kind)}

ChangeKind = Literal["changes", "may change", "runs"]
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Outcome:
    #: What it does to the program's variables, and to installed packages.
    targets: set[tuple[VariablePath, ChangeKind]] = field(default_factory=set)
    #: In a function, the same for the paths that start at its parameters.
    parameters: set[tuple[str, ChangeKind]] = field(default_factory=set)
    #: The functions of installed packages that it calls.
    library: set[str] = field(default_factory=set)
    #: Whether it updates weights, plays episodes or never ends.
    trains: bool = False
    #: Whether it calls the `step` of an environment or of an optimiser.
    steps: bool = False
    loops: bool = False

    @property
    def seeds(self) -> bool:
        return any("seed" in last(path) and CALLED not in path for path in self.library)

    @property
    def samples(self) -> bool:
        return any(_DRAWING.fullmatch(path) and "seed" not in last(path) for path in self.library)


class Method(NamedTuple):
    source: SourceFile
    function: FunctionNode
    owner: ast.ClassDef | None = None


@dataclass
class _Scope:
    """The code that is being read, and what has been found of it."""

    source: SourceFile
    code: CodeActions
    parameters: list[str]
    owner: ast.ClassDef | None = None
    found: Outcome = field(default_factory=Outcome)


class Outcomes:
    def __init__(self, program: UserProgram) -> None:
        self.program = program
        self._known: dict[Unit | FunctionNode, Outcome] = {}
        self._methods: dict[str, list[Method]] = {}
        for source in program.sources.values():
            for kind in (unit.statement for unit in source.units):
                for method in _methods_of(source, kind):
                    self._methods.setdefault(method.function.name, []).append(method)

    def of(self, unit: Unit) -> Outcome:
        if unit not in self._known:
            found = self._read(unit, _Scope(unit.source, unit.actions, []))
            if isinstance(unit.statement, ast.ClassDef):
                found.targets |= self._enlisting(unit.source, unit.statement)
            # A search without gradients: it runs a network, and changes its weights, in a loop.
            run = {target for target, how in found.targets if how == "runs"}
            found.trains |= found.loops and any(
                how == "changes" and target.variable in run and _WEIGHTS.search(target.path)
                for target, how in found.targets
            )
        return self._known[unit]

    def of_calling(self, method: Method) -> Outcome:
        source, function, owner = method
        if function not in self._known:
            given = function.args
            names = [each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
            self._read(function, _Scope(source, actions(function, called=True), names, owner))
        return self._known[function]

    def installed_bases(self, source: SourceFile, name: str) -> set[str]:
        """The classes of installed or missing packages that the class of this name derives from."""
        kinds = [
            pair
            for where, path in self.program.resolve(source, name)
            if where is not None
            for kind in where.definitions(path)[-1:]
            if isinstance(kind, ast.ClassDef)
            for pair in self._lineage(where, kind)
        ]
        bases = (self.program.resolve(where, dotted(b)) for where, x in kinds for b in x.bases)
        return {path for targets in bases for where, path in targets if where is None}

    def _read(self, key: Unit | FunctionNode, scope: _Scope) -> Outcome:
        found = self._known[key] = scope.found
        found.loops, found.trains = scope.code.loops, scope.code.endless
        self._affect(scope, scope.code.assigns, "changes")
        found.targets |= {
            (VariablePath(scope.source, name), "changes") for name in scope.code.rebinds
        }
        for call in scope.code.calls:
            self._call(scope, call)
        return found

    def _enlisting(
        self, source: SourceFile, kind: ast.ClassDef
    ) -> set[tuple[VariablePath, ChangeKind]]:
        """What defining a class changes, since a base or a metaclass may keep a registry."""
        lineage = self._lineage(source, kind)
        found: set[tuple[VariablePath, ChangeKind]] = set()
        hooks = _first_named(lineage[1:], "__init_subclass__")
        for where, each in lineage:
            for keyword in each.keywords:
                for target in self.program.resolve(where, dotted(keyword.value)):
                    hooks += [method for method, _ in self._callees(target)]
        for hook in hooks:
            found |= self.of_calling(hook).targets
        if hooks or any(b"__subclasses__" in where.text for where in self.program.sources.values()):
            found |= {(VariablePath(where, each.name), "may change") for where, each in lineage[1:]}
        return found

    def _targets(self, scope: _Scope, paths: set[str]) -> set[VariablePath]:
        views = {name: scope.code.views.get(name, set()) for name in scope.code.local}
        shared = (path for path in behind(paths, views) if first(path) not in scope.code.local)
        return {target for path in shared for target in self.program.aliases(scope.source, path)}

    def _affect(self, scope: _Scope, paths: set[str], how: ChangeKind) -> None:
        own = behind(paths, scope.code.views)
        scope.found.parameters |= {(path, how) for path in own if first(path) in scope.parameters}
        for target in self._targets(scope, paths):
            steps = target.path.split(".")
            # What a class, a module or a library returns is no part of it.
            is_code = target.source is None or target.source.definitions(steps[0])
            returned = CALLED in steps[:-1] if is_code else steps[1:2] == [CALLED]
            if not returned:
                scope.found.targets.add((target, how))

    def _call(self, scope: _Scope, call: CallExpression) -> None:
        paths = objects(call.function)
        targets = self._targets(scope, paths)
        library = {target.path for target in targets if target.source is None}
        scope.found.library |= library
        # Random actions, as for the statistics of an observation, train nothing.
        if call.name == "step" and last(dotted(call.arguments.get(0, call.function))) != "sample":
            scope.found.steps = True
            scope.found.trains |= call.looped
        callees = [callee for target in targets for callee in self._callees(target)]
        receivers = (
            objects(call.function.value) if isinstance(call.function, ast.Attribute) else set()
        )
        if scope.owner and {"super.()", *scope.parameters[:1]} & receivers:
            lineage = self._lineage(scope.source, scope.owner)
            lineage = lineage[1:] if "super.()" in receivers else lineage
            callees = [(method, True) for method in _first_named(lineage, call.name)]
            receivers = set(scope.parameters[:1])
        elif receivers and not (callees or library or any(map(self._is_of_known_class, targets))):
            for method in self._methods.get(call.name, ()):
                if call.name not in _COMMON or call.looped or not _is_plain(scope, receivers):
                    self._enter(scope, call, method, receivers)
        for method, is_bound in callees:
            is_new = call.name != method.function.name and method.function.name in _CONSTRUCTORS
            bound = set() if is_new else receivers or paths
            self._enter(scope, call, method, bound if is_bound else None)
        if not callees:
            self._foreign(scope, call, receivers, library)
        # A function that is handed over may be called, as by a thread or by `apply`.
        for given in call.arguments.values():
            for target in self._targets(scope, objects(given)):
                for method, _ in self._callees(target):
                    if method.function.name not in _CONSTRUCTORS and not call.name.startswith(
                        "partial"
                    ):
                        scope.found.trains |= call.dropped and self.of_calling(method).trains

    def _enter(
        self, scope: _Scope, call: CallExpression, method: Method, bound: set[str] | None
    ) -> None:
        """Add what a call of the user's function does. `bound` is its `self`, if it has one."""
        inner, found = self.of_calling(method), scope.found
        found.targets |= inner.targets
        found.library |= inner.library
        found.trains |= inner.trains or (inner.steps and call.looped)
        found.steps |= inner.steps
        found.loops |= inner.loops
        names = [
            each.arg for each in (*method.function.args.posonlyargs, *method.function.args.args)
        ]
        given: dict[str | int | None, set[str]] = {}
        if (
            bound is not None
            and names
            and "staticmethod" not in map(dotted, method.function.decorator_list)
        ):
            given[names.pop(0)] = bound
        for key, value in call.arguments.items():
            given[names[key] if isinstance(key, int) and key < len(names) else key] = objects(value)
        for path, how in list(inner.parameters):
            name, dot, rest = path.partition(".")
            if rest.count(".") < 6:
                self._affect(scope, {start + dot + rest for start in given.get(name, ())}, how)

    def _foreign(
        self, scope: _Scope, call: CallExpression, receivers: set[str], library: set[str]
    ) -> None:
        """Add what a call does whose source is not the user's, as far as its name tells."""
        name, found, given = call.name, scope.found, list(call.arguments.values())
        sets_mode = all(isinstance(x, ast.Constant) and isinstance(x.value, bool) for x in given)
        if name in ("backward", "learn") or (name == "train" and not sets_mode):
            found.trains = True
        found.trains |= call.looped and any(path.endswith("autograd.grad") for path in library)
        is_function = not receivers or any(CALLED not in path for path in library)
        if name == "exec":
            self._affect(scope, {EVERYTHING}, "changes")
        elif is_function:
            of_layers = call.dropped and any(path.startswith("torch.nn.") for path in library)
            if of_layers or _CHANGING.fullmatch(name):
                changed = given[-1:] if name == "vector_to_parameters" else given[:1]
                paths = {f"{path}.{ANY_ITEM}" for x in changed for path in objects(x)}
                # `json.load(file)` changes nothing, and `load_model(net, file)` does.
                self._affect(scope, paths if call.dropped or name[-1] == "_" else set(), "changes")
            elif isinstance(call.function, ast.Name):
                self._affect(scope, {name}, "runs")
            elif call.dropped and not library:
                self._affect(scope, objects(call.function), "may change")
        else:
            paths = {f"{receiver}.{name}.{CALLED}" for receiver in receivers}
            if OBSERVING.fullmatch(name):
                return
            if _CHANGING.fullmatch(name):
                self._affect(scope, paths, "changes")
            elif call.dropped or name in CONVERTING:
                self._affect(scope, paths, "may change")

    def _callees(self, target: VariablePath) -> Iterator[tuple[Method, bool]]:
        """The user's functions behind a path that is called, and whether each gets a `self`."""
        if (source := target.source) is None:
            return
        name, *rest = target.path.split(".")
        for definition in source.definitions(name):
            if not isinstance(definition, ast.ClassDef):
                if not rest:
                    yield Method(source, definition), False
                continue
            lineage = self._lineage(source, definition)
            match rest:
                case []:
                    for each in _CONSTRUCTORS:
                        yield from ((method, True) for method in _first_named(lineage, each))
                case ["()"]:
                    yield from ((method, True) for method in _first_named(lineage, "__call__"))
                case ["()", each]:
                    yield from ((method, True) for method in _first_named(lineage, each))
                case [each]:
                    for method in _first_named(lineage, each):
                        yield method, "classmethod" in map(dotted, method.function.decorator_list)

    def _is_of_known_class(self, target: VariablePath) -> bool:
        """For the path of a method: whether its object is the user's class's, or a literal."""
        name, *rest = target.path.split(".")
        if target.source is None or target.source.definitions(name):
            return rest[:-1] == [CALLED]
        return name in target.source.binders and not target.source.views.get(name)

    def _lineage(
        self, source: SourceFile, kind: ast.ClassDef
    ) -> list[tuple[SourceFile, ast.ClassDef]]:
        """A class, and then its bases among the user's own."""
        found = [(source, kind)]
        for where, each in found:
            for base in each.bases:
                for other, name in self.program.resolve(where, dotted(base)):
                    for definition in other.definitions(name) if other else ():
                        if (
                            other
                            and isinstance(definition, ast.ClassDef)
                            and (other, definition) not in found
                        ):
                            found.append((other, definition))
        return found


def _methods_of(source: SourceFile, kind: ast.stmt) -> list[Method]:
    if not isinstance(kind, ast.ClassDef):
        return []
    return [Method(source, part, kind) for part in kind.body if isinstance(part, FUNCTIONS)]


def _first_named(lineage: list[tuple[SourceFile, ast.ClassDef]], name: str) -> list[Method]:
    methods = (method for source, kind in lineage for method in _methods_of(source, kind))
    return [method for method in methods if method.function.name == name][:1]


def _is_plain(scope: _Scope, receivers: set[str]) -> bool:
    """Whether an object of unknown class is more likely a layer or settings than an agent."""
    return scope.owner is not None or any(meaning(last(path)) == "settings" for path in receivers)
