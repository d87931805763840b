"""Running one of a user's files statement by statement, so that a missing package costs little."""

import __future__

import argparse
import ast
import copy
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from rlzoo.blame import blame
from rlzoo.custom.importing.pruning import prune
from rlzoo.custom.importing.stand_ins import Absent, AbsentError, Deferred, absent, defining
from rlzoo.custom.importing.statements import DEFINITIONS, IMPORTS, Effects, dotted, effects, root
from rlzoo.errors import first_line, is_interrupt, shorten

# Packages that take long to import, and that change nothing for the code that does not use them.
_REPORTING = re.compile(
    r"(matplotlib|pylab|seaborn|plotly|wandb|mlflow|tensorboardX?|torch\.utils\.tensorboard"
    r"|IPython|imageio|moviepy)\b"
)
_SLOW = re.compile(
    r"(scipy|pandas|sklearn|skimage|cv2|pygame|tensorflow|torchvision|stable_baselines3"
    r"|sb3_contrib|ray|transformers|numba|jax|h5py)\b"
)
_PARSING = re.compile(r".*\.parse_(known_|intermixed_)?args")


class Script:
    """A file, and what running it had to do without. `wanted` is None for an imported file."""

    def __init__(self, path: Path, wanted: str | None) -> None:
        self.path, self.wanted = path, wanted
        self.source = path.read_bytes()
        self.flags = compile(self.source, path, "exec", dont_inherit=True).co_flags
        self.flags &= __future__.annotations.compiler_flag
        tree = ast.parse(self.source, path)
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        self.seeds = any("seed" in dotted(call.func).lower() for call in calls)
        #: The lines of the imports whose failure the script handles itself.
        self.guarded = {
            part.lineno
            for node in ast.walk(tree)
            if isinstance(node, ast.Try | ast.With)
            for statement in node.body
            for part in ast.walk(statement)
            if isinstance(part, IMPORTS)
        }
        self.pruned = prune(tree, wanted)
        parsing = [call for call in calls if _PARSING.fullmatch(dotted(call.func))]
        self.parses = bool(parsing)
        for call in parsing:
            # `parser.parse_args()` becomes `__parse_defaults__(parser.parse_args)`.
            call.args.insert(0, call.func)
            call.func = ast.copy_location(ast.Name("__parse_defaults__", ast.Load()), call)
        #: The names that its imports bind.
        self.imported: set[str] = set()
        self.notes: list[str] = []
        #: The packages and files that could not be imported.
        self.missing: list[str] = []
        self.namespace: dict[str, Any] = {}
        self.given: Mapping[str, Mapping[str, Any]] = {}

    def run(self, module: ModuleType, given: Mapping[str, Mapping[str, Any]]) -> None:
        """`given` has attributes to set on a variable as soon as the script has made it."""
        self.namespace, self.given = vars(module), given
        self.namespace["__builtins__"]["__parse_defaults__"] = _parse_defaults
        self._run(self.pruned.body)
        for statement in self.pruned.left_out:
            reason = f"line {statement.lineno} of {self.path.name}, which makes it, was left out."
            for name in effects(statement).binds - self.namespace.keys():
                if name not in self.namespace["__builtins__"]:
                    self.namespace[name] = absent(name, reason)
        if left_out := self.pruned.left_out:
            lines = ", ".join(dict.fromkeys(map(_lines, left_out)))
            self.notes.append(
                f"These lines of {self.path.name} were left out, as the network does not need "
                f"them: {shorten(lines, 120)}."
            )

    def _run(self, body: list[ast.stmt]) -> None:
        for statement in body:
            if isinstance(statement, IMPORTS):
                for alias in statement.names:
                    single = copy.copy(statement)
                    single.names = [alias]
                    self._import(single)
                continue
            try:
                if isinstance(statement, ast.If):
                    test = compile(ast.Expression(statement.test), self.path, "eval")
                    self._run(statement.body if eval(test, self.namespace) else statement.orelse)
                else:
                    self._execute(statement, self.namespace)
            except (Exception, SystemExit) as error:
                if not self._do_without(statement, error):
                    raise
            for name in effects(statement).binds & self.given.keys() if self.given else ():
                if isinstance(parsed := self.namespace.get(name), argparse.Namespace):
                    vars(parsed).update(self.given[name])

    def _execute(self, statement: ast.stmt, namespace: dict[str, Any]) -> None:
        code = compile(ast.Module([statement], []), self.path, "exec", self.flags, True)
        token = defining.set(self.notes if isinstance(statement, DEFINITIONS) else None)
        try:
            exec(code, namespace)
        finally:
            defining.reset(token)

    def _do_without(self, statement: ast.stmt, error: BaseException) -> bool:
        """Make absent whatever a failed statement would have set, unless the script is at fault."""
        own = effects(statement)
        if is_interrupt(error):
            return False
        if isinstance(error, AbsentError):
            reason = error.reason
        elif isinstance(error, ImportError) or self._may_fail(statement, own):
            reason = f"making it failed at {blame(error) or first_line(error)}"
        else:
            return False
        receivers = {call.partition(".")[0] for call in own.calls if "." in call} & own.touches
        for name in own.binds | own.changes | receivers:
            value = self.namespace.get(name)
            if name in own.binds or not isinstance(value, ModuleType | Absent | Deferred):
                self.namespace[name] = absent(name, reason)
        told = reason.removeprefix("making it failed at ").splitlines()[0]
        if not isinstance(statement, DEFINITIONS) and not any(told in note for note in self.notes):
            self.notes.append(f"Line {statement.lineno} of {self.path.name} did not run: {told}")
        return True

    def _may_fail(self, statement: ast.stmt, own: Effects) -> bool:
        """A missing file, GPU or environment matters only if what it would have given is used."""
        if isinstance(statement, ast.Expr):
            return (
                root(statement.value) in ("torch", "gym", "np")
                and not own.touches & self.pruned.needed - self.imported
            )
        return isinstance(statement, (*DEFINITIONS, ast.Assert)) or bool(own.binds and own.calls)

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
        unneeded = self.wanted is not None and name not in self.pruned.needed
        slow = _REPORTING.match(module) or (_SLOW.match(module) and (whole or unneeded))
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
            for each in self.pruned.unbound - into.keys() if name == "*" else [name]:
                into[each] = absent(each, reason)
                self.imported.add(each)


def _why(module: str, error: BaseException) -> tuple[str, str]:
    """What is missing, and the end of a sentence that says so."""
    if isinstance(error, ModuleNotFoundError) and error.name:
        kind = "module" if "." in error.name else "package"
        return error.name, f"the {kind} {error.name} is not installed. Install it to go on."
    told = first_line(error) if isinstance(error, ImportError) else blame(error)
    return module, f"importing {module} fails: {told or first_line(error)}"


def _lines(statement: ast.stmt) -> str:
    start, end = statement.lineno, statement.end_lineno
    return str(start) if start == end else f"{start}-{end}"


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
