"""The values of a config that stand for others: Hydra's references, and the user's overrides."""

import re
from collections.abc import Iterator
from typing import Any

#: What the key of an option starts with that gives a value of the library's own config.
CONFIG = "config"

_PLAIN_REFERENCE = re.compile(r"\$\{(\.*)(\w+(?:\.\w+)*)\}")
_MOST_HOPS = 10


class Unresolved(str):
    """A reference that leads nowhere, or that only the training script can work out."""

    #: The option that gives its value.
    key: str


def option_key(path: tuple[str, ...]) -> str:
    return ".".join((CONFIG, *path)).lower().replace("-", "_")


def resolved(data: Any, options: dict[str, Any]) -> Any:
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
