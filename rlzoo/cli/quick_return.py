"""The return that `diff --env` and `diagnose --env` show beside their own findings."""

from rlzoo.cli.environment import Environment
from rlzoo.contract.model import Model
from rlzoo.envs.rollout import suits
from rlzoo.errors import RlzooError, is_interrupt
from rlzoo.evaluation.episodes import Setup, batch_size
from rlzoo.evaluation.evaluate import Sweep
from rlzoo.evaluation.report import return_format
from rlzoo.evaluation.results import Evaluation
from rlzoo.text import counted

# A batch of episodes costs little more than one. Without a batch, each costs in full.
_EPISODES, _FEW_EPISODES, _STEPS = 10, 3, 1000


def quick_returns(
    environment: Environment, models: list[Model], seed: int, steps: int, deterministic: bool | None
) -> list[Evaluation]:
    """A few episodes of each model, on the same seeds; none if any model cannot play them.

    An episode is cut at `steps`, or for small models at 1,000 steps if that is more.
    """
    env, recipe, out = environment.wrapped, environment.recipe, environment.context.out
    if env is None or recipe is None or not all(x.acts and suits(x, env) for x in models):
        return []
    is_small = all(batch_size(model) > 1 for model in models)
    sweep = Sweep(range(seed, seed + (_EPISODES if is_small else _FEW_EPISODES)))
    most = max(steps, _STEPS) if is_small else steps
    try:
        with out.progress() as update:
            sweep.on_progress = lambda name, _, done, __: update(len(done), len(sweep.seeds), name)
            for model in models:
                by_mode = model.evaluated_by_mode if deterministic is None else deterministic
                sweep.run(Setup(model, recipe, by_mode, most, "eager"))
    except RlzooError as error:
        if is_interrupt(error):
            raise
        out.note(f"The return is not shown, since {str(error).partition(' --seed ')[0]}")
        return []
    return sweep.results


def return_text(result: Evaluation) -> str:
    number = return_format([result.mean, result.std or 0])
    text = f"{number(result.mean)} ± {number(result.std)}"
    text += f" over {counted(len(result.episodes), 'episode')}"
    if cut := [episode.length for episode in result.episodes if episode.truncated]:
        text += f", {len(cut)} of them truncated at {counted(max(cut), 'step')}"
    return text
