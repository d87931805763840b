"""rlzoo forward"""

import json
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rlzoo.cli.command import Context
from rlzoo.cli.flags import Batch, ModelName, Seed, Seq, Source, Spaces
from rlzoo.cli.output import Column, Output, shape_text
from rlzoo.cli.request import Request, given_spaces, identity, warn_of_assumptions
from rlzoo.cli.status import FAILED
from rlzoo.errors import RlzooError, shorten
from rlzoo.text import duration_text

if TYPE_CHECKING:
    from rlzoo.analysis.single_pass import Pass
    from rlzoo.runtime.rollout import Rollout

_MOST_SHOWN = 20


def run(
    context: Context,
    *,
    model: ModelName,
    spaces: Spaces,
    source: Source,
    batch: Batch = 1,
    seq: Seq = 1,
    device: Annotated[
        str, Option(metavar="D", help="cpu, cuda or cuda:N; mps and xpu are untested.")
    ] = "cpu",
    seed: Seed = 0,
    steps: Annotated[
        int | None, Option(metavar="N", min=1, help="Then act in --env for this many steps.")
    ] = None,
    backend: Annotated[
        str | None,
        Option(metavar="B", help="The Actor's back end for --steps; eager unless given."),
    ] = None,
    deterministic: Annotated[
        bool | None,
        Option(
            "--deterministic/--sample", help="Checkpoints act deterministically; others sample."
        ),
    ] = None,
) -> int:
    """Run a model on random input or real observations, and let it act."""
    if steps and spaces.env is None:
        raise RlzooError("--steps needs an environment to act in. Add --env ID.")
    if backend and not steps:
        raise RlzooError("--backend has no effect without --steps.")
    from rlzoo.analysis.graph.costs import Costs
    from rlzoo.analysis.single_pass import run_pass
    from rlzoo.runtime.actor import Actor
    from rlzoo.runtime.devices import resolve_device
    from rlzoo.runtime.rollout import observe, roll_out, suits
    from rlzoo.spaces.envs import make_env

    out, where = context.out, resolve_device(device)
    built = Request(context, model, source).model(*given_spaces(spaces), seed=seed)
    warn_of_assumptions(context, built)
    Costs(built).require_room(batch, seq)
    deterministic = built.loaded if deterministic is None else deterministic
    rollout = None
    with ExitStack() as stack:
        env = None if spaces.env is None else stack.enter_context(closing(make_env(spaces.env)))
        if env is not None and not suits(built, env):
            if steps:
                raise RlzooError(
                    f"--obs or --act does not match {spaces.env}, so the model cannot act in it."
                )
            out.message(
                f"the spaces are not those of {spaces.env}, so the input is random.",
                "note",
                "yellow",
            )
            env = None
        if env is None:
            inputs, reset = built.example_inputs(batch, seq, seed=seed), None
        else:
            inputs, reset = observe(built, env, batch, seq, seed)
        result = run_pass(built, inputs, reset, where, seed=seed, deterministic=deterministic)
        if steps and env is not None and result.fault is None:
            actor = Actor(
                built,
                backend=backend or "eager",
                device=where,
                deterministic=deterministic,
                seed=seed,
            )
            with out.progress() as update:
                rollout = roll_out(
                    actor, built, env, steps, seed, lambda n: update(n, steps, "acting")
                )
    facts = identity(built) | {
        "input": "random" if env is None else f"observations of {spaces.env}"
    }
    facts["device"] = str(where)
    if out.as_json:
        extra: dict[str, Any] = {"rollout": rollout} if rollout else {}
        out.json({**facts, **vars(result), "notes": built.notes, **extra})
    else:
        out.facts(facts)
        _show_pass(out, result)
        if rollout:
            _show_rollout(out, rollout)
    if result.fault:
        out.message(result.fault, "error", "bold red")
    return FAILED if result.fault else 0


def _show_pass(out: Output, result: "Pass") -> None:
    tensors = result.outputs | {f"state.{name}": stats for name, stats in result.state.items()}
    columns = [Column("output"), Column("shape"), Column("dtype")]
    columns += [Column(name, right=True) for name in ("min", "mean", "max")]
    rows = [
        [
            name,
            shape_text(s.shape),
            s.dtype,
            *("" if v is None else f"{v:.4g}" for v in (s.min, s.mean, s.max)),
        ]
        for name, s in tensors.items()
    ]
    out.line()
    out.table(columns, rows)
    if result.action is not None:
        rounded = json.loads(
            json.dumps(result.action), parse_float=lambda text: round(float(text), 4)
        )
        text = json.dumps(rounded, ensure_ascii=False)
        out.line()
        out.paragraph(
            text
            if len(text) < 1000
            else f"{shorten(text[:1000].rpartition(' ')[0], 1000)} ... (--json has all)",
            "action  ",
        )


def _show_rollout(out: Output, rollout: "Rollout") -> None:
    how = "deterministically" if rollout.deterministic else "by sampling"
    each = duration_text(rollout.seconds_acting / rollout.steps)
    out.heading(f"Acted {how} for {rollout.steps:,} steps")
    out.paragraph(f"{rollout.backend} ({rollout.backend_note}), {each} a step", "back end    ")
    if rollout.returns:
        shown = ", ".join(f"{value:g}" for value in rollout.returns[:_MOST_SHOWN])
        out.paragraph(shown + ", ..." * (len(rollout.returns) > _MOST_SHOWN), "returns     ")
        count = len(rollout.returns)
        out.paragraph(
            f"{rollout.mean_return:g} over {count:,} episode{'s' * (count > 1)}", "mean return "
        )
    if rollout.unfinished_length:
        text = f"return {rollout.unfinished_return:g} after {rollout.unfinished_length:,} steps"
        out.paragraph(text, "unfinished  ")
