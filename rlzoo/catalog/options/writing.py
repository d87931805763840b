"""Options as the text that reads back to them: --set flags, and an entry of a zoo.toml."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rlzoo.catalog.options.values import parse_value, plain


def set_flags(options: Mapping[str, Any]) -> list[str]:
    """As a program's arguments: each --set, and then its KEY=VALUE."""
    return [word for key, x in options.items() for word in ("--set", f"{key}={_typed(x)}")]


def toml_entry(name: str, keys: Mapping[str, str], options: Mapping[str, Any]) -> str:
    lines = [f"[models.{_key(name)}]", *(f"{key} = {_toml(x)}" for key, x in keys.items())]
    for key, value in options.items():
        lines.append(f"options.{'.'.join(map(_key, key.split('.')))} = {_toml(value)}")
    return "\n".join(lines) + "\n"


def _typed(value: Any) -> str:
    if value is None or (isinstance(value, str) and parse_value(value) == value):
        return str(value)
    return _toml(value, comma=",")


def _toml(value: Any, comma: str = ", ") -> str:
    if isinstance(value := plain(value), list):
        return f"[{comma.join(_toml(item, comma) for item in value)}]"
    if isinstance(value, float):
        return repr(value)
    # TOML has no null. A class, such as nn.Tanh, goes by its name.
    value = "unset" if value is None else getattr(value, "__name__", value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml(key)
