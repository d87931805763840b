"""Whether a trained policy can play an environment as it stands."""

from rlzoo.checkpoints.statistics import holds_statistics
from rlzoo.contract.model import Model
from rlzoo.envs.adapters import Env
from rlzoo.envs.teams import one_action
from rlzoo.questions import Question, UnansweredError, missing_statistics
from rlzoo.spaces.describe import describe

# A script may have reset its environment a few times.
_FRESH_COUNT = 10


def environment_questions(model: Model, env: Env) -> list[Question]:
    """Where the environment's units may not be those that the policy was trained on."""
    trained = model.training_env
    questions = trained.differences(env.observation_space, one_action(env))
    normalises = model.loaded and env.has_wrapper_attr("obs_rms")
    if normalises and holds_statistics(model):
        about = (
            "whether it was trained behind NormalizeObservation as well as with the statistics "
            "that it has. If not, leave that wrapper out. If so"
        )
        questions["obs"] = Question(about, "obs", (describe(model.obs_space),))
    elif normalises and getattr(env.get_wrapper_attr("obs_rms"), "count", 0) < _FRESH_COUNT:
        evidence = "NormalizeObservation starts from fresh ones; with a FILE, leave it out"
        questions["normalize"] = missing_statistics(evidence)
    return [question for flag, question in questions.items() if flag not in trained.answered]


def require_fitting_env(model: Model, env: Env) -> None:
    """For an environment that is passed in Python."""
    if questions := environment_questions(model, env):
        hint = (
            "In Python, wrap the environment so, or give rlzoo.load the saved space as obs_space= "
            "or act_space=."
        )
        raise UnansweredError(model.name, questions, [hint])
