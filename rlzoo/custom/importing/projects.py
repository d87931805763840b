"""Running a program's files under private names, so that each project has its own neighbours."""

import builtins
import hashlib
import importlib
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rlzoo.custom.importing.actions import EVERYTHING
from rlzoo.custom.importing.neighbours import child, file_of, usual_spec
from rlzoo.custom.importing.pruning import Pruned
from rlzoo.custom.importing.script import Script
from rlzoo.custom.importing.source import SourceFile
from rlzoo.custom.importing.stand_ins import AsGym
from rlzoo.guard.callers import PRIVATE
from rlzoo.guard.scope import guard

_numbers = itertools.count()


class PathChanged(BaseException):
    """The script has put a folder on sys.path and imports from it, so it has more files to read."""


class Project:
    """One run of a program."""

    def __init__(self, pruned: Pruned, after: Callable[["Project", Any], None]) -> None:
        """`after` is called with each top-level statement, whether it ran or was left out."""
        self.pruned, self.program, self.after = pruned, pruned.program, after
        self.number = next(_numbers)
        #: By place.
        self.modules: dict[Path, ModuleType] = {}
        #: The files that ran, the script first.
        self.scripts: dict[SourceFile, Script] = {}
        self.finished = False
        # For each module, the files that ran for it: its own, and those that it imported.
        self._behind: dict[ModuleType, list[Script]] = {}

    def run(self, given: Mapping[str, Any]) -> ModuleType:
        try:
            return self._run(self.program.entry.path, self.program.entry, given)
        finally:
            self.finished = True
            self.program.neighbours.follow_path()

    def namespace(self, source: SourceFile) -> dict[str, Any]:
        return self.scripts[source].namespace if source in self.scripts else {}

    def _name(self, place: Path) -> str:
        """A name in a package that stands for its folder, so that its classes can be pickled."""
        stem = place.name if place.is_dir() else place.name.rsplit(".py")[0].replace(".", "_")
        return f"{self._folder(place.parent).__name__}.{stem}"

    def _folder(self, folder: Path) -> ModuleType:
        name = f"{PRIVATE}{hashlib.sha256(bytes(folder)).hexdigest()[:12]}_{self.number}"
        if name not in sys.modules:
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(folder)]
        return sys.modules[name]

    def _run(self, place: Path, source: SourceFile, given: Mapping[str, Any]) -> ModuleType:
        # A notebook's suffix has no loader of its own.
        loader = SourceFileLoader(self._name(place), str(source.path))
        spec = spec_from_file_location(loader.name, source.path, loader=loader)
        assert spec is not None
        module = self.modules[place] = sys.modules[spec.name] = module_from_spec(spec)
        script = self.scripts[source] = Script(source, self.pruned, self.namespace)
        behind = self._behind[module] = [script]

        def own_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            # Compiled code imports through the builtins of whoever called it, and passes a list.
            if isinstance(fromlist, list):
                return builtins.__import__(name, globals, locals, fromlist, level)
            guarded = sys._getframe(1).f_lineno in source.guarded
            return self._import(behind, name, fromlist or (), level, guarded)

        # Only this file sees these builtins, so installed libraries import as they always do.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": own_import}
        try:
            script.run(module, given, lambda statement: self.after(self, statement))
        except BaseException:
            del self.modules[place], self.scripts[source], sys.modules[spec.name]
            raise
        return module

    def _import(
        self, scripts: list[Script], name: str, names: Sequence[str], level: int, guarded: bool
    ) -> Any:
        parts, neighbours = name.split(".") if name else [], self.program.neighbours
        neighbours.follow_path()
        if level:
            place: Path | None = scripts[0].source.path.parents[level - 1]
        elif (place := neighbours.find(parts.pop(0))) is None:
            return _installed(name, names, guarded)
        assert place is not None
        # A relative import runs its package's `__init__.py` only if it needs that.
        skips = (
            level and place not in self.modules and all(child(place, n) for n in parts[:1] or names)
        )
        chain = [self._folder(place) if skips else self._load(place)]
        for part in parts:
            if (inner := self._child(chain[-1], part)) is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            chain.append(inner)
        module = chain[-1]
        listed = getattr(module, "__all__", ()) if "*" in names else names
        chain += filter(None, (self._child(module, n) for n in listed if not hasattr(module, n)))
        chain += [x for n in listed if isinstance(x := vars(module).get(n), ModuleType)]
        used = [other for each in chain for other in self._behind.get(each, ())]
        if guarded and (missing := [m for other in used for m in other.missing]):
            raise ModuleNotFoundError(f"No module named {missing[0]!r}", name=missing[0])
        scripts.extend(other for other in dict.fromkeys(used) if other not in scripts)
        return module if names else chain[0]

    def _child(self, parent: ModuleType, name: str) -> ModuleType | None:
        folders = (Path(folder).resolve() for folder in getattr(parent, "__path__", []))
        if (place := next(filter(None, (child(f, name) for f in folders)), None)) is None:
            return None
        is_new = place not in self.modules
        module = self._load(place)
        if is_new or name not in vars(parent):
            setattr(parent, name, module)
        return module

    def _load(self, place: Path) -> ModuleType:
        if place in self.modules:
            return self.modules[place]
        file = file_of(place)
        if file and (module := _imported_by_caller(file)):
            self.modules[place] = module
        elif file:
            return self._run(place, self._planned(file), {})
        elif place.is_dir():
            name = self._name(place)
            self.modules[place] = sys.modules[name] = ModuleType(name)
            self.modules[place].__path__ = [str(place)]
        else:
            name = f"{self._folder(place.parent).__name__}.{place.name.partition('.')[0]}"
            self.modules[place] = importlib.import_module(name)
        return self.modules[place]

    def _planned(self, file: Path) -> SourceFile:
        if file not in self.program.sources:
            if not self.finished and self.program.is_outdated():
                raise PathChanged
            # Nothing showed that it would be imported, so any of its names may be used.
            self.pruned.extend(self.program.add(file), [EVERYTHING])
        return self.program.sources[file]


def _imported_by_caller(file: Path) -> ModuleType | None:
    """The module of this file, if a Python caller has imported it. Its state then holds."""
    parts = file.parent.parts if file.name == "__init__.py" else (*file.parent.parts, file.stem)
    for start in range(1, len(parts)):
        module = sys.modules.get(".".join(parts[start:]))
        if module and Path(getattr(module, "__file__", None) or "").resolve() == file:
            if file.name != "__init__.py":
                return module
            # Its modules that are not imported yet become attributes of a copy.
            package = ModuleType(module.__name__)
            vars(package).update(vars(module))
            return package
    return None


def _installed(name: str, names: Sequence[str], guarded: bool) -> Any:
    """The usual import, but with Gymnasium's spaces for Gym's, and all of it if Gym is absent."""
    package, dot, rest = name.partition(".")
    if package != "gym" or (guarded and usual_spec("gym") is None):
        module = builtins.__import__(name, fromlist=names)
        guard.enable()
        return module
    if usual_spec("gym") is None or (names and rest.startswith("spaces")):
        try:
            return AsGym(builtins.__import__(f"gymnasium{dot}{rest}", fromlist=names))
        except ModuleNotFoundError:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name) from None
    module = builtins.__import__(name, fromlist=names)
    if module.__name__ != "gym":
        return module
    view, spaces = ModuleType("gym"), importlib.import_module("gymnasium.spaces")
    vars(view).update(vars(module), spaces=spaces, Space=spaces.Space)
    return view
