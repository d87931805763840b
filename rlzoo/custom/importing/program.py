"""A script and the files that it imports: what each name stands for, and its value after a run."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rlzoo.custom.importing.actions import EVERYTHING, actions
from rlzoo.custom.importing.neighbours import Neighbours, child, file_of
from rlzoo.custom.importing.source import Import, SourceFile, read_source
from rlzoo.custom.importing.stand_ins import Absent, Deferred
from rlzoo.custom.importing.statements import ANY_ITEM, CALLED, FUNCTIONS, first
from rlzoo.errors import RlzooError, first_line

MISSING: Any = object()
Namespaces = Callable[[SourceFile], MutableMapping[str, Any]]


class VariablePath(NamedTuple):
    """A path among the names of one file. Without a file, it starts at an installed package."""

    source: SourceFile | None
    path: str

    @property
    def variable(self) -> "VariablePath":
        return VariablePath(self.source, first(self.path))


class UserProgram:
    def __init__(self, script: Path, neighbours: Neighbours) -> None:
        self.neighbours = neighbours
        self.sources: dict[Path, SourceFile] = {}
        self._resolved: dict[VariablePath, set[VariablePath]] = {}
        self._children: dict[tuple[Path, str], Path | None] = {}
        self._folders = len(neighbours.added)
        self.entry = self.add(script)

    def is_outdated(self) -> bool:
        """Whether the script has put folders on sys.path since its files were looked for."""
        return len(self.neighbours.added) > self._folders

    def add(self, file: Path) -> SourceFile:
        """Read a file, and all of the user's that it may import."""
        source = self.sources[file] = read_source(file)
        for imported in (each for group in source.imports.values() for each in group):
            for place in self._places(source, imported):
                if (other := file_of(place)) and other not in self.sources:
                    # Importing it will say what is wrong, if anything does import it.
                    with suppress(SyntaxError, ValueError, OSError):
                        self.add(other)
        return source

    def _places(self, source: SourceFile, imported: Import) -> Iterator[Path]:
        place, rest = self._start(source, imported, imported.module)
        for name in rest.split("."):
            if place is None:
                return
            yield place
            place = self._child(place, name)
        if place is not None:
            yield place

    def _start(self, source: SourceFile, imported: Import, path: str) -> tuple[Path | None, str]:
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

    def resolve(self, source: SourceFile, path: str) -> set[VariablePath]:
        """The path in its own file, and in each file or package that it is imported from."""
        start = VariablePath(source, path)
        if start not in self._resolved:
            found, pending = {start}, [start]
            while pending:
                new = set(self._imported(pending.pop())) - found
                found |= new
                pending += new
            self._resolved[start] = found
        return self._resolved[start]

    def _imported(self, target: VariablePath) -> Iterator[VariablePath]:
        if (source := target.source) is None:
            return
        name, dot, rest = target.path.partition(".")
        for imported in source.imports.get(name, ()) if name != EVERYTHING else ():
            place, inside = self._start(source, imported, imported.path)
            module, _, bound = inside.rpartition(".")
            if place is None:
                yield VariablePath(None, imported.path + dot + rest)
            else:
                yield from self._in_module(place, module, (bound + dot + rest).lstrip("."))
        for imported in source.imports.get(EVERYTHING, ()):
            place, module = self._start(source, imported, imported.path)
            if place is not None:
                yield from self._in_module(place, module, target.path)
            elif name == EVERYTHING:
                yield VariablePath(None, imported.path)
            elif name not in source.binders:
                yield VariablePath(None, f"{imported.path}.{target.path}")

    def _in_module(self, place: Path, module: str, path: str) -> Iterator[VariablePath]:
        """The path in the module that an import names, from `place`.

        Python finds that module among files, not among a package's variables. So no path grows
        on its way, and a circle of imports comes to an end.
        """
        for name in filter(None, module.split(".")):
            if (inner := self._child(place, name)) is None:
                return
            place = inner
        yield from self._within(place, path)

    def _within(self, place: Path, path: str) -> Iterator[VariablePath]:
        name, _, rest = path.partition(".")
        if source := self.sources.get(file_of(place) or place):
            # A module that is used as a whole may be asked for any of its names.
            is_whole = name in ("", ANY_ITEM, "__dict__")
            yield VariablePath(source, EVERYTHING if is_whole else path)
        if inner := self._child(place, name):
            yield from self._within(inner, rest)

    def aliases(self, source: SourceFile, path: str) -> set[VariablePath]:
        """As `resolve`, and through assignments too: `sub.width` after `sub = cfg.net`."""
        found: set[VariablePath] = set()
        pending = [(source, path, frozenset[VariablePath]())]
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


def _viewed(source: SourceFile, path: str) -> Iterator[str]:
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
    """The paths, and the other paths that may lead to the same objects through these aliases."""
    found, pending, passed = set(paths), sorted(paths), set[tuple[str, str]]()
    while pending:
        name, dot, rest = pending.pop().partition(".")
        for view in sorted(views.get(name, ())):
            if (name, view) not in passed:
                passed.add((name, view))
                found.add(view + dot + rest)
                pending.append(view + dot + rest)
    return found


def weights_in(value: Any, depth: int = 2) -> list[torch.Tensor]:
    """The parameters of a network, or of the networks that an object holds."""
    if issubclass(type(value), nn.Module):
        return list(value.parameters())
    if issubclass(type(value), torch.Tensor):
        return [value] if value.requires_grad else []
    if not depth or issubclass(type(value), Absent | Deferred | type | ModuleType):
        return []
    if type(value) in (list, tuple, dict):
        parts = list(value.values() if type(value) is dict else value)[:64]
    else:
        parts = list(getattr(value, "__dict__", {}).values())
    return [weights for part in parts for weights in weights_in(part, depth - 1)]


def _part(holder: Any, name: str) -> Any:
    if holder is MISSING or issubclass(type(holder), Absent | Deferred):
        return MISSING
    if isinstance(holder, Mapping) and name in holder:
        return holder[name]
    return getattr(holder, name, MISSING)


def value_at(target: VariablePath, namespaces: Namespaces) -> Any:
    assert target.source is not None
    name, *steps = target.path.split(".")
    return reduce(_part, steps, namespaces(target.source).get(name, MISSING))


def set_at(target: VariablePath, value: Any, namespaces: Namespaces) -> None:
    assert target.source is not None
    inside, _, name = target.path.rpartition(".")
    holder = (
        value_at(target._replace(path=inside), namespaces) if inside else namespaces(target.source)
    )
    if (before := value_at(target, namespaces)) is MISSING:
        raise RlzooError(f"--set {target.path}: the script's {inside} has no {name}.")
    try:
        if isinstance(before, torch.Tensor):
            value = before.new_tensor(value).expand_as(before).clone()
        elif isinstance(before, np.ndarray):
            value = np.broadcast_to(np.asarray(value, before.dtype), before.shape).copy()
        elif isinstance(before, tuple):
            value = tuple(value)
        elif isinstance(before, int | float) and not isinstance(value, int | float):
            raise TypeError(f"it is a number, and {value!r} is none")
        if isinstance(holder, MutableMapping):
            holder[name] = value
        else:
            setattr(holder, name, value)
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise RlzooError(f"cannot set {target.path}: {first_line(error)}") from None
