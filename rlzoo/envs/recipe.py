"""How to make a wrapped environment, from the user's flags and from a checkpoint's run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlzoo.envs.adapters import Env
from rlzoo.envs.fitting import TrainedSpace, wrap
from rlzoo.envs.making import env_family, make_env, named_code
from rlzoo.envs.stacking import GYMNASIUM, FrameConvention, conventions_for
from rlzoo.envs.wrappers import WrapperSpec
from rlzoo.errors import RlzooError, shorten
from rlzoo.questions import Question
from rlzoo.spaces.training_env import TrainingRun

#: What --wrap takes for the bare environment.
NO_WRAPPERS = "none"


@dataclass(frozen=True)
class EnvRecipe:
    """Makes any number of equal environments, in any process."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[WrapperSpec] = ()
    convention: FrameConvention = GYMNASIUM
    presses_fire: bool = False

    def bare(self, notes: list[str] | None = None) -> Env:
        every_frame = any(wrapper.name == "atari" for wrapper in self.wrappers)
        return make_env(self.name, self.arguments, notes, every_frame=every_frame)

    def fitted(
        self, bare: Env, trained: TrainedSpace | None, notes: list[str]
    ) -> tuple[Env, "EnvRecipe"]:
        """Wrap `bare` as suits `trained`, and return it with the recipe for its copies."""
        env, told, short = wrap(
            bare, self.wrappers, trained, presses_fire=self.presses_fire, usual=self.convention
        )
        notes += told
        return env, replace(self, convention=short.convention, presses_fire=short.fires)

    def __call__(self) -> Env:
        return self.fitted(self.bare(), None, [])[0]


def recipe_for(
    name: str,
    arguments: Mapping[str, Any],
    wrap_flags: Sequence[str],
    run: TrainingRun,
    notes: list[str],
) -> tuple[EnvRecipe, Question | None]:
    """The user's environment, with what the run adds, and any question about the run's wrappers.

    The run's arguments apply to any version of its own environment, under the user's. Its wrappers
    apply to any id, unless the user gave some. The user's own code is taken as it is.
    """
    texts = [text for text in wrap_flags if text.strip().lower() != NO_WRAPPERS]
    recipe = EnvRecipe(name, arguments, [WrapperSpec.parse(text) for text in texts])
    adds_wrappers = bool(run.wrappers) and not wrap_flags
    if not (adds_wrappers or run.env_arguments):
        return recipe, None
    if named_code(name) is not None:
        if adds_wrappers:
            notes.append(f"{name} is played as it is. The run had {_flags(run.wrappers)}.")
        return recipe, None
    is_own = run.env_id and env_family(name) == env_family(run.env_id)
    added = {key: x for key, x in run.env_arguments.items() if is_own and key not in arguments}
    if added:
        listed = shorten(", ".join(f"{key}={value!r}" for key, value in added.items()), 300)
        notes.append(f"The environment is made as in the run, with {listed}. --env-arg overrides.")
        recipe = replace(recipe, arguments=added | dict(arguments))
    if not adds_wrappers:
        return recipe, None
    if run.unknown_wrappers:
        about = (
            f"what its run's wrapper {shorten(', '.join(run.unknown_wrappers), 300)} does, which "
            "rlzoo imports only if you name it"
        )
        return recipe, Question(about, "wrap", (list(run.wrappers), NO_WRAPPERS))
    notes.append(
        f"It is wrapped as in the run: {_flags(run.wrappers)}. --wrap none leaves it bare."
    )
    wrappers = list(map(_parse_from_file, run.wrappers))
    return replace(recipe, wrappers=wrappers, convention=conventions_for("sb3")[0]), None


def _parse_from_file(text: str) -> WrapperSpec:
    """The file wrote the arguments, and must not make them read as a reference to code."""
    wrapper = WrapperSpec.parse(text)
    if wrapper.name != text.partition("(")[0]:
        raise RlzooError(f"cannot read the run's wrapper {shorten(text)!r}. Give it with --wrap.")
    return wrapper


def _flags(wrappers: Sequence[str]) -> str:
    return shorten(" ".join(f'--wrap "{text}"' for text in wrappers), 400)
