"""What `rlzoo diff` prints."""

import math

from rlzoo.analysis.diff.actions import ActionDiff
from rlzoo.analysis.diff.layers import AlignedLayers, DiffLayer
from rlzoo.analysis.diff.record import Diff
from rlzoo.cli.output import Cell, Column, Output, bound_text, value_text
from rlzoo.cli.quick_return import return_text
from rlzoo.errors import shorten
from rlzoo.evaluation.report import difference_text
from rlzoo.evaluation.results import Evaluation
from rlzoo.text import counted

#: The key of each count in the record, its row's name, and what `bounds` calls it.
_COUNTS = {
    "params": ("parameters", "params.total"),
    "inference_params": ("  for inference", "params.inference"),
    "macs": ("MACs", "macs.total"),
    "inference_macs": ("  for inference", "macs.inference"),
}


def show_diff(out: Output, diff: Diff, origin: str | None, returns: list[Evaluation]) -> None:
    """`origin` names the observations, unless they were random. `returns` may be empty."""
    facts = {side.upper(): name for side, name in diff.models.items()}
    for role, both in (("obs", diff.obs), ("act", diff.act)):
        alike = both["a"] == both["b"]
        named = {role: both["a"]} if alike else {f"{role} {s.upper()}": x for s, x in both.items()}
        facts |= {name: text for name, text in named.items() if text}
    out.facts(facts)
    if diff.options:
        out.line()
        rows = [[key, *map(value_text, both.values())] for key, both in diff.options.items()]
        out.table([Column("option"), Column("A", wraps=True), Column("B", wraps=True)], rows)
    out.line()
    _show_layers(out, diff.layers)
    out.line()
    _show_counts(out, diff)
    out.line()
    if diff.actions is None:
        for line in f"The actions are not compared: {diff.incomparable}".splitlines():
            out.paragraph(line)
    else:
        out.facts(_actions(diff.actions, origin) | _returns(returns))
    for note in (*diff.causes, *diff.notes):
        out.paragraph(note, "- ")


def _show_layers(out: Output, layers: list[AlignedLayers]) -> None:
    moved = any(row.moved for row in layers)
    alike = all(row.same for row in layers)
    columns = [Column(""), Column("layer", wraps=True)]
    for header in ["A and B"] if alike else ["A", "B"]:
        columns += [Column(header, wraps=True), Column("params", right=True)]
    if moved:
        columns += [Column("moved", right=True), Column("at most", right=True)]
    rows: list[list[Cell]] = []
    for row in layers:
        sign, style = _sign(row)
        other = row.b.name if row.a and row.b and row.a.name != row.b.name else ""
        name = f"{row.name} / {other}" if other else row.name
        cells = [sign, name, *_described(row.a), *([] if alike else _described(row.b))]
        if moved:
            found = row.moved
            cells += [_percent(found.relative), f"{found.max_abs:.2g}"] if found else ["", ""]
        rows.append([(cell, style) for cell in cells])
    if alike:
        columns, rows = columns[1:], [row[1:] for row in rows]
    out.table(columns, rows)


def _sign(row: AlignedLayers) -> tuple[str, str]:
    if row.a and row.b:
        return ("", "") if row.same else ("~", "yellow")
    return ("-", "red") if row.a else ("+", "green")


def _described(layer: DiffLayer | None) -> list[str]:
    if layer is None:
        return ["", ""]
    text = f"{layer.type} {', '.join(layer.settings)}".strip()
    return [text, f"{layer.params:,}" if layer.params else ""]


def _percent(share: float) -> str:
    if not math.isfinite(share):
        return "from 0" if share > 0 else "NaN"
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def _show_counts(out: Output, diff: Diff) -> None:
    rows = []
    for key, (name, figure) in _COUNTS.items():
        both = getattr(diff, key)
        cells = [_count_text(x, bound_text(diff.bounds[side], figure)) for side, x in both.items()]
        exact = all(both.values()) and not any(figure in each for each in diff.bounds.values())
        if any(cells):
            rows.append([name, *cells, f"{both['b'] / both['a']:.3g}" if exact else ""])
    out.table([Column(""), *(Column(header, right=True) for header in ("A", "B", "B / A"))], rows)


def _count_text(count: int | None, bound: str) -> str:
    return "" if count is None else "unknown" if bound and not count else f"{bound}{count:,}"


def _actions(actions: ActionDiff, origin: str | None) -> dict[str, str]:
    agreeing = round(actions.agreement * actions.steps)
    ties = f", {actions.ties:,} of them tied but for rounding" if actions.ties else ""
    resets = f", with {counted(actions.resets, 'reset')}" if actions.resets else ""
    outputs = ", ".join(f"{name} {gap:.2g}" for name, gap in actions.outputs.items())
    return {
        "input": (shorten(origin, 60) if origin else "made-up sequences") + resets,
        "agreement": f"{agreeing:,} of {actions.steps:,} steps{ties}",
        "difference": f"at most {actions.max_difference:.3g} ({outputs})",
    }


def _returns(returns: list[Evaluation]) -> dict[str, str]:
    if not returns:
        return {}
    a, b = returns
    both = {"return A": return_text(a), "return B": return_text(b)}
    return both | {"": f"B {difference_text(b, a, 'A')}."}
