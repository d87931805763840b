"""From --env, --env-arg and --wrap to an environment and its spaces."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rlzoo.cli.context import Context
from rlzoo.cli.flags import Spaces
from rlzoo.cli.repeats import warn_if_repeated
from rlzoo.errors import RlzooError, first_line, shorten

if TYPE_CHECKING:
    from rlzoo.checkpoints.checkpoint import Checkpoint
    from rlzoo.contract.model import Model
    from rlzoo.envs.adapters import Env
    from rlzoo.envs.recipe import EnvRecipe
    from rlzoo.questions import Question
    from rlzoo.spaces.training_env import TrainingRun

_RAW = (
    "These are raw Atari frames. Agents are usually trained on four grey frames of 84x84: "
    "add --wrap atari."
)
_FRESH_STATISTICS = "NormalizeObservation starts from fresh statistics."


class Environment:
    """A command's environment, if it has one. It is made once, and wrapped anew for each model."""

    def __init__(self, context: Context, flags: Spaces) -> None:
        for flag, given in (("--env-arg", flags.env_args), ("--wrap", flags.wrap)):
            if given and flags.env is None:
                raise RlzooError(f"{flag} has no effect without --env.")
        self.context, self.flags = context, flags
        #: The environment in the wrappers that the last call of `spaces` applied.
        self.wrapped: Env | None = None
        #: Makes copies of `wrapped`.
        self.recipe: EnvRecipe | None = None
        #: What has been said about it on stderr.
        self.notes: list[str] = []
        self._shared_run: TrainingRun | None = None
        self._question: Question | None = None
        #: By their arguments: each bare environment, and its outermost wrapper, to be closed.
        self._bare: dict[str, Env] = {}
        self._outermost: dict[str, Env] = {}

    def share_run(self, checkpoints: "Iterable[Checkpoint | None]") -> None:
        """Let models that come from no run play the environment of the first that does."""
        runs = (checkpoint.run for checkpoint in checkpoints if checkpoint)
        self._shared_run = next((run for run in runs if run.env_id or run.wrappers), None)

    def spaces(
        self, checkpoint: "Checkpoint | None" = None, *, weights: "Checkpoint | None" = None
    ) -> tuple[Any, Any]:
        """--obs and --act, or else the environment's; None for what was not given.

        `checkpoint` is the model's own file, and `weights` that of --weights.
        """
        obs, act = self.flags.obs, self.flags.act
        if self.flags.env is None:
            return obs, act
        from rlzoo.envs.atari import shows_raw_frames
        from rlzoo.envs.teams import one_action

        notes: list[str] = []
        file = checkpoint or weights
        recipe = self._recipe(file, notes)
        key = repr((recipe.arguments, any(x.name == "atari" for x in recipe.wrappers)))
        if key not in self._bare:
            self._bare[key] = self._outermost[key] = recipe.bare(notes)
            self.context.cleanup.callback(self._close, key)
        self._tell(notes)
        trained = file.trained() if file else None
        env, self.recipe = recipe.fitted(self._bare[key], trained, notes)
        self.wrapped = self._outermost[key] = env
        if obs is None and checkpoint:
            self._compare(checkpoint, self._bare[key], env, recipe)
        elif obs is None and shows_raw_frames(env):
            notes.append(_RAW)
        self._tell(notes)
        return (
            env.observation_space if obs is None else obs,
            one_action(env) if act is None else act,
        )

    def ask(self, model: "Model") -> None:
        """Add the questions about this environment to a model. Call `spaces` for it first."""
        stated = [flag for flag in ("obs", "act") if getattr(self.flags, flag) is not None]
        model.training_env = model.training_env.with_answers(*stated)
        if self.flags.act is not None:
            self._tell_of_own_bounds(model, self.flags.act)
        if self.wrapped is None:
            return
        if model.loaded:
            from rlzoo.checkpoints.environments import environment_questions

            asked = environment_questions(model, self.wrapped)
            if self._question:
                asked.append(self._question)
            # These name the wrapper too, so they replace a question with only the same flag.
            offered = {answer for question in asked for answer in question.alternatives}
            own = (q for q in model.questions if (q.key, str(q.answers[0])) not in offered)
            model.questions = (*own, *asked)
        elif self.wrapped.has_wrapper_attr("obs_rms"):
            self._tell([_FRESH_STATISTICS])

    def require_playable_by(self, model: "Model") -> None:
        from rlzoo.envs.rollout import suits

        assert self.wrapped is not None
        if not suits(model, self.wrapped):
            raise RlzooError(
                f"--obs or --act does not match {self.flags.env}, so the model cannot act in it."
            )

    @property
    def played_name(self) -> str | None:
        """The name of --env or, if that version is retired, of the one that plays in its place."""
        from rlzoo.envs.making import is_retired, other_versions

        name = self.flags.env
        return other_versions(name)[0] if name and is_retired(name) else name

    def _recipe(self, file: "Checkpoint | None", notes: list[str]) -> "EnvRecipe":
        from rlzoo.envs.recipe import recipe_for
        from rlzoo.spaces.training_env import TrainingRun

        run = file.run if file else TrainingRun()
        fires = bool(file and file.presses_fire)
        if self._shared_run and not (run.env_id or run.wrappers):
            run = self._shared_run
            fires = fires or any(text.startswith("atari") for text in run.wrappers)
        name, wrappers = str(self.flags.env), self.flags.wrap or ()
        recipe, self._question = recipe_for(name, self._arguments, wrappers, run, notes)
        return replace(recipe, presses_fire=fires)

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        from rlzoo.catalog.options.values import nest, parse_value

        given: dict[str, list[str]] = {}
        for argument in self.flags.env_args or ():
            key, equals, text = argument.partition("=")
            if not equals or not key.strip():
                raise RlzooError(
                    f"--env-arg takes KEY=VALUE, not {shorten(argument)!r}. "
                    "Example: --env-arg map_name=8x8"
                )
            given.setdefault(key.strip(), []).append(text)
        for key, texts in given.items():
            warn_if_repeated(self.context.out, f"--env-arg {key}", texts)
        return nest({key: texts[-1] and parse_value(texts[-1]) for key, texts in given.items()})

    def _compare(self, file: "Checkpoint", bare: "Env", env: "Env", recipe: "EnvRecipe") -> None:
        """Name the wrappers that the checkpoint needs for the shapes of its observation."""
        from rlzoo.envs.fitting import SpaceMatch, advice
        from rlzoo.envs.making import is_retired, other_versions
        from rlzoo.envs.teams import one_action, team_size

        trained, space = file.trained(), env.observation_space
        if trained is None or file.adapts_observations or trained.match(space) != SpaceMatch.NONE:
            return
        if self._question:
            raise file.unanswered([self._question])
        # No wrapper of observations would help where the actions differ.
        if not (self.flags.act or file.takes_actions(one_action(env))):
            return
        way_out = None if team_size(env) else advice(bare, recipe.wrappers, trained)
        if is_retired(recipe.name):
            current, *older = other_versions(recipe.name)
            flags = " or ".join([*(f"--env {name}" for name in older), "--env-arg"])
            way_out = f"{current} observes other things than {recipe.name} did. Try {flags}."
        raise file.mismatch("observation", trained.space, space, way_out)

    def _tell_of_own_bounds(self, model: "Model", act: str) -> None:
        from rlzoo.spaces.describe import describe
        from rlzoo.spaces.parse import read_space

        own, given = model.act_space, read_space(act, "act")
        if model.training_env.act_space == own and model.training_env.differences(None, given):
            self._tell([f"Its actions keep its own bounds: {shorten(describe(own), 200)}."])

    def _tell(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                self.context.out.note(note)

    def _close(self, key: str) -> None:
        try:
            outermost: Any = self._outermost[key]
            outermost.close()
        except Exception as error:
            self.context.out.warn(f"the environment fails to close: {first_line(error)}")
