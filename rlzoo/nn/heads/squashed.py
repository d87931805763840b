"""SAC's policy head: `head.kind = "squashed"`."""

from torch import Tensor, nn

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import output
from rlzoo.nn.heads.head import Head
from rlzoo.nn.layers.dense import Stack, unless_empty
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32


class LogStd(nn.Module):
    """Keeps a log-std within `low` and `high`, by clamping or, if `smooth`, by a scaled tanh."""

    def __init__(self, low: float | None, high: float | None, smooth: bool = False) -> None:
        super().__init__()
        self.low, self.high, self.smooth = low, high, smooth

    def forward(self, log_std: Tensor) -> Tensor:
        if self.smooth and self.low is not None and self.high is not None:
            return self.low + (self.high - self.low) * 0.5 * (1 + log_std.tanh())
        if self.low is None and self.high is None:
            return log_std
        return log_std.clamp(self.low, self.high)


class SquashedHead(Head):
    """The mean and log-std of a Gaussian that tanh then squashes (Haarnoja et al., 2018).

    `hidden` is the MLP of `head.hiddens`, and `out` one linear layer for both results. The action
    is tanh(mean + std * noise), mapped onto the bounds: see contract/distributions.py.
    """

    def __init__(
        self, layout: ActionLayout, hidden: Stack, out: nn.Module, log_std: LogStd
    ) -> None:
        super().__init__(layout, [output("mean", layout.means), output("log_std", layout.means)])
        self.hidden, self.out, self.log_std = unless_empty(hidden), out, log_std

    def forward(
        self, x: Tensor, mask: Tensor | None = None, noise: Inputs | None = None
    ) -> Tensors:
        x = at_least_float32(self.out(x if self.hidden is None else self.hidden(x)))
        actions = self.layout.means
        return {"mean": x[..., :actions], "log_std": self.log_std(x[..., actions:])}
