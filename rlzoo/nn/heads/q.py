"""Heads that give a Q-value for each discrete action, and the noisy layer that they may use."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import output
from rlzoo.contract.returns import Bins, Quantiles
from rlzoo.nn.heads.head import Head
from rlzoo.nn.layers.dense import Stack
from rlzoo.torch_tools.tensors import Constant, Inputs, Tensors, at_least_float32, join, split

WEIGHT_NOISE = "noise.weights"
FRACTION_NOISE = "noise.fractions"


class NoisyLinear(nn.Linear):
    """A linear layer with learned, factorised Gaussian noise (Fortunato et al., 2018).

    [..., features] -> [..., width]. `noise` is unit normal, [..., features + width]. Without it,
    each call samples new noise in train mode, and uses the mean weights in eval mode.

    >>> layer, x = NoisyLinear(8, 4), torch.ones(1, 8)
    >>> torch.equal(layer(x), layer(x)), torch.equal(layer.eval()(x), layer(x))
    (False, True)
    """

    def __init__(self, features: int, width: int, bias: bool = True, std: float = 0.5) -> None:
        super().__init__(features, width, bias)
        start = std / math.sqrt(features)
        self.weight_std = nn.Parameter(torch.full((width, features), start))
        self.bias_std = nn.Parameter(torch.full((width,), start)) if bias else None

    def forward(self, input: Tensor, noise: Tensor | None = None) -> Tensor:
        mean = functional.linear(input, self.weight, self.bias)
        if noise is None:
            if not self.training:
                return mean
            noise = torch.randn(self.in_features + self.out_features, device=input.device)
        shaped = (noise.sign() * noise.abs().sqrt()).to(input.dtype)
        before, after = shaped.split([self.in_features, self.out_features], -1)
        # Scaling the input and the output gives each batch element its own noisy weights.
        spread: Tensor = functional.linear(input * before, self.weight_std, self.bias_std) * after
        return mean + spread


class QStream(Stack):
    """An MLP that hands each of its noisy layers a share of one noise vector."""

    def __init__(self, layers: Sequence[nn.Module], width: int) -> None:
        super().__init__(layers, width)
        noisy = [layer for layer in layers if isinstance(layer, NoisyLinear)]
        self.noise_widths = [layer.in_features + layer.out_features for layer in noisy]

    def forward(self, input: Tensor, noise: Tensor | None = None) -> Tensor:
        shares = [] if noise is None else list(split(noise, self.noise_widths))
        for layer in self:
            noisy = shares and isinstance(layer, NoisyLinear)
            input = layer(input, shares.pop(0)) if noisy else layer(input)
        return input


class QLayers(NamedTuple):
    """With a `value` stream the head is dueling, and `actions` gives advantages."""

    projection: Stack | None
    actions: QStream
    value: QStream | None


class QHead(Head):
    """`q` is [..., actions]. Each entry of a MultiDiscrete action has Q-values of its own."""

    def __init__(self, layout: ActionLayout, layers: QLayers) -> None:
        super().__init__(layout, [output("q", layout.logits)])
        self.projection, self.actions, self.value = layers
        #: The numbers for each action: one, or its atoms or quantiles.
        self.points = self.actions.width // layout.logits
        streams = (self.actions, self.value)
        self.noise_widths = [sum(stream.noise_widths) for stream in streams if stream is not None]
        if self.noise_widths[0]:
            self.noise_shapes[WEIGHT_NOISE] = (sum(self.noise_widths),)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, noise: Inputs | None = None
    ) -> Tensors:
        q = self.estimate(x, _weight_noise(noise)).squeeze(-1)
        return {"q": self.layout.masked(q, mask)}

    def estimate(self, x: Tensor, noise: Tensor | None) -> Tensor:
        """[..., features] -> [..., actions, points]"""
        if noise is None and self.training and self.noise_widths[0]:
            noise = torch.randn(sum(self.noise_widths), device=x.device)
        shares = (None, None) if noise is None else split(noise, self.noise_widths)
        x = x if self.projection is None else self.projection(x)
        estimates = self.by_action(at_least_float32(self.actions(x, shares[0])))
        if self.value is None:
            return estimates
        value = at_least_float32(self.value(x, shares[1]))
        return value.unsqueeze(-2) + self._centred(estimates.transpose(-1, -2)).transpose(-1, -2)

    def by_action(self, flat: Tensor) -> Tensor:
        return torch.unflatten(flat, -1, (self.layout.logits, self.points))

    def _centred(self, advantages: Tensor) -> Tensor:
        # Without centring, a constant could move freely between the two streams.
        parts = []
        layout = self.layout
        for group, part in zip(layout.groups, split(advantages, layout.group_widths), strict=True):
            part = part.unflatten(-1, (group.count, -1))
            parts.append((part - part.mean(-1, keepdim=True)).flatten(-2))
        return join(parts)


class DuelingHead(QHead):
    """Q-values as a state value plus centred advantages (Wang et al., 2016).

    [..., features] -> {"q": [..., actions]}. Each of the two streams is a ReLU MLP of `hiddens`,
    unless `stream(outputs, bias)` builds it. A bool `mask` rules illegal actions out.

    >>> head = DuelingHead(3136, actions=6, hiddens=[512], noisy=True)
    >>> head(torch.randn(32, 3136))["q"].shape
    torch.Size([32, 6])
    """

    def __init__(
        self,
        features: int,
        actions: int | ActionLayout,
        hiddens: Sequence[int] = (),
        *,
        noisy: bool = False,
        advantage_bias: bool = True,
        stream: Callable[[int, bool], QStream] | None = None,
    ) -> None:
        def relu_stream(outputs: int, bias: bool) -> QStream:
            linear, widths = NoisyLinear if noisy else nn.Linear, [features, *hiddens]
            layers: list[nn.Module] = []
            for before, after in pairwise(widths):
                layers += [linear(before, after), nn.ReLU()]
            return QStream([*layers, linear(widths[-1], outputs, bias)], outputs)

        layout = actions if isinstance(actions, ActionLayout) else ActionLayout(Discrete(actions))
        stream = stream or relu_stream
        advantage, value = stream(layout.logits, advantage_bias), stream(1, True)
        super().__init__(layout, QLayers(None, advantage, value))


class CategoricalHead(QHead):
    """C51: `q_atoms` holds the probability of each return in `bins` (Bellemare et al., 2017)."""

    def __init__(self, layout: ActionLayout, layers: QLayers, bins: Bins) -> None:
        super().__init__(layout, layers)
        self.bins = bins
        self.outputs.append(output("q_atoms", layout.logits, bins.count, acting=False))

    def forward(
        self, x: Tensor, mask: Tensor | None = None, noise: Inputs | None = None
    ) -> Tensors:
        atoms = self.estimate(x, _weight_noise(noise)).softmax(-1)
        return {"q_atoms": atoms, "q": self.layout.masked(self.bins.mean(atoms), mask)}


class QuantileHead(QHead):
    """QR-DQN: `q_quantiles` holds fixed quantiles of the return (Dabney et al., 2018a)."""

    def __init__(self, layout: ActionLayout, layers: QLayers) -> None:
        super().__init__(layout, layers)
        self.quantiles = Quantiles(self.points)
        self.outputs.append(output("q_quantiles", layout.logits, self.points, acting=False))

    def by_action(self, flat: Tensor) -> Tensor:
        # Quantile by quantile, as sb3-contrib orders the outputs of its last layer.
        return torch.unflatten(flat, -1, (self.points, self.layout.logits)).transpose(-1, -2)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, noise: Inputs | None = None
    ) -> Tensors:
        quantiles = self.estimate(x, _weight_noise(noise))
        return {"q_quantiles": quantiles, "q": self.layout.masked(quantiles.mean(-1), mask)}


class ImplicitHead(QHead):
    """IQN: `q_quantiles` holds the quantiles at `q_fractions` (Dabney et al., 2018b).

    It samples `train_quantiles` fractions in train mode, and spaces `quantiles` evenly otherwise.
    """

    def __init__(
        self,
        layout: ActionLayout,
        layers: QLayers,
        features: int,
        cosines: int,
        quantiles: int,
        train_quantiles: int,
    ) -> None:
        super().__init__(layout, layers)
        self.counts = (quantiles, train_quantiles)
        self.frequencies = Constant(math.pi * np.arange(1, cosines + 1))
        self.midpoints = Constant((np.arange(quantiles) + 0.5) / quantiles)
        self.embed = nn.Sequential(nn.Linear(cosines, features), nn.ReLU())
        self.noise_shapes[FRACTION_NOISE] = (quantiles,)
        self.outputs += [
            output("q_fractions", quantiles, acting=False),
            output("q_quantiles", layout.logits, quantiles, acting=False),
        ]

    def forward(
        self, x: Tensor, mask: Tensor | None = None, noise: Inputs | None = None
    ) -> Tensors:
        noise = noise or {}
        if FRACTION_NOISE in noise:
            fractions = 0.5 + 0.5 * (noise[FRACTION_NOISE] / math.sqrt(2)).erf()
        elif self.training:
            fractions = torch.rand(*x.shape[:-1], self.counts[1], device=x.device)
        else:
            fractions = self.midpoints.on(x)
        basis = (fractions.unsqueeze(-1) * self.frequencies.on(x)).cos()
        mixed = x.unsqueeze(-2) * self.embed(basis.to(x.dtype))
        weight_noise = noise[WEIGHT_NOISE].unsqueeze(-2) if WEIGHT_NOISE in noise else None
        quantiles = self.estimate(mixed, weight_noise).squeeze(-1).transpose(-1, -2)
        return {
            "q_fractions": fractions.expand(*x.shape[:-1], -1).clone(),
            "q_quantiles": quantiles,
            "q": self.layout.masked(quantiles.mean(-1), mask),
        }


def _weight_noise(noise: Inputs | None) -> Tensor | None:
    return None if noise is None else noise.get(WEIGHT_NOISE)
