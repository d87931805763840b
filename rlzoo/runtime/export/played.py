"""The observations that a policy meets when it plays an environment."""

from typing import Any

import gymnasium
import numpy as np
import torch

from rlzoo.checkpoints.environments import require_fitting_env
from rlzoo.contract.model import Model
from rlzoo.envs.making import make_env
from rlzoo.envs.teams import TeamEnv, has_agents
from rlzoo.errors import RlzooError, shorten
from rlzoo.runtime.actor import Actor
from rlzoo.runtime.rollout import experience, suits
from rlzoo.spaces.describe import describe
from rlzoo.torch_tools.tensors import Tensors

_STEPS = 512


def played_rows(model: Model, env: Any, seed: int = 0) -> Tensors:
    """[steps, ...] by input. `env` is an environment or its id. The policy samples its actions."""
    if isinstance(env, str):
        with make_env(env) as made:
            return played_rows(model, made, seed)
    env = TeamEnv(env) if has_agents(env) else env
    if not isinstance(env, gymnasium.Env):
        raise RlzooError(
            f"env must be one Gymnasium environment or its id, not {type(env).__name__}."
        )
    if not suits(model, env):
        raise RlzooError(
            f"{model.name} cannot play this environment, which observes "
            f"{shorten(describe(env.observation_space))} and acts in "
            f"{shorten(describe(env.action_space))}. Wrap it as in training, or give data."
        )
    require_fitting_env(model, env)
    actor = Actor(model, backend="eager", seed=seed)
    steps = list(experience(actor, model, env, _STEPS, seed))
    names = [name for name in steps[0] if all(name in step for step in steps)]
    return {name: torch.from_numpy(np.stack([step[name] for step in steps])) for name in names}
