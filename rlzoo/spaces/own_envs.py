"""An environment from a user's own class, function or object."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium import Space, spaces

from rlzoo.errors import RlzooError, nearest
from rlzoo.spaces.envs import Env, failing_as
from rlzoo.spaces.parse import SpaceRole, read_space
from rlzoo.spaces.team_envs import has_agents

# What a script's `make_env` takes to tell its copies and its runs apart.
_BOOKKEEPING = {
    "idx": 0,
    "rank": 0,
    "seed": 0,
    "capture_video": False,
    "run_name": "rlzoo",
}
# RLlib hands an environment all its settings in one dict.
_SETTINGS = ("config", "env_config")


def own_env(name: str, found: Any, arguments: Mapping[str, Any], notes: list[str]) -> Env:
    """`found` is an environment, its class, or a function that gives one or a thunk for one."""
    with failing_as(f"make the environment {name}"):
        if _is_made(found):
            if arguments:
                raise RlzooError(
                    f"--env-arg has no effect on {name}, which is made already. "
                    "Name its class, or a function that makes it."
                )
        else:
            found = _called(name, found, arguments, notes)
            if callable(found) and not _is_made(found):
                found = found()
        return as_env(name, found)


def as_env(name: str, made: Any) -> Env:
    """One environment with Gymnasium's spaces and calls, whichever API `made` has.

    One of PettingZoo's stays as it is, for wrappers of its own kind.
    """
    if has_agents(made):
        return made  # type: ignore[no-any-return]
    if not _is_made(made):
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
    env = _EitherApi(made if isinstance(made, gymnasium.Env) else _Foreign(made))
    env.observation_space, env.action_space = obs, act
    return env


def _is_made(found: Any) -> bool:
    return not isinstance(found, type) and hasattr(found, "reset") and hasattr(found, "step")


def _called(
    name: str, make: Callable[..., Any], arguments: Mapping[str, Any], notes: list[str]
) -> Any:
    parameters = inspect.signature(make).parameters.values()
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    given = dict(arguments)
    unknown = [key for key in given if key not in named]
    for key in named.keys() & _SETTINGS - given.keys():
        if unknown or named[key].default is inspect.Parameter.empty:
            given[key] = {other: given.pop(other) for other in unknown}
            unknown = []
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        hint = nearest(unknown[0], named) or f" It takes {', '.join(named) or 'none'}."
        raise RlzooError(f"{name} has no argument {unknown[0]!r}.{hint}")
    lacking = [key for key, p in named.items() if p.default is p.empty and key not in given]
    if missing := [key for key in lacking if key not in _BOOKKEEPING]:
        flags = " ".join(f"--env-arg {key}=..." for key in missing)
        raise RlzooError(f"{name} needs more arguments. Add {flags}")
    if filled := {key: _BOOKKEEPING[key] for key in lacking}:
        shown = ", ".join(f"{key}={value!r}" for key, value in filled.items())
        notes.append(f"{name} was called with {shown}. --env-arg overrides.")
    return make(**given, **filled)


def _space(name: str, env: Any, attribute: str, role: SpaceRole) -> Space[Any]:
    space = getattr(env, attribute, None)
    if isinstance(space, Space):
        return space
    # The spaces of the old `gym` package print as Gymnasium's do.
    if hasattr(space, "sample") and hasattr(space, "contains"):
        return read_space(repr(space), role)
    raise RlzooError(f"{name} has no Gymnasium space as its {attribute}.")


class _Foreign(Env):
    """Gymnasium's wrappers take only its own class."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.reset, self.step = env.reset, env.step  # type: ignore[method-assign]
        for name in ("seed", "close", "render", "action_masks"):
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))


class _EitherApi(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Also takes gym's old calls: `seed`, a `reset` without info, a `step` with four results."""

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
        cut_short = bool(done and info.get("TimeLimit.truncated"))
        return obs, reward, bool(done) and not cut_short, cut_short, info

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space
        return not (isinstance(space, spaces.Tuple) and result in space)
