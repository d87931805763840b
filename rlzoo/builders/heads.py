"""A head from its options: the policy's of `head.kind`, and the critic's of `critic.kind`."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.layers import MakeLinear, hidden_layers, mlp, output_layer, projection, stack
from rlzoo.catalog.options.declaration import Options
from rlzoo.catalog.options.heads import (
    ActionValueOptions,
    BetaOptions,
    CategoricalOptions,
    CriticOptions,
    DeterministicOptions,
    GaussianOptions,
    ImplicitOptions,
    QOptions,
    QuantileOptions,
    SquashedOptions,
    StochasticOptions,
)
from rlzoo.catalog.options.stacks import StackOptions
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.returns import Bins, Quantiles
from rlzoo.errors import RlzooError
from rlzoo.nn.heads.continuous import (
    BetaHead,
    DeterministicHead,
    GaussianLogStd,
    MeanLimits,
    StochasticHead,
)
from rlzoo.nn.heads.critics import ActionValueHead, ValueHead
from rlzoo.nn.heads.head import Head, LogitsHead
from rlzoo.nn.heads.q import (
    CategoricalHead,
    DuelingHead,
    ImplicitHead,
    NoisyLinear,
    QHead,
    QLayers,
    QStream,
    QuantileHead,
)
from rlzoo.nn.heads.squashed import LogStd, SquashedHead
from rlzoo.nn.layers.by_name import initialised, optional_activation
from rlzoo.nn.layers.dense import Stack, unless_empty

# Beyond this, a return overflows float32.
_MOST_SYMLOG = 88


def build_head(features: int, options: Options, context: BuildContext) -> Head:
    match options:
        case StochasticOptions():
            return _stochastic_head(features, options, context)
        case SquashedOptions():
            return _squashed_head(features, options, context)
        case BetaOptions():
            layout = ActionLayout(context.act_space, "beta")
            layout.require("bounded", context.name)
            return BetaHead(layout, mlp(features, 2 * layout.means, options))
        case DeterministicOptions():
            layout = ActionLayout(context.act_space, "rescaled" if options.rescale else "action")
            layout.require("bounded" if options.rescale else "continuous", context.name)
            layers, activation = mlp(features, layout.means, options), options.mean_activation
            return DeterministicHead(layout, layers, activation, options.mean_scale, options.noise)
        case QOptions():
            return build_q_head(features, options, context)
    raise TypeError(f"no head takes {type(options).__name__}")


# Logits and Gaussians


def _stochastic_head(features: int, options: StochasticOptions, context: BuildContext) -> Head:
    layout = stochastic_layout(options, context)
    if not options.final_linear:
        if features != (outputs := sum(output_widths(layout, options))):
            raise RlzooError(
                f"with head.final_linear=false the head's {outputs} outputs come straight from "
                f"the encoder, but {features:,} features arrive.\n"
                "It needs no core or neck, and an encoder that ends in a dense layer or a 1x1 map."
            )
        return _any_gaussian(features, layout, Stack([], features), None, options)
    hidden, out = _gaussian_layers(features, layout, options)
    if not layout.means:
        return LogitsHead(layout, hidden, out, options.temperature)
    return _any_gaussian(features, layout, hidden, out, options)


def _squashed_head(features: int, options: SquashedOptions, context: BuildContext) -> Head:
    layout = ActionLayout(context.act_space, "squashed")
    layout.require("bounded", context.name)
    hidden, out = _gaussian_layers(features, layout, options)
    plain_std = (options.log_std, options.std_form, options.std_floor) == ("state", "log", None)
    plain_mean = (options.mean_activation, options.mean_scale, options.mean_clip) == (
        "none",
        1,
        None,
    )
    if plain_std and plain_mean:
        return SquashedHead(layout, hidden, out, _log_std_bounds(options))
    return _any_gaussian(features, layout, hidden, out, options)


def stochastic_layout(options: StochasticOptions, context: BuildContext) -> ActionLayout:
    rescale = options.rescale and any(box.finite for box in ActionLayout(context.act_space).boxes)
    return ActionLayout(
        context.act_space, "rescaled" if rescale else "action", options.binary_pairs
    )


def output_widths(layout: ActionLayout, options: GaussianOptions) -> tuple[int, int, int]:
    """How many logits, means and log-stds the last layer gives."""
    log_stds = layout.means if layout.means and options.log_std == "state" else 0
    return layout.logits, layout.means, log_stds


def _gaussian_layers(
    features: int, layout: ActionLayout, options: GaussianOptions
) -> tuple[Stack, nn.Module]:
    """The hidden layers, and the last one."""
    hidden, widths = hidden_layers(features, options), output_widths(layout, options)
    out = output_layer(hidden.width, widths, options)
    if log_stds := widths[-1]:
        *_, last = (layer for layer in out.modules() if isinstance(layer, nn.Linear))
        if options.log_std_gain != 1 and not options.is_on_sphere():
            last.weight.data[-log_stds:] *= options.log_std_gain
        if options.std_form == "plain" and last.bias is not None:
            # Half of the stds would otherwise start below 0.
            last.bias.data[-log_stds:] += 1
    return hidden, out


def _any_gaussian(
    features: int,
    layout: ActionLayout,
    hidden: Stack,
    out: nn.Module | None,
    options: GaussianOptions,
) -> StochasticHead:
    activation = sde = log_std = None
    if layout.means:
        activation = optional_activation(options.mean_activation)
        if options.has_sde_input():
            own = StackOptions(hiddens=options.sde_hiddens or [], activation=options.activation)
            sde = stack(features, own)
        log_std = GaussianLogStd(
            _log_std_bounds(options),
            options.log_std,
            _log_std_weight(hidden.width if sde is None else sde.width, layout.means, options),
            form=options.std_form,
            expln=options.expln,
            floor=options.std_floor,
        )
    limits = MeanLimits(options.mean_scale, options.mean_clip, options.mean_bound == "tanh")
    temperature = options.temperature if isinstance(options, StochasticOptions) else 1.0
    return StochasticHead(layout, hidden, out, activation, sde, log_std, limits, temperature)


def _log_std_bounds(options: GaussianOptions) -> LogStd:
    low, high, smooth = options.log_std_min, options.log_std_max, options.log_std_bound == "tanh"
    if low is None or high is None:
        if smooth:
            raise RlzooError("head.log_std_bound=tanh needs head.log_std_min and _max.")
    elif low > high:
        raise RlzooError("head.log_std_min must not be above head.log_std_max.")
    return LogStd(low, high, smooth)


def _log_std_weight(features: int, means: int, options: GaussianOptions) -> Tensor | None:
    """The first value of the std's own parameter. A free one gives log_std_init once bounded."""
    start, smooth = options.log_std_init, options.log_std_bound == "tanh"
    if options.log_std == "state":
        return None
    if options.log_std != "free":
        return torch.full((features, means if options.log_std == "sde" else 1), start)
    low = -math.inf if options.log_std_min is None else options.log_std_min
    high = math.inf if options.log_std_max is None else options.log_std_max
    if not (low < start < high if smooth else low <= start <= high):
        raise RlzooError(
            f"head.log_std_init ({start:g}) must lie between head.log_std_min and _max, or no "
            "gradient would reach it."
        )
    if smooth:
        start = math.atanh(2 * (start - low) / (high - low) - 1)
    if options.std_form != "log":
        std = torch.tensor(start, dtype=torch.float64, device="cpu").exp()
        start = float(std if options.std_form == "plain" else std + (-(-std).expm1()).log())
    return torch.full((means,), start)


# Q-values


def build_q_head(features: int, options: QOptions, context: BuildContext) -> QHead:
    if isinstance(options, CategoricalOptions) and options.v_min >= options.v_max:
        raise RlzooError("head.v_min must be below head.v_max.")
    layout = ActionLayout(context.act_space, binary_pairs=True)
    layout.require("discrete", context.name)
    first = projection(features, options)
    stream = partial(_q_stream, options, first.width)

    def layers(points: int = 1) -> QLayers:
        actions = stream(layout.logits * points, options.advantage_bias or not options.dueling)
        value = stream(points, True) if options.dueling else None
        return QLayers(unless_empty(first), actions, value)

    head: QHead
    match options:
        case CategoricalOptions():
            bins = Bins(options.atoms, options.v_min, options.v_max)
            head = CategoricalHead(layout, layers(options.atoms), bins)
        case QuantileOptions():
            head = QuantileHead(layout, layers(options.quantiles))
        case ImplicitOptions():
            counts = options.cosines, options.quantiles, options.train_quantiles
            head = ImplicitHead(layout, layers(), features, *counts)
        case QOptions(dueling=True, projection=None):
            head = DuelingHead(
                features, layout, advantage_bias=options.advantage_bias, stream=stream
            )
        case _:
            head = QHead(layout, layers())
    usual = 0.0 if options.noisy else 0.05
    head.exploration = usual if options.epsilon is None else options.epsilon
    context.decide("head.epsilon", head.exploration)
    return head


def _q_stream(options: QOptions, features: int, outputs: int, bias: bool) -> QStream:
    if options.noisy and options.hiddens and options.block != "dense":
        raise RlzooError("head.noisy needs head.block=dense. Use the blocks in the encoder.")
    linear: MakeLinear = partial(NoisyLinear, std=options.noisy_std) if options.noisy else nn.Linear
    hidden = stack(features, options, linear)
    last = linear(hidden.width, outputs, bias and options.output_bias)
    initialised(last, options.output_init, options.output_bias_init)
    return QStream([*hidden, last], outputs)


# Critics


def build_value_head(features: int, options: CriticOptions) -> ValueHead:
    returns = _returns(options)
    return ValueHead(mlp(features, returns.count if returns else 1, options), returns)


def build_action_value_head(
    features: int, action: ActionFeatures, options: ActionValueOptions
) -> ActionValueHead:
    returns = _returns(options)
    first, outputs = projection(features, options), returns.count if returns else 1
    critics = []
    for _ in range(options.count):
        hidden = stack(first.width + action.width, options)
        critics.append(Stack([*hidden, output_layer(hidden.width, [outputs], options)], outputs))
    return ActionValueHead(critics, returns, unless_empty(first))


def _returns(options: CriticOptions) -> Bins | Quantiles | None:
    if options.bins is None:
        return Quantiles(options.quantiles) if options.quantiles > 1 else None
    if options.quantiles > 1:
        raise RlzooError(
            "a critic predicts bins or quantiles, not both. "
            "Set critic.quantiles=1 or critic.bins=unset."
        )
    if options.v_min >= options.v_max:
        raise RlzooError("critic.v_min must be below critic.v_max.")
    sigma = options.sigma if options.targets == "hl-gauss" else None
    bins = Bins(options.bins, options.v_min, options.v_max, options.bin_scale, sigma)
    if options.bin_scale == "symlog" and max(-options.v_min, options.v_max) > _MOST_SYMLOG:
        raise RlzooError(
            f"on the symlog scale, critic.v_min and critic.v_max must lie within ±{_MOST_SYMLOG}: "
            "20 already stands for a return of 485 million."
        )
    return bins
