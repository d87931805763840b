"""The environments that an evaluation plays: copies that share nothing, with true returns."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium.wrappers import NormalizeReward, OrderEnforcing, PassiveEnvChecker, TimeLimit

from rlzoo.envs.adapters import Env, layers_of
from rlzoo.errors import RlzooError

# A reset leaves nothing of earlier episodes in these. In BipedalWalker, for one, it does.
_FORGETFUL_FAMILIES = tuple(
    f"gymnasium.envs.{family}." for family in ("classic_control", "toy_text", "mujoco")
)
_FORGETFUL_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker)


class EnvPool:
    """Gives each episode an environment that no earlier episode has left a trace in.

    If `make` returns the same environment every time, that one plays all episodes in turn, and is
    never closed.
    """

    def __init__(self, make: Callable[[], Env]) -> None:
        self._make = make
        first, second = make(), make()
        *wrappers, core = layers = layers_of(first)
        self.is_single = core is layers_of(second)[-1]
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.spec = getattr(core, "spec", None)
        self.has_time_limit = hasattr(core, "ale") or any(isinstance(x, TimeLimit) for x in layers)
        self.normalises_rewards = any(isinstance(x, NormalizeReward) for x in wrappers)
        self._changes_scores = self.normalises_rewards or (hasattr(core, "ale") and bool(wrappers))
        self._reuses = type(core).__module__.startswith(_FORGETFUL_FAMILIES) and all(
            type(wrapper) in _FORGETFUL_WRAPPERS for wrapper in wrappers
        )
        self._spare = [first] if self.is_single else []
        if not self.is_single:
            self.give_back(first)
            self.give_back(second)

    def take(self, seed: int) -> Env:
        env = self._spare.pop() if self._spare else self._make()
        if not self._reuses:
            # Some wrappers start an episode with actions from this generator.
            env.action_space.seed(seed)
        return _TrueScores(env) if self._changes_scores else env

    def give_back(self, env: Env) -> None:
        if isinstance(env, _TrueScores):
            env = env.detach()
        if self._reuses or self.is_single:
            self._spare.append(env)
        else:
            close_env(env)

    def close(self) -> None:
        while self._spare and not self.is_single:
            close_env(self._spare.pop())


def close_env(env: Any) -> None:
    # The episode's result stands, whether or not its environment closes.
    with suppress(Exception):
        env.close()


class _RewardMeter(gymnasium.Wrapper[Any, Any, Any, Any]):
    total = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.total += float(result[1])
        return result


class _TrueScores(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Undoes what training wrappers do to a return.

    Rewards are read beneath NormalizeReward, and in Atari beneath all wrappers, which may clip
    them. An Atari episode that a wrapper ends at a lost life goes on to the end of the game.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        *wrappers, core = layers_of(env)
        self._ale = getattr(core, "ale", None)
        normalisers = [x for x in wrappers if isinstance(x, NormalizeReward)]
        self._above_meter = (normalisers if self._ale is None else wrappers)[-1]
        self._meter = self._above_meter.env = _RewardMeter(self._above_meter.env)

    def detach(self) -> Env:
        """The environment as it was."""
        self._above_meter.env = self._meter.env
        return self.env

    def step(self, action: Any) -> Any:
        self._meter.total = 0.0
        obs, _, terminated, truncated, info = self.env.step(action)
        if terminated and not truncated and self._ale is not None and not self._ale.game_over():
            frame = self._ale.getEpisodeFrameNumber()
            obs, info = self.env.reset()
            if self._ale.getEpisodeFrameNumber() < frame:
                raise RlzooError(
                    "a wrapper starts a new game when a life is lost, so no whole game is played. "
                    "Give it terminal_on_life_loss=false, or use --wrap atari."
                )
            terminated = self._ale.game_over()
        return obs, self._meter.total, terminated, truncated, info
