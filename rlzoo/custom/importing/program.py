"""A script and the files that it imports, read as one: what each name in them stands for."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rlzoo.custom.importing.actions import EVERYTHING, actions
from rlzoo.custom.importing.neighbours import Neighbours, child, file_of
from rlzoo.custom.importing.source import Import, Source, read_source
from rlzoo.custom.importing.statements import ANY_ITEM, CALLED, FUNCTIONS, first


class Target(NamedTuple):
    """A path among the names of one file. Without a file, it starts at an installed package."""

    source: Source | None
    path: str

    @property
    def variable(self) -> "Target":
        return Target(self.source, first(self.path))


class Program:
    def __init__(self, script: Path, neighbours: Neighbours) -> None:
        self.neighbours = neighbours
        self.sources: dict[Path, Source] = {}
        self._resolved: dict[Target, set[Target]] = {}
        self._children: dict[tuple[Path, str], Path | None] = {}
        self._folders = len(neighbours.added)
        self.entry = self.add(script)

    def is_outdated(self) -> bool:
        """Whether the script has put folders on sys.path since its files were looked for."""
        return len(self.neighbours.added) > self._folders

    def add(self, file: Path) -> Source:
        """Read a file, and all of the user's that it may import."""
        source = self.sources[file] = read_source(file)
        for imported in (each for group in source.imports.values() for each in group):
            for place in self._places(source, imported):
                if (other := file_of(place)) and other not in self.sources:
                    # Importing it will say what is wrong, if anything does import it.
                    with suppress(SyntaxError, ValueError, OSError):
                        self.add(other)
        return source

    def _places(self, source: Source, imported: Import) -> Iterator[Path]:
        place, rest = self._start(source, imported, imported.module)
        for name in rest.split("."):
            if place is None:
                return
            yield place
            place = self._child(place, name)
        if place is not None:
            yield place

    def _start(self, source: Source, imported: Import, path: str) -> tuple[Path | None, str]:
        """The place of the user's that an import starts from, and what is left of `path` there."""
        if imported.level:
            folders = source.path.parents
            return folders[min(imported.level, len(folders)) - 1], path
        top, _, rest = path.partition(".")
        with suppress(ModuleNotFoundError):
            return self.neighbours.find(top), rest
        return None, rest

    def _child(self, place: Path, name: str) -> Path | None:
        if (place, name) not in self._children:
            self._children[place, name] = child(place, name) if place.is_dir() else None
        return self._children[place, name]

    def resolve(self, source: Source, path: str) -> set[Target]:
        """The path in its own file, and in each file or package that it is imported from."""
        start = Target(source, path)
        if start not in self._resolved:
            found, pending = {start}, [start]
            while pending:
                # A name that two files import from each other could make ever longer paths.
                new = {t for t in self._imported(pending.pop()) if t.path.count(".") < 24} - found
                found |= new
                pending += new
            self._resolved[start] = found
        return self._resolved[start]

    def _imported(self, target: Target) -> Iterator[Target]:
        if (source := target.source) is None:
            return
        name, dot, rest = target.path.partition(".")
        routes = [(each, each.path + dot + rest) for each in source.imports.get(name, ())]
        stars = source.imports.get(EVERYTHING, ()) if name != EVERYTHING else ()
        routes += [(each, f"{each.path}.{target.path}".lstrip(".")) for each in stars]
        for imported, path in routes:
            place, inside = self._start(source, imported, path)
            if place is not None:
                yield from self._within(place, inside)
            elif imported not in stars or name not in source.binders:
                yield Target(None, path)

    def _within(self, place: Path, path: str) -> Iterator[Target]:
        name, _, rest = path.partition(".")
        if source := self.sources.get(file_of(place) or place):
            # A module that is used as a whole may be asked for any of its names.
            is_whole = name in ("", ANY_ITEM, "__dict__")
            yield Target(source, EVERYTHING if is_whole else path)
        if inner := self._child(place, name):
            yield from self._within(inner, rest)

    def aliases(self, source: Source, path: str) -> set[Target]:
        """As `resolve`, and through assignments too: `sub.width` after `sub = cfg.net`."""
        found: set[Target] = set()
        pending = [(source, path, frozenset[Target]())]
        while pending and len(found) < 200:
            where, path, passed = pending.pop()
            for target in self.resolve(where, path) - found:
                found.add(target)
                if target.source is not None and target.variable not in passed:
                    further = passed | {target.variable}
                    pending += [
                        (target.source, p, further) for p in _viewed(target.source, target.path)
                    ]
        return found


def _viewed(source: Source, path: str) -> Iterator[str]:
    name, dot, rest = path.partition(".")
    yield from (view + dot + rest for view in source.views.get(name, ()))
    if first(rest) == CALLED:
        for function in source.definitions(name):
            if isinstance(function, FUNCTIONS):
                body = actions(function, called=True)
                for result in behind(body.returns, body.views):
                    if first(result) not in body.local:
                        yield result + rest.removeprefix(CALLED)


def behind(paths: set[str], views: dict[str, set[str]]) -> set[str]:
    """The paths, and what they may be by way of these views."""
    found, pending, passed = set(paths), sorted(paths), set[tuple[str, str]]()
    while pending:
        name, dot, rest = pending.pop().partition(".")
        for view in sorted(views.get(name, ())):
            if (name, view) not in passed:
                passed.add((name, view))
                found.add(view + dot + rest)
                pending.append(view + dot + rest)
    return found
