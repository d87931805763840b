"""rlzoo list"""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rlzoo.cli.command import Context
from rlzoo.cli.flags import Spaces, complete_model
from rlzoo.cli.output import Cell, Column
from rlzoo.cli.request import given_spaces
from rlzoo.errors import RlzooError, UnfitSpaceError, nearest, shorten
from rlzoo.text import markdown_cell

if TYPE_CHECKING:
    from rlzoo.catalog.registry import Entry

Row = dict[str, Any]
_DESCRIBED = ("name", "family", "summary", "origin", "matches", "obs", "act")


def run(
    context: Context,
    *,
    pattern: Annotated[
        str | None, Argument(help="A word, a glob or a family.", autocompletion=complete_model)
    ] = None,
    spaces: Spaces,
    markdown: Annotated[
        bool, Option("--markdown", help="Print a Markdown table with parameters and MACs.")
    ] = False,
) -> None:
    """List the models; with spaces, those that fit and what they cost."""
    out, catalog = context.out, context.catalog
    if markdown and out.as_json:
        raise RlzooError("choose one of --json and --markdown.")
    entries = catalog.matching(pattern)
    if not entries:
        hint = nearest(pattern or "", [name for e in catalog for name in (e.name, e.family)])
        raise RlzooError(
            f"no model matches {shorten(pattern)!r}.{hint} `rlzoo list` shows them all."
        )
    rows = [{key: getattr(entry, key) for key in _DESCRIBED} for entry in entries]
    read: dict[str, str] = {}
    unfit: list[Row] = []
    if markdown or spaces != Spaces():
        read = _add_costs(context, entries, rows, spaces)
        unfit = [{"name": row["name"], "reason": row["reason"]} for row in rows if "reason" in row]
        rows = [row for row in rows if "reason" not in row]
    if out.as_json:
        out.json({"models": rows, **read, **({"unfit": unfit} if read else {})})
    elif markdown:
        out.raw(_markdown(rows))
    else:
        _show(context, rows, read, unfit)


def _add_costs(
    context: Context, entries: list["Entry"], rows: list[Row], spaces: Spaces
) -> dict[str, str]:
    """Add counts, or a reason, to each row. Returns how the given spaces were read."""
    from rlzoo.analysis.graph.costs import Costs
    from rlzoo.build import plan_model
    from rlzoo.catalog.registry import BUILT_IN
    from rlzoo.spaces.describe import describe
    from rlzoo.spaces.parse import read_space

    obs, act = given_spaces(spaces)
    obs = None if obs is None else read_space(obs, "obs")
    act = None if act is None else read_space(act, "act")
    for entry, row in zip(entries, rows, strict=True):
        try:
            plan = plan_model(entry, obs, act)
            costs = Costs(
                plan.build(0, shapes_suffice=True) if plan.runs_user_code else plan.outline()
            )
            row |= {"params": costs.params.total, "macs": costs.macs.total}
            row |= {
                "inference_params": costs.params.inference,
                "inference_macs": costs.macs.inference,
            }
        except RlzooError as error:
            row["reason"] = str(error).splitlines()[0]
            if entry.origin != BUILT_IN and not isinstance(error, UnfitSpaceError):
                context.out.message(f"{entry.name} is left out: {row['reason']}", "note", "yellow")
    return {
        key: describe(space) for key, space in (("obs", obs), ("act", act)) if space is not None
    }


def _show(context: Context, rows: list[Row], read: dict[str, str], unfit: list[Row]) -> None:
    from rlzoo.catalog.registry import BUILT_IN

    out = context.out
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
            counts = [f"{row['params']:,}", f"{row['macs']:,}"] if read else []
            origin = "" if row["origin"] == BUILT_IN else f" ({row['origin']})"
            lines.append([(f"  {row['name']}", "cyan"), *counts, row["summary"] + origin])
    out.table(columns, lines)
    if unfit:
        out.line()
        names = ", ".join(row["name"] for row in unfit)
        out.paragraph(f"These do not fit, and `rlzoo inspect` says why: {names}.", style="dim")


def _markdown(rows: list[Row]) -> str:
    lines = [
        "| Model | Family | Default obs; act | Parameters | MACs | MACs to act | Matches |",
        "|---|---|---|--:|--:|--:|---|",
    ]
    for row in rows:
        counts = [f"{row[key]:,}" for key in ("params", "macs", "inference_macs")]
        cells = [row["name"], row["family"], f"{row['obs']}; {row['act']}", *counts, row["matches"]]
        lines.append(f"| {' | '.join(map(markdown_cell, cells))} |")
    return "\n".join([*lines, ""])
