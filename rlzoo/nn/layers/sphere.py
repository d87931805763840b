"""SimbaV2's layers, which keep features and weights on the unit sphere (Lee et al., 2025)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlzoo.nn.layers.by_name import initialise
from rlzoo.torch_tools.tensors import at_least_float32, cast, join

_SHIFT, _EPS = 3.0, 1e-8


def normalised(x: Tensor) -> Tensor:
    # In half precision the squares would overflow, and the floor would be 0.
    wide = at_least_float32(x)
    return cast(wide / wide.square().sum(-1, keepdim=True).clamp(min=_EPS**2).sqrt(), x.dtype)


class UnitLinear(nn.Linear):
    """Each output's weights have length 1: at the start, and again after `after_update`."""

    def __init__(self, features: int, width: int, init: str, bias: bool = False) -> None:
        super().__init__(features, width, bias)
        initialise(self.weight, "orthogonal" if init == "default" else init)
        self.after_update()

    @torch.no_grad()
    def after_update(self) -> None:
        if not self.weight.is_meta:
            self.weight.copy_(normalised(self.weight))


class Scaler(nn.Module):
    """A learned gain for each feature, `start` at first. A smaller `stored` value learns faster."""

    def __init__(self, width: int, start: float, stored: float | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), stored or start))
        self.factor = start / (stored or start)

    def forward(self, x: Tensor) -> Tensor:
        return x * (self.weight if self.factor == 1 else self.weight * self.factor)


class SphereEmbedding(nn.Module):
    """[..., features] -> [..., width], of length 1."""

    def __init__(self, features: int, width: int, init: str) -> None:
        super().__init__()
        self.linear = UnitLinear(features + 1, width, init)
        self.scaler = Scaler(width, (2 / width) ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        # The constant keeps the input's length from being lost.
        shifted = torch.cat([x, torch.full_like(x[..., :1], _SHIFT)], -1)
        return normalised(self.scaler(self.linear(normalised(shifted))))


class SphereBlock(nn.Module):
    """Moves its input a learned part of the way towards the output of a wider MLP."""

    def __init__(self, width: int, blocks: int, activation: list[nn.Module], init: str) -> None:
        super().__init__()
        inner = 4 * width
        grow = UnitLinear(width, inner, init)
        self.grow = nn.Sequential(grow, Scaler(inner, (2 / inner) ** 0.5), *activation)
        self.shrink = UnitLinear(inner, width, init)
        self.alpha = Scaler(width, 1 / (blocks + 1), stored=width**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        y = normalised(self.shrink(self.grow(x) + _EPS))
        return normalised(x + self.alpha(y - x))


class SphereOutput(nn.Module):
    """[..., features] -> [..., sum(widths)], through two layers of its own for each width."""

    def __init__(
        self, features: int, widths: Sequence[int], init: str, bias: bool, bias_init: str
    ) -> None:
        super().__init__()
        self.branches = nn.ModuleList()
        for width in filter(None, widths):
            first = UnitLinear(features, features, init)
            last = UnitLinear(features, width, init, bias)
            if last.bias is not None:
                initialise(last.bias, "zeros" if bias_init == "default" else bias_init)
            self.branches.append(nn.Sequential(first, Scaler(features, 1.0), last))

    def forward(self, x: Tensor) -> Tensor:
        return join([branch(x) for branch in self.branches])
