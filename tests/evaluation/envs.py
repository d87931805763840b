"""Small environments for the tests, which --env names as tests.evaluation.envs:NAME."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Drift(gymnasium.Env):
    """Chaotic, so that any difference in rounding shows. Its length depends on its seed."""

    observation_space = spaces.Box(-np.inf, np.inf, (5,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, fault="", shared=False):
        self.fault, self.shared, self.actions = fault, shared, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.steps = seed, 0
        self.x = self.np_random.normal(size=5).astype(np.float32)
        return self.x, {}

    def step(self, action):
        self.actions.append(action)
        self.steps += 1
        self.x = np.sin(7 * self.x + 5 * np.sum(action)).astype(np.float32)
        reward = float(self.x[0]) + (np.random.rand() if self.shared else 0)
        if (self.seed, self.steps) == (3, 2):
            if self.fault == "raises":
                raise KeyError("joint")
            if self.fault == "ctrl-c":
                raise KeyboardInterrupt
            reward = np.nan if self.fault == "reward" else reward
            self.x = self.x * np.nan if self.fault == "obs" else self.x
        ended = self.steps == 1 + 3 * (self.seed % 4) and self.fault != "endless"
        return self.x, reward, ended, False, {"is_success": self.seed % 4 == 0}


class Choosy(Drift):
    """One action is forbidden at each step."""

    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"action_mask": self.mask()}

    def mask(self):
        return np.arange(3) != (self.seed + self.steps) % 3

    def step(self, action):
        assert self.mask()[action]
        return *super().step(action)[:4], {"action_mask": self.mask()}


class Worn(Drift):
    """It remembers earlier episodes."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, len(self.actions), *rest
