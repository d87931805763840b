"""Running the chosen statements of one file, one by one, so that a missing package costs little."""

import argparse
import ast
import copy
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from rlzoo.blame import blame
from rlzoo.custom.importing.pruning import REPORTING, Pruned
from rlzoo.custom.importing.source import SourceFile, Unit, only
from rlzoo.custom.importing.stand_ins import Absent, AbsentError, Deferred, absent, defining
from rlzoo.custom.importing.statements import BLOCKS, DEFINITIONS, IMPORTS, effects
from rlzoo.errors import first_line, is_interrupt, shorten
from rlzoo.guard.reports import StoppedError
from rlzoo.guard.scope import reporting

# Packages that take long to import, and that change nothing for the code that does not use them.
_SLOW = re.compile(
    r"(scipy|pandas|sklearn|skimage|cv2|pygame|tensorflow|torchvision|stable_baselines3"
    r"|sb3_contrib|ray|transformers|numba|jax|h5py)\b"
)


class Script:
    """One run of a file, and what it had to do without."""

    def __init__(
        self, source: SourceFile, pruned: Pruned, namespaces: Callable[[SourceFile], dict[str, Any]]
    ) -> None:
        self.source, self.path, self.pruned = source, source.path, pruned
        self.namespaces = namespaces
        self.needed = pruned.needed(source)
        self.units = {unit.statement: unit for unit in source.units}
        #: The statements that it runs.
        self.chosen = {unit.statement for unit in source.units if unit in pruned.kept}
        #: The names that its imports bind.
        self.imported: set[str] = set()
        self.notes: list[str] = []
        #: The packages and files that could not be imported.
        self.missing: list[str] = []
        self.namespace: dict[str, Any] = {}
        self.given: Mapping[str, Mapping[str, Any]] = {}

    def run(
        self,
        module: ModuleType,
        given: Mapping[str, Mapping[str, Any]],
        after: Callable[[ast.stmt], None],
    ) -> None:
        """`given` has attributes to set on a variable as soon as the script has made it."""
        self.namespace, self.given = vars(module), given
        self.namespace["__builtins__"]["__parse_defaults__"] = _parse_defaults
        for statement in self.source.body:
            if statement in self.chosen:
                self._run([statement])
            elif self.units[statement].is_idle and not isinstance(statement, BLOCKS):
                self._define(self.units[statement])
            after(statement)
        left_out = [
            unit for unit in self.pruned.left_out(self.source) if unit.statement not in self.chosen
        ]
        for unit in left_out:
            why = "was left out" if self.pruned.may_run(unit) else "would train"
            reason = f"line {unit.statement.lineno} of {self.path.name}, which makes it, {why}."
            for name in unit.effects.binds - self.namespace.keys():
                if name not in self.namespace["__builtins__"]:
                    self.namespace[name] = absent(name, reason)
        work = [u for u in left_out if not u.is_idle and not isinstance(u.statement, DEFINITIONS)]
        if lines := ", ".join(dict.fromkeys(unit.lines for unit in work)):
            self.notes.append(
                f"These lines of {self.path.name} were left out, as they train or the network "
                f"does not need them: {shorten(lines, 120)}."
            )

    def _define(self, unit: Unit) -> None:
        """Run what calls nothing, so that an environment and its wrapper can share one module."""
        values = [self.namespace.get(path.partition(".")[0]) for path in unit.effects.now]
        if not any(isinstance(value, Absent | Deferred) for value in values):
            with suppress(Exception):
                self._execute(unit.statement, self.namespace)
                self.chosen.add(unit.statement)

    def _run(self, body: list[ast.stmt]) -> None:
        for statement in (statement for statement in body if statement in self.chosen):
            if isinstance(statement, IMPORTS):
                for alias in statement.names:
                    single = copy.copy(statement)
                    single.names = [alias]
                    self._import(single)
                continue
            units = self._inside(statement)
            try:
                with reporting():
                    self._step(statement)
            except (Exception, SystemExit) as error:
                if not self._do_without(units, error):
                    raise
            for name in {name for unit in units for name in unit.effects.binds}:
                self._adjust(name)

    def _step(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.If):
            test = compile(ast.Expression(statement.test), self.path, "eval")
            self._run(statement.body if eval(test, self.namespace) else statement.orelse)
        else:
            self._execute(only(self.chosen, statement), self.namespace)

    def _inside(self, statement: ast.stmt) -> list[Unit]:
        """The statement's unit, and those in its block that run."""
        own = self.units[statement]
        later = self.source.units[own.index + 1 :] if isinstance(statement, BLOCKS) else []
        return [
            own,
            *(unit for unit in later if own in unit.around and unit.statement in self.chosen),
        ]

    def _adjust(self, name: str) -> None:
        value = self.namespace.get(name)
        if isinstance(value, argparse.Namespace):
            vars(value).update(self.given.get(name, {}))
        is_device = type(value) in (str, torch.device) and "dev" in name.lower()
        if is_device and str(value).startswith("cuda") and not torch.cuda.is_available():
            self.namespace[name] = "cpu" if isinstance(value, str) else torch.device("cpu")
            self.notes.append(f"There is no GPU, so the script's {name} is the CPU.")

    def _execute(self, statement: ast.stmt, namespace: dict[str, Any]) -> None:
        code = compile(ast.Module([statement], []), self.path, "exec", self.source.flags, True)
        token = defining.set(self.notes if isinstance(statement, DEFINITIONS) else None)
        try:
            exec(code, namespace)
        finally:
            defining.reset(token)

    def _do_without(self, units: list[Unit], error: BaseException) -> bool:
        """Make absent whatever a failed statement would have set, unless the script is at fault."""
        statement = units[0].statement
        changed = {variable for unit in units for variable in self.pruned.changed_by(unit)}
        if is_interrupt(error):
            return False
        if isinstance(error, AbsentError):
            reason = error.reason
        elif isinstance(error, StoppedError):
            reason = f"making it failed at {error}"
        elif isinstance(error, ImportError) or _may_fail(units, bool(changed)):
            reason = f"making it failed at {blame(error) or first_line(error)}"
        else:
            return False
        for name in (name for unit in units for name in unit.effects.binds):
            self.namespace[name] = absent(name, reason)
        if self._store_absent(units[0], reason):
            aliases = (
                self.pruned.program.aliases(self.source, p) for p in units[0].actions.assigns
            )
            changed -= {target.variable for targets in aliases for target in targets}
        for source, name in changed:
            namespace = self.namespaces(source) if source else {}
            if name in namespace and not isinstance(
                namespace[name], ModuleType | Absent | Deferred
            ):
                namespace[name] = absent(name, reason)
        cause = reason.removeprefix("making it failed at ").splitlines()[0]
        if not isinstance(statement, DEFINITIONS) and not any(cause in note for note in self.notes):
            self.notes.append(f"Line {statement.lineno} of {self.path.name} did not run: {cause}")
        return True

    def _store_absent(self, unit: Unit, reason: str) -> bool:
        """After `args.commit = git()` has failed, the rest of `args` is sound."""
        statement = copy.copy(unit.statement)
        if not (isinstance(statement, ast.Assign) and unit.actions.assigns):
            return False
        statement.value = ast.copy_location(ast.Name("__absent__", ast.Load()), statement)
        self.namespace["__builtins__"]["__absent__"] = absent(min(unit.actions.assigns), reason)
        with suppress(Exception):
            self._execute(statement, self.namespace)
            return True
        return False

    def _import(self, statement: ast.Import | ast.ImportFrom) -> None:
        (alias,), (name,) = statement.names, effects(statement).binds
        module = alias.name
        if isinstance(statement, ast.ImportFrom):
            module = "." * statement.level + (statement.module or "")
        self.imported.add(name)
        whole = isinstance(statement, ast.Import)
        if self._can_wait(module, name, whole):
            earlier = self.namespace.get(name) if whole and not alias.asname else None
            self.namespace[name] = Deferred(lambda: self._late(statement, module, name, earlier))
        else:
            self._attempt(statement, module, name, self.namespace)

    def _can_wait(self, module: str, name: str, whole: bool) -> bool:
        slow = REPORTING.match(module) or (
            _SLOW.match(module) and (whole or name not in self.needed)
        )
        package = "tensorboard" if module.startswith("torch.") else module.partition(".")[0]
        return bool(slow) and name not in ("*", "torch") and find_spec(package) is not None

    def _late(self, statement: ast.stmt, module: str, name: str, earlier: object) -> Any:
        # `import a.b` and `import a.c` bind one name, which needs both.
        if isinstance(earlier, Deferred):
            _ = earlier.__file__
        scratch = {"__builtins__": self.namespace["__builtins__"]}
        self._attempt(statement, module, name, scratch)
        return scratch[name]

    def _attempt(self, statement: ast.stmt, module: str, name: str, into: dict[str, Any]) -> None:
        try:
            with reporting():
                self._execute(statement, into)
        except (Exception, SystemExit) as error:
            if is_interrupt(error):
                raise
            package, reason = _why(module, error)
            self.missing.append(package)
            # `import torch.gone` fails, but the name that it binds is sound.
            if isinstance(statement, ast.Import) and module.startswith(f"{name}."):
                parent = ast.copy_location(ast.Import([ast.alias(name)]), statement)
                self._attempt(ast.fix_missing_locations(parent), name, name, into)
                return
            for each in self.pruned.unbound(self.source) - into.keys() if name == "*" else [name]:
                into[each] = absent(each, reason)
                self.imported.add(each)


def _why(module: str, error: BaseException) -> tuple[str, str]:
    """What is missing, and the end of a sentence that says so."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        kind = "module" if "." in error.name else "package"
        return error.name, f"the {kind} {error.name} is not installed. Install it to go on."
    cause = first_line(error) if isinstance(error, ImportError) else blame(error)
    return module, f"importing {module} fails: {cause or first_line(error)}"


def _may_fail(units: list[Unit], changes_variables: bool) -> bool:
    """A missing file, GPU or environment matters only if what it would have given is used."""
    if isinstance(units[0].statement, ast.Expr):
        return not changes_variables
    binds = any(unit.effects.binds for unit in units)
    calls = any(unit.actions.calls for unit in units)
    return isinstance(units[0].statement, DEFINITIONS) or (binds and calls)


def _parse_defaults(parse: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """An argument that the parser requires, and that no command line gives, is absent."""
    parser = getattr(parse, "__self__", None)
    if isinstance(parser, argparse.ArgumentParser):
        for group in parser._mutually_exclusive_groups:
            group.required = False
        for action in parser._actions:
            if action.required:
                reason = f"the script has no default for it. Add --set args.{action.dest}=VALUE"
                action.required, action.default = False, absent(action.dest, reason)
    return parse(*given, **named)
