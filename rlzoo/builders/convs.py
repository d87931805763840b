"""The convolutional stream of one image or 1-D signal, with filters that fit its size."""

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.inputs import InputLayers, noted_layout
from rlzoo.builders.layers import stack
from rlzoo.catalog.options.encoders import Conv1dOptions, ConvOptions, ImageOptions, ImpalaOptions
from rlzoo.errors import RlzooError, shorten
from rlzoo.nn.encoders.conv import ConvEncoder, ConvStyle, NatureEncoder
from rlzoo.nn.encoders.images import ConvStack, ImageStream, MapShape
from rlzoo.nn.encoders.impala import ImpalaEncoder
from rlzoo.nn.encoders.inputs import Pixels
from rlzoo.nn.encoders.streams import CodeMap, SignalNorm, SignalStream
from rlzoo.nn.layers.by_name import activation_layers, initialised
from rlzoo.nn.layers.filters import Filter, IntPair, default_filters, padded, pooled, sizes_through
from rlzoo.spaces.leaves import Leaf

#: Builds the convs for an observation key, whose image has this shape.
MakeConvs = Callable[[Leaf, MapShape], ConvStack]

# Long et al., 2018, for collision avoidance from lidar.
_SIGNAL_FILTERS = ((32, 5, 2), (32, 3, 2))


def image_stream(
    leaf: Leaf, make_convs: MakeConvs, options: ImageOptions, inputs: InputLayers
) -> ImageStream:
    context = inputs.context
    layout = noted_layout(leaf, options.layout, context)
    pixels: Pixels | CodeMap
    if context.leaves[leaf].codes:
        pixels = CodeMap(leaf, layout, options.code_width)
        context.note(f"{leaf.key('obs')} holds codes, each embedded {options.code_width} wide.")
    else:
        pixels = inputs.pixels(leaf, layout)
    convs = make_convs(leaf, (pixels.layout.channels, layout.height, layout.width))
    features = convs.shape[0] if options.flatten in ("mean", "max") else convs.width
    dense = stack(features, options.for_dense_layers(hiddens=options.image_hiddens))
    return ImageStream(pixels, len(leaf.shape), convs, options.flatten, dense)


def impala_convs(options: ImpalaOptions, leaf: Leaf, image: MapShape) -> ImpalaEncoder:
    channels = [widened(stage, options) for stage in options.channels]
    style = _conv_style(options)
    return ImpalaEncoder(image, channels, options.stage_blocks, options.activation, **style)


def plain_convs(
    options: ConvOptions, context: BuildContext, leaf: Leaf, image: MapShape
) -> ConvEncoder:
    filters = filters_for(leaf, image[1:], options, context)
    sizes = zip(filters, sizes_through(filters, image[1:]), strict=False)
    geometry = [(conv.stride, conv.pads(size)) for conv, size in sizes]
    context.read_with(leaf, **{"stride and padding": geometry})
    if any(conv.pool for conv in filters):
        context.read_with(leaf, pooling=[conv.pool for conv in filters])
    style = _conv_style(options)
    style["norm"] = options.norm_over if options.norm else None
    if filters == NatureEncoder.FILTERS:
        return NatureEncoder(image, options.activation, **style)
    return ConvEncoder(image, filters, options.activation, **style)


def _conv_style(options: ImageOptions) -> ConvStyle:
    return ConvStyle(
        bias=options.bias,
        init=options.init,
        bias_init=options.bias_init,
        norm="channels" if options.norm else None,
        norm_eps=options.norm_eps,
    )


def widened(channels: int, options: ImageOptions) -> int:
    return max(1, round(channels * options.width))


def filters_for(
    leaf: Leaf, size: IntPair, options: ConvOptions, context: BuildContext
) -> list[Filter]:
    """The given filters, which must fit the image, or else the preset's, adapted to fit it."""
    name = leaf.key("obs")
    if options.filters is not None:
        filters = pooled(padded(options.filters, options.padding), options.pools)
    else:
        filters, derived = default_filters(options.preset, options.padding, size)
        context.decide("encoder.filters", [conv.row() for conv in filters])
        if derived:
            context.note(
                f"The default filters do not fit {name} ({size[0]}x{size[1]}), so these were "
                f"derived: [{', '.join(map(str, filters))}] (encoder.filters)."
            )
    if len(sizes := sizes_through(filters, size)) <= len(filters):
        path = " -> ".join(f"{height}x{width}" for height, width in sizes)
        raise RlzooError(
            f"filter {len(sizes)} of encoder.filters, {filters[len(sizes) - 1]}, does not fit "
            f"{name}: its kernel is larger than the map ({shorten(path)}).\n"
            "Use a smaller kernel or same padding, or encoder.filters=auto to have them derived."
        )
    return [replace(conv, channels=widened(conv.channels, options)) for conv in filters]


def signal_stream(leaf: Leaf, options: Conv1dOptions, inputs: InputLayers) -> SignalStream:
    values = inputs.values(leaf)
    shape = (leaf.shape[0] if len(leaf.shape) > 1 else 1, leaf.shape[-1])
    channels_last = _has_channels_last(leaf, options, inputs.context)
    channels, length = shape[::-1] if channels_last else shape
    convs, channels, length = _signal_convs(leaf, channels, length, options, inputs.context)
    features = channels if options.flatten == "mean" else channels * length
    dense = stack(features, options.for_dense_layers(hiddens=options.image_hiddens))
    return SignalStream(values, shape, channels_last, convs, options.flatten, dense)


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


def _signal_convs(
    leaf: Leaf, channels: int, length: int, options: Conv1dOptions, context: BuildContext
) -> tuple[list[nn.Module], int, int]:
    layers: list[nn.Module] = []
    geometry = []
    for number, row in enumerate(options.filters or _SIGNAL_FILTERS, 1):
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
        if options.norm:
            layers.append(SignalNorm(width, options.norm_eps))
        layers += activation_layers(options.activation, 1)
        geometry.append((stride, pads, circular))
        channels, length = width, after
    context.read_with(leaf, **{"stride and padding": geometry})
    return layers, channels, length
