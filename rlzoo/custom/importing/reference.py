"""Importing what `file.py:NAME` or `package.module:NAME` names."""

import argparse
import ast
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from rlzoo.blame import CODE_SUFFIXES, user_code
from rlzoo.catalog.references import require_source
from rlzoo.custom.importing.actions import actions
from rlzoo.custom.importing.isolation import contained, generators_restored, watched
from rlzoo.custom.importing.neighbours import Neighbours, own_files
from rlzoo.custom.importing.program import UserProgram, value_at, weights_in
from rlzoo.custom.importing.projects import PathChanged, Project
from rlzoo.custom.importing.pruning import Pruned
from rlzoo.custom.importing.skipped_changes import SkippedChanges
from rlzoo.custom.importing.stand_ins import Absent, AbsentError, reason_for
from rlzoo.custom.importing.statements import FUNCTIONS
from rlzoo.errors import RlzooError, nearest
from rlzoo.guard.scope import guard, reporting
from rlzoo.guard.shadows import drop_shadows
from rlzoo.questions import Question

IS_FLAX = (
    "is a Flax module, and rlzoo reads its checkpoint, not its code. Give the file or folder of "
    "its saved parameters as MODEL."
)
# The default dtype that importing a module chose, by the module's name.
_dtypes: dict[str, torch.dtype] = {}
# The runs that may serve again, by their script and the values that they were given.
_runs: dict[tuple[Path, str], list[Project]] = {}


@dataclass(frozen=True)
class Imported:
    #: What the reference names, which may be an object that the script has made.
    named: Any
    module: ModuleType
    notes: tuple[str, ...] = ()
    #: The default dtype that its script sets, if it sets one.
    dtype: torch.dtype | None = None
    #: Whether its code may seed a generator.
    seeds: bool = True
    #: Globals that it reads and that have no value, such as those set under a main guard.
    unbound: frozenset[str] = frozenset()
    #: The parsed command lines among the globals that it reads, with their arguments.
    parsed: Mapping[str, list[str]] = field(default_factory=dict)
    #: The functions and classes of its script that it uses, and itself.
    definitions: tuple[Any, ...] = ()
    #: About the values that the script's training or its main guard would have changed.
    questions: tuple[Question, ...] = ()
    #: The keys of the options that answered such questions.
    answered: frozenset[str] = frozenset()
    #: `named`, or for a network that is made already, a function that returns it.
    factory: Callable[..., Any] = object


@dataclass(frozen=True)
class LoadedScript:
    project: Project
    changes: SkippedChanges

    @property
    def module(self) -> ModuleType:
        return self.project.modules[self.project.program.entry.path]

    @property
    def notes(self) -> tuple[str, ...]:
        scripts = list(self.project.scripts.values())
        notes = [note for script in scripts for note in script.notes]
        if missing := sorted({package for script in scripts for package in script.missing}):
            notes.insert(0, f"{scripts[0].path.name} was loaded without {', '.join(missing)}.")
        return tuple(dict.fromkeys(notes))


def import_factory(reference: str) -> Callable[..., Any]:
    """The function or class that a user's reference names."""
    return import_reference(reference).factory


def search_working_folder() -> None:
    """The installed command, unlike `python -m`, does not have that folder on its path."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def import_object(reference: str) -> Any:
    """Whatever a user's reference names, such as an environment that their script has made."""
    return _import(reference, {}, {}).named


def import_reference(
    reference: str, given: Mapping[str, Any] | None = None, options: Mapping[str, Any] | None = None
) -> Imported:
    """The factory, and what importing it found.

    `given` has arguments for the script's parsed command lines, by their variable. Each distinct
    `given` gets a module of its own. `options` are the user's, and may answer its questions.
    """
    imported = _import(reference, given or {}, options or {})
    named = imported.named
    if isinstance(named, nn.Module) or (not inspect.isroutine(named) and weights_in(named)):
        return replace(imported, factory=lambda: named)
    if not callable(named):
        kind = type(named).__name__
        raise RlzooError(f"{reference} is a {kind}, not a function, a class or a network.")
    return replace(imported, factory=named)


def _import(reference: str, given: Mapping[str, Any], options: Mapping[str, Any]) -> Imported:
    target, _, attribute = reference.rpartition(":")
    wanted = attribute.partition(".")[0]
    guard.enable()
    drop_shadows()
    # A module is kept, so its own tensors need values even if this build has none.
    on_cpu = torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext()
    with user_code(), contained(target), generators_restored(), watched(), on_cpu:
        dtype = torch.get_default_dtype()
        found = (
            require_source(target)
            if target.endswith(CODE_SUFFIXES)
            else _module_or_file(target, wanted)
        )
        loaded = load(found, wanted, given, options) if isinstance(found, Path) else None
        module = loaded.module if loaded else found
        assert isinstance(module, ModuleType)
        if torch.get_default_dtype() != dtype:
            _dtypes[module.__name__] = torch.get_default_dtype()
        imported = Imported(
            _find(module, target, attribute), module, dtype=_dtypes.get(module.__name__)
        )
    guard.enable()
    return _described(imported, loaded, options) if loaded else imported


def _described(imported: Imported, loaded: LoadedScript, options: Mapping[str, Any]) -> Imported:
    project, pruned = loaded.project, loaded.changes.pruned
    script, names = project.scripts[pruned.program.entry], vars(loaded.module)
    needed = pruned.needed(script.source)
    own = needed - script.imported
    lacking = {name for name in own if isinstance(names.get(name), Absent)}
    parsed = {name: names[name] for name in own if isinstance(names.get(name), argparse.Namespace)}
    return replace(
        imported,
        notes=loaded.notes,
        seeds=any(source.seeds for source in project.scripts),
        unbound=frozenset(pruned.unbound(script.source) & needed - names.keys() | lacking),
        parsed={name: list(vars(arguments)) for name, arguments in parsed.items()},
        definitions=tuple(value for name in sorted(own) if callable(value := names.get(name))),
        questions=tuple(loaded.changes.questions(project.namespace, options)),
        answered=frozenset(loaded.changes.keys(project.namespace, options)),
    )


def _find(module: ModuleType, target: str, attribute: str) -> Any:
    found: Any = module
    for name in attribute.split("."):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise RlzooError(f"{target} has no {attribute!r}.{nearest(name, public)}")
        found = getattr(found, name)
        if isinstance(found, Absent):
            raise AbsentError(f"cannot load {attribute} from {target}: {reason_for(found)}")
    return found


def _module_or_file(name: str, wanted: str) -> ModuleType | Path:
    """The module as Python imports it; or its file, if it is the user's own and does any work."""
    search_working_folder()
    if files := [] if name in sys.modules else own_files(name):
        # Its classes are then the very ones that a Python caller imports.
        if is_plain(files, wanted):
            with suppress(ImportError):
                return importlib.import_module(name)
        return files[-1]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise RlzooError(
            f"there is no module {name!r}. Install its package, or name a file: file.py:factory"
        ) from error


def load(
    path: Path, wanted: str, given: Mapping[str, Any], options: Mapping[str, Any]
) -> LoadedScript:
    while True:
        program = UserProgram(path, Neighbours(path))
        # An option may name one of the script's classes, as in `--set activation=Swish`.
        classes = [
            value for value in options.values() if isinstance(value, str) and value.isidentifier()
        ]
        pruned = Pruned(program, [wanted, *classes])
        _refuse_flax(pruned, wanted)
        _require_made(pruned, wanted)
        try:
            return _run(SkippedChanges(pruned, wanted), given, options)
        except PathChanged:
            continue


def is_plain(files: list[Path], wanted: str) -> bool:
    """Whether importing these files as Python would, the packages first, only defines things."""
    program = UserProgram(files[-1], Neighbours(files[-1], lend=False))
    for file in files[:-1]:
        program.add(file)
    sources = program.sources.values()
    units = [unit for source in sources for unit in source.units if not unit.in_main]
    if any(source.rewritten for source in sources) or not all(unit.is_idle for unit in units):
        return False
    pruned = Pruned(program, [wanted])
    lacking = pruned.unbound(program.entry) & pruned.needed(program.entry)
    return not lacking and not SkippedChanges(pruned, wanted).values


def _run(
    changes: SkippedChanges, given: Mapping[str, Any], options: Mapping[str, Any]
) -> LoadedScript:
    pruned = changes.pruned
    answers = [change.answers(options) for change in changes.values]
    runs = _runs.setdefault(
        (pruned.program.entry.path, repr((given, list(filter(None, answers))))), []
    )
    project = next((run for run in runs if _serves(run, pruned)), None)
    if project is not None and not _has_weights(project, changes):
        return LoadedScript(project, changes)

    def answer(project: Project, statement: ast.stmt) -> None:
        changes.answer(statement, project.namespace, options)

    project = Project(pruned, answer)
    with reporting() as notes:
        project.run(given)
    # A network of the script's own gets other weights from each caller, and the files that stand
    # in for those that it writes last only until the next import.
    # Its random values must follow each build's own seed.
    samples = any(pruned.outcomes.of(unit).samples for unit in pruned.kept)
    if not (notes or samples or _has_weights(project, changes)):
        runs.append(project)
    return LoadedScript(project, changes)


def _serves(run: Project, pruned: Pruned) -> bool:
    """Whether an earlier run was of the same files, and has run all that is needed now."""
    if run.program.sources != pruned.program.sources:
        return False
    ran = (unit for unit in pruned.kept if unit.source in run.scripts)
    return all(unit.statement in run.scripts[unit.source].chosen for unit in ran)


def _has_weights(project: Project, changes: SkippedChanges) -> bool:
    return any(weights_in(value_at(each, project.namespace)) for each in changes.variables())


def _refuse_flax(pruned: Pruned, wanted: str) -> None:
    """From the source alone, so that nobody installs JAX only to be told this."""
    bases = pruned.outcomes.installed_bases(pruned.program.entry, wanted)
    if bases & {"flax.linen.Module", "flax.nnx.Module"} and "torch.nn.Module" not in bases:
        raise RlzooError(f"{wanted} {IS_FLAX}")


def _require_made(pruned: Pruned, wanted: str) -> None:
    """Refuse a network that only training makes, or a function that returns one."""
    entry, names = pruned.program.entry, {wanted}
    for function in entry.definitions(wanted):
        if isinstance(function, FUNCTIONS):
            body = actions(function, called=True)
            names |= body.returns - body.local - body.rebinds
    for name in sorted(names):
        makers = entry.binders.get(name, [])
        if makers and not any(map(pruned.may_run, makers)):
            why = "is under the main guard" if makers[0].in_main else "would train"
            raise AbsentError(
                f"cannot load {wanted} from {entry.path}: line {makers[0].statement.lineno}, which "
                f"makes {name}, {why}. Name its class, and give a network its --weights FILE."
            )
