"""MuZero's networks for board games."""

import math

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.families import MuZeroOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.ports import Port
from rlzoo.models.latent_search import LatentSearchModel
from rlzoo.nn.context import BuildContext
from rlzoo.nn.layers.residual import conv3x3, normed, residual_blocks
from rlzoo.torch_tools.tensors import Inputs, Tensors

_LEAST_RANGE = 1e-5


class MuZero(LatentSearchModel):
    """A model that predicts only policy, value and reward (Schrittwieser et al., 2020).

    Training unrolls `imagine` on the actions taken, and fits each step's `logits`, `value_logits`
    and `reward_logits`; `bins` gives the loss of the last two.
    """

    world_parts = ("dynamics", "rescale", "reward")
    linear_parts = ("policy.0", "value.0", "reward.0")

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        options = settings.group("", MuZeroOptions)
        super().__init__(settings, context, options.support)
        channels = options.channels
        self.latent_shape = (channels, *self.encoder.size)

        def tower(given: int) -> list[nn.Module]:
            return [*normed(conv3x3(given, channels)), *residual_blocks(channels, options.blocks)]

        def head(planes: int, width: int) -> nn.Sequential:
            return nn.Sequential(
                nn.Conv2d(channels, planes, 1),
                nn.Flatten(),
                nn.Linear(planes * math.prod(self.encoder.size), options.hidden),
                nn.ELU(),
                nn.Linear(options.hidden, width),
            )

        self.representation = nn.Sequential(*tower(self.encoder.channels), PlaneMinMax())
        self.prediction = nn.Sequential(*residual_blocks(channels, options.blocks))
        self.policy = head(options.policy_channels, self.layout.logits)
        if not context.inference_only:
            self.value = head(options.head_channels, self.bins.count)
            self.dynamics = nn.Sequential(*tower(channels + 1))
            self.rescale = PlaneMinMax()
            self.reward = head(options.head_channels, self.bins.count)

    def advance(self, latent: Tensor, inputs: Inputs, memory: Inputs) -> tuple[Tensors, Tensors]:
        x = self.dynamics(self.with_action(latent, inputs))
        return self.binned("reward", self.reward(x)), {"latent": self.rescale(x)}

    def step_outputs(self) -> list[Port]:
        return [*self.binned_outputs("reward"), *super().step_outputs()]


class PlaneMinMax(nn.Module):
    """Scales each channel of [N, channels, height, width] to 0..1 over the board."""

    def forward(self, x: Tensor) -> Tensor:
        low = x.amin((2, 3), keepdim=True)
        spread = x.amax((2, 3), keepdim=True) - low
        return (x - low) / torch.where(spread < _LEAST_RANGE, spread + _LEAST_RANGE, spread)
