"""Finding the files of a user's project, without running any.

A place is a module's file, or the folder of a package.
"""

import importlib
import re
import stat
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlzoo.blame import is_installed
from rlzoo.catalog.notebooks import code_in

_TOPS = (".git", "pyproject.toml", "setup.py")
_LEVELS = 6

# Folders that are on sys.path only for some project's sake, which the others must not search.
_lent: set[str] = set()
# For each script, the folders that it was seen to put on sys.path.
_added: dict[Path, list[str]] = {}


class Neighbours:
    """The files that one script can import, from its folder or from those above it."""

    def __init__(self, script: Path, *, lend: bool = True) -> None:
        folder = script.parent
        self.script, self.folder = script, str(folder)
        self.above: list[str] = []
        for inner in [folder, *folder.parents][:_LEVELS]:
            # Anyone can put a file into a shared folder such as /tmp.
            shared = inner.parent.stat().st_mode & stat.S_ISVTX or len(inner.parts) <= 2
            if shared or any((inner / top).exists() for top in _TOPS):
                break
            self.above.append(str(inner.parent))
        # It stays there, since importlib, pickle and Gymnasium's registry search only sys.path.
        if lend and self.folder not in sys.path:
            sys.path.insert(0, self.folder)
            _lent.add(self.folder)
        self.usual = list(sys.path)
        self.added = _added.setdefault(script, [])
        self._found: dict[str, Path | None] = {}
        importlib.invalidate_caches()

    def follow_path(self) -> bool:
        """Take in the folders that the script has put on sys.path. Returns whether any is new."""
        own = [str(entry) for entry in sys.path if sys.path.count(entry) > self.usual.count(entry)]
        _lent.update(entry for entry in own if entry not in self.usual)
        new = [entry for entry in dict.fromkeys(own) if entry not in self.added]
        if new:
            self.added += new
            self._found.clear()
        return bool(new)

    def find(self, name: str) -> Path | None:
        """The place of a top-level module of the user's, or None to import it as usual."""
        if name not in self._found:
            self._found[name] = self._search(name)
        return self._found[name]

    def _search(self, name: str) -> Path | None:
        usual = usual_spec(name)
        holder = _holder(usual) if usual else None
        installed = usual is not None and (holder is None or is_installed(holder / name))
        if name in sys.modules and (installed or usual is None):
            return None
        others = [entry for entry in self.usual if entry not in _lent]
        folders = [self.folder, *self.added, *([] if installed else [*self.above, *others])]
        places = [place for f in folders if (place := child(Path(f).resolve(), name))]
        found = [place for place in places if place.is_file() or file_of(place)]
        # A folder without __init__.py may as well hold logs, as `wandb` does.
        if not installed:
            found += filter(_holds_code, places)
        if len(found) > 1 and found[0].is_file() and self._means_the_package(name, found[0]):
            found = [place for place in found if place in self.script.parents] or found
        if found:
            return None if is_installed(found[0]) and holder == found[0].parent else found[0]
        if not installed and usual and (str(holder) in _lent or usual.origin is None):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        # An editable install may be found by a hook, and not on sys.path.
        return child(holder, name) if holder and not installed else None

    def _means_the_package(self, name: str, file: Path) -> bool:
        """Whether `ppo` is the package above ppo/ppo.py, and not that file.

        No script imports itself, and only a package has modules such as `ppo.networks`.
        """
        if file == self.script or name not in self.script.parent.parts:
            return file == self.script
        dotted = re.compile(rf"(?m)^\s*(from|import) +{name}\.\w".encode())
        return any(dotted.search(code_in(each)) for each in (self.script, file))


def own_files(name: str) -> list[Path]:
    """The files that importing a module runs, its packages' first. Empty if it is installed."""
    top, *parts = name.split(".")
    spec = usual_spec(top)
    places = [child(folder, top) if spec and (folder := _holder(spec)) else None]
    for part in parts:
        places.append(places[-1] and child(places[-1], part))
    if places[-1] is None or not file_of(places[-1]) or is_installed(places[-1]):
        return []
    return [file for place in places if place and (file := file_of(place))]


def child(folder: Path, name: str) -> Path | None:
    """The place of the module `name` in a folder."""
    spec = PathFinder.find_spec(name, [str(folder)]) if name.isidentifier() else None
    if spec is None:
        return None
    return folder / name if spec.submodule_search_locations is not None else Path(str(spec.origin))


def file_of(place: Path) -> Path | None:
    """The Python source that importing a place runs, if it has one."""
    file = place / "__init__.py" if place.is_dir() else place
    return file if file.suffix == ".py" and file.is_file() else None


def usual_spec(name: str) -> ModuleSpec | None:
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
