"""YAML and JSON files as plain data."""

import json
from pathlib import Path
from typing import Any

import yaml

from rlzoo import limits
from rlzoo.errors import RlzooError, first_line, shorten
from rlzoo.files import read_text


def read_config(path: Path) -> Any:
    return parse_config(read_text(path, limits.CONFIG_BYTES), path)


def parse_config(text: str, path: Path) -> Any:
    """JSON if `path`, which the text is from, is named so, and otherwise YAML."""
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
    """Raise for YAML whose aliases stand for too many values, or for a circle."""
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
            digits = event.value.count(":") if event.value[:1].isdigit() else 0
            total += 1 + digits**2
        limits.within(total, limits.CONFIG_VALUES, "its number of values")
