"""From --env, --env-arg and --wrap to an environment and its spaces."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from rlzoo.cli.command import Context
from rlzoo.cli.flags import Spaces
from rlzoo.cli.repeats import warn_if_repeated
from rlzoo.errors import RlzooError, first_line, shorten

if TYPE_CHECKING:
    from rlzoo.checkpoints.checkpoint import Checkpoint
    from rlzoo.contract.model import Model
    from rlzoo.envs.adapters import Env
    from rlzoo.envs.wrappers import WrapperSpec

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
        #: What has been said about it on stderr.
        self.notes: list[str] = []

    def spaces(
        self, checkpoint: "Checkpoint | None" = None, *, presses_fire: bool = False
    ) -> tuple[Any, Any]:
        """--obs and --act, or else the environment's; None for what was not given."""
        obs, act = self.flags.obs, self.flags.act
        if self.flags.env is None:
            return obs, act
        from rlzoo.envs.atari import shows_raw_frames
        from rlzoo.envs.fitting import wrap
        from rlzoo.envs.teams import one_action

        trained = checkpoint.trained() if checkpoint else None
        fires = checkpoint.presses_fire if checkpoint else presses_fire
        env, notes = wrap(self._bare, self._wrappers, trained, presses_fire=fires)
        self.wrapped = env
        if obs is None and checkpoint:
            self._compare(checkpoint, env)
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
            # These name the wrapper too, so they replace a question with only the same flag.
            offered = {answer for question in asked for answer in question.alternatives}
            own = (q for q in model.questions if (q.key, str(q.answers[0])) not in offered)
            model.questions = (*own, *asked)
        elif self.wrapped.has_wrapper_attr("obs_rms"):
            self._tell([_FRESH_STATISTICS])

    @cached_property
    def _wrappers(self) -> "list[WrapperSpec]":
        from rlzoo.envs.wrappers import WrapperSpec

        return list(map(WrapperSpec.parse, self.flags.wrap or ()))

    @cached_property
    def _bare(self) -> "Env":
        from rlzoo.envs.making import make_env

        notes: list[str] = []
        every_frame = any(wrapper.name == "atari" for wrapper in self._wrappers)
        env = make_env(str(self.flags.env), self._arguments(), notes, every_frame=every_frame)
        self._tell(notes)
        self.context.cleanup.callback(self._close, env)
        return env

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

    def _compare(self, checkpoint: "Checkpoint", env: "Env") -> None:
        """Name the wrappers that the checkpoint needs for the shapes of its observation."""
        from rlzoo.envs.fitting import SpaceMatch, advice
        from rlzoo.envs.teams import one_action, team_size

        trained, space = checkpoint.trained(), env.observation_space
        # No wrapper of observations would help where the actions differ.
        if trained is None or not (self.flags.act or checkpoint.takes_actions(one_action(env))):
            return
        if trained.match(space) == SpaceMatch.NONE:
            way_out = None if team_size(env) else advice(self._bare, self._wrappers, trained)
            raise checkpoint.mismatch("observation", trained.space, space, way_out)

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

    def _close(self, bare: "Env") -> None:
        try:
            outermost: Any = bare if self.wrapped is None else self.wrapped
            outermost.close()
        except Exception as error:
            self.context.out.warn(f"the environment fails to close: {first_line(error)}")
