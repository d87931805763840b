"""Saving a run as JSON, CSV or Markdown, and reading the JSON back."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlzoo import limits
from rlzoo.bench.results import SCHEMA, Result, Run
from rlzoo.errors import RlzooError, shorten
from rlzoo.files import atomic_write, read_text, require_writable
from rlzoo.text import markdown_cell


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise RlzooError(f"cannot save to {path}: the name must end in {', '.join(_WRITERS)}.")
    require_writable(path)


def save_run(run: Run, path: Path) -> None:
    with atomic_write(path) as scratch:
        scratch.write_bytes(_WRITERS[path.suffix.lower()](run).encode(errors="replace"))


def read_run(path: Path) -> Run:
    text = read_text(path, limits.RESULTS_BYTES)
    way_out = "compare reads the files of `rlzoo bench --save FILE.json`."
    try:
        document = json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, path, text))
    except json.JSONDecodeError as error:
        raise RlzooError(
            f"{path}, line {error.lineno}: not valid JSON: {error.msg}.\n{way_out}"
        ) from None
    except RlzooError:
        raise
    except (RecursionError, ValueError):
        raise RlzooError(f"{path}: a value is too deeply nested or too long.\n{way_out}") from None
    if not isinstance(document, dict) or not isinstance(document.get("results"), list):
        raise RlzooError(f"{path}, line 1: it has no list of `results`.\n{way_out}")
    if (schema := document.get("schema")) != SCHEMA:
        raise RlzooError(
            f"{path}, line {_line(text, 'schema')}: it has schema {shorten(repr(schema))}, "
            f"and this rlzoo reads {SCHEMA}. A higher number needs a newer rlzoo."
        )
    try:
        run = Run.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        place = problem["loc"]
        row = int(place[1]) if place[0] == "results" else 0
        line = _line(text, str(place[0 if place[0] != "results" else -1]), row)
        raise RlzooError(
            f"{path}, line {line}: {shorten('.'.join(map(str, place)))}: {problem['msg']}."
        ) from None
    seen = set()
    for row, result in enumerate(run.results):
        if result.key() in seen or (result.status == "ok" and not result.measured):
            cause = (
                "repeats an earlier case" if result.key() in seen else "is ok but has no median_s"
            )
            raise RlzooError(
                f"{path}, line {_line(text, 'status', row)}: result {row + 1} {cause}."
            )
        seen.add(result.key())
    return run


def _unique(pairs: list[tuple[str, Any]], path: Path, text: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value and value == value:
            twice = re.search(rf'"{re.escape(key)}"\s*:[^{{}}]*?"{re.escape(key)}"\s*:', text)
            line = text.count("\n", 0, twice.end()) + 1 if twice else _line(text, key, 1)
            raise RlzooError(f"{path}, line {line}: the key {shorten(key)!r} has two values.")
    return found


def _line(text: str, key: str, row: int = 0) -> int:
    """The line of a key, in the result of that row. JSON parsers keep no positions."""
    start = max(text.find('"results"'), 0) if key not in Run.model_fields and key != "schema" else 0
    for wanted in (key, "status"):
        places = re.compile(rf'"{re.escape(wanted)}"\s*:').finditer(text, start)
        if found := next(itertools.islice(places, row, None), None):
            return text.count("\n", 0, found.start()) + 1
    return 1


def _json(run: Run) -> str:
    return json.dumps(run.document(), indent=2, default=str) + "\n"


def _csv(run: Run) -> str:
    def cell(value: Any) -> Any:
        # A spreadsheet would run such text as a formula.
        risky = isinstance(value, str) and value.lstrip()[:1] in ("=", "+", "-", "@")
        return f"'{value}" if risky else value

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(Result.model_fields)
    writer.writerows([cell(value) for _, value in result] for result in run.results)
    return text.getvalue()


def _markdown(run: Run) -> str:
    cell = markdown_cell
    names = [n for n in Result.model_fields if any(getattr(r, n) is not None for r in run.results)]
    rows = [
        names,
        ["---"] * len(names),
        *([cell(getattr(r, n)) for n in names] for r in run.results),
    ]
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    lines += ["", *(f"- {cell(sentence)}" for sentence in (*run.warnings, *run.conclusions)), ""]
    facts = (f"{key} {cell(value)}" for key, value in run.environment.items() if value)
    return "\n".join([*lines, f"Measured with: {'; '.join(facts)}.", ""])


_WRITERS: dict[str, Callable[[Run], str]] = {".json": _json, ".csv": _csv, ".md": _markdown}
