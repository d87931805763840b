"""rlzoo forward"""

from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import (
    Batch,
    Data,
    DataColumns,
    Deterministic,
    ModelName,
    Seed,
    Seq,
    Source,
    Spaces,
    chosen_columns,
)
from rlzoo.cli.request import Request, identity, warn_of_assumptions
from rlzoo.cli.status import FAILED
from rlzoo.errors import NonFiniteError, RlzooError


def run(
    context: Context,
    *,
    model: ModelName,
    spaces: Spaces,
    source: Source,
    data: Data = None,
    columns: DataColumns = None,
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
    deterministic: Deterministic = None,
    target_return: Annotated[
        float | None, Option(metavar="R", help="The return to aim for, if the model reads one.")
    ] = None,
) -> int:
    """Run a model on random input, an environment's observations or your own, and let it act."""
    chosen = chosen_columns(columns, data)
    if steps and spaces.env is None:
        raise RlzooError("--steps needs an environment to act in. Add --env ID.")
    if backend and not steps:
        raise RlzooError("--backend has no effect without --steps.")
    if data is not None and (batch, seq) != (1, 1):
        raise RlzooError("--batch and --seq have no effect with --data: its rows decide.")
    from rlzoo.analysis.counting.costs import Costs
    from rlzoo.analysis.forward import play, random_play, run_pass, run_rows
    from rlzoo.cli.rendering.forward import data_origin, show_pass, show_rollout, show_values
    from rlzoo.contract.ports import TARGET_RETURN
    from rlzoo.data.reading import read_observations
    from rlzoo.envs.rollout import gives_all, suits
    from rlzoo.runtime.actor import Actor
    from rlzoo.runtime.devices import resolve_device, untested_note

    out, where = context.out, resolve_device(device)
    environment = Environment(context, spaces)
    if untested := untested_note(where):
        out.note(f"{untested}.")
    built = Request(context, model, source).model(environment, seed=seed)
    built.require_running()
    if target_return is not None:
        built.aim_for(target_return)
    deterministic = built.evaluated_by_mode if deterministic is None else deterministic
    warn_of_assumptions(context, built, samples=not deterministic)
    env = environment.wrapped
    if env is not None and not suits(built, env):
        if steps:
            raise RlzooError(
                f"--obs or --act does not match {spaces.env}, so the model cannot act in it."
            )
        if data is None:
            out.note(f"the spaces are not those of {spaces.env}, so the input is random.")
        env = None
    elif env is not None and data is None and not gives_all(built, env):
        built = built.for_inference()

    extra: dict[str, Any] = {}
    if data is not None:
        stream = read_observations(built, data, columns=chosen)
        given = stream.whole()
        if target_return is not None and TARGET_RETURN in given.inputs and not steps:
            raise RlzooError("--target-return has no effect: --data has its own target_return.")
        for warning in stream.notes:
            out.warn(warning)
        result, values = run_rows(built, given, where, seed=seed, deterministic=deterministic)
        extra["values"] = values
        origin = data_origin(built, data, *given.reset.shape)
    else:
        Costs(built).require_room(batch, seq)
        if env is None:
            origin, inputs, reset = "random", built.example_inputs(batch, seq, seed=seed), None
            if target_return is not None:
                inputs[TARGET_RETURN].fill_(target_return)
        else:
            origin = f"observations of {spaces.env}"
            played = random_play(built, env, batch, seq, seed)
            inputs, reset = played.inputs, played.reset
        result = run_pass(built, inputs, reset, where, seed=seed, deterministic=deterministic)

    if steps and env is not None and result.fault is None:
        actor = Actor(
            built, backend=backend or "eager", device=where, deterministic=deterministic, seed=seed
        )
        if backend is None:
            _, *remarks = actor.backend_note.split("; ")
            actor.backend_note = "; ".join(
                ["by default; --backend auto picks the fastest", *remarks]
            )
        try:
            with out.progress() as update:
                extra["rollout"] = play(
                    actor, built, env, steps, seed, lambda n: update(n, steps, "acting")
                )
        except NonFiniteError as error:
            result = replace(result, fault=str(error))

    facts = identity(built) | {"input": origin, "device": str(where)}
    if out.as_json:
        out.json({**facts, **vars(result), "notes": [*built.notes, *environment.notes], **extra})
    else:
        out.facts(facts)
        if extra.get("values"):
            show_values(out, built, extra["values"], deterministic)
        else:
            show_pass(out, result)
        if "rollout" in extra:
            show_rollout(out, extra["rollout"])
    if result.fault:
        out.message(result.fault, "error", "bold red")
    return FAILED if result.fault else 0
