"""Choosing the top-level statements to run: those that the wanted names depend on, and no others.

A statement is needed if it gives a needed variable its value, or changes that value. One that
trains never runs.
"""

import ast
import builtins
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from rlzoo.custom.importing.actions import EVERYTHING
from rlzoo.custom.importing.outcomes import Outcomes
from rlzoo.custom.importing.program import UserProgram, VariablePath
from rlzoo.custom.importing.source import SourceFile, Unit
from rlzoo.custom.importing.statements import CALLED, IMPORTS, Effects, dotted, first, last

#: Packages that report on a run, and change nothing in a network.
REPORTING = re.compile(
    r"(matplotlib|pylab|seaborn|plotly|wandb|mlflow|tensorboardX?|torch\.utils\.tensorboard"
    r"|IPython|imageio|moviepy)\b"
)
# What decides where later lines find things, and in which dtype they build.
_SETTING_UP = re.compile(
    r"(os\.environ|sys\.(path|modules|argv))\b(?!.*\.(get|copy|index)$).*|os\.(chdir|putenv)"
    r"|site\.addsitedir|.*\.load_dotenv|torch\.set_(default_(dtype|tensor_type)|grad_enabled)"
    r"|(?!atexit|faulthandler|os\.|torch\.).*\.register\w*"
)
_CONFIGURING = re.compile(r"(set_|config|parse_config|bind_|use_|init)\w*")
_OF_THE_PROCESS = re.compile(r"(sys|logging|warnings|torch\.backends)\.")
# With these, code can reach a name that it never spells.
_DYNAMIC = re.compile(r"(globals|eval|exec)\.\(\).*|sys\.modules\.\[\].*")
ALWAYS = math.inf


@dataclass
class Dependencies:
    """The statements behind some names, in all the files of a program."""

    program: UserProgram
    #: Whether a statement may join, and what it then reads.
    admits: Callable[[Unit], bool]
    reading: Callable[[Unit], Effects]
    #: The statements that change each variable.
    changers: dict[VariablePath, list[Unit]]
    units: set[Unit] = field(default_factory=set)
    #: Each variable that is read, with the last place in its own file at which it is.
    read_until: dict[VariablePath, float] = field(default_factory=dict)

    def add(self, units: Iterable[Unit] = (), names: Iterable[VariablePath] = ()) -> None:
        pending = [*units]
        for source, path in names:
            assert source is not None
            pending += self._read(source, path, ALWAYS)
        while pending:
            unit = pending.pop()
            if unit in self.units or not self.admits(unit):
                continue
            self.units.add(unit)
            pending += unit.around
            if not isinstance(unit.statement, (*IMPORTS, ast.Raise)):
                pending += unit.tried
            own = self.reading(unit)
            for path in own.now:
                pending += self._read(unit.source, path, unit.index)
            for path in own.later | _spelt(unit):
                pending += self._read(unit.source, path, ALWAYS)

    def _read(self, source: SourceFile, path: str, place: float) -> Iterator[Unit]:
        for target in self.program.resolve(
            source, EVERYTHING if _DYNAMIC.fullmatch(path) else path
        ):
            variable, until = target.variable, place if target.source is source else ALWAYS
            if self.read_until.get(variable, -1) >= until:
                continue
            self.read_until[variable] = until
            if (home := variable.source) is None:
                continue
            if variable.path == EVERYTHING:
                for name in home.binders.keys() - {EVERYTHING}:
                    yield from self._read(home, name, until)
            yield from (unit for unit in home.binders.get(variable.path, ()) if unit.index < until)
            # An object may be held by another, so it matters what is done to it at any time.
            yield from self.changers.get(variable, ())
            yield from self.changers.get(VariablePath(home, EVERYTHING), ())


def _spelt(unit: Unit) -> set[str]:
    """The classes that a statement names in text, as an annotation or an entry point does."""
    texts = (node.value for node in ast.walk(unit.code) if isinstance(node, ast.Constant))
    names = {text.rpartition(":")[2] for text in texts if isinstance(text, str)}
    return {
        n for n in names if any(isinstance(d, ast.ClassDef) for d in unit.source.definitions(n))
    }


class Pruned:
    """What to run of each file of a program, for these names in its script."""

    def __init__(self, program: UserProgram, wanted: Iterable[str]) -> None:
        self.program, self.outcomes = program, Outcomes(program)
        self.changers: dict[VariablePath, list[Unit]] = {}
        self._closure = Dependencies(
            program, self.may_run, lambda unit: unit.effects, self.changers
        )
        #: The statements that run.
        self.kept = self._closure.units
        self._units: list[Unit] = []
        self.extend(program.entry, wanted)

    def may_run(self, unit: Unit) -> bool:
        blocks = (*unit.around, unit)
        return not unit.in_main and not any(self.outcomes.of(each).trains for each in blocks)

    def extend(self, source: SourceFile, wanted: Iterable[str]) -> None:
        """Also keep what these names need. The program may have gained files."""
        known = {unit.source for unit in self._units}
        new = [other for other in self.program.sources.values() if other not in known]
        for unit in (unit for other in new for unit in other.units if not unit.in_main):
            self._units.append(unit)
            for variable in self.changed_by(unit):
                self.changers.setdefault(variable, []).append(unit)
        hooks = [VariablePath(other, name) for other in new for name in ("__all__", "__getattr__")]
        self._closure.add(names=[*hooks, *(VariablePath(source, name) for name in wanted)])
        while more := self._indirect():
            self._closure.add(more)

    def changed_by(self, unit: Unit) -> set[VariablePath]:
        """The user's variables whose values it may change, other than by binding them itself."""
        found = self.outcomes.of(unit).targets
        return {target.variable for target, how in found if target.source and how != "runs"}

    def _indirect(self) -> list[Unit]:
        """The statements that the kept ones depend on through no variable."""
        drawing = [unit for unit in self.kept if self.outcomes.of(unit).samples]
        seeded = any(self.outcomes.of(unit).seeds for unit in self._units if self.may_run(unit))
        found = []
        for unit in self._units:
            if unit in self.kept or not self.may_run(unit):
                continue
            outcome = self.outcomes.of(unit)
            own = [other for other in drawing if other.source is unit.source]
            # After a seed, each sample decides what the later ones get.
            before_a_draw = any(other.index > unit.index for other in own)
            decides = outcome.seeds and (before_a_draw or len(own) < len(drawing))
            decides = decides or (seeded and outcome.samples and before_a_draw)
            if decides or _always_runs(unit) or self._sets_up_a_library(unit):
                found.append(unit)
        return found

    def _sets_up_a_library(self, unit: Unit) -> bool:
        outcome = self.outcomes.of(unit)
        assigned = {t.path for t, how in outcome.targets if t.source is None and how == "changes"}
        assigned = {path for path in assigned if CALLED not in path}
        called = {path for path in outcome.library if CALLED not in path}
        for path in assigned | called:
            package = first(path)
            if path.startswith("os.environ") and not self._environment_is_read_after(unit):
                continue
            if _SETTING_UP.fullmatch(path):
                return True
            if REPORTING.match(path) or _OF_THE_PROCESS.match(path):
                continue
            is_basic = package in ("torch", "numpy", *sys.stdlib_module_names)
            is_used = VariablePath(None, package) in self._closure.read_until
            if path in assigned and (is_basic or is_used):
                return True
            if is_used and not is_basic and _CONFIGURING.fullmatch(last(path)):
                return True
        return False

    def _environment_is_read_after(self, unit: Unit) -> bool:
        """Whether a change to os.environ is worth running the whole function that makes it."""
        if "os" in unit.effects.reads:
            return True
        for other in self.kept:
            is_later = other.source is unit.source and other.index > unit.index
            paths = other.effects.later | other.effects.now if other.effects.binds else ()
            if is_later and isinstance(other.statement, IMPORTS):
                return True
            if any("environ" in path or "getenv" in path for path in paths):
                return True
        return False

    def needed(self, source: SourceFile) -> set[str]:
        return {name for home, name in self._closure.read_until if home is source}

    def unbound(self, source: SourceFile) -> set[str]:
        """Names that a file reads, and that no statement of it that runs binds."""
        bound = {name for unit in self.kept if unit.source is source for name in unit.effects.binds}
        read = {name for unit in source.units if not unit.in_main for name in unit.effects.reads}
        later = {name for name in source.imports if name not in source.binders}
        return {n for n in read - bound - later if n[:2] != "__" and not hasattr(builtins, n)}

    def left_out(self, source: SourceFile) -> list[Unit]:
        return [unit for unit in source.units if unit not in self.kept and not unit.in_main]


def _always_runs(unit: Unit) -> bool:
    """Imports do, since a package may register things, and so does what makes an import fail."""
    if isinstance(raised := unit.statement, ast.Raise):
        asks = any(isinstance(block.statement, ast.If) for block in unit.around)
        kind = dotted(raised.exc) if raised.exc else ""
        return not asks or kind in ("ImportError", "ModuleNotFoundError")
    return isinstance(unit.statement, IMPORTS)
