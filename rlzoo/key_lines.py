"""The line of a key in valid TOML or JSON, for error messages.

Neither of Python's parsers returns positions, so each is given parts of the text, and what it
makes of them shows where the key is. Nothing here searches for a key's letters.
"""

import bisect
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_LONGEST_STATEMENT = 200
_DEEPEST_JSON = 8
_SEPARATORS = re.compile(r"[\s,:]*")


def toml_line(text: str, keys: Sequence[str]) -> int | None:
    """Where the statement starts that brings in this key; None if that cannot be told."""
    lines = text.split("\n")
    if (path := _path(tomllib.loads(text), ".".join(keys), keys)) is None:
        return None

    def is_defined_by(line: int) -> bool:
        # Cut inside a statement of several lines, the text is invalid until that ends.
        for end in range(line, line + _LONGEST_STATEMENT):
            with suppress(tomllib.TOMLDecodeError):
                return _holds(tomllib.loads("\n".join(lines[:end])), path)
        # Each try parses the file up to here, so an enormous statement would take too long.
        raise TimeoutError

    with suppress(TimeoutError):
        line = bisect.bisect_left(range(len(lines) + 1), True, key=is_defined_by)
        return line if line <= len(lines) else None
    return None


def _path(table: Any, dotted: str, keys: Sequence[str]) -> list[str] | None:
    """The keys as the file spells them, since a quoted key may have dots of its own."""
    if not dotted or not isinstance(table, dict):
        return None if dotted else []
    starts = [key for key in table if f"{dotted}.".startswith(f"{key}.")]
    for key in sorted(starts, key=lambda key: key not in keys):
        if (rest := _path(table[key], dotted[len(key) + 1 :], keys)) is not None:
            return [key, *rest]
    return None


def _holds(table: Any, path: Sequence[str]) -> bool:
    return not path or (path[0] in table and _holds(table[path[0]], path[1:]))


class JsonEntry(NamedTuple):
    path: tuple[str | int, ...]
    line: int
    value: Any


def json_entries(text: str) -> Iterator[JsonEntry]:
    """Each object's members and each list's items, with a repeated key as often as it comes."""
    decode = json.JSONDecoder().raw_decode
    line, counted = 1, 0

    def skip(position: int) -> int:
        found = _SEPARATORS.match(text, position)
        return found.end() if found else position

    def inside(start: int, path: tuple[str | int, ...]) -> Iterator[JsonEntry]:
        nonlocal line, counted
        position, index = skip(start + 1), 0
        while text[start] in "{[" and text[position] not in "}]" and len(path) < _DEEPEST_JSON:
            line, counted = line + text.count("\n", counted, position), position
            key, position = decode(text, position) if text[start] == "{" else (index, position)
            value, end = decode(text, position := skip(position))
            yield JsonEntry((*path, key), line, value)
            yield from inside(position, (*path, key))
            position, index = skip(end), index + 1

    return inside(skip(0), ())
