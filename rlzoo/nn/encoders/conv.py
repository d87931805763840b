"""The plain conv encoder, as in DQN's Nature network and RLlib's VisionNetwork."""

from dataclasses import replace

from rlzoo.catalog.options.encoders import ConvOptions
from rlzoo.errors import RlzooError, shorten
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.nn.encoders.images import Convs, image_encoder, widened
from rlzoo.nn.layers.activations import activation
from rlzoo.nn.layers.conv import conv_layers
from rlzoo.nn.layers.filters import Filter, default_filters, padded, sizes_through
from rlzoo.spaces.images import Layout
from rlzoo.spaces.leaves import Leaf


def conv_encoder(options: ConvOptions, context: BuildContext) -> Encoder:
    return image_encoder(plain_convs, options, context)


def plain_convs(leaf: Leaf, layout: Layout, options: ConvOptions, context: BuildContext) -> Convs:
    """A conv and an activation for each filter."""
    channels, size = layout.channels, (layout.height, layout.width)
    layers, geometry = [], []
    for conv in filters_for(leaf, layout, options, context):
        layers += conv_layers(channels, size, conv, options, options.norm_over)
        layers += activation(options.activation, 1)
        geometry.append((conv.stride, conv.pads(size)))
        channels, size = conv.channels, conv.output(size)
    context.read_with(leaf, **{"stride and padding": geometry})
    return layers, channels, size


def filters_for(
    leaf: Leaf, layout: Layout, options: ConvOptions, context: BuildContext
) -> list[Filter]:
    """The given filters, which must fit the image, or the preset's, which are made to."""
    name, size = leaf.key("obs"), (layout.height, layout.width)
    if options.filters is not None:
        filters = padded(options.filters, options.padding)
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
