"""The layers of DreamerV3's recurrent state-space model (Hafner et al., 2023)."""

import math

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.families import DreamerOptions
from rlzoo.nn.encoders.dreamer import INIT, NORM_EPS, blocks
from rlzoo.nn.layers.dense import mlp, stack
from rlzoo.nn.layers.init import initialised
from rlzoo.torch_tools.tensors import Inputs, at_least_float32, cast, cleared, join


def with_uniform(logits: Tensor, share: float) -> Tensor:
    """Probabilities over the last axis, of which this share is spread evenly."""
    return (1 - share) * logits.softmax(-1) + share / logits.shape[-1]


class Recurrence(nn.Module):
    """h, z and an action -> the next h: a block, then a GRU with one norm over its gates."""

    def __init__(self, features: int, options: DreamerOptions) -> None:
        super().__init__()
        size = options.recurrent_size
        self.block = stack(features, blocks(options.width, 1))
        self.gates = initialised(
            nn.Linear(size + options.width, 3 * size, bias=False), INIT, "zeros"
        )
        self.norm = nn.LayerNorm(3 * size, NORM_EPS)

    def forward(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        x = self.block(join([z.flatten(-2), action]))
        gates: Tensor = self.norm(self.gates(join([h, x])))
        reset, candidate, update = gates.chunk(3, -1)
        update = (update - 1).sigmoid()
        return update * (reset.sigmoid() * candidate).tanh() + (1 - update) * h


class Categoricals(nn.Module):
    """[..., features] -> [..., latents, classes] probabilities."""

    def __init__(self, features: int, options: DreamerOptions) -> None:
        super().__init__()
        self.shape, self.unimix = (options.latents, options.classes), options.unimix
        # A bias of zero would leave all classes tied at the start, where h is zero.
        block = blocks(options.width, 1).model_copy(update={"output_bias_init": "default"})
        self.layers = mlp(features, math.prod(self.shape), block)

    def forward(self, x: Tensor) -> Tensor:
        return with_uniform(at_least_float32(self.layers(x)).unflatten(-1, self.shape), self.unimix)


class Draw(nn.Module):
    """[..., classes] probabilities -> a one-hot sample that has their gradient.

    The noise is unit normal. Zeros, or none, give the mode.
    """

    def forward(self, probs: Tensor, noise: Tensor | None) -> Tensor:
        scores = probs
        if noise is not None:
            # Each class waits an exponential time at its own rate, and the first to end wins.
            uniform = 0.5 + 0.5 * (at_least_float32(noise) / math.sqrt(2)).erf()
            scores = probs / -uniform.clamp(1e-7, 1 - 1e-7).log()
        # The difference also keeps a NaN, which the argmax alone would hide.
        return _mode(scores) + (probs - probs.detach())


class Start(nn.Module):
    """One row of the learned first h, and of the prior's mode there."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.h = nn.Parameter(torch.zeros(size))

    def forward(self, prior: Categoricals) -> tuple[Tensor, Tensor]:
        h = self.h.tanh().unsqueeze(0)
        return h, cast(_mode(prior(h)), h.dtype)


class Restart(nn.Module):
    """The h, z and action that a step follows: at an episode's first, the start and no action."""

    def forward(
        self, state: Inputs, action: Tensor, reset: Tensor | None, start: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        # No discrete action stands for none, so the state itself tells the first step.
        first = state["started"] == 0
        first = first if reset is None else first | reset
        h = torch.where(first[:, None], start[0], state["h"])
        return h, torch.where(first[:, None, None], start[1], state["z"]), cleared(action, first)


def _mode(scores: Tensor) -> Tensor:
    classes = torch.arange(scores.shape[-1], device=scores.device)
    return (scores.argmax(-1, keepdim=True) == classes).to(scores.dtype)
