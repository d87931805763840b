"""A Model with memory. Try: rlzoo check examples/recurrent.py:Elman --env CartPole-v1"""

import torch
from gymnasium.spaces import flatdim
from torch import nn

import rlzoo


class Elman(rlzoo.Model):
    """A simple recurrent policy for a Box observation and discrete actions."""

    def __init__(self, obs_space, act_space, size=32):
        super().__init__(obs_space, act_space)
        self.cell = nn.RNNCell(flatdim(obs_space), size)
        self.policy = nn.Linear(size, self.layout.logits)
        self.value = nn.Linear(size, 1)

    def initial_state(self, batch):
        return {"h": self.cell.weight_hh.new_zeros(batch, self.cell.hidden_size)}

    def forward(self, inputs, state, reset=None):
        h, steps = state["h"], []
        for time, obs in enumerate(inputs["obs"].flatten(2).to(h.dtype).unbind(1)):
            if reset is not None:
                h = h.masked_fill(reset[:, time, None], 0)
            h = self.cell(obs, h)
            steps.append(h)
        features = torch.stack(steps, 1)
        logits = self.layout.masked(self.policy(features), self.action_mask(inputs))
        return {"logits": logits, "value": self.value(features).squeeze(-1)}, {"h": h}
