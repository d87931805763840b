"""What `rlzoo list` prints."""

from collections.abc import Iterable
from typing import Any

from rlzoo.catalog.registry import BUILT_IN
from rlzoo.cli.output import Cell, Column, Output, bound_text
from rlzoo.text import markdown_cell

Row = dict[str, Any]
#: The counts of a row, and what `bounds` calls them.
_FIGURES = {"params": "params.total", "macs": "macs.total", "inference_macs": "macs.inference"}


def show_models(out: Output, rows: list[Row], read: dict[str, str], unfit: list[Row]) -> None:
    """`read` holds the spaces that the user gave."""
    columns = [Column("model")]
    if read:
        out.facts({"obs": "each model's default", "act": "each model's default"} | read)
        out.line()
        columns += [Column("parameters", right=True), Column("MACs", right=True)]
    columns.append(Column("summary", wraps=True))
    families: dict[str, list[Row]] = {}
    for row in rows:
        families.setdefault(row["family"], []).append(row)
    lines: list[list[Cell]] = []
    for family, members in families.items():
        lines.append([(family, "bold"), *[""] * (len(columns) - 1)])
        for row in members:
            counts = [_count(row, "params"), _count(row, "macs")] if read else []
            origin = "" if row["origin"] == BUILT_IN else f" ({row['origin']})"
            lines.append([(f"  {row['name']}", "cyan"), *counts, row["summary"] + origin])
    out.table(columns, lines)
    if unfit:
        out.line()
        out.paragraph(_unfit_text(row["name"] for row in unfit), style="dim")


def markdown_table(rows: list[Row], read: dict[str, str], unfit: list[Row]) -> str:
    spaces = "Obs; act" if read else "Default obs; act"
    lines = [
        f"| Model | Family | {spaces} | Parameters | MACs | MACs to act | Matches |",
        "|---|---|---|--:|--:|--:|---|",
    ]
    for row in rows:
        counts = [_count(row, key) for key in _FIGURES]
        cells = [row["name"], row["family"], f"{row['obs']}; {row['act']}", *counts, row["matches"]]
        lines.append(f"| {' | '.join(map(markdown_cell, cells))} |")
    if unfit:
        lines += ["", _unfit_text(markdown_cell(row["name"]) for row in unfit)]
    return "\n".join([*lines, ""])


def _count(row: Row, key: str) -> str:
    return f"{bound_text(row['bounds'], _FIGURES[key])}{row[key]:,}"


def _unfit_text(names: Iterable[str]) -> str:
    return f"These do not fit, and `rlzoo inspect` says why: {', '.join(names)}."
