"""rlzoo compare"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rlzoo.cli.context import Context
from rlzoo.cli.status import FAILED
from rlzoo.errors import RlzooError
from rlzoo.files import user_path

if TYPE_CHECKING:
    from rlzoo.bench.comparison import Pair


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
    from rlzoo.cli.rendering.compare import show_comparison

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
        show_comparison(out, comparison)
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
