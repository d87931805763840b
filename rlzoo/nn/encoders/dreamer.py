"""DreamerV3's dense block, its encoder, and the decoder that mirrors it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.encoders import ImageOptions
from rlzoo.catalog.options.families import DreamerEncoderOptions
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.contract.returns import symlog
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.nn.encoders.images import Convs, image_stream
from rlzoo.nn.encoders.inputs import InputLayers
from rlzoo.nn.layers.conv import ChannelNorm, conv_layers
from rlzoo.nn.layers.dense import Stack, mlp, stack
from rlzoo.nn.layers.filters import Filter, Pair, sizes_through
from rlzoo.nn.layers.init import initialise, initialised
from rlzoo.spaces.images import Layout
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Inputs, Tensors, join, split, unflatten_last

#: The authors' factor makes up for cutting the normal at two sigmas, which RLlib does not do.
INIT = "xavier_normal(gain=1.1368472343385565)"
NORM_EPS = 1e-3
RECONSTRUCTION = "reconstruction"

_BLOCK = {"activation": "silu", "norm": True, "norm_eps": NORM_EPS, "bias": False, "init": INIT}


def blocks(width: int, depth: int) -> OutputOptions:
    """Dense layers without a bias, each with layer norm and SiLU."""
    last = {"output_init": INIT, "output_bias_init": "zeros"}
    return OutputOptions.model_validate({"hiddens": [width] * depth, **_BLOCK, **last})


class Symlog(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return symlog(x)


class DreamerEncoder(nn.Module):
    """The observation -> [..., width]: four convs on each image, and dense blocks on the rest."""

    def __init__(
        self, options: DreamerEncoderOptions, dense: OutputOptions, context: BuildContext
    ) -> None:
        super().__init__()
        inputs = InputLayers(options, context)
        self.filters = [Filter(options.channels << n, (4, 4), (2, 2), "same") for n in range(4)]
        self.images = self.vectors = None
        if leaves := [leaf for leaf in context.read if leaf in inputs.images]:
            conv = ImageOptions.model_validate({"layout": options.layout, **_BLOCK})
            maps = [image_stream(leaf, self._convs, conv, inputs) for leaf in leaves]
            self.images = Encoder(leaves, maps, Stack.of([], sum(x.width for x in maps)))
        if leaves := [leaf for leaf in context.read if leaf not in inputs.images]:
            flats = [_flat(leaf, inputs, options.symlog) for leaf in leaves]
            self.vectors = Encoder(leaves, flats, stack(sum(x.width for x in flats), dense))
        self.width = sum(part.width for part in (self.images, self.vectors) if part)

    def forward(self, inputs: Inputs) -> Tensor:
        return join([part(inputs) for part in (self.images, self.vectors) if part])

    def targets(self, inputs: Inputs) -> Tensors:
        """Each leaf as the first layer reads it, in the shape of its reconstruction."""
        found = {}
        for leaf, stream in _streams(self.images):
            found[leaf.key(RECONSTRUCTION)] = stream.pixels.read(inputs[leaf.key("obs")])
        for leaf, stream in _streams(self.vectors):
            flat = stream(inputs[leaf.key("obs")])
            found[leaf.key(RECONSTRUCTION)] = unflatten_last(flat, _shape(leaf, stream.width))
        return found

    def _convs(self, leaf: Leaf, layout: Layout, options: ImageOptions, _: BuildContext) -> Convs:
        *sizes, last = sizes_through(self.filters, (layout.height, layout.width))
        layers: list[nn.Module] = []
        channels = layout.channels
        for size, conv in zip(sizes, self.filters, strict=True):
            layers += [*conv_layers(channels, size, conv, options), nn.SiLU()]
            channels = conv.channels
        return layers, channels, last


class DreamerDecoder(nn.Module):
    """[..., features] -> a reconstruction of each leaf that the encoder reads."""

    def __init__(self, features: int, encoder: DreamerEncoder, dense: OutputOptions) -> None:
        super().__init__()
        images, vectors = _streams(encoder.images), _streams(encoder.vectors)
        shapes = {leaf: leaf.shape for leaf, _ in images}
        shapes |= {leaf: _shape(leaf, stream.width) for leaf, stream in vectors}
        #: The images first.
        self.shapes = {leaf.key(RECONSTRUCTION): shape for leaf, shape in shapes.items()}
        self.images = nn.ModuleList(
            ImageDecoder(features, stream.pixels.layout, encoder.filters) for _, stream in images
        )
        self.widths = [stream.width for _, stream in vectors]
        self.vectors = mlp(features, sum(self.widths), dense) if vectors else None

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

    def __init__(self, features: int, layout: Layout, filters: list[Filter]) -> None:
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

    def __init__(self, size: Pair) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return x[..., : self.size[0], : self.size[1]]


def _flat(leaf: Leaf, inputs: InputLayers, squash: bool) -> Stack:
    flat = inputs.flat(leaf)
    return Stack.of([flat, Symlog()] if squash and leaf.continuous else [flat], flat.width)


def _streams(encoder: Encoder | None) -> list[tuple[Leaf, Any]]:
    return list(zip(encoder.leaves, encoder.streams, strict=True)) if encoder else []


def _shape(leaf: Leaf, width: int) -> tuple[int, ...]:
    return (width,) if leaf.categorical else leaf.shape
