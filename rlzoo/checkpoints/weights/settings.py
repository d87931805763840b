"""The constructor arguments that a file of weights, or a config beside it, records."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlzoo.catalog.arguments import meaning
from rlzoo.checkpoints.containers.configs import read_config
from rlzoo.checkpoints.containers.named_tensors import is_optimiser
from rlzoo.checkpoints.containers.pickled_values import as_setting
from rlzoo.checkpoints.containers.pickles import PickledName, PickledObject
from rlzoo.custom.script_use import UNKNOWN, Stated
from rlzoo.errors import RlzooError, shorten
from rlzoo.vocabulary import words

_DEEPEST = 4
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
# A constructor may well pass such text to `eval` or `open`, so it must be no more than a name.
_NAME = re.compile(r"((torch|nn|F)\.(nn\.)?(functional\.)?)?[A-Za-z][\w-]{0,40}")


def recorded(tree: Any, path: Path, names: Collection[str]) -> tuple[list[Stated], list[Stated]]:
    """The values under these names: those in the file's own settings, and all others.

    Elsewhere in the file a name may mean something else, and a config may be another run's.
    """
    own, others = list[Stated](), list[Stated]()
    for keys, value in _entries(tree, names):
        stated = Stated(keys[-1], value, shorten(f"{path.name}:{'.'.join(keys)}", 100))
        (own if any(map(_is_settings, keys[:-1])) else others).append(stated)
    for file in sorted(path.parent.glob("*")):
        if file.suffix in _CONFIG_SUFFIXES and _is_settings(file.stem):
            with suppress(RlzooError):
                found = _entries(read_config(file), names)
                others += [Stated(keys[-1], value, file.name) for keys, value in found]
    return own, others


def _is_settings(key: str) -> bool:
    return "kwargs" in words(key) or "settings" in map(meaning, (key, *words(key)[-1:]))


def _entries(tree: Any, names: Collection[str]) -> Iterator[tuple[tuple[str, ...], Any]]:
    waiting: list[tuple[tuple[str, ...], Any]] = [((), tree)]
    # A pickle may name one value any number of times.
    seen = {id(tree)}
    for keys, holder in waiting:
        entries = holder.items or holder.state if isinstance(holder, PickledObject) else holder
        if not isinstance(entries, dict) or is_optimiser(entries) or "_modules" in entries:
            continue
        for key, value in entries.items():
            if key in names:
                with suppress(RlzooError, TypeError, ValueError, LookupError, AttributeError):
                    yield (*keys, key), as_stated(value)
            if len(keys) < _DEEPEST and id(value) not in seen:
                seen.add(id(value))
                waiting.append(((*keys, str(key)), value))


def as_stated(value: Any) -> Any:
    """Raises for what no --set could give."""
    if isinstance(value, PickledObject) and str(value.maker).startswith("torch.nn."):
        # A layer, which may have arguments of its own.
        return UNKNOWN
    if isinstance(value, PickledName):
        value = re.sub(r"^torch\.nn\.modules\.\w+", "nn", str(value))
    value = as_setting(value)
    texts = (
        x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str | list)
    )
    return value if all(_NAME.fullmatch(str(text)) for text in texts) else UNKNOWN


def settings_text(settings: Mapping[str, Any]) -> str:
    return shorten(", ".join(f"{key}={value}" for key, value in settings.items()), 300)
