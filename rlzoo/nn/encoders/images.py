"""What the convolutional encoders share: a stream of convs for each image."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from rlzoo.catalog.options.encoders import ImageOptions
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.encoder import Encoder, joined_layers
from rlzoo.nn.encoders.inputs import InputLayers
from rlzoo.nn.encoders.streams import streams_of
from rlzoo.nn.encoders.tokens import CodeMap
from rlzoo.nn.layers.dense import stack, unless_empty
from rlzoo.nn.layers.filters import Pair
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import Layout, Order, has_image, layout_of
from rlzoo.spaces.leaves import Leaf

#: The layers, and the channels and size of the map that they end in.
Convs = tuple[list[nn.Module], int, Pair]
MakeConvs = Callable[[Leaf, Layout, Any, BuildContext], Convs]


class ImageStream(nn.Module):
    """[..., *image] -> [..., width]"""

    def __init__(self, pixels: Any, convs: Convs, options: ImageOptions) -> None:
        super().__init__()
        layers, channels, (height, width) = convs
        self.axes = pixels.axes
        self.pixels = pixels
        self.convs = nn.Sequential(*layers)
        self.order = options.flatten
        features = channels if self.order == "mean" else channels * height * width
        dense = stack(features, options.for_dense_layers(hiddens=options.image_hiddens))
        self.dense = unless_empty(dense)
        self.width = dense.width

    def forward(self, image: Tensor) -> Tensor:
        x: Tensor = self.convs(self.pixels(image))
        if self.order == "mean":
            x = x.mean((2, 3))
        else:
            x = (x.permute(0, 2, 3, 1) if self.order == "hwc" else x).flatten(1)
        if image.dim() != self.axes + 1:
            x = x.unflatten(0, image.shape[: -self.axes])
        return x if self.dense is None else self.dense(x)


class GridStream(ImageStream):
    """Its first layer looks codes up, and so cannot be folded into a conv as a scale can."""


def image_encoder(convs: MakeConvs, options: ImageOptions, context: BuildContext) -> Encoder:
    """These convs for each image, joined with the other leaves, then dense layers."""
    inputs = InputLayers(options, context)
    if not inputs.images:
        if context.side and has_image(context.obs_space):
            raise RlzooError(f"{context.name} needs an image, but actor_reads leaves that out.")
        raise UnfitSpaceError(
            f"{context.name} needs an image, but the observation is "
            f"{shorten(describe(context.obs_space))}."
        )
    if options.images == []:
        raise RlzooError("encoder.images names no leaf. For no convs, set encoder.kind=dense.")

    def usual(leaf: Leaf) -> nn.Module:
        is_image = leaf in inputs.images
        return image_stream(leaf, convs, options, inputs) if is_image else inputs.flat(leaf)

    by_leaf = streams_of(options, inputs, usual)
    streams = list(by_leaf.values())
    return Encoder(by_leaf, streams, joined_layers(streams, options.for_dense_layers()))


def image_stream(
    leaf: Leaf, convs: MakeConvs, options: ImageOptions, inputs: InputLayers
) -> ImageStream:
    layout = noted_layout(leaf, options.layout, inputs.context)
    if inputs.context.leaves[leaf].codes:
        codes = CodeMap(leaf, layout, options.code_width)
        inputs.context.note(
            f"{leaf.key('obs')} holds codes, each embedded {options.code_width} wide."
        )
        return GridStream(codes, convs(leaf, codes.layout, options, inputs.context), options)
    pixels = inputs.pixels(leaf, layout)
    return ImageStream(pixels, convs(leaf, layout, options, inputs.context), options)


def widened(channels: int, options: ImageOptions) -> int:
    return max(1, round(channels * options.width))


def noted_layout(leaf: Leaf, given: Order | None, context: BuildContext) -> Layout:
    name = f"{leaf.key('obs')} {leaf.shape}"
    if len(leaf.shape) == 2:
        context.note(f"{name} is read as an image with one channel.")
        return layout_of(leaf.shape)
    layout = layout_of(leaf.shape, given)
    context.decide("encoder.layout", layout.order)
    context.read_with(leaf, layout=layout.order)
    order, other = ("last", "chw") if layout.order == "hwc" else ("first", "hwc")
    frames = f", folded from {layout.frames} frames" if len(leaf.shape) == 4 else ""
    context.note(
        f"{name} is read as channels {order} ({layout.order}): {layout.height}x{layout.width} "
        f"with {layout.channels} channel{'s' * (layout.channels > 1)}{frames}."
        + ("" if given else f" encoder.layout={other} overrides.")
    )
    return layout
