"""rlzoo check"""

from collections import Counter

from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import ModelName, Source, Spaces
from rlzoo.cli.output import Cell, Column
from rlzoo.cli.request import Request, identity, warn_of_assumptions
from rlzoo.cli.status import FAILED
from rlzoo.progress import working

_STYLES = {"pass": "green", "fail": "bold red", "skip": "dim"}


def run(context: Context, *, model: ModelName, spaces: Spaces, source: Source) -> int:
    """Test a model for the bugs that show only as an agent that does not learn."""
    built = Request(context, model, source).model(Environment(context, spaces))
    warn_of_assumptions(context, built, samples=True)

    from rlzoo.analysis.checks.table import FINDINGS, examine
    from rlzoo.analysis.checks.training.table import FOUND
    from rlzoo.cli.rendering.summary import show_remarks
    from rlzoo.custom.plain import PlainModel

    with working(f"checking {built.name}"):
        checks, findings = examine(built)
    out = context.out
    is_own_policy = isinstance(built, PlainModel) and built.acts and built.has_log_prob
    if is_own_policy and not any(check.name == FOUND for check in checks):
        out.note("no method gives a log-probability, so how your loss computes it is not checked.")
    counts = Counter(check.status for check in checks)
    if out.as_json:
        out.json({**identity(built), "checks": checks, "findings": findings})
    else:
        out.facts(identity(built))
        out.line()
        rows: list[list[Cell]] = []
        for check in checks:
            is_below = check.name == FINDINGS and check.status == "fail"
            message = "there is a bug among the findings below" if is_below else check.message
            rows.append([(check.status, _STYLES[check.status]), check.name, message])
        out.table([Column(""), Column(""), Column("", wraps=True)], rows)
        show_remarks(out, (), findings)
        out.line()
        out.line(
            f"Checks: {counts['pass']} pass, {counts['fail']} fail, {counts['skip']} do not apply."
        )
    return FAILED if counts["fail"] else 0
