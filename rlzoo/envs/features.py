"""Wrappers that RL Zoo's configs name, written so that neither it nor SB3 need be installed."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlzoo import limits
from rlzoo.envs.adapters import Env
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.describe import describe

# The part of a goal environment's observation that is not a goal.
_STATE = "observation"


class RemainingTime(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Appends the share of the time limit that is left, as SB3's TimeFeatureWrapper does.

    `max_steps` stands in for an environment without a limit. In `test_mode` the share stays 1.
    """

    def __init__(self, env: Env, max_steps: int = 1000, test_mode: bool = False) -> None:
        super().__init__(env)
        self.limit = (env.spec and env.spec.max_episode_steps) or max_steps
        self.test_mode, self.steps = test_mode, 0
        space = env.observation_space
        has_goal = isinstance(space, spaces.Dict) and _STATE in space.spaces
        box = _vector(space[_STATE] if has_goal else space, "observation")  # type: ignore[index]
        self.dtype = _scalar_type(box)
        longer = spaces.Box(self._append(box.low, 0), self._append(box.high, 1), dtype=self.dtype)
        self.observation_space = longer
        if isinstance(space, spaces.Dict):
            self.observation_space = spaces.Dict({**space.spaces, _STATE: longer})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.steps = 0
        return self._timed(obs), info

    def step(self, action: Any) -> Any:
        obs, *rest = self.env.step(action)
        self.steps += 1
        return self._timed(obs), *rest

    def _timed(self, obs: Any) -> Any:
        left = 1.0 if self.test_mode else 1 - self.steps / self.limit
        if isinstance(obs, dict):
            return obs | {_STATE: self._append(obs[_STATE], left)}
        return self._append(obs, left)

    def _append(self, vector: Any, value: float) -> np.ndarray:
        return np.append(vector, value).astype(self.dtype)


class History(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Observes the last `horizon` observations and then actions, as RL Zoo's HistoryWrapper does.

    The oldest come first, and zeros stand for those before the episode.
    """

    def __init__(self, env: Env, horizon: int = 2) -> None:
        super().__init__(env)
        self.horizon = limits.count("horizon", horizon, limits.SEQUENCE)
        obs, act = (
            _vector(env.observation_space, "observation"),
            _vector(env.action_space, "action"),
        )
        self.dtype = _scalar_type(obs)
        self.zeros = np.zeros(obs.shape), np.zeros(act.shape)
        self.observations, self.actions = deque[Any](maxlen=horizon), deque[Any](maxlen=horizon)
        low = np.concatenate([obs.low] * horizon + [act.low] * horizon).astype(self.dtype)
        high = np.concatenate([obs.high] * horizon + [act.high] * horizon).astype(self.dtype)
        self.observation_space = spaces.Box(low, high, dtype=self.dtype)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        for history, zeros in zip((self.observations, self.actions), self.zeros, strict=True):
            history.extend([zeros] * self.horizon)
        self.observations.append(np.array(obs))
        return self._joined(), info

    def step(self, action: Any) -> Any:
        obs, *rest = self.env.step(action)
        self.observations.append(np.array(obs))
        self.actions.append(np.array(action))
        return self._joined(), *rest

    def _joined(self) -> np.ndarray:
        return np.concatenate([*self.observations, *self.actions]).astype(self.dtype)


class ActionRepeat(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Takes each action `skip` times and adds up the rewards, as RL Zoo's FrameSkip does."""

    def __init__(self, env: Env, skip: int = 4) -> None:
        super().__init__(env)
        self.skip = limits.count("skip", skip, limits.SEQUENCE)

    def step(self, action: Any) -> Any:
        total = 0.0
        for _ in range(self.skip):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


def _scalar_type(box: spaces.Box) -> Any:
    return np.dtype(box.dtype).type


def _vector(space: spaces.Space[Any], role: str) -> spaces.Box:
    if not isinstance(space, spaces.Box) or len(space.shape) != 1:
        raise RlzooError(f"it needs a vector as the {role}, not {shorten(describe(space))}.")
    return space
