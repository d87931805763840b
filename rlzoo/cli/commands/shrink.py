"""rlzoo shrink"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from rlzoo import limits
from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import Data, DataColumns, ModelName, Seed, Source, Spaces, chosen_columns
from rlzoo.cli.request import Request, untrained_note, warn_of_assumptions
from rlzoo.cli.status import FAILED
from rlzoo.compression.goal import EPISODES, SECONDS, read_goal
from rlzoo.errors import RlzooError
from rlzoo.files import user_path

if TYPE_CHECKING:
    from rlzoo.contract.model import Model

_BAR = 1000


@dataclass(frozen=True)
class Size:
    flash: Annotated[
        str | None,
        Option(metavar="SIZE", help="At most so much flash on a Cortex-M4, code included: 16KB."),
    ] = None
    params: Annotated[
        str | None, Option(metavar="N", help="At most so many parameters: 2000, 5k.")
    ] = None
    latency: Annotated[
        str | None,
        Option(metavar="TIME", help="At most so long for one action on this machine: 5us."),
    ] = None
    keep: Annotated[
        str | None,
        Option(metavar="SHARE", help="The smallest student that keeps so much of the return: 95%."),
    ] = None


def run(
    context: Context,
    *,
    model: ModelName,
    size: Size,
    output: Annotated[
        list[Path],
        Option(
            "--output",
            "-o",
            metavar="FILE",
            parser=user_path,
            help="A .c, .onnx, .safetensors, .pt or .pt2 file. Repeatable.",
        ),
    ],
    dtype: Annotated[str, Option(metavar="D", help="The weights: int8 or float32.")] = "int8",
    student: Annotated[
        str | None,
        Option(metavar="MODEL", help="The zoo model to size. Default: one of the teacher's kind."),
    ] = None,
    seconds: Annotated[
        float | None, Option(metavar="S", help=f"Train for so long. Default: {SECONDS:g}.")
    ] = None,
    rounds: Annotated[
        int | None, Option(metavar="N", help="Train for so many rounds, which --seed repeats.")
    ] = None,
    episodes: Annotated[
        int, Option(metavar="N", min=1, max=limits.EPISODES, help="Episodes for the verdict.")
    ] = EPISODES,
    max_steps: Annotated[
        int | None, Option(metavar="N", min=1, help="Truncate episodes after this many steps.")
    ] = None,
    device: Annotated[str, Option(metavar="D", help="Where the student trains.")] = "cpu",
    plot: Annotated[
        Path | None,
        Option(
            metavar="FILE", parser=user_path, help="Draw return against size: .png, .svg, .pdf."
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Overwrite existing files.")] = False,
    seed: Seed = 0,
    data: Data = None,
    columns: DataColumns = None,
    spaces: Spaces,
    source: Source,
) -> int:
    """Train a small student to act as a policy does, and measure the return that it keeps."""
    if seconds is not None and rounds is not None:
        raise RlzooError("give either --seconds or --rounds.")
    length = SECONDS if seconds is None else seconds
    goal = read_goal(**vars(size), dtype=dtype, seconds=length, rounds=rounds, prefix="--")
    if data is not None and spaces.env is None and (plot or size.keep):
        raise RlzooError(f"{'--plot' if plot else '--keep'} needs returns. Add --env ID.")
    chosen = chosen_columns(columns, data)
    out, request = context.out, Request(context, model, source)
    for path in output:
        request.require_output(path, force)

    from rlzoo.cli.rendering.shrink import shortfall, show_shrunk
    from rlzoo.compression.files import check_destinations
    from rlzoo.compression.plot import save_plot
    from rlzoo.compression.shrink import Job
    from rlzoo.data.reading import read_observations
    from rlzoo.evaluation import plots
    from rlzoo.runtime.devices import resolve_device

    check_destinations(output, goal.dtype, force)
    if plot:
        plots.check_destination(plot)
    teacher, environment = _teacher(request, spaces, seed, has_data=data is not None)
    job = Job(
        teacher,
        goal,
        environment.recipe,
        None if data is None else read_observations(teacher, data, columns=chosen),
        seed=seed,
        episodes=episodes,
        max_steps=max_steps,
        device=resolve_device(device),
        paths=output,
        force=force,
        catalog=context.catalog,
    )
    if student is not None:
        named = Request(context, student, Source())
        job.student = named.name
        job.student_options = named.options(context.catalog.get(named.name).factory)
    with out.progress() as update:
        job.show = lambda done, text: update(round(done * _BAR), _BAR, text)
        result = job.run()

    for note in result.notes:
        out.note(note)
    env = environment.played_name
    if out.as_json:
        out.json(result.to_dict() | {"env": env})
    else:
        show_shrunk(out, result, goal, env)
    if plot and env and result.student.mean is not None:
        save_plot(result, env, plot)
        out.message(f"saved {plot}")
    if result.interrupted:
        raise KeyboardInterrupt
    if result.passed is False:
        out.message(shortfall(result), "error", "bold red")
        return FAILED
    return 0


def _teacher(
    request: Request, spaces: Spaces, seed: int, *, has_data: bool
) -> "tuple[Model, Environment]":
    """The model, and the environment of --env or of its run. With a log, it needs none."""
    context, checkpoint = request.context, request.checkpoint()
    if spaces.env is None and not has_data:
        if not (checkpoint and checkpoint.run.env_id):
            raise RlzooError(
                "shrink needs states to learn from. Add --env ID, or a log with --data FILE."
            )
        spaces = replace(spaces, env=checkpoint.run.env_id)
    environment = Environment(context, spaces)
    teacher = request.model(environment, checkpoint=checkpoint, seed=seed)
    teacher.name = request.typed
    teacher.require_policy()
    warn_of_assumptions(context, teacher)
    if not teacher.loaded:
        context.out.note(untrained_note(teacher))
    if spaces.env is not None:
        environment.require_playable_by(teacher)
    return teacher, environment
