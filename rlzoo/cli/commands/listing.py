"""rlzoo list"""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rlzoo import tables
from rlzoo.cli import saved_tables
from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import Save, Spaces, complete_model
from rlzoo.cli.ranking import LATENCY, Ranker, Ranking, Row
from rlzoo.errors import RlzooError, UnfitSpaceError, is_interrupt, nearest, shorten

if TYPE_CHECKING:
    from rlzoo.build import Plan
    from rlzoo.catalog.registry import Entry

_DESCRIBED = ("name", "family", "summary", "origin", "matches", "obs", "act")


def run(
    context: Context,
    *,
    pattern: Annotated[
        str | None,
        Argument(
            metavar="PATTERN", help="A word, a glob or a family.", autocompletion=complete_model
        ),
    ] = None,
    spaces: Spaces,
    ranking: Ranking,
    markdown: Annotated[
        bool, Option("--markdown", help="Print a Markdown table with parameters and MACs.")
    ] = False,
    save: Save = None,
) -> None:
    """List the models; with spaces, those that fit and what they cost."""
    from rlzoo.cli.rendering.listing import model_table, show_models

    out, catalog, environment = context.out, context.catalog, Environment(context, spaces)
    if markdown and out.as_json:
        raise RlzooError("choose one of --json and --markdown.")
    for path in save or ():
        saved_tables.check_destination(path)
    ranker = Ranker(ranking)
    entries = catalog.matching(pattern)
    if not entries:
        hint = nearest(pattern or "", [name for e in catalog for name in (e.name, e.family)])
        raise RlzooError(
            f"no model matches {shorten(pattern)!r}.{hint} `rlzoo list` shows them all."
        )
    rows = [{key: getattr(entry, key) for key in _DESCRIBED} for entry in entries]
    read: dict[str, str] = {}
    unfit: list[Row] = []
    over: list[str] = []
    if counted := markdown or save or ranker.asked or spaces != Spaces():
        read = _add_costs(context, entries, rows, environment, ranker)
        unfit = [{"name": row["name"], "reason": row["reason"]} for row in rows if "reason" in row]
        rows = [row for row in rows if "reason" not in row]
        over = [row["name"] for row in rows if not ranker.allows(row)]
        rows = ranker.ranked(rows)
    if save:
        saved_tables.save_table(out, model_table(rows, read, unfit), save)
    if out.as_json:
        left_out = {"unfit": unfit, "over_budget": over, "notes": environment.notes}
        out.json({"models": rows, **read, **(left_out if counted else {})})
    elif markdown:
        out.raw(tables.markdown(model_table(rows, read, unfit)))
    else:
        show_models(out, rows, read, unfit, over, by_family=ranker.key is None)


def _add_costs(
    context: Context,
    entries: list["Entry"],
    rows: list[Row],
    environment: Environment,
    ranker: Ranker,
) -> dict[str, str]:
    """Add counts, or a reason, to each row. Returns how the given spaces were read."""
    from rlzoo.analysis.counting.costs import Costs
    from rlzoo.build import plan_model
    from rlzoo.catalog.registry import BUILT_IN
    from rlzoo.envs.rollout import require_same_agents
    from rlzoo.spaces.describe import describe
    from rlzoo.spaces.parse import read_space

    obs, act = environment.spaces()
    obs = None if obs is None else read_space(obs, "obs")
    act = None if act is None else read_space(act, "act")
    read = {key: describe(s) for key, s in (("obs", obs), ("act", act)) if s is not None}
    to_time = []
    for entry, row in zip(entries, rows, strict=True):
        # A row shows the spaces that its figures are for.
        row |= read | {f"default_{key}": getattr(entry, key) for key in ("obs", "act")}
        try:
            plan = plan_model(entry, obs, act)
            model = plan.build(0, shapes_suffice=True) if plan.runs_user_code else plan.outline()
            if environment.wrapped is not None:
                require_same_agents(model, environment.wrapped)
            costs = Costs(model)
            row |= {"params": costs.params.total, "macs": costs.macs.total}
            row |= {
                "inference_params": costs.params.inference,
                "inference_macs": costs.macs.inference,
                "bounds": costs.bounds,
            }
            if ranker.timed and ranker.allows(row):
                to_time.append((row, plan))
        except RlzooError as error:
            row["reason"] = str(error).splitlines()[0]
            if entry.origin != BUILT_IN and not isinstance(error, UnfitSpaceError):
                context.out.note(f"{entry.name} is left out: {row['reason']}")
    if ranker.timed:
        _add_latencies(context, to_time, ranker.backend)
    return read


def _add_latencies(context: Context, plans: "list[tuple[Row, Plan]]", backend: str) -> None:
    from rlzoo.bench.latency import measure_latency, usable_backend

    backend = usable_backend(backend)
    with context.out.progress() as update:
        for done, (row, plan) in enumerate(plans):
            update(done, len(plans), f"timing {plan.name}")
            try:
                latency = measure_latency(plan.build(0), backend)
                row |= {LATENCY: latency.seconds, "backend": latency.backend}
            except RlzooError as error:
                if is_interrupt(error):
                    raise
                row["reason"] = str(error).splitlines()[0]
                context.out.note(f"left out: {row['reason']}")
