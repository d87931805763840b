"""Small sound agents in the styles that people publish, as text into which tests plant bugs."""

HEADER = """
import math
import numpy as np
import torch
from torch import nn
from torch.distributions import *

def tower(outputs):
    layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))
    nn.init.orthogonal_(layers[-1].weight, 0.01)
    return layers

class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = tower(3), tower(1)
"""

ONE_METHOD = """
class Agent(Parts):
    def get_action_and_value(self, x, action=None):
        policy = Categorical(logits=self.actor(x))
        if action is None:
            action = policy.sample()
        return action, policy.log_prob(action), policy.entropy(), self.critic(x)
"""

GAUSSIAN = """
class Agent(Parts):
    def __init__(self):
        super().__init__()
        self.log_std = nn.Parameter(torch.zeros(3))

    def get_action_and_value(self, x, action=None):
        mean = self.actor(x)
        policy = Normal(mean, self.log_std.exp())
        if action is None:
            action = policy.sample()
        return action, policy.log_prob(action).sum(1), policy.entropy().sum(1), self.critic(x)
"""

TWO_METHODS = """
class Agent(Parts):
    def select_action(self, state):
        policy = Categorical(logits=self.actor(torch.from_numpy(state)))
        action = policy.sample()
        return action.item(), policy.log_prob(action).item()

    def evaluate(self, batch_obs, batch_acts):
        table = self.actor(batch_obs).log_softmax(-1)
        chosen = table.gather(1, batch_acts)
        entropy = -(table.exp() * table).sum(-1).mean()
        return self.critic(batch_obs), chosen, entropy
"""

RECURRENT = """
class Agent(Parts):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 4)

    def act(self, x, hidden, masks):
        hidden = self.cell(x, hidden * masks)
        policy = Categorical(logits=self.actor(hidden))
        action = policy.sample()
        return self.critic(hidden), action, policy.log_prob(action), hidden

    def evaluate_actions(self, x, hidden, masks, action):
        after = self.cell(x, hidden * masks)
        policy = Categorical(logits=self.actor(after))
        return self.critic(after), policy.log_prob(action), policy.entropy().mean(), after
"""

SAC = """
class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_std = tower(3), tower(3)

    def sample(self, state):
        policy = Normal(self.mean(state), self.log_std(state).clamp(-5, 2).exp())
        u = policy.rsample()
        y = torch.tanh(u)
        log_prob = policy.log_prob(u) - torch.log(1 - y**2 + 1e-6)
        return 2 * y, log_prob.sum(1, keepdim=True)
"""

DISTRIBUTION = """
class Squashed:
    def __init__(self, mean):
        self.base, self.has_rsample = Normal(mean, 0.5), True

    def rsample(self):
        return self.base.rsample().tanh()

    def sample(self):
        return self.base.sample().tanh()

    def log_prob(self, action):
        return (self.base.log_prob(action.atanh()) - (1 - action**2).log()).sum(-1)

class Agent(Parts):
    def forward(self, x):
        return Squashed(self.actor(x)), self.critic(x)
"""

KEEPS_ITS_DISTRIBUTION = """
class Agent(Parts):
    def act(self, observations):
        self.distribution = Normal(self.actor(observations), 0.5)
        return self.distribution.sample()

    def get_actions_log_prob(self, actions):
        return self.distribution.log_prob(actions).sum(dim=-1)
"""
