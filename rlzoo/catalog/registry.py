"""The catalogue: built-in entries, plugins and the user's zoo.toml, by name."""

import fnmatch
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from rlzoo import limits
from rlzoo.blame import CODE_SUFFIXES
from rlzoo.catalog.config import BenchDefaults, Config, Definition, read_config
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import OptionError, OptionLayer, canonical, resolve
from rlzoo.catalog.plugins import plugin_configs
from rlzoo.catalog.references import anchored, is_reference
from rlzoo.errors import RlzooError, fold, nearest, shorten
from rlzoo.files import user_path

BUILT_IN = "built-in"
StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Entry:
    """A model of the catalogue, with what it inherits filled in."""

    name: str
    factory: str
    origin: str
    summary: str = ""
    family: str = "custom"
    matches: str = ""
    obs: str = "4"
    act: str = "2"
    # Its own definition last, after those that it extends.
    lineage: tuple[Definition, ...] = ()
    config: Config | None = field(default=None, repr=False, compare=False)

    def where(self, *keys: str) -> str:
        """The place of a key of its own definition."""
        if self.config is None:
            return self.origin
        inherited = keys and getattr(self.lineage[-1], keys[0]) is None
        return self.config.where("models", self.name, *(() if inherited else keys))

    def where_option(self, key: str, image: bool) -> str:
        """The place of the value that holds with or without an image, or else the entry's."""
        tables = ("with_image" if image else "without_image", "options")
        for table in tables if self.lineage else ():
            for written, value in reversed(getattr(self.lineage[-1], table).items()):
                if key == written or key in canonical({written: value}):
                    return self.where(table, written)
        return self.where()

    def layers(self, image: bool) -> list[OptionLayer]:
        """The options of the lineage in order, for observations with or without an image."""
        layers: list[OptionLayer] = []
        for definition in self.lineage:
            extra = definition.with_image if image else definition.without_image
            layers += [definition.options | definition.calling(), extra]
        return [canonical(layer) for layer in layers] if self.factory in FACTORIES else layers


class Catalog:
    """Entries by name. Names forgive letter case and `_` for `-`."""

    def __init__(self, configs: list[Config]) -> None:
        self.bench = BenchDefaults.model_construct()
        self._configs = configs
        self._sources: dict[str, tuple[str, Config]] = {}
        self._entries: dict[str, Entry] = {}
        for config in configs:
            given = self.bench.model_dump(exclude_none=True)
            self.bench = BenchDefaults.model_construct(
                **given | config.bench.model_dump(exclude_none=True)
            )
            for name in config.models:
                self._add(name, config)
        for key in self._sources:
            self._entry(key, ())

    def __iter__(self) -> Iterator[Entry]:
        return (self._entries[key] for key in self._sources)

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._entries

    def get(self, name: str, files: Iterable[str] = ()) -> Entry:
        """The entry of this name, or one made for a `file.py:factory` reference.

        The error for an unknown name may also suggest one of `files`.
        """
        if name in self:
            return self._entries[fold(name)]
        if is_reference(name):
            factory = anchored(name, Path.cwd())
            return Entry(name, factory, origin=name.rpartition(":")[0], summary=name)
        if name.endswith(CODE_SUFFIXES):
            raise RlzooError(f"name the factory in that file too: {name}:FACTORY")
        hint = nearest(fold(name), (*files, *(entry.name for entry in self)))
        raise RlzooError(f"unknown model {shorten(name)!r}.{hint} `rlzoo list` shows the models.")

    def matching(self, pattern: str | None) -> list[Entry]:
        """Entries whose name or family fits a glob, or holds a plain word."""
        glob = fold(pattern or "*")
        glob = glob if is_glob(glob) else f"*{glob}*"
        found = [entry for entry in self if fnmatch.fnmatchcase(fold(entry.name), glob)]
        family = [entry for entry in self if fold(entry.family) == fold(pattern or "")]
        return found + [entry for entry in family if entry not in found]

    def where_bench(self, key: str) -> str:
        """The place of the `[bench]` default that is in force."""
        config = next(c for c in reversed(self._configs) if getattr(c.bench, key) is not None)
        return config.where("bench", key)

    def _add(self, name: str, config: Config) -> None:
        first_name, first = self._sources.setdefault(fold(name), (name, config))
        if not first.models[first_name].builds_as(config.models[name]):
            raise RlzooError(
                f"{config.where('models', name)}: {name} is already defined differently "
                f'({first.origin}). Give yours another name, with extends = "{first_name}".'
            )

    def _entry(self, key: str, children: tuple[str, ...]) -> Entry:
        if key in self._entries:
            return self._entries[key]
        name, config = self._sources[key]
        definition = config.models[name]
        if definition.extends is None:
            base = Entry(name, self._factory(name, config), config.origin)
            base = replace(base, summary=base.factory)
        else:
            parent = self._parent(name, config, (*children, key))
            base = replace(parent, summary=f"A variant of {parent.name}.", matches="")
        described = definition.model_dump(
            include={"summary", "family", "matches", "obs", "act"}, exclude_none=True
        )
        lineage = (*base.lineage, definition)
        entry = replace(
            base, name=name, origin=config.origin, lineage=lineage, config=config, **described
        )
        if config.origin != BUILT_IN and entry.factory in FACTORIES:
            _check_options(entry)
        self._entries[key] = entry
        return entry

    def _factory(self, name: str, config: Config) -> str:
        factory = str(config.models[name].factory)
        if factory not in FACTORIES and not is_reference(factory):
            raise RlzooError(
                f"{config.where('models', name, 'factory')}: unknown factory {shorten(factory)!r}. "
                f"Use {', '.join(FACTORIES)}, file.py:factory or package.module:factory."
            )
        return factory

    def _parent(self, name: str, config: Config, chain: tuple[str, ...]) -> Entry:
        extends = str(config.models[name].extends)
        if fold(extends) not in self._sources:
            hint = nearest(extends, (known for known, _ in self._sources.values()))
            cause = f"{name} extends the unknown model {shorten(extends)!r}.{hint}"
        elif fold(extends) in chain:
            cause = f"`extends` goes in a circle: {shorten(' -> '.join((*chain, extends)), 200)}."
        else:
            if len(chain) <= limits.EXTENDS_DEPTH:
                parent = self._entry(fold(extends), chain)
                if len(parent.lineage) <= limits.EXTENDS_DEPTH:
                    return parent
            cause = f"the chain of `extends` is longer than the limit of {limits.EXTENDS_DEPTH}."
        raise RlzooError(f"{config.where('models', name, 'extends')}: {cause}")


def _check_options(entry: Entry) -> None:
    """An entry's own options must be valid for observations with an image or for those without."""
    own = entry.lineage[-1]
    for key in ("call", "returns"):
        if getattr(own, key) is not None:
            raise RlzooError(
                f"{entry.where(key)}: `{key}` has no effect: it is for your own code, and this "
                "network is built in."
            )
    problems = []
    for image in (True, False):
        *inherited, options, extra = entry.layers(image)
        try:
            resolve(FACTORIES[entry.factory], inherited, {**options, **extra})
            if not (own.with_image or own.without_image):
                return
        except OptionError as error:
            problems.append((error, image))
    conditional = canonical({**own.with_image, **own.without_image})
    for problem, image in problems:
        if len(problems) == 2 or problem.key in conditional:
            raise RlzooError(f"{entry.where_option(problem.key, image)}: {problem}")


def is_glob(text: str) -> bool:
    return any(sign in text for sign in "*?[")


def is_built_in(path: Path) -> bool:
    return path.resolve() == _built_in().path


@cache
def _built_in() -> Config:
    package = Path(__file__).resolve().parent.parent
    # A wheel holds the file inside the package; a checkout has it at the top.
    path = package / "zoo.toml"
    return read_config(path if path.is_file() else package.parent / "zoo.toml", BUILT_IN)


def load_catalog(config: StrPath | None = None) -> Catalog:
    """The built-in entries, the plugins', and those of `config` or the nearest zoo.toml upward."""
    if config is None:
        candidates = (folder / "zoo.toml" for folder in (Path.cwd(), *Path.cwd().parents))
        config = next((path for path in candidates if os.path.isfile(path)), None)  # noqa: PTH113
    if config is None or Path(config) == _built_in().path:
        return catalog_with()
    return catalog_with(read_config(user_path(config), str(config)))


def catalog_with(*own: Config) -> Catalog:
    """The built-in entries and the plugins', with those of a user's file."""
    return Catalog([_built_in(), *plugin_configs(), *own])


def list_models(pattern: str | None = None, *, config: StrPath | None = None) -> list[str]:
    """List the models in the catalogue.

    `pattern` keeps those whose name or family fits a glob or holds a word. `config` is a zoo.toml
    to use in place of the nearest one.

    Returns their names, as `create_model` takes them.

    >>> list_models("simba*")
    ['simba', 'simba-v2']
    """
    return [entry.name for entry in load_catalog(config).matching(pattern)]
