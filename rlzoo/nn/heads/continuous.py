"""The other heads for continuous actions: any Gaussian, a Beta, and a deterministic action."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import output
from rlzoo.nn.heads.head import Head
from rlzoo.nn.heads.squashed import LogStd
from rlzoo.nn.layers.by_name import optional_activation
from rlzoo.nn.layers.dense import Stack, unless_empty
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, join

_LEAST_STD = 1e-6


class GaussianLogStd(LogStd):
    """A bounded log-std from the head's last layer ("state"), a `weight` ("free"), or gSDE.

    `form` is what is learned: the log-std, the std itself, or what softplus turns into the std.
    gSDE (Raffin et al., 2021) multiplies the features by a noisy matrix. This gives the std that
    results for one step; it does not hold the noise fixed over several.
    """

    def __init__(
        self,
        bounds: LogStd,
        source: Literal["state", "free", "sde", "sde-shared"],
        weight: Tensor | None,
        *,
        form: Literal["log", "plain", "softplus"],
        expln: bool,
        floor: float | None,
    ) -> None:
        super().__init__(bounds.low, bounds.high, bounds.smooth)
        self.source, self.form, self.expln, self.floor = source, form, expln, floor
        if weight is not None:
            self.weight = nn.Parameter(weight)

    def forward(self, features: Tensor, mean: Tensor, from_layer: Tensor) -> Tensor:  # type: ignore[override]
        if self.source == "state":
            log_std = self._as_log(from_layer)
        elif self.source == "free":
            log_std = self._as_log(at_least_float32(self.weight)).expand_as(mean).clone()
        else:
            log_std = self._from_sde(features).expand_as(mean)
        log_std = super().forward(log_std)
        return log_std if self.floor is None else (log_std.exp() + self.floor).log()

    def _as_log(self, learned: Tensor) -> Tensor:
        if self.form == "log":
            return learned
        std = functional.softplus(learned) if self.form == "softplus" else learned
        # Nothing keeps a std that is learned as itself above 0.
        return std.clamp(min=_LEAST_STD).log()

    def _from_sde(self, features: Tensor) -> Tensor:
        weight = at_least_float32(self.weight)
        std = weight.exp()
        if self.expln:
            std = torch.where(weight > 0, (weight.clamp(min=0) + 1).log() + 1, std)
        return 0.5 * (at_least_float32(features).square() @ std.square() + 1e-6).log()


@dataclass(frozen=True)
class MeanLimits:
    """Scales the mean, then clips it to ±`clip`: by clamping or, if `smooth`, by a scaled tanh."""

    scale: float = 1.0
    clip: float | None = None
    smooth: bool = False

    def __call__(self, mean: Tensor) -> Tensor:
        mean = mean if self.scale == 1 else mean * self.scale
        if (size := self.clip) is None:
            return mean
        return (mean / size).tanh() * size if self.smooth else mean.clamp(-size, size)


class StochasticHead(Head):
    """A Gaussian for the continuous actions, with logits for any discrete ones.

    One last layer gives the logits, then the means, then any log-stds. Without `out`, the input
    itself holds them. `sde` is an MLP of gSDE's own on the input.
    """

    def __init__(
        self,
        layout: ActionLayout,
        hidden: Stack,
        out: nn.Module | None,
        activation: nn.Module | None,
        sde: Stack | None,
        log_std: GaussianLogStd | None,
        limits: MeanLimits,
        temperature: float,
    ) -> None:
        widths = {"mean": layout.means, "log_std": layout.means, "logits": layout.logits}
        super().__init__(layout, [output(name, width) for name, width in widths.items() if width])
        self.hidden, self.out, self.activation = unless_empty(hidden), out, activation
        self.sde, self.log_std = sde, log_std
        self.limits, self.temperature = limits, temperature

    def forward(
        self, x: Tensor, mask: Tensor | None = None, noise: Inputs | None = None
    ) -> Tensors:
        hidden = x if self.hidden is None else self.hidden(x)
        y = at_least_float32(hidden if self.out is None else self.out(hidden))
        first_mean, first_std = self.layout.logits, self.layout.logits + self.layout.means
        outputs = {}
        if self.log_std is not None:
            mean = y[..., first_mean:first_std]
            mean = self.limits(mean if self.activation is None else self.activation(mean))
            explored = hidden if self.sde is None else self.sde(x)
            outputs = {"mean": mean, "log_std": self.log_std(explored, mean, y[..., first_std:])}
        if self.layout.logits:
            logits = y[..., :first_mean]
            logits = logits if self.temperature == 1 else logits / self.temperature
            outputs["logits"] = self.layout.masked(logits, mask)
        return outputs


class BetaHead(Head):
    """The mean and log-std of a Beta distribution over the action's bounds (Chou et al., 2017).

    `layers` gives all the alphas, then all the betas, each before softplus + 1.
    """

    def __init__(self, layout: ActionLayout, layers: Stack) -> None:
        super().__init__(layout, [output("mean", layout.means), output("log_std", layout.means)])
        self.layers = layers

    def forward(
        self, x: Tensor, mask: Tensor | None = None, noise: Inputs | None = None
    ) -> Tensors:
        alpha, beta = (functional.softplus(at_least_float32(self.layers(x))) + 1).chunk(2, -1)
        total, boxes = alpha + beta, self.layout.boxes
        centre = join([box.centre.on(total) for box in boxes])
        radius = join([box.radius.on(total) for box in boxes])
        std = 2 * radius * (alpha * beta / (total + 1)).sqrt() / total
        return {"mean": centre + radius * (alpha - beta) / total, "log_std": std.log()}


class DeterministicHead(Head):
    """One action, as `mean`: in -1..1 units through tanh, as in TD3 (Fujimoto et al., 2018)."""

    def __init__(
        self, layout: ActionLayout, layers: Stack, activation: str, scale: float, noise_std: float
    ) -> None:
        super().__init__(layout, [output("mean", layout.means)])
        self.layers, self.scale, self.exploration = layers, scale, noise_std
        # The usual tanh needs no layer.
        self.tanh = activation == "tanh"
        self.activation = None if self.tanh else optional_activation(activation)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, noise: Inputs | None = None
    ) -> Tensors:
        mean = at_least_float32(self.layers(x))
        if self.tanh:
            mean = mean.tanh()
        elif self.activation is not None:
            mean = self.activation(mean)
        return {"mean": mean if self.scale == 1 else mean * self.scale}
