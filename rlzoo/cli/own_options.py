"""MODEL with options of its own: `mlp(shared=false)`, or `agent.py:Agent(--weights=old.pt)`."""

import os
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from rlzoo import limits
from rlzoo.cli.flags import Source
from rlzoo.errors import RlzooError, choose, fold, shorten
from rlzoo.files import user_path

_STARTS_OPTION = re.compile(r"\s*(--\w|[^\W\d][\w.-]*\s*=)")
_TOKEN = re.compile(r"""(?<!\w)"(?:[^"\\]|\\.)*"|(?<!\w)'[^']*'|[][(){},]""")
# A catalogue name, a glob or a reference, as opposed to a path that may hold any bracket.
_PLAIN_NAME = re.compile(r"[\w*?+-]+|.+:[\w.]+")
_FLAGS = [field.name for field in fields(Source) if field.name != "settings"]


def split_model(text: str) -> tuple[str, list[str]]:
    """The name, and each KEY=VALUE or flag in its brackets. A file's whole name comes first."""
    if "(" not in text or any(os.path.exists(user_path(text + end)) for end in ("", ".zip")):  # noqa: PTH110
        return text, []
    limits.within(len(text), limits.OPTION_TEXT, "the length of MODEL")
    whole = text.rstrip()
    start = _opening(whole)
    name, inside = whole[:start].rstrip(), whole[start + 1 : -1]
    if start > 0 and (_STARTS_OPTION.match(inside) or not inside.strip()):
        return name, _items(inside)
    name, _, rest = whole.partition("(")
    if _PLAIN_NAME.fullmatch(name) and not re.search(r"\).*[./]", rest):
        raise RlzooError(
            f"cannot read the options in {shorten(text)!r}. "
            f'Write "{shorten(name)}(KEY=VALUE, KEY=VALUE)", and close every bracket.'
        )
    return text, []


def with_own_options(text: str, source: Source) -> tuple[str, Source]:
    """The name, and the command's flags with the model's own in place of their namesakes."""
    name, items = split_model(text)
    own = [item for item in items if not item.startswith("--")]
    keys = set(map(_key, own))
    shared = [setting for setting in source.settings or () if _key(setting) not in keys]
    flags = dict(_flag(item) for item in items if item.startswith("--"))
    return name, replace(source, settings=[*shared, *own] or None, **flags)


def _key(setting: str) -> str:
    return fold(setting.partition("=")[0])


def _flag(item: str) -> tuple[str, Any]:
    word, *rest = re.split(r"\s*=\s*|\s+", item, maxsplit=1)
    flag = choose("flag in MODEL", word, [f"--{name}" for name in _FLAGS])[2:]
    value = rest[0].strip("\"'") if rest else ""
    is_switch = getattr(Source(), flag) is False
    if is_switch == bool(value):
        raise RlzooError(f"--{flag} {'takes no' if is_switch else 'needs a'} value.")
    return flag, is_switch or value


def _signs(text: str) -> Iterator[tuple[int, str, int]]:
    """Each bracket and comma outside quotes, with its place and the number of brackets around."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth -= token[0] in ")]}"
        yield token.start(), token[0], depth
        depth += token[0] in "([{"


def _opening(text: str) -> int:
    """Where the bracket that ends the text opens, or -1."""
    signs = list(_signs(text))
    if not signs or signs[-1][:2] != (len(text) - 1, ")"):
        return -1
    level = signs[-1][2]
    found = (at for at, sign, depth in reversed(signs) if sign == "(" and depth == level)
    return next(found, -1)


def _items(inside: str) -> list[str]:
    """Cut at the commas before a key, so that `hiddens=64,64` stays one list."""
    inside = inside.strip().removesuffix(",")
    cuts = [
        at
        for at, sign, depth in _signs(inside)
        if sign == "," and not depth and _STARTS_OPTION.match(inside, at + 1)
    ]
    pairs = zip([-1, *cuts], [*cuts, len(inside)], strict=True)
    return [inside[start + 1 : end].strip() for start, end in pairs] if inside else []
