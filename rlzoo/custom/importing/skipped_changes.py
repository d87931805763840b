"""Values that a network reads, and that a statement which never runs would have changed.

Training loops and the main guard are such statements. The network may have been trained with either
value, so each becomes a question, which `--set NAME=VALUE` answers.
"""

import argparse
import ast
import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rlzoo.catalog.arguments import harmless, meaning
from rlzoo.custom.importing.outcomes import Method
from rlzoo.custom.importing.program import (
    MISSING,
    Namespaces,
    VariablePath,
    set_at,
    value_at,
    weights_in,
)
from rlzoo.custom.importing.pruning import ALWAYS, Dependencies, Pruned
from rlzoo.custom.importing.source import SourceFile, Unit
from rlzoo.custom.importing.stand_ins import Absent, Deferred
from rlzoo.custom.importing.statements import (
    ANY_ITEM,
    CALLED,
    FUNCTIONS,
    Effects,
    effects,
    first,
    last,
    path_of,
)
from rlzoo.questions import Question
from rlzoo.vocabulary import UPDATING, opens_with

#: The answer that leaves a variable as the statements that did run made it.
INITIAL = "initial"


@dataclass(frozen=True)
class SkippedChange:
    #: The path of the value, which is also the key of its option.
    target: VariablePath
    #: The statement that would have changed it.
    unit: Unit
    #: Whether that assigns to the path, and does not change the object in some other way.
    assigned: bool

    def answers(self, options: Mapping[str, Any]) -> dict[str, Any]:
        key = self.target.path
        return {k: value for k, value in options.items() if f"{k}.".startswith(f"{key}.")}


class SkippedChanges:
    """The skipped statements that would have changed what the name `wanted` depends on."""

    def __init__(self, pruned: Pruned, wanted: str) -> None:
        self.pruned, program = pruned, pruned.program
        skipped = [
            unit
            for source in program.sources.values()
            for unit in source.units
            if not pruned.may_run(unit) and (source is program.entry or not unit.in_main)
        ]
        #: The attributes, keys and parameters that building and acting spell.
        self._words: set[str] = set()
        #: The variables that a method reads when the network is called.
        self._in_methods: set[VariablePath] = set()
        self._live = Dependencies(
            program, pruned.kept.__contains__, self._deciding, pruned.changers
        )
        self._live.add(names=[VariablePath(program.entry, wanted)])
        self.values = [change for unit in skipped for change in self._changed_by(unit)]
        self._training = [unit for unit in skipped if pruned.outcomes.of(unit).trains]

    def variables(self) -> list[VariablePath]:
        return [variable for variable in self._live.read_until if variable.source]

    def _deciding(self, unit: Unit) -> Effects:
        """What a statement reads for building and acting: of a class, not what only trains."""
        code = unit.code
        if isinstance(code, ast.ClassDef):
            code = copy.copy(kind := code)
            code.body = self._acting_part(unit.source, kind)
            for method in code.body:
                if isinstance(method, FUNCTIONS) and method.name != "__init__":
                    for path in effects(method, deciding=True).later:
                        found = self.pruned.program.resolve(unit.source, path)
                        self._in_methods |= {target.variable for target in found}
        self._words |= _words(code)
        return effects(code, deciding=True)

    def _acting_part(self, source: SourceFile, kind: ast.ClassDef) -> list[ast.stmt]:
        others = [
            part
            for part in kind.body
            if isinstance(part, FUNCTIONS) and part.name != "__init__"
            if opens_with(part.name, UPDATING | {"log"})
            or self.pruned.outcomes.of_calling(Method(source, part, kind)).trains
        ]
        body = [part for part in kind.body if part not in others]
        for part in body:
            paths = {path_of(node) for node in ast.walk(part) if isinstance(node, ast.Attribute)}
            body += [m for m in others if f"self.{m.name}" in paths and m not in body]
        return body

    def _read_after(self, variable: VariablePath, skipped: Unit) -> bool:
        """Whether the network reads the value that a statement leaves in a variable."""
        until = self._live.read_until.get(variable, -1)
        if variable.source is not skipped.source:
            return until == ALWAYS
        set_anew = any(
            unit in self.pruned.kept and not unit.around and variable.path not in unit.effects.reads
            for unit in skipped.source.binders.get(variable.path, ())
            if unit.index > skipped.index
        )
        return until > skipped.index and not set_anew

    def _changed_by(self, unit: Unit) -> Iterator[SkippedChange]:
        found = self.pruned.outcomes.of(unit).targets
        changed = {target for target, how in found if target.source and how == "changes"}
        # What a file has imported is changed where it comes from.
        changed = {
            t
            for t in changed
            if t.source and ("." not in t.path or first(t.path) not in t.source.imports)
        }
        if not isinstance(unit.statement, ast.Import | ast.ImportFrom):
            changed |= {VariablePath(unit.source, name) for name in unit.effects.binds}
        for target in sorted(changed, key=lambda target: target.path):
            steps = target.path.split(".")
            unknown = [n for n, step in enumerate(steps) if step in (CALLED, ANY_ITEM)]
            end = unknown[0] if unknown else len(steps)
            if unknown and steps[end] == CALLED:
                # The step before a call names a method, and no value.
                end -= 1
            path = ".".join(steps[:end])
            if end > 1:
                matters = target.variable in self._live.read_until and last(path) in self._words
            else:
                matters = self._read_after(target.variable, unit)
            if (
                matters
                and not harmless(last(path))
                and meaning(last(path)) not in ("device", "cuda")
            ):
                yield SkippedChange(VariablePath(target.source, path), unit, assigned=not unknown)

    def questions(self, namespaces: Namespaces, options: Mapping[str, Any]) -> list[Question]:
        """Those that `options` leave open, now that the kept statements have run."""
        found: dict[str, Question] = {}
        for change in self._weights(namespaces):
            found.setdefault(change.target.path, self._about_weights(change))
        for change in self.values:
            value, key = value_at(change.target, namespaces), change.target.path
            has_weights = bool(weights_in(value_at(change.target.variable, namespaces)))
            if weights_in(value):
                found.setdefault(key, self._about_weights(change))
            elif not (has_weights and change.unit in self._training) and _may_differ(change, value):
                found.setdefault(key, _about_value(change, value))
        answered = {k for k in found if any(f"{other}.".startswith(f"{k}.") for other in options)}
        return [question for key, question in found.items() if key not in answered]

    def keys(self, namespaces: Namespaces, options: Mapping[str, Any]) -> set[str]:
        """The keys of the options that answer one of its questions."""
        changes = [d for d in self.values if value_at(d.target, namespaces) is not MISSING]
        return {key for d in (*changes, *self._weights(namespaces)) for key in d.answers(options)}

    def _weights(self, namespaces: Namespaces) -> Iterator[SkippedChange]:
        """The variables that are read after a training statement which can reach their weights."""
        held = {
            v: weights for v in self.variables() if (weights := weights_in(value_at(v, namespaces)))
        }
        for unit in self._training if held else ():
            reach = Dependencies(self.pruned.program, lambda _: True, lambda u: u.effects, {})
            reach.add([unit])
            reached = (value_at(v, namespaces) for v in reach.read_until if v.source)
            trained = {id(x) for value in reached for x in weights_in(value) if x.requires_grad}
            for variable in sorted(held, key=lambda variable: variable.path):
                is_trained = not trained.isdisjoint(map(id, held[variable]))
                if is_trained and self._read_after(variable, unit):
                    yield SkippedChange(variable, unit, assigned=False)

    def _about_weights(self, change: SkippedChange) -> Question:
        key = change.target.path
        about = f"the weights of {key}, which {_where(change.unit)} would set"
        if change.target.variable in self._in_methods:
            # They are in no state dict of the network, so --weights would not reach them.
            return Question(f"{about}; load them at the top of the script", key, (INITIAL,))
        return Question(
            about, "weights", ("FILE",), alternatives=((key, INITIAL),), until_loaded=True
        )

    def answer(
        self, statement: ast.stmt, namespaces: Namespaces, options: Mapping[str, Any]
    ) -> None:
        """Set the values that `options` give, at the place of the statement that was skipped."""
        for change in self.values if options else ():
            if (*change.unit.around, change.unit)[0].statement is statement:
                for key, value in change.answers(options).items():
                    if value != INITIAL and value_at(change.target, namespaces) is not MISSING:
                        set_at(change.target._replace(path=key), value, namespaces)


def _words(code: ast.AST) -> set[str]:
    fields = (
        getattr(node, name, None) for node in ast.walk(code) for name in ("attr", "arg", "value")
    )
    return {text for text in fields if isinstance(text, str)}


def _assigned(change: SkippedChange) -> Any:
    """The literal that the statement assigns, if it is that plain."""
    match change.unit.statement:
        case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
            if value and last(path_of(target)) == last(change.target.path):
                with suppress(ValueError, TypeError):
                    return ast.literal_eval(value)
    return MISSING


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return 0 < len(value) <= 16 and all(map(_is_plain, value))
    return type(value) in (bool, int, float, str)


def _may_differ(change: SkippedChange, value: Any) -> bool:
    # A command line has its defaults, and playing in an environment leaves its spaces alone.
    if value is MISSING or issubclass(type(value), Absent | Deferred | argparse.Namespace):
        return False
    if hasattr(type(value), "step") and hasattr(type(value), "reset"):
        return False
    if not change.assigned and type(value) in (bool, int, float, str, tuple, type(None)):
        return False
    return not _is_plain(value) or value != _assigned(change)


def _about_value(change: SkippedChange, value: Any) -> Question:
    key, later = change.target.path, _assigned(change)
    about = f"the value of {key}, which {_where(change.unit)} would change"
    question = Question(about, key, (later if _is_plain(later) else "VALUE", value))
    if _is_plain(value):
        return question
    if value is None or isinstance(value, np.ndarray | np.generic | torch.Tensor | list | tuple):
        return replace(question, answers=(question.answers[0], INITIAL))
    return Question(about, f"{key}.NAME", ("VALUE",), alternatives=((key, INITIAL),))


def _where(unit: Unit) -> str:
    kind = "the main guard" if unit.in_main else "the training"
    return f"{kind} at line {unit.statement.lineno} of {unit.source.path.name}"
