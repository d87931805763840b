"""The settings that a library wrote beside a checkpoint, read as plain data."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from rlzoo import limits
from rlzoo.catalog.options.calls import ACTIVATIONS, parse_call
from rlzoo.checkpoints.questions import UNUSED
from rlzoo.errors import Obstacle, RlzooError, first_line, shorten
from rlzoo.files import read_text

_MOST_FILES = 20


@dataclass(frozen=True)
class Config:
    """Without a path, it is the empty one of a file that has none."""

    path: Path | None = None
    data: Any = None
    #: Where it says that a value which was asked for could not be read.
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.data is not None

    def get(self, keys: str, default: Any = None) -> Any:
        """The value at a dotted path, such as `params.network.mlp`."""
        value = self.data
        for key in keys.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        # Hydra leaves a reference such as ${activation} in a config that was not resolved.
        if isinstance(value, str) and "${" in value:
            note = (
                f"{self.path} gives {keys} as the reference {shorten(value)}, so it counts as not "
                "set. Write its value there."
            )
            self.notes.extend({note} - set(self.notes))
            return default
        return default if value is None else value

    def part(self, keys: str) -> "Config":
        return replace(self, data=self.get(keys))

    def limit(self, keys: str) -> float | None:
        """A size to clip to; None for none. YAML reads 1e2 as text."""
        try:
            size = float(self.get(keys))
        except (TypeError, ValueError, OverflowError):
            return None
        return size if 0 < size < 1e30 else None

    def activation(self, name: Any, spellings: dict[str, str] | None = None) -> str | None:
        """One that it names, as options spell it. `spellings` has the library's own."""
        if name is None or (isinstance(name, str) and "${" in name):
            return None
        text = name.lower() if isinstance(name, str) else type(name).__name__
        try:
            return str(parse_call((spellings or {}).get(text, text), ACTIVATIONS))
        except ValueError:
            raise Obstacle(
                f"{self.path} names the activation {shorten(text)}, which rlzoo lacks"
            ) from None


def find_config(
    checkpoint: Path, patterns: Iterable[str], fits: Callable[[Config], object], notes: list[str]
) -> Config:
    """The config that `fits` among the files of the first pattern that has one.

    Patterns start at the checkpoint's folder. Where several fit and differ, none is taken.
    """
    # A link such as latest.pt has its config in its run's folder, and one in a cache beside itself.
    homes = dict.fromkeys((checkpoint.resolve().parent, checkpoint.absolute().parent.resolve()))
    seen: set[Path] = set()
    for folder, pattern in product(homes, patterns):
        while pattern.startswith("../"):
            folder, pattern = folder.parent, pattern.removeprefix("../")
        found = []
        for path in sorted(set(folder.glob(pattern)) - seen)[:_MOST_FILES]:
            seen.add(path)
            try:
                config = Config(path, read_config(path))
            except RlzooError as error:
                notes.append(f"{UNUSED} {path.name}: {error}")
                continue
            if _fits(fits, config):
                found.append(config)
            elif "*" not in pattern:
                notes.append(f"{UNUSED} {path}: it does not describe this network.")
        if any(config.data != found[0].data for config in found):
            names = ", ".join(config.path.name for config in found if config.path)
            notes.append(f"{UNUSED} {shorten(names, 200)}: each could be its config.")
            break
        if found:
            notes.append(f"Its settings are from {found[0].path}.")
            return replace(found[0], notes=notes)
    return Config()


def _fits(fits: Callable[[Config], object], config: Config) -> bool:
    try:
        return bool(fits(config))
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
