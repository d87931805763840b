"""The imports of a user's files: each project finds its own neighbours, under private names."""

import builtins
import hashlib
import importlib
import stat
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rlzoo.blame import is_installed
from rlzoo.custom.importing.script import Script
from rlzoo.custom.importing.stand_ins import AsGym

_TOPS = (".git", "pyproject.toml", "setup.py")
_LEVELS = 6

# Folders that are on sys.path only for some project's sake, which the others must not search.
_lent: set[str] = set()
# For each module, the files that ran for it: its own, and those that it imported.
_scripts: dict[str, list[Script]] = {}


def scripts_of(module: ModuleType) -> list[Script]:
    return _scripts.get(module.__name__, [])


def private_name(folder: Path, name: str) -> str:
    """`name` in a package that stands for the folder, so that its classes can be pickled."""
    package = "_rlzoo_" + hashlib.sha256(bytes(folder)).hexdigest()[:12]
    if package not in sys.modules:
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(folder)]
    return f"{package}.{name}".rstrip(".")


class Project:
    """The files that one script imports, from its folder or from those above it."""

    def __init__(self, folder: Path) -> None:
        self.folder = str(folder)
        self.above: list[str] = []
        for inner in [folder, *folder.parents][:_LEVELS]:
            # Anyone can put a file into a shared folder such as /tmp.
            shared = inner.parent.stat().st_mode & stat.S_ISVTX or len(inner.parts) <= 2
            if shared or any((inner / top).exists() for top in _TOPS):
                break
            self.above.append(str(inner.parent))
        # It stays there, since importlib, pickle and Gymnasium's registry search only sys.path.
        if self.folder not in sys.path:
            sys.path.insert(0, self.folder)
            _lent.add(self.folder)
        self.usual = list(sys.path)
        importlib.invalidate_caches()

    def run(self, script: Script, name: str, given: Mapping[str, Any]) -> ModuleType:
        spec = spec_from_file_location(name, script.path)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)
        _scripts[name] = [script]

        def own_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            # Compiled code imports through the builtins of whoever called it, and passes a list.
            if isinstance(fromlist, list):
                return builtins.__import__(name, globals, locals, fromlist, level)
            guarded = sys._getframe(1).f_lineno in script.guarded
            return self._import(_scripts[spec.name], name, fromlist or (), level, guarded)

        # Only this file sees these builtins, so installed libraries import as they always do.
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": own_import}
        try:
            script.run(module, given)
        except BaseException:
            sys.modules.pop(name, None)
            raise
        finally:
            _lent.update(entry for entry in sys.path if entry not in self.usual)
        return module

    def _import(
        self, scripts: list[Script], name: str, names: Sequence[str], level: int, guarded: bool
    ) -> Any:
        script, parts = scripts[0], name.split(".") if name else []
        if level:
            chain = [self._package(script.path.parents[level - 1], parts[:1] or names)]
        elif folder := self._folder_of(parts[0]):
            chain = [sys.modules[private_name(folder, "")]]
        else:
            return _installed(name, names, guarded)
        for part in parts:
            if (child := self._child(chain[-1], part)) is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            chain.append(child)
        module = chain[-1]
        listed = getattr(module, "__all__", ()) if "*" in names else names
        chain += filter(None, (self._child(module, n) for n in listed if not hasattr(module, n)))
        chain += [x for n in listed if isinstance(x := vars(module).get(n), ModuleType)]
        used = [other for each in chain for other in scripts_of(each)]
        if guarded and (missing := [m for other in used for m in other.missing]):
            raise ModuleNotFoundError(f"No module named {missing[0]!r}", name=missing[0])
        scripts.extend(other for other in dict.fromkeys(used) if other not in scripts)
        return module if names else chain[1]

    def _package(self, folder: Path, names: Sequence[str]) -> ModuleType:
        """What a relative import starts from. Its `__init__.py` runs only if that is needed."""
        files = all(PathFinder.find_spec(name, [str(folder)]) for name in names)
        if not files or private_name(folder.parent, folder.name) in sys.modules:
            parent = sys.modules[private_name(folder.parent, "")]
            if package := self._child(parent, folder.name):
                return package
        return sys.modules[private_name(folder, "")]

    def _child(self, parent: ModuleType, name: str) -> ModuleType | None:
        spec = PathFinder.find_spec(name, list(getattr(parent, "__path__", [])))
        if spec is None:
            return None
        full = private_name(_holder(spec), name)
        if full in sys.modules:
            module = sys.modules[full]
            vars(parent).setdefault(name, module)
            return module
        if spec.origin is None:
            module = sys.modules[full] = ModuleType(full)
            module.__path__ = [str(_holder(spec) / name)]
        elif spec.origin.endswith(".py"):
            module = self.run(Script(Path(spec.origin), None), full, {})
        else:
            module = importlib.import_module(full)
        setattr(parent, name, module)
        return module

    def _folder_of(self, name: str) -> Path | None:
        """The user's folder that has this top-level module, or None to import it as usual."""
        usual = _usual_spec(name)
        place = _holder(usual) if usual else None
        installed = usual is not None and (place is None or is_installed(place / name))
        if name in sys.modules and (installed or usual is None):
            return None
        added = [entry for entry in sys.path if entry not in self.usual]
        others = [entry for entry in self.usual if entry not in _lent]
        folders = [self.folder, *added, *([] if installed else [*self.above, *others])]
        specs = [PathFinder.find_spec(name, [str(Path(f).resolve())]) for f in folders]
        found = [spec for spec in specs if spec and spec.origin]
        # A folder without __init__.py may as well hold logs, as `wandb` does.
        if not installed:
            found += [spec for spec in specs if spec and _holds_code(_holder(spec) / name)]
        if found:
            holder = _holder(found[0])
            return None if name in sys.modules and holder == place else holder
        if not installed and usual and (str(place) in _lent or usual.origin is None):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return None


def _usual_spec(name: str) -> ModuleSpec | None:
    with suppress(ValueError):
        return find_spec(name)
    return None


def _holder(spec: ModuleSpec) -> Any:
    """The folder that a module or a package is in; None for one that is built in."""
    places = list(
        spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
    )
    return Path(str(places[0])).parent.resolve() if places else None


def _holds_code(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("*.py", "*/*.py", "*/*/*.py"))


def _installed(name: str, names: Sequence[str], guarded: bool) -> Any:
    """The usual import, but with Gymnasium's spaces for Gym's, and all of it if Gym is absent."""
    package, dot, rest = name.partition(".")
    if package != "gym" or (guarded and _usual_spec("gym") is None):
        return builtins.__import__(name, fromlist=names)
    if _usual_spec("gym") is None or (names and rest.startswith("spaces")):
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
