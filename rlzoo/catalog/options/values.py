"""Option values as text, in --set flags and in a zoo.toml, and their dotted keys."""

import ast
import json
import re
import tomllib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from rlzoo import limits
from rlzoo.errors import RlzooError, shorten


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE strings as a flat mapping. A later value for a key wins."""
    options: dict[str, Any] = {}
    for key, value in each_setting(settings):
        # Moved to the end, so that it also wins over other spellings of its key.
        options.pop(key, None)
        options[key] = value
    return options


def each_setting(settings: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """The dotted keys and values of KEY=VALUE strings, in order and with any repeats."""
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise RlzooError(
                f"--set takes KEY=VALUE, not {shorten(setting)!r}. Example: --set core.size=128"
            )
        yield from flatten({key.strip(): parse_value(text)}).items()


def parse_value(text: str) -> Any:
    """A TOML value, a dict, a bare word, or a comma-separated list. Nothing is evaluated."""
    limits.within(len(text), limits.OPTION_TEXT, "the length of an option's value")
    text = text.strip()
    if not text:
        return []
    try:
        document = tomllib.loads(f"value = {text}")
        return document["value"] if len(document) == 1 else text
    except (ValueError, RecursionError):
        pass
    with suppress(ValueError, RecursionError):
        if text.startswith("{"):
            return json.loads(text)
    try:
        return literal(parse_expression(text))
    except (ValueError, RecursionError):
        return text


def parse_expression(text: str) -> ast.expr:
    """The syntax tree of `text`; every way in which that can fail is a ValueError."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"cannot read {shorten(text)!r}") from error


def literal(node: ast.expr) -> Any:
    """Numbers, fractions such as 1/255, words, lists and dicts."""
    match node:
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return [literal(item) for item in items]
        case ast.Dict(keys=keys, values=values) if all(isinstance(k, ast.Constant) for k in keys):
            return {literal(k): literal(v) for k, v in zip(keys, values, strict=True) if k}
        case ast.Name(id=word):
            return {"true": True, "false": False}.get(word.lower(), word)
        case ast.Constant(value=None | bool() | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_number(operand)
        case ast.BinOp(left=left, op=ast.Div(), right=right) if _number(right):
            return _number(left) / _number(right)
    raise ValueError("not a plain value")


def _number(node: ast.expr) -> float:
    value = literal(node)
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) > 1e300:
        raise ValueError("not a number")
    return value


def flatten(options: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in options.items():
        name = f"{prefix}{key}"
        limits.within(name.count("."), limits.OPTION_DEPTH, "the nesting of an option")
        # A dotted key would turn a number that is a key into text.
        is_group = isinstance(value, Mapping) and all(isinstance(k, str) for k in value)
        found = flatten(value, f"{name}.") if is_group else {name: value}
        if twice := flat.keys() & found.keys():
            raise RlzooError(f"the option {min(twice)} is given twice.")
        flat.update(found)
    return flat


def nest(options: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested dicts, which is how a user's factory receives them."""
    nested: dict[str, Any] = {}
    for key, value in options.items():
        *parents, last = key.split(".")
        level = nested
        for depth, parent in enumerate(parents, 1):
            if (outer := ".".join(parents[:depth])) in options:
                raise RlzooError(f"{outer} is given both as a value and as the group of {key}.")
            level = level.setdefault(parent, {})
        level[last] = value
    return nested


def plain(value: Any, depth: int = 0) -> Any:
    """Tuples and NumPy values as lists and Python numbers."""
    limits.within(depth, limits.OPTION_DEPTH, "the nesting of an option's value")
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return value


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
