"""Residual blocks: SimBa's and BRO's dense ones, and the convolutional one of AlphaZero."""

from torch import Tensor, nn

from rlzoo.nn.layers.by_name import activation_layers, initialised
from rlzoo.nn.layers.dense import Residual
from rlzoo.nn.layers.statistics import BatchNorm


class SimBaBlock(Residual):
    """A pre-norm feed-forward block, four times as wide inside (Lee et al., 2025).

    [..., width] -> [..., width]. SimBa has a linear layer before its blocks, and a norm after them.

    >>> trunk = nn.Sequential(nn.Linear(17, 128), SimBaBlock(128), nn.LayerNorm(128))
    >>> trunk(torch.randn(32, 17)).shape
    torch.Size([32, 128])
    """

    def __init__(
        self,
        width: int,
        *,
        activation: str = "relu",
        norm_eps: float = 1e-6,
        bias: bool = True,
        bias_init: str = "zeros",
    ) -> None:
        grow = initialised(nn.Linear(width, 4 * width, bias), "he_normal", bias_init)
        shrink = initialised(nn.Linear(4 * width, width, bias), "he_normal", bias_init)
        norm = nn.LayerNorm(width, norm_eps)
        super().__init__([norm, grow, *activation_layers(activation), shrink], width)


class BROBlock(Residual):
    """Two linear layers, each with a layer norm, and an activation between (Nauman et al., 2024).

    [..., width] -> [..., width]. BRO has a linear layer, a norm and a ReLU before its blocks.

    >>> trunk = nn.Sequential(nn.Linear(17, 256), nn.LayerNorm(256), nn.ReLU(), BROBlock(256))
    >>> trunk(torch.randn(32, 17)).shape
    torch.Size([32, 256])
    """

    def __init__(
        self,
        width: int,
        *,
        activation: str = "relu",
        norm_eps: float = 1e-5,
        bias: bool = True,
        init: str = "orthogonal",
        bias_init: str = "zeros",
    ) -> None:
        def normed_linear() -> list[nn.Module]:
            linear = initialised(nn.Linear(width, width, bias), init, bias_init)
            return [linear, nn.LayerNorm(width, norm_eps)]

        layers = [*normed_linear(), *activation_layers(activation), *normed_linear()]
        super().__init__(layers, width)


def conv3x3(in_channels: int, channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, channels, 3, stride, 1, bias=False)


def normed(layer: nn.Conv2d | nn.Linear) -> list[nn.Module]:
    """The layer, a batch norm and a ReLU."""
    return [layer, BatchNorm(len(layer.weight)), nn.ReLU()]


class ResidualBlock(nn.Module):
    """Two batch-normalised convs, added to the input before the last ReLU (He et al., 2016).

    [N, channels, height, width] -> the same, or [N, widens_to, height / 2, width / 2].
    """

    def __init__(self, channels: int, widens_to: int | None = None) -> None:
        super().__init__()
        out, stride = (widens_to, 2) if widens_to else (channels, 1)
        self.convs = nn.Sequential(
            *normed(conv3x3(channels, out, stride)), conv3x3(out, out), BatchNorm(out)
        )
        self.shortcut = conv3x3(channels, out, stride) if widens_to else None

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.convs(x) + (x if self.shortcut is None else self.shortcut(x))
        return total.relu()


def residual_blocks(channels: int, count: int) -> list[nn.Module]:
    return [ResidualBlock(channels) for _ in range(count)]
