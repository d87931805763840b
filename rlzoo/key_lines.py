"""The line of a key in valid TOML, for error messages.

tomllib returns no positions, so it is given ever longer starts of the text until one has the key.
"""

import bisect
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_LONGEST_STATEMENT = 200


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
