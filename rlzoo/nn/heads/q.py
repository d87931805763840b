"""Heads that give a Q-value for each discrete choice."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo.catalog.options.heads import (
    CategoricalOptions,
    ImplicitOptions,
    QOptions,
    QuantileOptions,
)
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import output
from rlzoo.contract.returns import Bins, Quantiles
from rlzoo.errors import RlzooError
from rlzoo.nn.context import BuildContext
from rlzoo.nn.heads.head import Head
from rlzoo.nn.layers.dense import projection, stack, unless_empty
from rlzoo.nn.layers.init import initialised
from rlzoo.nn.layers.noisy import NoisyLinear
from rlzoo.torch_tools.tensors import Constant, Inputs, Tensors, at_least_float32, join, split

WEIGHT_NOISE = "noise.weights"
FRACTION_NOISE = "noise.fractions"


class QStream(nn.Sequential):
    """Dense layers that hand each noisy one its share of the noise."""

    def __init__(self, features: int, width: int, options: QOptions, bias: bool = True) -> None:
        def linear(features: int, width: int, bias: bool) -> nn.Linear:
            if options.noisy:
                return NoisyLinear(features, width, bias, options.noisy_std)
            return nn.Linear(features, width, bias)

        if options.noisy and options.hiddens and options.block != "dense":
            raise RlzooError("head.noisy needs head.block=dense. Use the blocks in the encoder.")
        hidden = stack(features, options, linear)
        last = linear(hidden.width, width, bias and options.output_bias)
        super().__init__(*hidden, initialised(last, options.output_init, options.output_bias_init))
        self.noise_widths = [
            layer.in_features + layer.out_features
            for layer in self
            if isinstance(layer, NoisyLinear)
        ]

    def forward(self, input: Tensor, noise: Tensor | None = None) -> Tensor:
        shares = [] if noise is None else list(split(noise, self.noise_widths))
        for layer in self:
            noisy = shares and isinstance(layer, NoisyLinear)
            input = layer(input, shares.pop(0)) if noisy else layer(input)
        return input


class QHead(Head):
    """Q-values, optionally as a value plus centred advantages (Wang et al., 2016).

    Each entry of a MultiDiscrete action gets its own Q-values and is chosen on its own.
    """

    def __init__(
        self, features: int, options: QOptions, context: BuildContext, points: int = 1
    ) -> None:
        super().__init__()
        self.layout = ActionLayout(context.act_space, binary_pairs=True)
        self.layout.require("discrete", context.name)
        usual = 0.0 if options.noisy else 0.05
        self.exploration = usual if options.epsilon is None else options.epsilon
        context.decide("head.epsilon", self.exploration)
        self.points = points
        self.outputs = [output("q", self.layout.logits)]
        first = projection(features, options)
        self.projection = unless_empty(first)
        bias = options.advantage_bias if options.dueling else True
        self.actions = QStream(first.width, self.layout.logits * points, options, bias)
        self.value = QStream(first.width, points, options) if options.dueling else None
        streams = (self.actions, self.value)
        self.noise_widths = [sum(s.noise_widths) for s in streams if s is not None]

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        return {WEIGHT_NOISE: (sum(self.noise_widths),)} if self.noise_widths[0] else {}

    def forward(self, x: Tensor, mask: Tensor | None, inputs: Inputs) -> Tensors:
        q = self.estimate(x, inputs.get(WEIGHT_NOISE)).squeeze(-1)
        return {"q": self.layout.masked(q, mask)}

    def estimate(self, x: Tensor, noise: Tensor | None) -> Tensor:
        """[..., features] -> [..., actions, points]"""
        if noise is None and self.training and self.noise_widths[0]:
            noise = torch.randn(sum(self.noise_widths), device=x.device)
        shares = (None, None) if noise is None else split(noise, self.noise_widths)
        x = x if self.projection is None else self.projection(x)
        estimates = self.arranged(at_least_float32(self.actions(x, shares[0])))
        if self.value is None:
            return estimates
        value = at_least_float32(self.value(x, shares[1]))
        return value.unsqueeze(-2) + self._centred(estimates.transpose(-1, -2)).transpose(-1, -2)

    def arranged(self, flat: Tensor) -> Tensor:
        return torch.unflatten(flat, -1, (self.layout.logits, self.points))

    def _centred(self, advantages: Tensor) -> Tensor:
        # Without centring, a constant could move freely between the two streams.
        parts = []
        layout = self.layout
        for group, part in zip(layout.groups, split(advantages, layout.group_widths), strict=True):
            part = part.unflatten(-1, (group.count, -1))
            parts.append((part - part.mean(-1, keepdim=True)).flatten(-2))
        return join(parts)


class CategoricalHead(QHead):
    """`q_atoms` holds the probability of each return in `bins` (Bellemare et al., 2017)."""

    def __init__(self, features: int, options: CategoricalOptions, context: BuildContext) -> None:
        if options.v_min >= options.v_max:
            raise RlzooError("head.v_min must be below head.v_max.")
        super().__init__(features, options, context, options.atoms)
        self.bins = Bins(options.atoms, options.v_min, options.v_max)
        self.outputs.append(output("q_atoms", self.layout.logits, options.atoms, acting=False))

    def forward(self, x: Tensor, mask: Tensor | None, inputs: Inputs) -> Tensors:
        atoms = self.estimate(x, inputs.get(WEIGHT_NOISE)).softmax(-1)
        return {"q_atoms": atoms, "q": self.layout.masked(self.bins.mean(atoms), mask)}


class QuantileHead(QHead):
    """`q_quantiles` holds fixed quantiles of the return (Dabney et al., 2018a)."""

    def __init__(self, features: int, options: QuantileOptions, context: BuildContext) -> None:
        super().__init__(features, options, context, options.quantiles)
        self.quantiles = Quantiles(options.quantiles)
        self.outputs.append(output("q_quantiles", self.layout.logits, self.points, acting=False))

    def arranged(self, flat: Tensor) -> Tensor:
        # Quantile by quantile, as sb3-contrib orders the rows of its last layer.
        return torch.unflatten(flat, -1, (self.points, self.layout.logits)).transpose(-1, -2)

    def forward(self, x: Tensor, mask: Tensor | None, inputs: Inputs) -> Tensors:
        quantiles = self.estimate(x, inputs.get(WEIGHT_NOISE))
        return {"q_quantiles": quantiles, "q": self.layout.masked(quantiles.mean(-1), mask)}


class ImplicitHead(QHead):
    """`q_quantiles` holds the quantiles at `q_fractions` (Dabney et al., 2018b).

    Fractions are drawn in train mode, and evenly spaced in eval mode.
    """

    def __init__(self, features: int, options: ImplicitOptions, context: BuildContext) -> None:
        super().__init__(features, options, context)
        self.counts = (options.quantiles, options.train_quantiles)
        self.frequencies = Constant(math.pi * np.arange(1, options.cosines + 1))
        self.midpoints = Constant((np.arange(options.quantiles) + 0.5) / options.quantiles)
        self.embed = nn.Sequential(nn.Linear(options.cosines, features), nn.ReLU())
        self.outputs += [
            output("q_fractions", options.quantiles, acting=False),
            output("q_quantiles", self.layout.logits, options.quantiles, acting=False),
        ]

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().noise_shapes() | {FRACTION_NOISE: (self.counts[0],)}

    def forward(self, x: Tensor, mask: Tensor | None, inputs: Inputs) -> Tensors:
        if FRACTION_NOISE in inputs:
            fractions = 0.5 + 0.5 * (inputs[FRACTION_NOISE] / math.sqrt(2)).erf()
        elif self.training:
            fractions = torch.rand(*x.shape[:-1], self.counts[1], device=x.device)
        else:
            fractions = self.midpoints.on(x)
        basis = (fractions.unsqueeze(-1) * self.frequencies.on(x)).cos()
        mixed = x.unsqueeze(-2) * self.embed(basis.to(x.dtype))
        noise = inputs[WEIGHT_NOISE].unsqueeze(-2) if WEIGHT_NOISE in inputs else None
        quantiles = self.estimate(mixed, noise).squeeze(-1).transpose(-1, -2)
        return {
            "q_fractions": fractions.expand(*x.shape[:-1], -1).clone(),
            "q_quantiles": quantiles,
            "q": self.layout.masked(quantiles.mean(-1), mask),
        }
