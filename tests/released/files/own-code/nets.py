"""The code of the files in this folder, which the release saved. Each is read otherwise today."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Normal


class QNetwork(nn.Sequential):
    """Raw pixels, and logits in spite of its name."""

    def __init__(self, obs_space, act_space):
        super().__init__(nn.Conv2d(3, 2, 8), nn.Flatten(), nn.Linear(2, act_space.n))


class Gaussian(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)

    def forward(self, x):
        return super().forward(x).chunk(2, -1)

    def get_action(self, x):
        mean, log_std = self(x)
        return Normal(mean, log_std.exp()).rsample().tanh()


class Whole(nn.Module):
    """Its `forward`, without the tanh of its part."""

    def __init__(self, obs_space, act_space):
        super().__init__()
        self.actor = Gaussian()

    def forward(self, x):
        return self.actor(x)


class Predicts(Gaussian):
    """`get_action`, which `predict` would double."""

    def predict(self, x):
        return 2 * self.get_action(x)


class Inner(nn.Sequential):
    """The observation's size in place of its default, and an epsilon of 0."""

    def __init__(self, input_size=8):
        super().__init__(nn.Linear(6, input_size), nn.Linear(input_size, 3))

    def forward(self, x, eps=0.5):
        return super().forward(x / (x.norm(dim=-1, keepdim=True) + eps))


class Stops(nn.Linear):
    """Its branch is not followed."""

    def __init__(self):
        super().__init__(6, 3)

    def select_action(self, state):
        action = np.tanh(self(torch.tensor(state[None])).detach().numpy().flatten())
        if abs(state[0]) > 8:
            action = np.zeros_like(action)
        return action
