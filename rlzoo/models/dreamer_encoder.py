"""DreamerV3's encoder, and the decoder that mirrors it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.inputs import InputLayers, noted_layout
from rlzoo.catalog.options.families import DreamerEncoderOptions
from rlzoo.contract.returns import symlog
from rlzoo.nn.cores.rssm import INIT, NORM_EPS, dense_blocks
from rlzoo.nn.encoders.conv import ChannelNorm, ConvEncoder
from rlzoo.nn.encoders.encoder import Encoder, ObservationEncoder
from rlzoo.nn.encoders.images import ImageStream
from rlzoo.nn.encoders.inputs import Pixels
from rlzoo.nn.layers.by_name import initialise, initialised
from rlzoo.nn.layers.dense import Stack
from rlzoo.nn.layers.filters import Filter, IntPair, sizes_through
from rlzoo.spaces.images import ImageLayout
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Inputs, Tensors, join, split, unflatten_last

RECONSTRUCTION = "reconstruction"


class DreamerEncoder(ObservationEncoder):
    """Four convs of stride 2 on each image, and dense blocks on the symlog of everything else."""

    def __init__(
        self, options: DreamerEncoderOptions, width: int, depth: int, context: BuildContext
    ) -> None:
        super().__init__()
        inputs = InputLayers(options, context)
        self.filters = [Filter(options.channels * 2**n, (4, 4), (2, 2), "same") for n in range(4)]
        images = [leaf for leaf in context.read if leaf in inputs.images]
        vectors = [leaf for leaf in context.read if leaf not in images]
        self.layouts = {leaf: noted_layout(leaf, options.layout, context) for leaf in images}
        maps = {leaf: self._convs(inputs.pixels(leaf, self.layouts[leaf])) for leaf in images}
        self.images = Encoder(maps, None) if maps else None
        flats = {leaf: _flat(leaf, inputs, options.symlog) for leaf in vectors}
        self.widths = {leaf: flat.width for leaf, flat in flats.items()}
        joined = sum(self.widths.values())
        self.vectors = Encoder(flats, dense_blocks(joined, width, depth)) if flats else None
        self.width = sum(part.width for part in (self.images, self.vectors) if part)

    def _convs(self, pixels: Pixels) -> ImageStream:
        image = (pixels.layout.channels, pixels.layout.height, pixels.layout.width)
        convs = ConvEncoder(
            image, self.filters, "silu", bias=False, init=INIT, norm="channels", norm_eps=NORM_EPS
        )
        return ImageStream(pixels, pixels.axes, convs, "hwc", Stack([], convs.width))

    def forward(self, inputs: Inputs) -> Tensor:
        return join([part(inputs) for part in (self.images, self.vectors) if part])

    def targets(self, inputs: Inputs) -> Tensors:
        """Each observation key as the first layer reads it, in the shape of its reconstruction."""
        targets = {}
        for part in filter(None, (self.images, self.vectors)):
            for leaf, stream in zip(part.leaves, part.streams, strict=True):
                x = inputs[leaf.key("obs")]
                if isinstance(stream, ImageStream) and isinstance(stream.pixels, Pixels):
                    x = stream.pixels.read(x)
                else:
                    x = unflatten_last(stream(x), _shape(leaf, self.widths[leaf]))
                targets[leaf.key(RECONSTRUCTION)] = x
        return targets


class DreamerDecoder(nn.Module):
    """[..., features] -> a reconstruction of each observation key that the encoder reads."""

    def __init__(
        self, features: int, encoder: DreamerEncoder, head: Callable[[int], Stack]
    ) -> None:
        super().__init__()
        shapes = {leaf: leaf.shape for leaf in encoder.layouts}
        shapes |= {leaf: _shape(leaf, width) for leaf, width in encoder.widths.items()}
        #: The images first.
        self.shapes = {leaf.key(RECONSTRUCTION): shape for leaf, shape in shapes.items()}
        self.images = nn.ModuleList(
            ImageDecoder(features, layout, encoder.filters) for layout in encoder.layouts.values()
        )
        self.widths = list(encoder.widths.values())
        self.vectors = head(sum(self.widths)) if self.widths else None

    def forward(self, x: Tensor) -> Tensors:
        parts = [decoder(x) for decoder in self.images]
        if self.vectors is not None:
            parts += split(self.vectors(x), self.widths)
        return {
            name: part.reshape(*x.shape[:-1], *shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }


class ImageDecoder(nn.Module):
    """[..., features] -> [N, ...], the pixels in the order that the observation has them."""

    linear_parts = ("dense",)

    def __init__(self, features: int, layout: ImageLayout, filters: list[Filter]) -> None:
        super().__init__()
        *sizes, last = sizes_through(filters, (layout.height, layout.width))
        self.layout, self.map = layout, (*last, filters[-1].channels)
        self.dense = initialised(nn.Linear(features, math.prod(self.map)), INIT, "default")
        channels = [layout.channels, *(conv.channels for conv in filters)]
        self.convs = nn.Sequential()
        for n in reversed(range(len(filters))):
            self.convs.append(nn.ConvTranspose2d(channels[n + 1], channels[n], 4, 2, 1, bias=not n))
            initialise(self.convs[-1].get_parameter("weight"), INIT)
            if any(side % 2 for side in sizes[n]):
                self.convs.append(Crop(sizes[n]))
            if n:
                self.convs.extend([ChannelNorm(channels[n], NORM_EPS), nn.SiLU()])

    def forward(self, x: Tensor) -> Tensor:
        image: Tensor = self.convs(self.dense(x).reshape(-1, *self.map).permute(0, 3, 1, 2)) + 0.5
        if self.layout.order == "chw":
            return image
        return torch.unflatten(image, 1, (self.layout.frames, -1)).permute(0, 1, 3, 4, 2)


class Crop(nn.Module):
    """Cuts a doubled map back to `size`, whose odd sides the encoder's conv had rounded up."""

    def __init__(self, size: IntPair) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return x[..., : self.size[0], : self.size[1]]


class Symlog(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return symlog(x)


def _flat(leaf: Leaf, inputs: InputLayers, squash: bool) -> Stack:
    flat = inputs.flat(leaf)
    return Stack([flat, Symlog()] if squash and leaf.continuous else [flat], flat.width)


def _shape(leaf: Leaf, width: int) -> tuple[int, ...]:
    return (width,) if leaf.categorical else leaf.shape
