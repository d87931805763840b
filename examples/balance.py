"""A CartPole policy that needs no training: push the cart under the pole. See cartpole.c."""

import torch
from torch import nn


class Balance(nn.Module):
    def __init__(self):
        super().__init__()
        # Of the cart's position and speed, and the pole's angle and its rate.
        gains = torch.tensor([0.1, 0.5, 10.0, 2.0])
        self.logits = nn.Linear(4, 2, bias=False)
        self.logits.weight.data = torch.stack([-gains, gains])

    def forward(self, obs):
        return self.logits(obs)
