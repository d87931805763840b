"""rlzoo compare"""

import itertools
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rlzoo.cli.command import Context
from rlzoo.cli.output import Cell, Column, Output
from rlzoo.cli.status import FAILED
from rlzoo.errors import RlzooError
from rlzoo.files import user_path
from rlzoo.text import duration_text

if TYPE_CHECKING:
    from rlzoo.bench.comparison import Comparison, Pair

_STYLES = {"slower": "red", "broken": "red", "faster": "green", "mended": "green"}


def run(
    context: Context,
    *,
    old: Annotated[
        Path,
        Argument(metavar="OLD.json", parser=user_path, help="A file from `rlzoo bench --save`."),
    ],
    new: Annotated[
        Path, Argument(metavar="NEW.json", parser=user_path, help="The run to hold against it.")
    ],
    fail_slower: Annotated[
        str | None, Option(metavar="PERCENT", help="Exit with 1 if a row is really slower by more.")
    ] = None,
) -> int:
    """Set two saved benchmark runs side by side."""
    from rlzoo.bench.comparison import compare_runs
    from rlzoo.bench.storage import read_run

    out, percent = context.out, _percent(fail_slower)
    if context.common.config:
        _ = context.catalog
    comparison = compare_runs(read_run(old), read_run(new))
    regressed = [] if percent is None else [p for p in comparison.pairs if p.regressed(percent)]
    if out.as_json:
        out.json(
            {
                "results": list(map(_record, comparison.pairs)),
                "only_old": [dict(result) for result in comparison.only_old],
                "only_new": [dict(result) for result in comparison.only_new],
                "differences": comparison.differences,
                "regressions": len(regressed),
            }
        )
    else:
        _show(out, comparison)
    if regressed:
        out.message(
            f"{len(regressed)} rows regressed by more than {percent:g}%.", "failed", "bold red"
        )
    elif all(pair.change is None for pair in comparison.pairs):
        out.message("the two runs have no measured case in common.", "failed", "bold red")
    else:
        return 0
    return FAILED


def _percent(text: str | None) -> float | None:
    if text is not None and not re.fullmatch(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*%?", text):
        raise RlzooError(f"--fail-slower takes a percentage such as 10, not {text!r}.")
    return None if text is None else float(text.rstrip("%"))


def _record(pair: "Pair") -> dict[str, Any]:
    from rlzoo.bench.results import Case

    case = {name: getattr(pair.new, name) for name in Case.model_fields}
    sides = {
        f"{side}_{key}": getattr(result, key)
        for side, result in (("old", pair.old), ("new", pair.new))
        for key in ("threads", "status", "median_s", "iqr_s")
    }
    return (
        case
        | sides
        | {"change_percent": pair.change, "noise_percent": pair.noise, "verdict": pair.verdict}
    )


def _show(out: Output, comparison: "Comparison") -> None:
    for name, (before, after) in comparison.differences.items():
        out.paragraph(f"{name} differs: {before} -> {after}", style="yellow")
    headers = ("thr", "batch", "old", "new", "change", "noise")
    columns = [Column("back end"), *(Column(h, right=True) for h in headers), Column("verdict")]
    for _, group in itertools.groupby(
        comparison.pairs, lambda p: p.new.key("backend", "threads", "batch")
    ):
        pairs = list(group)
        out.heading(pairs[0].new.title())
        rows: list[list[Cell]] = [
            [
                pair.new.backend,
                "/".join(dict.fromkeys(str(r.threads) for r in (pair.old, pair.new))),
                f"{pair.new.batch:,}",
                *(duration_text(r.median_s) if r.median_s else "-" for r in (pair.old, pair.new)),
                *(
                    ("", "")
                    if pair.change is None
                    else (f"{pair.change:+.1f}%", f"{pair.noise:.1f}%")
                ),
                (pair.verdict, _STYLES.get(pair.verdict, "")),
            ]
            for pair in pairs
        ]
        out.table(columns, rows)
    counts = Counter[str](pair.verdict for pair in comparison.pairs)
    counts.update(
        {
            "only in the old run": len(comparison.only_old),
            "only in the new run": len(comparison.only_new),
        }
    )
    out.line()
    out.paragraph(
        f"Rows: {', '.join(f'{n} {what}' for what, n in counts.items() if n) or 'none'}. "
        "A change counts as real only beyond the noise, which is the two runs' IQRs together."
    )
