"""A PPO agent with two common bugs, for `rlzoo check` to find. docs/guides/debug.md mends them."""

from torch import nn
from torch.distributions import Categorical


class Agent(nn.Module):
    def __init__(self, obs_size, n_actions):
        super().__init__()
        self.actor = nn.Sequential(
            nn.Linear(obs_size, 64),
            nn.Tanh(),
            nn.Dropout(0.1),
            nn.Linear(64, n_actions),
            nn.Softmax(-1),
        )
        self.critic = nn.Sequential(nn.Linear(obs_size, 64), nn.Tanh(), nn.Linear(64, 1))

    def get_action_and_value(self, x, action=None):
        policy = Categorical(logits=self.actor(x))
        if action is None:
            action = policy.sample()
        return action, policy.log_prob(action), policy.entropy(), self.critic(x)
