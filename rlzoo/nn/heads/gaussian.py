"""Heads that give logits, or the mean and log-std of a Gaussian."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.catalog.options.heads import (
    GaussianOptions,
    SquashedOptions,
    StochasticOptions,
)
from rlzoo.catalog.options.stacks import StackOptions
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import output
from rlzoo.errors import RlzooError
from rlzoo.nn.context import BuildContext
from rlzoo.nn.heads.head import Head
from rlzoo.nn.layers.activations import optional_activation
from rlzoo.nn.layers.dense import hidden_layers, output_layer, stack, unless_empty
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32

_LEAST_STD = 1e-6


def _learned(log_std: float, form: str) -> float:
    """What a parameter of this form holds for a log-std."""
    if form == "log":
        return log_std
    std = torch.tensor(log_std, dtype=torch.float64, device="cpu").exp()
    return float(std if form == "plain" else std + (-(-std).expm1()).log())


class LogStd(nn.Module):
    """The log-std of a Gaussian, within its bounds: given by the head, free, or from gSDE.

    gSDE (Raffin et al., 2021) multiplies the features by a noisy matrix. This gives the std that
    results for one step; it does not hold the noise fixed over several.
    """

    def __init__(self, features: int, means: int, options: GaussianOptions) -> None:
        super().__init__()
        self.source, self.form = options.log_std, options.std_form
        self.low, self.high = options.log_std_min, options.log_std_max
        self.smooth = options.log_std_bound == "tanh"
        if self.low is None or self.high is None:
            if self.smooth:
                raise RlzooError("head.log_std_bound=tanh needs head.log_std_min and _max.")
        elif self.low > self.high:
            raise RlzooError("head.log_std_min must not be above head.log_std_max.")
        if self.source != "state":
            shapes = {"free": (means,), "sde": (features, means), "sde-shared": (features, 1)}
            self.weight = nn.Parameter(torch.full(shapes[self.source], self._start(options)))
        self.expln, self.floor = options.expln, options.std_floor

    def forward(self, features: Tensor, mean: Tensor, given: Tensor) -> Tensor:
        if self.source == "state":
            log_std = self._as_log(given)
        elif self.source == "free":
            log_std = self._as_log(at_least_float32(self.weight)).expand_as(mean).clone()
        else:
            log_std = self._from_sde(features).expand_as(mean)
        log_std = self._bounded(log_std)
        return log_std if self.floor is None else (log_std.exp() + self.floor).log()

    def _bounded(self, log_std: Tensor) -> Tensor:
        if self.smooth and self.low is not None and self.high is not None:
            return self.low + (self.high - self.low) * 0.5 * (1 + log_std.tanh())
        if self.low is None and self.high is None:
            return log_std
        return log_std.clamp(self.low, self.high)

    def _as_log(self, learned: Tensor) -> Tensor:
        if self.form == "log":
            return learned
        std = functional.softplus(learned) if self.form == "softplus" else learned
        # Nothing keeps a std that is learned as itself above 0.
        return std.clamp(min=_LEAST_STD).log()

    def _start(self, options: GaussianOptions) -> float:
        """The weight that gives head.log_std_init once it has been bounded."""
        start = options.log_std_init
        if self.source != "free":
            return start
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        if not (low < start < high if self.smooth else low <= start <= high):
            raise RlzooError(
                f"head.log_std_init ({start:g}) must lie between head.log_std_min and _max, or no "
                "gradient would reach it."
            )
        start = math.atanh(2 * (start - low) / (high - low) - 1) if self.smooth else start
        return _learned(start, self.form)

    def _from_sde(self, features: Tensor) -> Tensor:
        weight = at_least_float32(self.weight)
        std = weight.exp()
        if self.expln:
            std = torch.where(weight > 0, (weight.clamp(min=0) + 1).log() + 1, std)
        return 0.5 * (at_least_float32(features).square() @ std.square() + 1e-6).log()


class GaussianHead(Head):
    """One last layer for everything: the logits, then the means, then any log-stds."""

    temperature = 1.0

    def __init__(
        self, features: int, layout: ActionLayout, options: GaussianOptions, linear: bool = True
    ) -> None:
        super().__init__()
        self.layout = layout
        self.widths = output_widths(layout, options)
        self.mean_scale, self.mean_clip = options.mean_scale, options.mean_clip
        self.smooth_clip = options.mean_bound == "tanh"
        widths = {"mean": layout.means, "log_std": layout.means, "logits": layout.logits}
        self.outputs = [output(name, width) for name, width in widths.items() if width]
        self.hidden = self.out = None
        given = features
        if linear:
            hidden = hidden_layers(features, options)
            features = hidden.width
            self.hidden = unless_empty(hidden)
            self.out = output_layer(features, self.widths, options)
            if self.widths[2]:
                _start_log_stds(self.out, layout.means, options)
        self.activation = optional_activation(options.mean_activation) if layout.means else None
        self.sde = None
        if layout.means and options.has_sde_input():
            own = StackOptions(hiddens=options.sde_hiddens or [], activation=options.activation)
            self.sde = stack(given, own)
            features = self.sde.width
        self.log_std = LogStd(features, layout.means, options) if layout.means else None

    def forward(self, x: Tensor, mask: Tensor | None, inputs: Inputs) -> Tensors:
        hidden = x if self.hidden is None else self.hidden(x)
        logits = at_least_float32(hidden if self.out is None else self.out(hidden))
        outputs = {}
        if self.log_std is not None:
            logits, mean, given = _thirds(logits, self.widths)
            mean, explored = self._bounded(mean), hidden if self.sde is None else self.sde(x)
            outputs = {"mean": mean, "log_std": self.log_std(explored, mean, given)}
        if self.widths[0]:
            logits = logits if self.temperature == 1 else logits / self.temperature
            outputs["logits"] = self.layout.masked(logits, mask)
        return outputs

    def _bounded(self, mean: Tensor) -> Tensor:
        mean = mean if self.activation is None else self.activation(mean)
        mean = mean if self.mean_scale == 1 else mean * self.mean_scale
        if (size := self.mean_clip) is None:
            return mean
        return (mean / size).tanh() * size if self.smooth_clip else mean.clamp(-size, size)


class StochasticHead(GaussianHead):
    def __init__(self, features: int, options: StochasticOptions, context: BuildContext) -> None:
        layout = stochastic_layout(options, context)
        if not options.final_linear and features != sum(output_widths(layout, options)):
            raise RlzooError(
                f"with head.final_linear=false the head's {sum(output_widths(layout, options))} "
                f"outputs come straight from the encoder, but {features:,} features arrive.\n"
                "It needs no core or neck, and an encoder that ends in a dense layer or a 1x1 map."
            )
        super().__init__(features, layout, options, options.final_linear)
        self.temperature = options.temperature


class SquashedHead(GaussianHead):
    """`mean` and `log_std` are those of the Gaussian before the tanh."""

    def __init__(self, features: int, options: SquashedOptions, context: BuildContext) -> None:
        layout = ActionLayout(context.act_space, "squashed")
        layout.require("bounded", context.name)
        super().__init__(features, layout, options)


def stochastic_layout(options: StochasticOptions, context: BuildContext) -> ActionLayout:
    rescale = options.rescale and any(box.finite for box in ActionLayout(context.act_space).boxes)
    return ActionLayout(
        context.act_space, "rescaled" if rescale else "action", options.binary_pairs
    )


def output_widths(layout: ActionLayout, options: GaussianOptions) -> tuple[int, int, int]:
    """How many logits, means and log-stds the last layer gives."""
    log_stds = layout.means if layout.means and options.log_std == "state" else 0
    return layout.logits, layout.means, log_stds


def _start_log_stds(out: nn.Module, means: int, options: GaussianOptions) -> None:
    *_, last = (layer for layer in out.modules() if isinstance(layer, nn.Linear))
    if options.log_std_gain != 1 and not options.is_on_sphere():
        last.weight.data[-means:] *= options.log_std_gain
    if options.std_form == "plain" and last.bias is not None:
        # Half of the stds would otherwise start below 0.
        last.bias.data[-means:] += 1


def _thirds(x: Tensor, widths: tuple[int, int, int]) -> tuple[Tensor, Tensor, Tensor]:
    first, second = widths[0], widths[0] + widths[1]
    return x[..., :first], x[..., first:second], x[..., second:]
