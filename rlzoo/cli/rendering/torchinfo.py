"""What `inspect --torchinfo` prints."""

from rlzoo.analysis.summary import Summary
from rlzoo.analysis.torchinfo.comparison import TorchinfoComparison, Totals
from rlzoo.cli.output import Column, Output, bound_text

_MOST_NAMED = 3


def show_torchinfo(out: Output, comparison: TorchinfoComparison, summary: Summary) -> None:
    size = f"batch {summary.batch:,}"
    if summary.seq > 1:
        size += f" x {summary.seq:,} steps"
    out.heading(f"torchinfo {comparison.version}, at {size}")
    for line in comparison.table.splitlines():
        out.line(line)
    _show_totals(out, "Parameters", comparison.params, bound_text(summary.bounds, "params.total"))
    _show_totals(out, f"MACs at {size}", comparison.macs, bound_text(summary.bounds, "macs.total"))


def _show_totals(out: Output, title: str, totals: Totals, bound: str) -> None:
    if not totals.differences:
        out.heading(f"{title}: both count {bound}{totals.rlzoo:,}.")
        return
    out.heading(title)
    rows = [
        [f"{bound}{totals.rlzoo:,}", "by rlzoo"],
        *([f"{x.amount:+,}", x.message + _where(x.layers)] for x in totals.differences),
        [f"{totals.torchinfo:,}", "by torchinfo"],
    ]
    out.table([Column("", right=True), Column("", wraps=True)], rows)


def _where(layers: list[str]) -> str:
    named = ", ".join(layers[:_MOST_NAMED])
    if len(layers) > _MOST_NAMED:
        named += f" and {len(layers) - _MOST_NAMED:,} more"
    return f" ({named})" if layers else ""
