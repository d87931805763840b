"""The batch-normalised convs and residual blocks of the AlphaZero line."""

from torch import Tensor, nn

from rlzoo.nn.layers.renorm import BatchNorm


def conv3x3(given: int, channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(given, channels, 3, stride, 1, bias=False)


def normed(layer: nn.Conv2d | nn.Linear) -> list[nn.Module]:
    """The layer, a batch norm and a ReLU."""
    return [layer, BatchNorm(len(layer.weight)), nn.ReLU()]


class ResidualBlock(nn.Module):
    """Two normed convs, added to the input before the last ReLU (He et al., 2016).

    [N, channels, height, width] -> the same; with `widens_to`, those channels on half the sides.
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
