"""Encoders: a stream for each leaf of the observation, joined, then dense layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rlzoo.catalog.options.encoders import (
    ConvOptions,
    DenseOptions,
    EncoderOptions,
    ImageOptions,
    ImpalaOptions,
    MultiStreamOptions,
)
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.inputs import Pixels, Values, flat_reader
from rlzoo.nn.layers.conv import Convs, impala_convs, plain_convs
from rlzoo.nn.layers.dense import Stack, StackMaker, activation, initialised, unless_empty
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import Layout, could_be_image, is_image, layout_of
from rlzoo.spaces.leaves import Leaf, named_leaves
from rlzoo.torch_tools.tensors import Inputs, join

MakeConvs = Callable[[str, Layout, Any, BuildContext], Convs]


class Encoder(nn.Module):
    """The observation's leaves, [..., *shape] each -> [..., width]."""

    def __init__(
        self, leaves: Sequence[Leaf], streams: Sequence[Any], dense: "Stack | Fusion"
    ) -> None:
        super().__init__()
        self.leaves = list(leaves)
        self.keys = [leaf.key("obs") for leaf in leaves]
        # A list, since a ModuleDict rejects leaf names such as "type" or "a.b".
        self.streams = nn.ModuleList(streams)
        self.dense = dense if len(dense) else None
        self.width = dense.width

    def forward(self, inputs: Inputs) -> Tensor:
        x = join([stream(inputs[key]) for key, stream in zip(self.keys, self.streams, strict=True)])
        return x if self.dense is None else self.dense(x)

    def observe_inputs(self, inputs: Inputs) -> None:
        for key, stream in zip(self.keys, self.streams, strict=True):
            for module in stream.modules():
                if isinstance(module, Values):
                    module.observe(inputs[key])


class ImageStream(nn.Module):
    """[..., *image] -> [..., width]"""

    def __init__(
        self, leaf: Leaf, convs: MakeConvs, options: ImageOptions, context: BuildContext
    ) -> None:
        super().__init__()
        layout = _layout(leaf, options, context)
        self.axes = len(leaf.shape)
        self.pixels = Pixels(leaf, layout, options, context)
        layers, channels, (height, width) = convs(leaf.key("obs"), layout, options, context)
        self.convs = nn.Sequential(*layers)
        self.order = options.flatten
        features = channels if self.order == "mean" else channels * height * width
        dense = _AfterConvs(options).stack(features, options.image_hiddens)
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


class Fusion(nn.ModuleList):
    """Dense blocks of which each after the first reads [the one before, the joined streams]."""

    width: int

    def forward(self, joined: Tensor) -> Tensor:
        x = joined
        for number, block in enumerate(self):
            x = block(torch.cat([x, joined], -1) if number else joined)
        return x


class _AfterConvs(StackMaker):
    """Dense layers in a conv encoder, which may differ from the convs in two options."""

    options: ImageOptions

    def init(self) -> str:
        return self.options.dense_init or self.options.init

    def activation(self) -> list[nn.Module]:
        return activation(self.options.dense_activation or self.options.activation)


class _Fusing(_AfterConvs):
    options: MultiStreamOptions

    def bias(self) -> bool:
        return self.options.bias and self.options.fusion_bias


class _InStream(_AfterConvs):
    options: MultiStreamOptions

    def activation(self) -> list[nn.Module]:
        return activation(self.options.stream_activation)


def dense_encoder(options: DenseOptions, context: BuildContext) -> Encoder:
    streams = [flat_reader(leaf, options, context) for leaf in context.leaves]
    return Encoder(context.leaves, streams, _tail(streams, StackMaker(options), options, context))


def conv_encoder(options: ConvOptions, context: BuildContext) -> Encoder:
    return _image_encoder(plain_convs, options, context)


def impala_encoder(options: ImpalaOptions, context: BuildContext) -> Encoder:
    return _image_encoder(impala_convs, options, context)


def multi_stream_encoder(options: MultiStreamOptions, context: BuildContext) -> Encoder:
    images = _images(options, context) if any(map(could_be_image, context.leaves)) else []
    context = replace(context, images=tuple(images))
    others = [leaf for leaf in context.leaves if leaf not in images]
    hiddens = dict(zip(others, _stream_hiddens(options, len(others)), strict=True))
    streams: list[Any] = []
    for leaf in context.leaves:
        if leaf in images:
            streams.append(
                ImageStream(leaf, plain_convs, options, replace(context, final_width=None))
            )
        else:
            reader = flat_reader(leaf, options, context)
            dense = _InStream(options).stack(reader.width, hiddens[leaf])
            streams.append(Stack.of([reader, *dense], dense.width))
    joined = sum(stream.width for stream in streams)
    fusion = Fusion()
    fusion.width = joined
    for width in _hiddens(options, context):
        features = fusion.width + joined if len(fusion) else joined
        fusion.append(_Fusing(options).stack(features, [width]))
        fusion.width = width
    if last := _output(fusion.width + joined if len(fusion) else joined, options, context):
        fusion.append(last)
        fusion.width = last.width
    return Encoder(context.leaves, streams, fusion)


def _image_encoder(convs: MakeConvs, options: ImageOptions, context: BuildContext) -> Encoder:
    candidates = [leaf for leaf in context.leaves if could_be_image(leaf)]
    if not candidates:
        raise UnfitSpaceError(
            f"{context.name} needs an image, but the observation is "
            f"{shorten(describe(context.obs_space))}."
        )
    if options.images is not None and not options.images:
        raise RlzooError("encoder.images names no leaf. For no convs, set encoder.kind=dense.")
    # A small matrix, such as a board, counts as an image only when nothing else does.
    images = _images(options, context) or candidates
    context = replace(context, images=tuple(images))
    ends_in_convs = not (_hiddens(options, context) or options.output_size or options.image_hiddens)
    inner = context if ends_in_convs else replace(context, final_width=None)
    streams = [
        ImageStream(leaf, convs, options, inner)
        if leaf in images
        else flat_reader(leaf, options, context)
        for leaf in context.leaves
    ]
    return Encoder(context.leaves, streams, _tail(streams, _AfterConvs(options), options, context))


def _images(options: ImageOptions, context: BuildContext) -> list[Leaf]:
    if options.images is None:
        return list(filter(is_image, context.leaves))
    return named_leaves(
        "encoder.images", options.images, list(filter(could_be_image, context.leaves))
    )


def _layout(leaf: Leaf, options: ImageOptions, context: BuildContext) -> Layout:
    name = f"{leaf.key('obs')} {leaf.shape}"
    if len(leaf.shape) == 2:
        context.note(f"{name} is read as an image with one channel.")
        return layout_of(leaf.shape)
    layout = layout_of(leaf.shape, options.layout)
    context.decide("encoder.layout", layout.order)
    order, other = ("last", "chw") if layout.order == "hwc" else ("first", "hwc")
    frames = f", folded from {layout.frames} frames" if len(leaf.shape) == 4 else ""
    context.note(
        f"{name} is read as channels {order} ({layout.order}): {layout.height}x{layout.width} "
        f"with {layout.channels} channel{'s' * (layout.channels > 1)}{frames}."
        + ("" if options.layout else f" encoder.layout={other} overrides.")
    )
    return layout


def _stream_hiddens(options: MultiStreamOptions, count: int) -> list[Any]:
    given = options.stream_hiddens if count else []
    if not given or isinstance(given[0], int):
        return [given] * count
    if len(given) != count:
        raise RlzooError(
            f"encoder.stream_hiddens has {len(given)} lists, but {count} leaves are no images. "
            "Give one list for each, in sorted key order, or a single list for all."
        )
    return list(given)


def _hiddens(options: EncoderOptions, context: BuildContext) -> list[int]:
    if context.for_critic and options.critic_hiddens is not None:
        return options.critic_hiddens
    if context.final_width is not None and options.hiddens and options.output_size is None:
        return [*options.hiddens[:-1], context.final_width]
    return options.hiddens


def _output(features: int, options: EncoderOptions, context: BuildContext) -> Stack:
    if options.output_size is None:
        return Stack.of([], features)
    width = context.final_width or options.output_size
    linear = nn.Linear(features, width, options.output_bias)
    initialised(linear, options.output_init, lambda: options.output_bias_init)
    norm = [StackMaker(options).norm(width)] if options.output_norm else []
    return Stack.of([linear, *norm, *activation(options.output_activation)], width)


def _tail(
    streams: Sequence[Any], maker: StackMaker, options: EncoderOptions, context: BuildContext
) -> Stack:
    hidden = maker.stack(sum(stream.width for stream in streams), _hiddens(options, context))
    last = _output(hidden.width, options, context)
    return Stack.of([*hidden, *last], last.width)
