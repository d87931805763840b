"""Environments that are written for other interfaces, and failures in an environment's code."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import Space, spaces

from rlzoo.blame import blame
from rlzoo.envs.teams import TeamEnv, has_agents
from rlzoo.errors import RlzooError, first_line, require_extra, shorten
from rlzoo.guard.scope import reporting
from rlzoo.spaces.parse import SpaceRole, read_space

Env = gymnasium.Env[Any, Any]

_OLD_API = (
    "If it has gym's old API, Gymnasium's `make` and wrappers cannot take it. Name its class "
    "itself, as in --env file.py:NAME, and add the wrappers with --wrap."
)


@contextlib.contextmanager
def failing_as(task: str) -> Iterator[None]:
    """Report a failure as "cannot `task`", with the user's line if their code was running."""
    try:
        with reporting():
            yield
    except RlzooError:
        raise
    except (Exception, SystemExit) as error:
        cause = blame(error) or first_line(error)
        if isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError):
            if "opencv" in str(error):
                require_extra("envs", "resizing frames", "cv2")
            cause = f"it needs a package that is missing: {blame(error) or shorten(error, 300)}"
        if re.search(r"reset\(\) got an unexpected keyword|unpack \(expected [25]", str(error)):
            cause += f"\n{_OLD_API}"
        raise RlzooError(f"cannot {shorten(task, 200)}: {cause}") from error


def as_env(name: str, made: Any) -> Env:
    """Give `made` Gymnasium's spaces and calls, whichever interface it has.

    A PettingZoo environment is returned as it is, so that its own wrappers can take it.
    """
    if has_agents(made):
        return made  # type: ignore[no-any-return]
    if not is_env(made):
        kind = "None" if made is None else f"a {type(made).__name__}"
        raise RlzooError(f"{name} gives {kind}, not an environment with `reset` and `step`.")
    vector = isinstance(made, gymnasium.vector.VectorEnv) or hasattr(made, "step_async")
    if vector or getattr(made, "num_envs", 1) != 1:
        raise RlzooError(
            f"{name} gives a vector environment ({type(made).__name__}). Name the class or the "
            "function that makes one of its copies, and stack frames with --wrap stack:N."
        )
    obs = _space(name, made, "observation_space", "obs")
    act = _space(name, made, "action_space", "act")
    env = _EitherApi(made if isinstance(made, gymnasium.Env) else _AsGymnasium(made))
    env.observation_space, env.action_space = obs, act
    return env


def is_env(found: Any) -> bool:
    """Whether it is an environment, and not a class or a function that makes one."""
    return not isinstance(found, type) and hasattr(found, "reset") and hasattr(found, "step")


def layers_of(env: Any) -> list[Any]:
    """An environment's wrappers, the outermost first, and last the object inside them all."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | TeamEnv | _AsGymnasium):
        layers.append(layers[-1].env)
    return layers


def _space(name: str, env: Any, attribute: str, role: SpaceRole) -> Space[Any]:
    space = getattr(env, attribute, None)
    if isinstance(space, Space):
        return space
    # The spaces of the old `gym` package print as Gymnasium's do.
    if hasattr(space, "sample") and hasattr(space, "contains"):
        return read_space(repr(space), role)
    raise RlzooError(f"{name} has no Gymnasium space as its {attribute}.")


class _AsGymnasium(Env):
    """Makes any object a gymnasium.Env, since Gymnasium's wrappers take no other class."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.reset, self.step = env.reset, env.step  # type: ignore[method-assign]
        for name in ("seed", "close", "render", "action_masks"):
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))


class _EitherApi(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Translates gym's old calls: `seed`, `reset` without info, and `step` with four results."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        taken = inspect.signature(self.env.reset).parameters
        if "seed" in taken or any(p.kind is p.VAR_KEYWORD for p in taken.values()):
            result: Any = self.env.reset(seed=seed)
        else:
            if seed is not None and hasattr(self.env, "seed"):
                self.env.seed(seed)
            result = self.env.reset()
        return result if self._has_info(result) else (result, {})

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        if len(result) != 4:
            return result
        obs, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated"))
        return obs, reward, bool(done) and not truncated, truncated, info

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space
        return not (isinstance(space, spaces.Tuple) and result in space)
