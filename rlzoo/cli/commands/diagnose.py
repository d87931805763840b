"""rlzoo diagnose"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import (
    MODEL_HELP,
    Data,
    DataColumns,
    Deterministic,
    Seed,
    Source,
    Spaces,
    chosen_columns,
    complete_model,
)
from rlzoo.cli.request import Request, identity
from rlzoo.errors import RlzooError
from rlzoo.files import user_path
from rlzoo.text import counted

if TYPE_CHECKING:
    from rlzoo.contract.model import Model
    from rlzoo.envs.adapters import Env

STEPS = 1000


def run(
    context: Context,
    *,
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help=f"{MODEL_HELP} Several checkpoints of a run show its trend.",
            autocompletion=complete_model,
        ),
    ],
    spaces: Spaces,
    source: Source,
    data: Data = None,
    columns: DataColumns = None,
    steps: Annotated[
        int | None,
        Option(metavar="N", min=1, help=f"Steps to act in --env; up to {STEPS:,} unless given."),
    ] = None,
    deterministic: Deterministic = None,
    seed: Seed = 0,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", parser=user_path, help="Draw the trend, as .png, .svg or .pdf."),
    ] = None,
) -> None:
    """Find out why a trained policy does badly, from real observations."""
    chosen = chosen_columns(columns, data)
    if data is None and spaces.env is None:
        raise RlzooError(
            "diagnose needs real observations. Add --env ID to act in, or --data FILE."
        )
    if data is not None and (steps, deterministic) != (None, None):
        raise RlzooError("--steps, --deterministic and --sample have no effect with --data.")
    from rlzoo.analysis.health import plots
    from rlzoo.evaluation.plots import check_destination

    if plot:
        check_destination(plot)
    from rlzoo.analysis.health.diagnosis import examine
    from rlzoo.cli.quick_return import quick_returns, return_text
    from rlzoo.cli.rendering.diagnosis import show_diagnosis, show_trend
    from rlzoo.data.reading import read_observations
    from rlzoo.runtime.playing import own_play

    out, environment = context.out, Environment(context, spaces)
    found, facts, returns, trained = [], [], {}, {}
    for name in models:
        model = Request(context, name, source).model(environment, seed=seed)
        model.require_running()
        greedy = model.evaluated_by_mode if deterministic is None else deterministic
        if data is not None:
            stream, origin = (
                read_observations(model, data, columns=chosen, allow_nan=True),
                "--data",
            )
        else:
            env = _suited(model, environment)
            stream = own_play(model, env, steps or _usual_steps(model), seed, greedy)
            how = "by its mode" if greedy else "by samples"
            origin = f"{spaces.env}, acting {how if model.acts else 'at random'}"
        with out.progress() as update:
            diagnosis = examine(model, stream, update).diagnosis
        # The checkpoints of a run often differ in their folder alone.
        found.append(replace(diagnosis, model=name) if len(models) > 1 else diagnosis)
        if model.loaded:
            trained[found[-1].model] = model.training_env.run.steps
        count = counted(stream.total, "observation")
        facts.append(identity(model) | {"input": f"{count} from {origin}"})
        if data is None:
            for result in quick_returns(environment, [model], seed, stream.total, greedy):
                returns[found[-1].model] = result

    if out.as_json:
        documents = [diagnosis.to_dict() for diagnosis in found]
        for document in documents if data is None else ():
            played = returns.get(document["model"])
            document["return"] = played.to_dict() if played else None
        # Closing the environment may bring one more warning.
        context.cleanup.close()
        out.json({"models": documents, "notes": []})
    elif len(found) == 1:
        if played := returns.get(found[0].model):
            facts[0]["return"] = return_text(played)
        out.facts(facts[0])
        show_diagnosis(out, found[0])
    else:
        shared = [key for key in facts[0] if len({about[key] for about in facts}) == 1]
        if shared := [key for key in shared if key != "model"]:
            out.facts({key: facts[0][key] for key in shared})
        show_trend(out, found, {name: result.mean for name, result in returns.items()})
    if plot:
        plots.save_plot(found, trained, plot)
        out.message(f"Drew {plot}.")


def _usual_steps(model: "Model") -> int:
    from rlzoo.analysis.counting.costs import Costs, affordable_steps

    decision = Costs(model).decision if model.implicit else None
    return affordable_steps(STEPS, decision.macs_per_step) if decision else STEPS


def _suited(model: "Model", environment: Environment) -> "Env":
    from rlzoo.envs.rollout import suits

    env = environment.wrapped
    if env is None or not suits(model, env):
        raise RlzooError(
            f"--obs or --act does not match {environment.flags.env}, so the model cannot act in it."
        )
    return env
