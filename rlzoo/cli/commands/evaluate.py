"""rlzoo eval"""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rlzoo import limits
from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import MODEL_HELP, Deterministic, Source, Spaces, complete_model
from rlzoo.cli.request import Request, untrained_note, warn_of_assumptions
from rlzoo.cli.status import FAILED
from rlzoo.errors import NonFiniteError, RlzooError, is_interrupt
from rlzoo.files import user_path

if TYPE_CHECKING:
    from rlzoo.contract.model import Model
    from rlzoo.envs.recipe import EnvRecipe
    from rlzoo.evaluation.episodes import EpisodeResult
    from rlzoo.evaluation.evaluate import OnProgress, Sweep
    from rlzoo.evaluation.perturbations import Perturbation
    from rlzoo.evaluation.report import Report

_REDRAW_SECONDS = 0.1


@dataclass(frozen=True)
class Files:
    video: Annotated[
        Path | None,
        Option(metavar="FILE", parser=user_path, help="Film the first episode: .mp4 or .gif."),
    ] = None
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", parser=user_path, help="Draw the returns: .png, .svg or .pdf."),
    ] = None
    save: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            parser=user_path,
            help="Write each episode as .csv, or the table as .md or .tex. It overwrites.",
        ),
    ] = None


def run(
    context: Context,
    *,
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL...",
            help=f"{MODEL_HELP} A run's folder stands for all its checkpoints.",
            autocompletion=complete_model,
        ),
    ],
    spaces: Spaces,
    source: Source,
    episodes: Annotated[
        int, Option(metavar="N", min=1, max=limits.EPISODES, help="Episodes for each model.")
    ] = 20,
    seed: Annotated[
        int, Option(metavar="S", min=0, max=2**32 - 1, help="Episode i is reset with S + i.")
    ] = 0,
    max_steps: Annotated[
        int | None, Option(metavar="N", min=1, help="Truncate episodes after this many steps.")
    ] = None,
    deterministic: Deterministic = None,
    target_return: Annotated[
        float | None, Option(metavar="R", help="The return to aim for, if the model reads one.")
    ] = None,
    backend: Annotated[str, Option(metavar="B", help="The Actor's back end.")] = "auto",
    dtype: Annotated[
        str, Option(metavar="D", help="float32, bfloat16, float16 or int8.")
    ] = "float32",
    jobs: Annotated[
        int, Option(metavar="N", help="Processes that share the episodes; -1 for all cores.")
    ] = 1,
    num_envs: Annotated[
        int, Option(metavar="N", min=1, help="The most environments at a time in each process.")
    ] = 32,
    perturb: Annotated[
        list[str] | None,
        Option(
            metavar="KIND=V[,V...]",
            help="Play with obs-noise or action-noise (a std), delay (steps) or repeat (a chance).",
        ),
    ] = None,
    min_return: Annotated[
        float | None, Option(metavar="X", help="Exit with 1 unless every mean is at least X.")
    ] = None,
    files: Files,
) -> int:
    """Let policies play whole episodes, and compare their returns."""
    if min_return is not None and not math.isfinite(min_return):
        raise RlzooError(f"--min-return takes a number, not {min_return}.")
    _check_destinations(files)
    from rlzoo.cli.rendering.evaluation import save_results, show_report
    from rlzoo.evaluation import plots, video
    from rlzoo.evaluation.episodes import Setup
    from rlzoo.evaluation.evaluate import Sweep
    from rlzoo.evaluation.perturbations import parse_perturbations
    from rlzoo.runtime.snapshot import dtype_name

    out = context.out
    sweep = Sweep(range(seed, seed + episodes), parse_perturbations(perturb or []), jobs)
    requests, from_folder = _requests(context, models, source)
    environment = _environment(context, spaces, requests)
    setups = []
    for request in requests:
        model, recipe = _policy(request, environment, seed, check_env=spaces.env is None)
        if target_return is not None:
            model.aim_for(target_return)
        by_mode = model.evaluated_by_mode if deterministic is None else deterministic
        warn_of_assumptions(context, model, samples=not by_mode)
        how = by_mode, max_steps, backend, dtype_name(dtype), num_envs
        setups.append(Setup(model, recipe, *how))
    if files.video:
        video.filmable(recipe)

    interrupted = False
    try:
        with out.progress() as update:
            sweep.on_progress = _progress(update, sweep, [x.model.name for x in setups])
            for setup in setups:
                sweep.run(setup)
    except NonFiniteError as error:
        out.message(f"{setup.model.name}: {error}", "error", "bold red")
        return FAILED
    except (KeyboardInterrupt, Exception) as error:
        if not (is_interrupt(error) and sweep.results):
            raise
        interrupted = True
    for note in sweep.notes:
        out.note(note)

    report = _report(environment, sweep, from_folder, interrupted)
    failure = None if min_return is None else report.failure(min_return)
    if out.as_json:
        passed = None if min_return is None else failure is None
        out.json(report.to_dict() | {"passed": passed, "notes": list(dict.fromkeys(out.told))})
    else:
        show_report(out, report)
    save_results(out, report, files.save or [])
    if files.plot:
        plots.save_plot(report.results, report.env, report.steps, files.plot)
        out.message(f"saved {files.plot}")
    if interrupted:
        raise KeyboardInterrupt
    if files.video:
        _film(context, sweep, files.video)
    if failure:
        out.message(failure, "error", "bold red")
    return FAILED if failure else 0


def _check_destinations(files: Files) -> None:
    from rlzoo.cli import saved_tables
    from rlzoo.evaluation import plots, video

    for path in files.save or ():
        saved_tables.check_destination(path)
    if files.plot:
        plots.check_destination(files.plot)
    if files.video:
        video.check_destination(files.video)
        video.draw_without_display()


def _requests(context: Context, models: list[str], source: Source) -> tuple[list[Request], bool]:
    """One for each MODEL, or for each checkpoint in it, and whether all are of a single folder."""
    from rlzoo.checkpoints.load import checkpoints_in

    requests, folders = [], []
    for typed in models:
        request = Request(context, typed, source)
        is_folder = request.is_file and user_path(request.name).is_dir()
        inside = list(checkpoints_in(user_path(request.name))) if is_folder else []
        if len(inside) < 2:
            requests.append(request)
            continue
        folders.append(len({path.parent for path in inside}) == 1)
        options = typed.removeprefix(request.name)
        inside.sort(key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))
        requests += [Request(context, f"{path}{options}", source) for path in inside]
    return requests, len(models) == 1 and any(folders)


def _environment(context: Context, spaces: Spaces, requests: list[Request]) -> Environment:
    """That of --env, or else that of the first run that names one."""
    checkpoints = (request.checkpoint() for request in requests)
    first = next((file for file in checkpoints if file and file.run.env_id), None)
    if spaces.env is None and first is None:
        raise RlzooError(
            "eval needs an environment, and no RL Zoo run or model card names one. Add --env ID."
        )
    if spaces.env is None and first:
        spaces = replace(spaces, env=first.run.env_id)
    environment = Environment(context, spaces)
    environment.share_run([first])
    return environment


def _policy(
    request: Request, environment: Environment, seed: int, *, check_env: bool
) -> "tuple[Model, EnvRecipe]":
    """The model, and the recipe of its environment. With `check_env` its run must be of that."""
    from rlzoo.envs.making import env_family

    checkpoint, name = request.checkpoint(), str(environment.flags.env)
    own = checkpoint and checkpoint.run.env_id
    if check_env and own and env_family(own) != env_family(name):
        raise RlzooError(
            f"{request.typed} was trained on {own}, and an earlier model on {name}. Evaluate them "
            "apart, or choose one environment with --env."
        )
    model = request.model(environment, checkpoint=checkpoint, seed=seed)
    model.name = request.typed
    model.require_policy()
    if not model.loaded:
        request.context.out.note(untrained_note(model))
    environment.require_playable_by(model)
    assert environment.recipe is not None
    return model, environment.recipe


def _progress(
    update: Callable[[int, int, str], None], sweep: "Sweep", names: list[str]
) -> "OnProgress":
    from rlzoo.cli.rendering.evaluation import progress_text
    from rlzoo.evaluation.curves import short_names

    each, drawn, short = len(sweep.seeds), 0.0, short_names(names)
    total = len(names) * len(sweep.perturbations) * each

    def on_progress(
        name: str, perturbation: "Perturbation", done: "Sequence[EpisodeResult]", steps: int
    ) -> None:
        nonlocal drawn
        if (now := time.monotonic()) - drawn >= _REDRAW_SECONDS:
            drawn = now
            text = progress_text(short[name], perturbation, done, each, steps)
            update(len(sweep.results) * each + len(done), total, text)

    return on_progress


def _report(
    environment: Environment, sweep: "Sweep", from_folder: bool, interrupted: bool
) -> "Report":
    from rlzoo.evaluation.curves import curve_steps
    from rlzoo.evaluation.report import Report
    from rlzoo.runtime.step import exploration_of
    from rlzoo.torch_tools.sizes import count_parameters

    setups = {setup.model.name: setup for setup, _ in sweep.plays}
    models = [setup.model for setup in setups.values()]
    steps = None
    # The checkpoints of one run are trained, and have one size.
    if all(model.loaded for model in models) and len(set(map(count_parameters, models))) == 1:
        recorded = [model.training_env.run.steps for model in models]
        steps = curve_steps(list(setups), recorded, one_folder=from_folder)
    could_sample = [
        name
        for name, setup in setups.items()
        if setup.deterministic and exploration_of(setup.model) == "sampling"
    ]
    env, max_steps = str(environment.played_name), sweep.plays[0][0].max_steps
    retired = None if env == environment.flags.env else environment.flags.env
    return Report(
        env, retired, sweep.seeds, max_steps, sweep.results, steps, could_sample, interrupted
    )


def _film(context: Context, sweep: "Sweep", path: Path) -> None:
    import numpy as np

    from rlzoo.envs.recipe import EnvRecipe
    from rlzoo.evaluation import video
    from rlzoo.evaluation.curves import short_names
    from rlzoo.evaluation.perturbations import perturbation_text

    plays = sweep.plays
    if len(plays) > video.MOST_PANELS:
        context.out.note(f"The video shows {video.MOST_PANELS} of the {len(plays)} rows.")
        plays = [plays[round(n)] for n in np.linspace(0, len(plays) - 1, video.MOST_PANELS)]
    names, panels = short_names([setup.model.name for setup, _ in plays]), []
    for setup, perturb in plays:
        assert isinstance(setup.make_env, EnvRecipe)
        title = f"{names[setup.model.name]}  {perturbation_text(perturb.perturbation)}"
        panels.append((title, replace(setup, make_env=video.filmable(setup.make_env)), perturb))
    with context.out.progress() as update:
        video.save_video(
            panels,
            sweep.seeds[0],
            path,
            lambda done, steps: update(done, len(panels), f"filming, step {steps:,}"),
        )
    context.out.message(f"saved {path}")
