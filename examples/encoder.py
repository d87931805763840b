"""An encoder for any core and head. Try:

rlzoo inspect mlp-lstm --obs 32x32x3 --set encoder.kind=examples/encoder.py:Patches
"""

from torch import nn


class Patches(nn.Module):
    """Embeds square patches of a channels-last image and averages them."""

    def __init__(self, obs_space, act_space, patch=4, width=64):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(obs_space.shape[-1], width, patch, patch), nn.GELU())

    def forward(self, image):
        return self.layers(image.permute(0, 3, 1, 2) / 255).mean((2, 3))
