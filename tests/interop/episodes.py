"""An environment for any spaces, to collect rollouts from."""

import copy

import gymnasium
import numpy as np
from gymnasium.spaces import MultiBinary


class Episodes(gymnasium.Env):
    """Random observations and rewards, in episodes of uneven length that end in either way."""

    def __init__(self, obs, act):
        self.observation_space, self.action_space = copy.deepcopy(obs), act
        self.taken = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        self.taken.append(action)
        end = self.np_random.integers(10)
        return (
            self.observation_space.sample(),
            self.np_random.normal(),
            bool(end == 0),
            bool(end == 1),
            {},
        )

    def action_masks(self):
        """The first choice of the first discrete action is illegal."""
        space = self.action_space
        sizes = [2] * space.n if isinstance(space, MultiBinary) else getattr(space, "nvec", [3])
        return np.arange(sum(sizes)) > 0
