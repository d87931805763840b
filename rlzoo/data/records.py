"""Logs as nested values, from JSON or from Python, and such values as a table."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlzoo import limits, memory
from rlzoo.data.tables import LogTable, log_text
from rlzoo.errors import RlzooError, shorten

JSON_SUFFIXES = (".json", ".jsonl")


def read_json(path: Path) -> Any:
    """The file's value. That of a .jsonl file is the list of the values on its lines."""
    text = log_text(path)
    by_lines = path.suffix.lower() == ".jsonl"
    values = []
    for line, part in enumerate(text.split("\n") if by_lines else [text]):
        try:
            if part.strip():
                values.append(json.loads(part))
        except json.JSONDecodeError as error:
            hint = " With a value on each line, name it .jsonl." if "Extra" in error.msg else ""
            raise RlzooError(
                f"{path}, line {line + error.lineno:,}: not valid JSON: {error.msg}.{hint}"
            ) from None
        except (RecursionError, ValueError):
            raise RlzooError(f"{path}: a value is too deeply nested or too long.") from None
    if not values:
        raise RlzooError(f"{path} has no rows.")
    return values if by_lines else values[0]


def by_key(values: Any) -> dict[str, list[Any]]:
    """The values of each key over the steps, where the steps are records. Otherwise nothing."""
    if isinstance(values, dict):
        parts = list(values.values())
        if columns := _pandas_columns(values):
            return columns
        # The steps may stand beside a description of the run.
        lists = [x for x in parts if isinstance(x, list) and x and isinstance(x[0], dict)]
        values = lists[0] if len(lists) == 1 else None
    if not isinstance(values, list) or not all(isinstance(step, dict) for step in values):
        return {}
    steps = [dict(dotted(step)) for step in values]
    names = dict.fromkeys(name for step in steps for name in step)
    limits.within(len(names), limits.LOG_COLUMNS, "the number of keys in the data")
    memory.require(8 * len(names) * len(steps), "the data", "Give every step the same keys.")
    return {name: [step.get(name) for step in steps] for name in names}


def _pandas_columns(values: dict[str, Any]) -> dict[str, list[Any]]:
    """The columns of a DataFrame in the `orient` split, columns or index. Otherwise nothing."""
    names, rows = values.get("columns"), values.get("data")
    if isinstance(names, list) and isinstance(rows, list) and depth(rows) > 1:
        if len(set(map(str, names))) < len(names):
            raise RlzooError("the data has two columns of one name. Rename one.")
        for number, row in enumerate(rows):
            if not isinstance(row, list) or len(row) != len(names):
                raise RlzooError(f"row {number} of the data has no value for each of its columns.")
        return {str(name): [row[n] for row in rows] for n, name in enumerate(names)}
    parts = list(values.values())
    if not parts or not all(isinstance(x, dict) and x.keys() == parts[0].keys() for x in parts):
        return {}
    outer, inner = _in_order(values), _in_order(parts[0])
    outer_rank, inner_rank = _likeness_to_rows(outer), _likeness_to_rows(inner)
    # Where both count from 0, pandas' default is taken unless that would give few rows.
    if outer_rank == inner_rank > 0 and (outer_rank > 1 or len(inner) <= len(outer)):
        raise RlzooError(
            "the data numbers both its rows and its columns, so either may be the steps. Name "
            'the columns, or save it with orient="split".'
        )
    if outer_rank > inner_rank:
        return by_key([values[row] for row in outer])
    return {name: [values[name][row] for row in inner] for name in outer} if inner_rank else {}


def _likeness_to_rows(keys: list[str]) -> int:
    """0 for names; 1 for a count from 0, as rows and columns have; 2 for other numbers or dates."""
    if not keys or not all(re.match(r"-?\d", key) for key in keys):
        return 0
    return 1 if keys == list(map(str, range(len(keys)))) else 2


def _in_order(keys: Collection[str]) -> list[str]:
    """A tool that sorts keys puts row 10 before row 2."""
    if list(keys) == sorted(keys):
        with suppress(ValueError):
            return sorted(keys, key=float)
    return list(keys)


def depth(value: Any) -> int:
    """The number of axes, going by the first entry of each."""
    axes = 0
    while isinstance(value, list | tuple) and value:
        axes, value = axes + 1, value[0]
    return axes + int(getattr(value, "ndim", 0))


def table_of(source: str, found: Mapping[str, Callable[..., Any]]) -> LogTable:
    """Each [N] array as a column, and each [N, k] array as k columns. Others are left out."""
    arrays = {name: read(as_given=True) for name, read in found.items()}
    arrays = {name: x for name, x in arrays.items() if depth(x) in (1, 2)}
    if not arrays:
        raise RlzooError(f"{source} holds no rows of numbers to take columns from.")
    rows, has_header = max(map(len, arrays.values())), list(found) != ["obs"]
    names: list[str] = []
    columns: list[Any] = []
    for name, array in arrays.items():
        # A much shorter array describes the run. One that lacks a few steps is still a column.
        if 2 * len(array) <= rows:
            continue
        if depth(array) == 1:
            names.append(name)
            columns.append(array)
            continue
        width = len(array[0])
        limits.within(len(names) + width, limits.LOG_COLUMNS, f"the number of columns in {source}")
        for number, row in enumerate(array):
            if not depth(row) or len(row) != width:
                raise RlzooError(
                    f"{source}, row {number}: {shorten(name)} is {shorten(row, 60)}, but the first "
                    f"row has {width:,} values."
                )
        names += [f"{name}[{n}]" if has_header else str(n) for n in range(width)]
        columns += list(array.T) if isinstance(array, np.ndarray) else zip(*array, strict=True)
    columns = [x if len(x) == rows else [*x, *[None] * (rows - len(x))] for x in columns]
    return LogTable(source, names, columns, has_header)


def dotted(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    limits.within(prefix.count("."), limits.SPACE_DEPTH, "the nesting of the data")
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
