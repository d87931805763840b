"""1-D convs, for lidar scans and time series."""

from torch import Tensor, nn

from rlzoo.catalog.options.encoders import Conv1dOptions
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.encoder import Encoder, joined_layers
from rlzoo.nn.encoders.images import widened
from rlzoo.nn.encoders.inputs import InputLayers
from rlzoo.nn.encoders.streams import streams_of
from rlzoo.nn.layers.activations import activation
from rlzoo.nn.layers.dense import stack, unless_empty
from rlzoo.nn.layers.filters import Filter
from rlzoo.nn.layers.init import initialised
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf

# Long et al., 2018, for collision avoidance from lidar.
_USUAL_FILTERS = ((32, 5, 2), (32, 3, 2))


class SignalNorm(nn.LayerNorm):
    """Layer norm over the channels of each position."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.transpose(1, 2)).transpose(1, 2)


class SignalStream(nn.Module):
    """[..., length], [..., channels, length] or [..., length, channels] -> [..., width]"""

    def __init__(self, leaf: Leaf, options: Conv1dOptions, inputs: InputLayers) -> None:
        super().__init__()
        self.values = inputs.values(leaf)
        self.shape = (leaf.shape[0] if len(leaf.shape) > 1 else 1, leaf.shape[-1])
        self.channels_last = _has_channels_last(leaf, options, inputs.context)
        channels, length = self.shape[::-1] if self.channels_last else self.shape
        layers, channels, length = _convs(leaf, channels, length, options, inputs.context)
        self.convs = nn.Sequential(*layers)
        self.order = options.flatten
        features = channels if self.order == "mean" else channels * length
        dense = stack(features, options.for_dense_layers(hiddens=options.image_hiddens))
        self.dense = unless_empty(dense)
        self.width = dense.width

    def forward(self, signal: Tensor) -> Tensor:
        x: Tensor = self.values(signal).reshape(-1, *self.shape)
        x = self.convs(x.transpose(1, 2) if self.channels_last else x)
        if self.order == "mean":
            x = x.mean(2)
        else:
            x = (x.transpose(1, 2) if self.order == "hwc" else x).flatten(1)
        x = x.reshape(*signal.shape[: -self.values.axes], x.shape[1])
        features: Tensor = x if self.dense is None else self.dense(x)
        return features


def conv1d_encoder(options: Conv1dOptions, context: BuildContext) -> Encoder:
    inputs = InputLayers(options, context)
    if not inputs.images:
        raise UnfitSpaceError(
            f"encoder.kind=conv1d needs a Box with one or two axes, but {context.name} observes "
            f"{shorten(describe(context.obs_space))}."
        )

    def usual(leaf: Leaf) -> nn.Module:
        return SignalStream(leaf, options, inputs) if leaf in inputs.images else inputs.flat(leaf)

    streams = streams_of(options, inputs, usual)
    every = list(streams.values())
    return Encoder(streams, every, joined_layers(every, options.for_dense_layers()))


def _has_channels_last(leaf: Leaf, options: Conv1dOptions, context: BuildContext) -> bool:
    name = f"{leaf.key('obs')} {leaf.shape}"
    if len(leaf.shape) == 1:
        context.note(f"{name} is read as a signal with one channel (encoder.images).")
        return False
    first, last = leaf.shape[0], leaf.shape[-1]
    order = options.layout or ("hwc" if last < first else "chw")
    context.decide("encoder.layout", order)
    context.read_with(leaf, layout=order)
    channels, length = (last, first) if order == "hwc" else (first, last)
    place, other = ("last", "chw") if order == "hwc" else ("first", "hwc")
    context.note(
        f"{name} is read as channels {place} ({order}): {channels:,} along a length of {length:,}."
        + ("" if options.layout else f" encoder.layout={other} overrides.")
    )
    return order == "hwc"


def _convs(
    leaf: Leaf, channels: int, length: int, options: Conv1dOptions, context: BuildContext
) -> tuple[list[nn.Module], int, int]:
    layers: list[nn.Module] = []
    geometry = []
    for number, row in enumerate(options.filters or _USUAL_FILTERS, 1):
        width, kernel, stride = widened(row[0], options), row[1], row[2]
        padding = row[3] if len(row) > 3 else options.padding
        if options.filters is None and kernel > length:
            kernel = length
            context.note(f"Filter {number} is cut to {kernel} wide, to fit (encoder.filters).")
        if not isinstance(kernel, int) or not isinstance(stride, int):
            raise RlzooError(f"filter {number} of a conv1d needs one kernel size and one stride.")
        circular = padding == "circular"
        conv = Filter(width, (1, kernel), (1, stride), "same" if circular else padding)
        pads, after = conv.pads((1, length))[1], conv.output((1, length))[1]
        if after < 1 or (circular and max(pads) > length):
            raise RlzooError(
                f"filter {number} of encoder.filters does not fit {leaf.key('obs')}: its kernel "
                f"of {kernel} is longer than the {length} values there. Use a smaller kernel, "
                "same padding, or the other encoder.layout."
            )
        inside = pads[0] if pads[0] == pads[1] and not circular else 0
        if any(pads) and not inside:
            layers.append(nn.CircularPad1d(pads) if circular else nn.ConstantPad1d(pads, 0.0))
        layer = nn.Conv1d(channels, width, kernel, stride, inside, bias=options.bias)
        layers.append(initialised(layer, options.init, options.bias_init))
        layers += [SignalNorm(width, options.norm_eps)] if options.norm else []
        layers += activation(options.activation, 1)
        geometry.append((stride, pads, circular))
        channels, length = width, after
    context.read_with(leaf, **{"stride and padding": geometry})
    return layers, channels, length
