"""The policy.pth of an SB3 archive by itself, which names neither spaces nor settings."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo.checkpoints.answers import Answers, LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint, Rebuilt
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.containers.table import open_contents
from rlzoo.checkpoints.frameworks.framework import Framework, rebuilt_from
from rlzoo.checkpoints.frameworks.sb3 import files
from rlzoo.checkpoints.frameworks.sb3.extractors import SavedPolicy
from rlzoo.checkpoints.frameworks.sb3.last_observations import LastStep
from rlzoo.checkpoints.frameworks.sb3.policies import count_policy, translate
from rlzoo.checkpoints.frameworks.sb3.rl_zoo import zoo_run
from rlzoo.checkpoints.frameworks.sb3.vecnormalize import settle_statistics
from rlzoo.checkpoints.policy.draft import ACTIVATION, take_activation
from rlzoo.errors import RebuildError, choose
from rlzoo.questions import Question
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import leaves_of, size_of

#: For each family: the modules that it must have, and those that may be first to read features.
_FAMILIES = {
    "actor-critic": (
        ("action_net.weight", "value_net.weight"),
        ("lstm_actor", "mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"),
    ),
    "dqn": (("q_net.q_net", "q_net_target.q_net"), ("q_net.q_net",)),
    "qr-dqn": (("quantile_net.quantile_net",), ("quantile_net.quantile_net",)),
    "sac": (("actor.log_std", "actor.mu", "critic.qf0"), ("actor.latent_pi", "actor.mu")),
    "td3": (("actor.mu.0", "critic.qf0"), ("actor.mu",)),
}
_ACTOR_CRITIC = {"mlp_extractor", "action_net", "value_net", "log_std", "critic"}
_ACTOR_CRITIC |= {"lstm_actor", "lstm_critic"}
_NATURE_FEATURES = 64 * 7 * 7


def _family(contents: Contents) -> str | None:
    found = (name for name, (own, _) in _FAMILIES.items() if all(map(contents.has, own)))
    family = next(found, None)
    parts = {name.partition(".")[0] for name in contents.tensors if "features_extr" not in name}
    # Hand-written networks have an `action_net` and a `value_net` too.
    return None if family == "actor-critic" and not parts <= _ACTOR_CRITIC else family


def _read(contents: Contents, flags: LoadFlags) -> Checkpoint:
    path = contents.path
    folder = open_contents(path.parent) if path.name == "policy.pth" else None
    if folder and files.FRAMEWORK.recognises(folder) and flags.module is None:
        return files.FRAMEWORK.read(folder, flags)
    count = count_policy(contents.tensors)
    checkpoint = Checkpoint(path, "SB3's policy.pth", contents.tensors, *count, library="sb3")
    checkpoint.hint = "The archive that it is from has the answers."
    return rebuilt_from(checkpoint, partial(_rebuilt, contents, checkpoint, flags))


def _rebuilt(contents: Contents, file: Checkpoint, flags: LoadFlags, answers: Answers) -> Rebuilt:
    family = _family(contents)
    assert family is not None
    obs, act = _observation(contents, family, answers), _action(contents, family, answers)
    if (activation := take_activation(answers)) is None:
        usual = "tanh" if family == "actor-critic" else "relu"
        answers.setting(ACTIVATION, "the activation of its hidden layers", usual)
    arguments: dict[str, Any] = {"activation_fn": activation or "none"}
    if contents.has("log_std") and contents.tensors["log_std"].dim() == 2:
        about, kinds = "whether it had squash_output", ("stochastic", "squashed")
        kind = choose("head.kind", str(answers.setting("head.kind", about, *kinds)), kinds)
        arguments["squash_output"] = kind == "squashed"
    # The translator reads the spaces from a checkpoint, and adds to its notes and questions.
    told = replace(file, obs_space=obs, act_space=act, notes=answers.notes, questions=[])
    told.statistics = None
    translation = translate(SavedPolicy(family, arguments, contents.tensors, (2, 0)), told, flags)
    settle_statistics(told, LastStep(), zoo_run(file.path), flags.normalize is not None)
    if flags.normalize is None:
        file.statistics = told.statistics
    file.as_in_training = told.as_in_training
    answers.questions += told.questions
    if not (told.statistics or told.questions or flags.normalize):
        answers.notes.append(
            "Nothing beside it shows VecNormalize, so it takes raw observations, as after SB3's "
            "own load. --normalize FILE overrides."
        )
    return Rebuilt(translation, obs, act)


def _observation(contents: Contents, family: str, answers: Answers) -> Space[Any]:
    extractor = {n: x for n, x in contents.tensors.items() if "features_extractor." in n}
    if any(not (".cnn." in name or ".linear." in name) for name in extractor):
        raise RebuildError("it has a custom features extractor. Give the whole archive")
    firsts = (x for part in _FAMILIES[family][1] for x in contents.under(part).values())
    features = next(x.shape[1] for x in firsts if x.dim() == 2)
    own: Space[Any] = spaces.Box(-np.inf, np.inf, (features,))
    if not extractor:
        if answers.obs and sum(size_of(x.space) for x in leaves_of(answers.obs)) != features:
            raise answers.misfit("obs", own)
        return answers.obs or own
    first = next(iter(extractor))
    own = spaces.Box(0, 255, (extractor[first].shape[1], 84, 84), np.uint8)
    if answers.obs is not None:
        return answers.obs
    sizes = {x.shape[1] for name, x in extractor.items() if name.endswith("linear.0.weight")}
    if ".extractors." in first or sizes != {_NATURE_FEATURES}:
        usual = describe(own)
        answers.ask(Question("the shape of its observation", "obs", (usual,), shapes=True))
    return own


def _action(contents: Contents, family: str, answers: Answers) -> Space[Any]:
    part = {"actor-critic": "action_net", "dqn": "q_net", "qr-dqn": "quantile_net"}
    outputs = len([*contents.under(part.get(family, "actor.mu")).values()][-1])
    if family in ("sac", "td3") or contents.has("log_std"):
        return answers.box(outputs, needs_bounds=True)
    if family == "qr-dqn":
        if answers.act is None:
            about = f"its actions, among which its {outputs} quantiles are divided"
            answers.ask(Question(about, "act", (f"discrete:{max(outputs // 200, 1)}",), True))
        if isinstance(answers.act, spaces.Discrete) and outputs % size_of(answers.act) == 0:
            return answers.act
    if family == "actor-critic" and answers.act is None:
        about = "how its logits are divided among its actions"
        answers.ask(Question(about, "act", (f"discrete:{outputs}",)))
    is_binary = isinstance(answers.act, spaces.MultiBinary) and size_of(answers.act) == outputs
    return answers.act if answers.act and is_binary else answers.discrete(outputs)


FRAMEWORK = Framework("SB3's policy.pth", lambda found: bool(_family(found)), _read, ("module",))
