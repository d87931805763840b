"""Dense layers that explore by noise on their weights."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class NoisyLinear(nn.Linear):
    """A dense layer with learned, factorised Gaussian noise (Fortunato et al., 2018).

    `noise` is unit normal, [..., in + out]. Without it, the layer uses its means.
    """

    def __init__(self, features: int, width: int, bias: bool, std: float) -> None:
        super().__init__(features, width, bias)
        start = std / math.sqrt(features)
        self.weight_std = nn.Parameter(torch.full((width, features), start))
        self.bias_std = nn.Parameter(torch.full((width,), start)) if bias else None

    def forward(self, input: Tensor, noise: Tensor | None = None) -> Tensor:
        mean = functional.linear(input, self.weight, self.bias)
        if noise is None:
            return mean
        shaped = (noise.sign() * noise.abs().sqrt()).to(input.dtype)
        before, after = shaped.split([self.in_features, self.out_features], -1)
        # Scaling the input and the output gives each row its own noise with no matrix per row.
        spread: Tensor = functional.linear(input * before, self.weight_std, self.bias_std) * after
        return mean + spread
