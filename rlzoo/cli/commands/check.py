"""rlzoo check"""

from collections import Counter

from rlzoo.cli.command import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import ModelName, Source, Spaces
from rlzoo.cli.output import Cell, Column
from rlzoo.cli.request import Request, identity, warn_of_assumptions
from rlzoo.cli.status import FAILED

_STYLES = {"pass": "green", "fail": "bold red", "skip": "dim"}


def run(context: Context, *, model: ModelName, spaces: Spaces, source: Source) -> int:
    """Test a model for the bugs that show only as an agent that does not learn."""
    built = Request(context, model, source).model(Environment(context, spaces))
    warn_of_assumptions(context, built)

    from rlzoo.analysis.checks.table import check_model

    out, checks = context.out, check_model(built, raise_on_failure=False)
    counts = Counter(check.status for check in checks)
    if out.as_json:
        out.json({**identity(built), "checks": checks})
    else:
        out.facts(identity(built))
        out.line()
        rows: list[list[Cell]] = [
            [(c.status, _STYLES[c.status]), c.name, c.message] for c in checks
        ]
        out.table([Column(""), Column(""), Column("", wraps=True)], rows)
        out.line()
        out.line(
            f"Checks: {counts['pass']} pass, {counts['fail']} fail, {counts['skip']} do not apply."
        )
    return FAILED if counts["fail"] else 0
