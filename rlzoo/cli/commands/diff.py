"""rlzoo diff"""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rlzoo.cli.context import Context
from rlzoo.cli.environment import Environment
from rlzoo.cli.flags import (
    MODEL_HELP,
    Data,
    DataColumns,
    Seed,
    Source,
    Spaces,
    chosen_columns,
    complete_model,
)
from rlzoo.cli.request import warn_of_assumptions
from rlzoo.cli.status import FAILED
from rlzoo.errors import RlzooError

if TYPE_CHECKING:
    from rlzoo.contract.model import Model
    from rlzoo.data.stream import ObservationStream

_STEPS = 1000


def run(
    context: Context,
    *,
    a: Annotated[str, Argument(metavar="A", help=MODEL_HELP, autocompletion=complete_model)],
    b: Annotated[str, Argument(metavar="B", help="Another.", autocompletion=complete_model)],
    fail_above: Annotated[
        float | None,
        Option(metavar="X", help="Exit with 1 unless the actions differ by at most X."),
    ] = None,
    adapt: Annotated[
        bool,
        Option(
            "--adapt", help="Judge an exported file with the clip, scale and mask that rlzoo adds."
        ),
    ] = False,
    spaces: Spaces,
    source: Source,
    data: Data = None,
    columns: DataColumns = None,
    steps: Annotated[
        int | None,
        Option(metavar="N", min=1, help=f"Steps to play in --env. Default: up to {_STEPS}."),
    ] = None,
    seed: Seed = 0,
) -> int:
    """Compare two models: their options, layers, costs, weights and actions."""
    chosen = chosen_columns(columns, data)
    if fail_above is not None and not fail_above >= 0:
        raise RlzooError(f"--fail-above takes a number from 0 up, not {fail_above}.")
    if steps and (spaces.env is None or data is not None):
        raise RlzooError("--steps has no effect without --env, or with --data.")
    out, environment = context.out, Environment(context, spaces)

    from rlzoo.analysis.counting.costs import affordable_steps
    from rlzoo.analysis.diff.record import diff_sides, judged
    from rlzoo.cli.pairing import open_pair
    from rlzoo.cli.quick_return import quick_returns
    from rlzoo.cli.rendering.diff import show_diff
    from rlzoo.data.reading import read_observations
    from rlzoo.envs.rollout import suits
    from rlzoo.runtime.playing import own_play

    # Without any of these, two files whose actions are in doubt still have their weights compared.
    must_act = fail_above is not None or data is not None or spaces.env is not None
    first, second = open_pair(
        context, (a, b), source, environment, seed, adapt=adapt, must_act=must_act
    )
    models = [side.model for side in (first, second) if side.model]
    for model in models:
        warn_of_assumptions(context, model)

    macs = max(side.inference_macs or 0 for side in (first, second))
    played = steps or affordable_steps(_STEPS, macs)

    def observe(reader: "Model") -> "ObservationStream":
        if data is not None:
            return read_observations(reader, data, columns=chosen, allow_nan=True)
        if (env := environment.wrapped) is None or not suits(reader, env):
            raise RlzooError(f"--obs or --act does not match {spaces.env}, so it cannot be played.")
        return own_play(reader, env, played, seed, False)

    origin = data or spaces.env
    with out.progress() as update:
        given = observe if origin else None
        found = diff_sides(
            first, second, given, seed, lambda n, of: update(n, of, "acting"), adapt=adapt
        )
    returns = []
    if data is None and found.actions is not None and not found.fault():
        players = [judged(model, adapt) for model in models]
        # Their deterministic actions are what was compared, unless they act only on noise.
        by_mode = all(model.has_mode and not model.acting_noise for model in players) or None
        returns = quick_returns(environment, players, seed, played, by_mode)
    if untrained := list(dict.fromkeys(model.name for model in models if not model.loaded)):
        found.notes.append(f"The weights of {' and '.join(untrained)} are untrained (--seed).")
    failure = found.fault() if fail_above is None else found.failure(fail_above)
    if out.as_json:
        passed = None if fail_above is None else failure is None
        notes = [*found.notes, *environment.notes]
        by_side = {side: x.to_dict() for side, x in zip("ab", returns, strict=False)}
        extra = {"input": origin or "random", "passed": passed, "return": by_side or None}
        out.json(found.to_dict() | extra | {"notes": notes})
    else:
        show_diff(out, found, origin, returns)
        if fail_above is not None and not failure:
            out.heading(f"Passed: the actions differ by at most {fail_above:g}.")
    if failure:
        out.message(failure, "error", "bold red")
    return FAILED if failure else 0
