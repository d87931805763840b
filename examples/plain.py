"""A plain module. Try: rlzoo inspect examples/plain.py:Agent --env CartPole-v1 --set hidden=32"""

from gymnasium.spaces import flatdim
from torch import nn


class Agent(nn.Module):
    def __init__(self, obs_space, act_space, hidden=64):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(flatdim(obs_space), hidden), nn.Tanh())
        self.policy = nn.Linear(hidden, flatdim(act_space))
        self.value = nn.Linear(hidden, 1)

    def forward(self, obs):
        features = self.body(obs)
        return self.policy(features), self.value(features)
