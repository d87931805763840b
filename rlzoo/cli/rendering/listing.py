"""What `rlzoo list` prints."""

from collections.abc import Iterable

from rlzoo.catalog.registry import BUILT_IN
from rlzoo.cli.output import Cell, Column, Output, bound_text
from rlzoo.cli.ranking import LATENCY, Row
from rlzoo.tables import Line, Table
from rlzoo.text import duration_text

#: The counts of a row, and what `bounds` calls them.
_FIGURES = {"params": "params.total", "macs": "macs.total", "inference_macs": "macs.inference"}
_FIELDS = (
    *("name", "family", "obs", "act"),
    *("params", "macs", "inference_params", "inference_macs", "bounds"),
)
_HEADERS = {"params": "parameters", "macs": "MACs", LATENCY: "latency", "backend": "back end"}


def show_models(
    out: Output,
    rows: list[Row],
    read: dict[str, str],
    unfit: list[Row],
    over_budget: list[str],
    *,
    by_family: bool,
) -> None:
    """`read` holds the spaces that the user gave."""
    figures = [key for key in _HEADERS if rows and key in rows[0]]
    if figures or read:
        out.facts({"obs": "each model's default", "act": "each model's default"} | read)
        out.line()
    columns = [Column(_HEADERS[key], right=True) for key in figures]
    columns = [Column("model"), *columns, Column("summary", wraps=True)]
    families: dict[str, list[Row]] = {}
    for row in rows:
        families.setdefault(row["family"] if by_family else "", []).append(row)
    lines: list[list[Cell]] = []
    for family, members in families.items():
        if by_family:
            lines.append([(family, "bold"), *[""] * (len(columns) - 1)])
        for row in members:
            name = (f"  {row['name']}" if by_family else row["name"], "cyan")
            origin = "" if row["origin"] == BUILT_IN else f" ({row['origin']})"
            lines.append([name, *(_figure(row, key) for key in figures), row["summary"] + origin])
    if rows:
        out.table(columns, lines)
    else:
        out.line(f"No model {'is within the budget' if over_budget else 'fits'}.")
    remarks = []
    if over_budget:
        remarks.append(f"Over the budget: {', '.join(over_budget)}.")
    if unfit:
        remarks.append(_unfit_text(row["name"] for row in unfit))
    for remark in remarks:
        out.line()
        out.paragraph(remark, style="dim")


def model_table(rows: list[Row], read: dict[str, str], unfit: list[Row]) -> Table:
    """For `--markdown` and `--save`."""
    timed = any(LATENCY in row for row in rows)
    latency = [LATENCY] if timed else []
    figures = ["Parameters", "MACs", "MACs to act"]
    fields = [*_FIELDS, "matches", "summary"]
    if timed:
        figures.append("Latency")
        fields = [*_FIELDS, LATENCY, "backend", "matches", "summary"]
    lines, records = [], []
    for row in rows:
        counts = [_figure(row, key) for key in [*_FIGURES, *latency]]
        spaces = f"{row['obs']}; {row['act']}"
        lines.append(Line([row["name"], row["family"], spaces, *counts, row["matches"] or ""]))
        bounds = "; ".join(f"{figure} {side}" for figure, side in row["bounds"].items())
        records.append([bounds if key == "bounds" else row[key] for key in fields])
    headers = ["Model", "Family", "Obs; act" if read else "Default obs; act", *figures, "Matches"]
    notes = (
        [f"These cannot take the spaces: {', '.join(row['name'] for row in unfit)}."]
        if unfit
        else []
    )
    return Table(headers, figures, lines, fields, records, notes=notes, compared=("Parameters",))


def _figure(row: Row, key: str) -> str:
    if key not in _FIGURES:
        return duration_text(row[key]) if key == LATENCY else str(row[key])
    return f"{bound_text(row['bounds'], _FIGURES[key])}{row[key]:,}"


def _unfit_text(names: Iterable[str]) -> str:
    return f"These cannot take the spaces, and `rlzoo inspect` says why: {', '.join(names)}."
