"""Saving a run as JSON, CSV, Markdown or LaTeX, and reading the JSON back."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlzoo import limits, tables
from rlzoo.bench.results import OK, SCHEMA, Result, Run
from rlzoo.bench.table import run_table
from rlzoo.errors import RlzooError, shorten
from rlzoo.files import atomic_write, read_text, require_suffix, require_writable

_WAY_OUT = "compare reads the files of `rlzoo bench --save FILE.json`."


def check_destination(path: Path) -> None:
    require_suffix(path, _WRITERS, "save")
    require_writable(path)


def save_run(run: Run, path: Path) -> None:
    with atomic_write(path) as scratch:
        scratch.write_bytes(_WRITERS[path.suffix.lower()](run).encode(errors="replace"))


def read_run(path: Path) -> Run:
    text = read_text(path, limits.RESULTS_BYTES)

    document = _parse(path, text)
    if not isinstance(document, dict) or not isinstance(document.get("results"), list):
        raise RlzooError(f"{path}: it has no list of `results`.\n{_WAY_OUT}")
    if document.get("schema") != SCHEMA:
        raise RlzooError(f"{path}: {_schema_problem(document.get('schema'))}")
    try:
        run = Run.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RlzooError(f"{path}: {_dotted(problem['loc'])}: {problem['msg']}.") from None
    seen = set()
    for row, result in enumerate(run.results):
        if result.key() in seen:
            raise RlzooError(f"{path}: results.{row} repeats an earlier case.")
        if result.status == OK and not result.measured:
            raise RlzooError(f"{path}: results.{row} is ok but has no median_s.")
        seen.add(result.key())
    return run


def _parse(path: Path, text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_conflict)
    except json.JSONDecodeError as error:
        raise RlzooError(
            f"{path}, line {error.lineno}: not valid JSON: {error.msg}.\n{_WAY_OUT}"
        ) from None
    except KeyError as error:
        raise RlzooError(f"{path}: the key {shorten(error.args[0])} has two values.") from None
    except (RecursionError, ValueError):
        raise RlzooError(f"{path}: a value is too deeply nested or too long.\n{_WAY_OUT}") from None


def _without_conflict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if _differ(found.setdefault(key, value), value):
            raise KeyError(key)
    return found


def _differ(first: Any, second: Any) -> bool:
    """Whether two values differ, where NaN equals NaN."""
    return first is not second and first != second


def _dotted(keys: tuple[str | int, ...]) -> str:
    return shorten(".".join(map(str, keys)))


def _schema_problem(schema: Any) -> str:
    if schema is None:
        return f'it has no "schema".\n{_WAY_OUT}'
    if isinstance(schema, int) and schema > SCHEMA:
        return f"it has schema {shorten(schema)}, and this rlzoo reads {SCHEMA}. Upgrade rlzoo."
    quoted = ", which is text in quotes" if isinstance(schema, str) else ""
    return f'"schema" is {shorten(json.dumps(schema))}{quoted}. It must be the number {SCHEMA}.'


def _json(run: Run) -> str:
    return json.dumps(run.document(), indent=2, default=str) + "\n"


def _csv(run: Run) -> str:
    records = ([value for _, value in result] for result in run.results)
    return tables.csv_text(Result.model_fields, records)


_WRITERS: dict[str, Callable[[Run], str]] = {
    ".json": _json,
    ".csv": _csv,
    ".md": lambda run: tables.markdown(run_table(run)),
    ".tex": lambda run: tables.latex(run_table(run)),
}
