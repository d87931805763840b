"""The settings that a library wrote beside a checkpoint, with Hydra's references followed."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from rlzoo.catalog.options.calls import ACTIVATIONS, parse_call
from rlzoo.checkpoints.answers import UNUSED, Answers
from rlzoo.checkpoints.containers.configs import read_config
from rlzoo.errors import RebuildError, RlzooError, shorten
from rlzoo.hub import local_file, place_of
from rlzoo.questions import Question

_MOST_FILES = 20
#: What the key of an option starts with that gives a value of the library's own config.
CONFIG = "config"

_PLAIN_REFERENCE = re.compile(r"\$\{(\.*)(\w+(?:\.\w+)*)\}")
_MOST_HOPS = 10


@dataclass(frozen=True)
class RunConfig:
    """Without a path, it is the empty one of a file that has none."""

    path: Path | None = None
    data: Any = None
    #: Whom to ask about a value that cannot be read, once this is known to be the file's config.
    answers: Answers | None = None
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
        if self.answers and not isinstance(value, dict) and unless not in self.answers.options:
            for reference in unresolved_in(value):
                about = f"what {shorten(reference)} stands for in its config"
                self.answers.ask(Question(about, reference.key, ("VALUE",)))
        return default if value is None or isinstance(value, Unresolved) else value

    def part(self, keys: str) -> "RunConfig":
        return replace(self, data=self.get(keys), place=(*self.place, *keys.split(".")))

    def hidden_activation(self, key: str, spellings: dict[str, str] | None = None) -> str | None:
        """That of the hidden layers, which has its own question where a config does not give it."""
        return self.activation(replace(self, answers=None).get(key), spellings)

    def require_known(self, keys: str, known: Collection[str], usual: str) -> None:
        """Ask about a class that is not the library's own: it may compute anything."""
        name = str(self.get(keys, usual))
        if self.answers and re.split("[.:]", name)[-1] not in known:
            about = (
                f"that its class {shorten(name)} computes just what {usual} does (if not, give "
                "your code as MODEL, and this file as its weights)"
            )
            self.answers.ask(Question(about, option_key((*self.place, keys)), (usual,)))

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
            raise RebuildError(
                f"{self.path} names the activation {shorten(text)}, which rlzoo lacks"
            ) from None


def find_config(
    checkpoint: Path, patterns: Iterable[str], fits: Callable[[RunConfig], object], answers: Answers
) -> RunConfig:
    """The config that the user names, or else the one that `fits` among the patterns' files.

    Patterns start at the checkpoint's folder, and the first that has such a file decides.
    """
    if CONFIG not in answers.options:
        config = _search(checkpoint, patterns, fits, answers)
    elif (named := str(answers.options.pop(CONFIG))).lower() == "none":
        return RunConfig()
    else:
        path = local_file(named, (".json", ".yaml", ".yml"))
        config = RunConfig(path, read_config(path))
        if not _fits(fits, config):
            raise RlzooError(f"{path} does not describe the network in {checkpoint}.")
    if not config:
        return config
    answers.notes.append(f"Its settings are from {config.path}.")
    return RunConfig(config.path, with_references_followed(config.data, answers.options), answers)


def _search(
    checkpoint: Path, patterns: Iterable[str], fits: Callable[[RunConfig], object], answers: Answers
) -> RunConfig:
    # A link such as latest.pt has its config in its run's folder, or beside itself.
    homes = dict.fromkeys((place_of(checkpoint).parent, checkpoint.absolute().parent.resolve()))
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
                config = RunConfig(path, read_config(path))
            except RlzooError as error:
                answers.notes.append(f"{UNUSED} {path.name}: {error}")
                # A file that is matched by its suffix alone may be anything.
                damaged = damaged if "*." in pattern else path
                continue
            if _fits(fits, config):
                found.append(config)
            elif "*" not in pattern:
                answers.notes.append(f"{UNUSED} {path}: it does not describe this network.")
        if any(config.data != found[0].data for config in found):
            paths = [config.path for config in found if config.path]
            names = ", ".join(path.name for path in paths)
            answers.notes.append(f"{UNUSED} {shorten(names, 200)}: each could be its config.")
            answers.ask(Question("which config is its own", CONFIG, (*map(str, paths), "none")))
            return RunConfig()
        if found:
            return found[0]
    if damaged:
        about = f"its settings, since {damaged.name} cannot be read"
        answers.ask(Question(about, CONFIG, ("FILE", "none")))
    return RunConfig()


def _fits(fits: Callable[[RunConfig], object], config: RunConfig) -> bool:
    try:
        return bool(fits(replace(config, data=with_references_followed(config.data, {}))))
    except (LookupError, TypeError, AttributeError, StopIteration):
        return False


class Unresolved(str):
    """A reference that leads nowhere, or that only the training script can work out."""

    #: The option that gives its value.
    key: str


def option_key(path: tuple[str, ...]) -> str:
    return ".".join((CONFIG, *path)).lower().replace("-", "_")


def with_references_followed(data: Any, options: dict[str, Any]) -> Any:
    """The data as the library saw it. The options that stand for its values are taken out."""

    def walk(value: Any, path: tuple[str, ...]) -> Any:
        if path and option_key(path) in options:
            return options.pop(option_key(path))
        if isinstance(value, dict):
            return {key: walk(x, (*path, str(key))) for key, x in value.items()}
        if isinstance(value, list):
            return [walk(x, (*path, str(number))) for number, x in enumerate(value)]
        if _is_reference(value) and _is_reference(found := _followed(data, value, path)):
            unresolved = Unresolved(value)
            unresolved.key = option_key(path)
            return unresolved
        return found if _is_reference(value) else value

    return walk(data, ())


def unresolved_in(value: Any) -> Iterator[Unresolved]:
    if isinstance(value, Unresolved):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from unresolved_in(item)


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _followed(data: Any, value: Any, path: tuple[str, ...]) -> Any:
    """${a.b} counts from the top, ${.b} from the same dict, and each further dot one level up."""
    for _ in range(_MOST_HOPS):
        found = _PLAIN_REFERENCE.fullmatch(value) if isinstance(value, str) else None
        if found is None or len(found[1]) > len(path):
            break
        path = (*(path[: -len(found[1])] if found[1] else ()), *found[2].split("."))
        target = data
        for key in path:
            if not isinstance(target, dict) or key not in target:
                return value
            target = target[key]
        value = target
    return value
