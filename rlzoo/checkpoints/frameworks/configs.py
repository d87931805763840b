"""The settings that a library wrote beside a checkpoint, read as plain data."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from rlzoo import limits
from rlzoo.catalog.options.calls import ACTIVATIONS, parse_call
from rlzoo.checkpoints.frameworks.references import (
    CONFIG,
    Unresolved,
    option_key,
    resolved,
    unresolved_in,
)
from rlzoo.checkpoints.questions import UNUSED, Told
from rlzoo.errors import Obstacle, RlzooError, first_line, shorten
from rlzoo.files import read_text, user_path
from rlzoo.questions import Question

_MOST_FILES = 20


@dataclass(frozen=True)
class Config:
    """Without a path, it is the empty one of a file that has none."""

    path: Path | None = None
    data: Any = None
    #: Whom to ask about a value that cannot be read, once this is known to be the file's config.
    told: Told | None = None
    #: Where `data` lies in the file.
    place: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.data is not None

    def get(self, keys: str, default: Any = None, *, unless: str = "") -> Any:
        """The value at a dotted path, such as `params.network.mlp`.

        One that is a reference is asked for, `unless` the user has given this option instead.
        """
        value = self.data
        for key in keys.split("."):
            if isinstance(value, Unresolved):
                break
            value = value.get(key) if isinstance(value, dict) else None
        if self.told and not isinstance(value, dict) and unless not in self.told.options:
            for reference in unresolved_in(value):
                about = f"what {shorten(reference)} stands for in its config"
                self.told.ask(Question(about, reference.key, ("VALUE",)))
        return default if value is None or isinstance(value, Unresolved) else value

    def part(self, keys: str) -> "Config":
        return replace(self, data=self.get(keys), place=(*self.place, *keys.split(".")))

    def hidden_activation(self, key: str, spellings: dict[str, str] | None = None) -> str | None:
        """That of the hidden layers, which has its own question where a config does not give it."""
        return self.activation(replace(self, told=None).get(key), spellings)

    def require_known(self, keys: str, known: Collection[str], usual: str) -> None:
        """Ask about a class that is not the library's own: it may compute anything."""
        name = str(self.get(keys, usual))
        if self.told and re.split("[.:]", name)[-1] not in known:
            about = (
                f"that its class {shorten(name)} computes just what {usual} does (if not, give "
                "your code as MODEL, and this file as its weights)"
            )
            self.told.ask(Question(about, option_key((*self.place, keys)), (usual,)))

    def limit(self, keys: str) -> float | None:
        """A size to clip to; None for none. YAML reads 1e2 as text."""
        try:
            size = float(self.get(keys))
        except (TypeError, ValueError, OverflowError):
            return None
        return size if 0 < size < 1e30 else None

    def activation(self, name: Any, spellings: dict[str, str] | None = None) -> str | None:
        """One that it names, as options spell it. `spellings` has the library's own."""
        if name is None:
            return None
        text = name.lower() if isinstance(name, str) else type(name).__name__
        try:
            return str(parse_call((spellings or {}).get(text, text), ACTIVATIONS))
        except ValueError:
            raise Obstacle(
                f"{self.path} names the activation {shorten(text)}, which rlzoo lacks"
            ) from None


def find_config(
    checkpoint: Path, patterns: Iterable[str], fits: Callable[[Config], object], told: Told
) -> Config:
    """The config that the user names, or else the one that `fits` among the patterns' files.

    Patterns start at the checkpoint's folder, and the first that has such a file decides.
    """
    if CONFIG not in told.options:
        config = _search(checkpoint, patterns, fits, told)
    elif (named := str(told.options.pop(CONFIG))).lower() == "none":
        return Config()
    else:
        config = Config(path := user_path(named), read_config(path))
        if not _fits(fits, config):
            raise RlzooError(f"{path} does not describe the network in {checkpoint}.")
    if not config:
        return config
    told.notes.append(f"Its settings are from {config.path}.")
    return Config(config.path, resolved(config.data, told.options), told)


def _search(
    checkpoint: Path, patterns: Iterable[str], fits: Callable[[Config], object], told: Told
) -> Config:
    # A link such as latest.pt has its config in its run's folder, and one in a cache beside itself.
    homes = dict.fromkeys((checkpoint.resolve().parent, checkpoint.absolute().parent.resolve()))
    seen: set[Path] = set()
    damaged = None
    for folder, pattern in product(homes, patterns):
        while pattern.startswith("../"):
            folder, pattern = folder.parent, pattern.removeprefix("../")
        any_case = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
        found = []
        for path in sorted(set(folder.glob(any_case)) - seen)[:_MOST_FILES]:
            seen.add(path)
            try:
                config = Config(path, read_config(path))
            except RlzooError as error:
                told.notes.append(f"{UNUSED} {path.name}: {error}")
                damaged = damaged if "*" in pattern else path
                continue
            if _fits(fits, config):
                found.append(config)
            elif "*" not in pattern:
                told.notes.append(f"{UNUSED} {path}: it does not describe this network.")
        if any(config.data != found[0].data for config in found):
            paths = [config.path for config in found if config.path]
            names = ", ".join(path.name for path in paths)
            told.notes.append(f"{UNUSED} {shorten(names, 200)}: each could be its config.")
            told.ask(Question("which config is its own", CONFIG, (*map(str, paths), "none")))
            return Config()
        if found:
            return found[0]
    if damaged:
        about = f"its settings, since {damaged.name} cannot be read"
        told.ask(Question(about, CONFIG, ("FILE", "none")))
    return Config()


def _fits(fits: Callable[[Config], object], config: Config) -> bool:
    try:
        return bool(fits(replace(config, data=resolved(config.data, {}))))
    except (LookupError, TypeError, AttributeError, StopIteration):
        return False


def read_config(path: Path) -> Any:
    text = read_text(path, limits.CONFIG_BYTES)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text)
        _require_small(text)
        return yaml.load(text, _InertLoader)
    except RlzooError:
        raise
    except (
        yaml.YAMLError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        RecursionError,
    ) as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"line {mark.line + 1}: {vars(error)['problem']}" if mark else first_line(error)
        raise RlzooError(f"{path} is damaged ({shorten(problem, 120)}).") from error


class _InertLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads what a tag such as !!python/object stands on as a plain dict, list or text."""


def _untagged(loader: Any, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    # `!!python/name:torch.nn.ELU ''` has all that it says in its tag.
    return loader.construct_scalar(node) or tag.rpartition(":")[2]


_InertLoader.add_multi_constructor("", _untagged)


def _require_small(text: str) -> None:
    """Aliases can make a few lines stand for any number of values, or for a circle."""
    sizes: dict[str | None, int] = {}
    started: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, _InertLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in started):
                raise RlzooError("a value in it contains itself.")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            started.append((event.anchor, total))
            total += 1
            limits.within(len(started), limits.CHECKPOINT_DEPTH, "its nesting")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = started.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            # 1:2:3 is a number in base 60, and takes quadratic time to read.
            total += 1 + event.value[:1].isdigit() * event.value.count(":") ** 2
        limits.within(total, limits.CONFIG_VALUES, "its number of values")
