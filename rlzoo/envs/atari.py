"""Atari games, prepared as agents are trained on them (Mnih et al., 2015)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import AtariPreprocessing, TransformObservation

from rlzoo import limits
from rlzoo.envs.adapters import Env
from rlzoo.envs.stacking import FrameConvention, stacked
from rlzoo.errors import RlzooError, require_extra

_SKIP = 4
# A sticky game ignores a new action for one frame in four, so FIRE is held for this many.
_STICKY_FRAMES = 16


def shows_raw_frames(env: Env) -> bool:
    """Whether it is an Atari game whose observation is still the whole screen."""
    ale = getattr(env.unwrapped, "ale", None)
    if ale is None:
        return False
    screen = tuple(ale.getScreenDims())
    return env.observation_space.shape in (screen, (*screen, 3))


def can_fire(env: Env) -> bool:
    game: Any = env.unwrapped
    return hasattr(game, "ale") and "FIRE" in game.get_action_meanings()


def prepared(env: Env, convention: FrameConvention, size: int, frames: int, fire: bool) -> Env:
    """Up to 30 no-ops, every fourth frame, grey, `size` x `size`, and the last `frames`."""
    if not shows_raw_frames(env):
        raise RlzooError(
            "it needs the raw frames of an Atari game, as in --env ALE/Pong-v5 --wrap atari. "
            "Other pictures take GrayscaleObservation, ResizeObservation(shape=[84,84]), stack:4."
        )
    require_extra("envs", "resizing frames", "cv2")
    limits.count("size", size, int(limits.SPACE_VALUES**0.5))
    # A game that was made to skip frames itself must not have them skipped twice.
    skip = _SKIP if getattr(env.unwrapped, "_frameskip", 1) == 1 else 1
    joined = convention.axis is not None
    env = AtariPreprocessing(env, frame_skip=skip, screen_size=size, grayscale_newaxis=joined)
    return _finished(Fire(env, then_moves=True) if fire else env, convention, frames)


def outline(env: Env, convention: FrameConvention, size: int, frames: int) -> Env:
    """A stand-in with the spaces that `prepared` gives. It needs no OpenCV."""
    shape = (size, size) if convention.axis is None else (size, size, 1)
    return _finished(with_space(env, spaces.Box(0, 255, shape, np.uint8)), convention, frames)


def with_space(env: Env, space: spaces.Space[Any]) -> Env:
    """A stand-in for a wrapper, of which only the observation space is right."""
    wrapper: Env = gymnasium.Wrapper(env)
    wrapper.observation_space = space
    return wrapper


def _finished(env: Env, convention: FrameConvention, frames: int) -> Env:
    if convention.centred:
        space = spaces.Box(-1, 1, env.observation_space.shape, np.float32)
        env = TransformObservation(env, lambda x: x.astype(np.float32) / 128 - 1, space)
    return stacked(env, frames, convention)


class Fire(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE after a reset and after each lost life. Breakout waits for that to serve.

    With `then_moves` the game's third action follows, as in SB3's FireResetEnv and RLlib's.
    """

    def __init__(self, env: Env, *, then_moves: bool = False) -> None:
        super().__init__(env)
        if not can_fire(env):
            raise RlzooError("it needs an Atari game with a FIRE action.")
        game: Any = env.unwrapped
        self.ale, self.fire, self.lives = game.ale, game.get_action_meanings().index("FIRE"), 0
        self.moves = then_moves and len(game.get_action_meanings()) > 2
        self.frames = _STICKY_FRAMES if self.ale.getFloat("repeat_action_probability") else 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        obs, *_, info = self._served(0.0)
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self.ale.lives() < self.lives and not (terminated or truncated):
            return self._served(float(reward))
        self.lives = self.ale.lives()
        return obs, reward, terminated, truncated, info

    def _served(self, total: float) -> Any:
        """Serve, and return the last step's results with all the rewards added to `total`."""
        start = self.ale.getEpisodeFrameNumber()
        actions = [self.fire] * self.frames
        if self.moves:
            actions.append(2)
        for action in actions:
            if action == self.fire and self.ale.getEpisodeFrameNumber() - start >= self.frames:
                continue
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        self.lives = self.ale.lives()
        return obs, total, terminated, truncated, info
