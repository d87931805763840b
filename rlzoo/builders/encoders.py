"""An encoder from its options: `encoder.kind` chooses the streams and the layers after them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import nn

from rlzoo.builders.backbone import build_backbone
from rlzoo.builders.cameras import Cameras
from rlzoo.builders.context import BuildContext
from rlzoo.builders.convs import MakeConvs, image_stream, impala_convs, plain_convs, signal_stream
from rlzoo.builders.inputs import InputLayers, build_streams
from rlzoo.builders.layers import stack
from rlzoo.catalog.options.declaration import Options
from rlzoo.catalog.options.encoders import (
    Conv1dOptions,
    ConvOptions,
    CustomEncoderOptions,
    DenseOptions,
    EncoderOptions,
    ImageOptions,
    ImpalaOptions,
    MultiStreamOptions,
    ResNetOptions,
    TimmOptions,
)
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.nn.encoders.encoder import Encoder, ObservationEncoder
from rlzoo.nn.encoders.sets import SetStream
from rlzoo.nn.encoders.streams import Fusion
from rlzoo.nn.layers.by_name import activation_layers, initialised
from rlzoo.nn.layers.dense import FeatureModule, Stack, unless_empty
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import has_image
from rlzoo.spaces.leaves import Leaf


def build_encoder(options: Options, context: BuildContext) -> ObservationEncoder:
    """A built-in encoder, or the user's own."""
    if isinstance(options, CustomEncoderOptions) and context.custom_encoder:
        return context.custom_encoder(options, context)
    return built_in_encoder(options, context)


def built_in_encoder(options: Options, context: BuildContext) -> Encoder:
    match options:
        case DenseOptions():
            inputs = InputLayers(options, context)
            return _with_dense_layers(build_streams(options, inputs, inputs.flat), options)
        case MultiStreamOptions():
            return _multi_stream_encoder(options, context)
        case ConvOptions():
            return image_encoder(partial(plain_convs, options, context), options, context)
        case ImpalaOptions():
            return image_encoder(partial(impala_convs, options), options, context)
        case TimmOptions():
            # Its weights are the model's from here on, so building it again must fetch nothing.
            context.decide("encoder.pretrained", False)
            return image_encoder(partial(build_backbone, options, context), options, context)
        case ResNetOptions():
            inputs = InputLayers(options, context)
            return _with_image_streams(Cameras(options, inputs).stream, options, inputs)
        case Conv1dOptions():
            return _conv1d_encoder(options, context)
    raise TypeError(f"no encoder takes {type(options).__name__}")


def image_encoder(convs: MakeConvs, options: ImageOptions, context: BuildContext) -> Encoder:
    """These convs for each image, joined with the other keys, then dense layers."""
    inputs = InputLayers(options, context)
    return _with_image_streams(lambda x: image_stream(x, convs, options, inputs), options, inputs)


def _with_image_streams(
    for_image: Callable[[Leaf], FeatureModule], options: ImageOptions, inputs: InputLayers
) -> Encoder:
    context = inputs.context
    if not inputs.images:
        if context.side and has_image(context.obs_space):
            raise RlzooError(f"{context.name} needs an image, but actor_reads leaves that out.")
        raise UnfitSpaceError(
            f"{context.name} needs an image, but the observation is "
            f"{shorten(describe(context.obs_space))}."
        )
    if options.images == []:
        raise RlzooError(
            "encoder.images names no observation key. For no convs, set encoder.kind=dense."
        )

    def stream(leaf: Leaf) -> FeatureModule:
        return for_image(leaf) if leaf in inputs.images else inputs.flat(leaf)

    return _with_dense_layers(build_streams(options, inputs, stream), options.for_dense_layers())


def _conv1d_encoder(options: Conv1dOptions, context: BuildContext) -> Encoder:
    inputs = InputLayers(options, context)
    if not inputs.images:
        raise UnfitSpaceError(
            f"encoder.kind=conv1d needs a Box with one or two axes, but {context.name} observes "
            f"{shorten(describe(context.obs_space))}."
        )

    def stream(leaf: Leaf) -> FeatureModule:
        return signal_stream(leaf, options, inputs) if leaf in inputs.images else inputs.flat(leaf)

    return _with_dense_layers(build_streams(options, inputs, stream), options.for_dense_layers())


def _multi_stream_encoder(options: MultiStreamOptions, context: BuildContext) -> Encoder:
    inputs = InputLayers(options, context)
    keys = context.leaves.items()
    vectors = [leaf for leaf, key in keys if leaf not in inputs.images and not key.has_own_stream]
    hiddens = dict(zip(vectors, _stream_hiddens(options, len(vectors)), strict=True))

    def stream(leaf: Leaf) -> FeatureModule:
        if leaf in inputs.images:
            return image_stream(leaf, partial(plain_convs, options, context), options, inputs)
        flat = inputs.flat(leaf)
        own = options.for_dense_layers(hiddens=hiddens[leaf], activation=options.stream_activation)
        dense = stack(flat.width, own)
        return Stack([flat, *dense], dense.width)

    streams = build_streams(options, inputs, stream)
    features = joined = sum(part.width for part in streams.values())
    blocks, bias = [], options.bias and options.fusion_bias
    for width in options.hiddens:
        blocks.append(stack(features, options.for_dense_layers(hiddens=[width], bias=bias)))
        features = width + joined
    if last := _last_layer(features, options):
        blocks.append(last)
    return _joined(streams, Fusion(blocks) if blocks else None)


def _stream_hiddens(options: MultiStreamOptions, count: int) -> Sequence[object]:
    given = options.stream_hiddens
    if not count or not given or isinstance(given[0], int):
        return [given] * count
    if len(given) != count:
        raise RlzooError(
            f"encoder.stream_hiddens has {len(given)} lists, but {count} keys are not images. "
            "Give one list for each, in sorted key order, or a single list for all."
        )
    return given


def _with_dense_layers(streams: Mapping[Leaf, FeatureModule], options: EncoderOptions) -> Encoder:
    hidden = stack(sum(stream.width for stream in streams.values()), options)
    last = _last_layer(hidden.width, options)
    return _joined(streams, unless_empty(Stack([*hidden, *last], last.width)))


def _joined(streams: Mapping[Leaf, FeatureModule], dense: Stack | Fusion | None) -> Encoder:
    encoder = Encoder(streams, dense)
    # The networks for sets end in a linear layer without an activation.
    if dense is not None and any(isinstance(stream, SetStream) for stream in streams.values()):
        encoder.linear_parts = [f"dense.{len(dense) - 1}"]
    return encoder


def _last_layer(features: int, options: EncoderOptions) -> Stack:
    """The extra dense layer of `output_size`, if that is set."""
    if (width := options.output_size) is None:
        return Stack([], features)
    linear = nn.Linear(features, width, options.output_bias)
    initialised(linear, options.output_init, options.output_bias_init)
    norm = [nn.LayerNorm(width, options.norm_eps)] if options.output_norm else []
    return Stack([linear, *norm, *activation_layers(options.output_activation)], width)
