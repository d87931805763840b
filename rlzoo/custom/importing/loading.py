"""Loading one name from a script: choosing the statements, and running them if need be."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from rlzoo.custom.importing.actions import actions
from rlzoo.custom.importing.doubts import Doubts
from rlzoo.custom.importing.neighbours import Neighbours
from rlzoo.custom.importing.program import Program
from rlzoo.custom.importing.projects import PathChanged, Project
from rlzoo.custom.importing.pruning import Pruned
from rlzoo.custom.importing.stand_ins import AbsentError
from rlzoo.custom.importing.statements import FUNCTIONS
from rlzoo.custom.importing.values import value_at, weights_in
from rlzoo.guard.scope import reporting

# The runs that may serve again, by their script and the values that they were given.
_runs: dict[tuple[Path, str], list[Project]] = {}


@dataclass(frozen=True)
class Loaded:
    project: Project
    doubts: Doubts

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


def load(path: Path, wanted: str, given: Mapping[str, Any], options: Mapping[str, Any]) -> Loaded:
    while True:
        program = Program(path, Neighbours(path))
        # An option may name one of the script's classes, as in `--set activation=Swish`.
        classes = [
            value for value in options.values() if isinstance(value, str) and value.isidentifier()
        ]
        pruned = Pruned(program, [wanted, *classes])
        _require_made(pruned, wanted)
        try:
            return _run(Doubts(pruned, wanted), given, options)
        except PathChanged:
            continue


def is_plain(files: list[Path], wanted: str) -> bool:
    """Whether importing these files as Python would, the packages first, only defines things."""
    program = Program(files[-1], Neighbours(files[-1], lend=False))
    for file in files[:-1]:
        program.add(file)
    sources = program.sources.values()
    units = [unit for source in sources for unit in source.units if not unit.in_main]
    if any(source.rewritten for source in sources) or not all(unit.is_idle for unit in units):
        return False
    pruned = Pruned(program, [wanted])
    lacking = pruned.unbound(program.entry) & pruned.needed(program.entry)
    return not lacking and not Doubts(pruned, wanted).values


def _run(doubts: Doubts, given: Mapping[str, Any], options: Mapping[str, Any]) -> Loaded:
    pruned = doubts.pruned
    answers = [doubt.answers(options) for doubt in doubts.values]
    runs = _runs.setdefault(
        (pruned.program.entry.path, repr((given, list(filter(None, answers))))), []
    )
    project = next((run for run in runs if _serves(run, pruned)), None)
    if project is not None and not _has_weights(project, doubts):
        return Loaded(project, doubts)

    def answer(project: Project, statement: ast.stmt) -> None:
        doubts.answer(statement, project.namespace, options)

    project = Project(pruned, answer)
    with reporting() as notes:
        project.run(given)
    # A network of the script's own gets other weights from each caller, and the files that stand
    # in for those that it writes last only until the next import.
    if not notes and not _has_weights(project, doubts):
        runs.append(project)
    return Loaded(project, doubts)


def _serves(run: Project, pruned: Pruned) -> bool:
    """Whether an earlier run was of the same files, and has run all that is needed now."""
    if run.program.sources != pruned.program.sources:
        return False
    ran = (unit for unit in pruned.kept if unit.source in run.scripts)
    return all(unit.statement in run.scripts[unit.source].chosen for unit in ran)


def _has_weights(project: Project, doubts: Doubts) -> bool:
    return any(weights_in(value_at(each, project.namespace)) for each in doubts.variables())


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
