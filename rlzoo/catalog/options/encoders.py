"""The options of each kind of encoder."""

from typing import ClassVar, Literal

from pydantic import ConfigDict

from rlzoo.catalog.options.declaration import (
    Activation,
    ActivationOverride,
    Filters,
    Init,
    InitOverride,
    Leaves,
    Maybe,
    Options,
    Positive,
    Real,
    StackOptions,
    Width,
    Widths,
    Word,
    option,
)

_OUTPUT = "encoder.output_size"


class InputOptions(Options):
    """How observations become floats, which is the same for every kind of encoder."""

    scale: Maybe[Real] = option(
        None,
        "Factor on images (without one, on Box leaves). Auto: 1/255 for images in 0..255, else 1.",
        needs="a Box observation",
    )
    offset: Real = option(0.0, "Added after the scale.", needs="a Box observation")
    scaled: Maybe[Leaves[list[str]]] = option(
        None, "The leaves that scale and offset apply to.", needs="a Box observation"
    )
    embedding: Maybe[Width] = option(
        None, "Embed discrete leaves this wide in place of one-hot.", needs="a discrete leaf"
    )
    normalize: Leaves[bool | list[str]] = option(
        False,
        "Standardise Box leaves (all, or those named) by running statistics.",
        needs="a Box observation",
    )
    normalize_clip: Maybe[Positive] = option(
        None, "Clip standardised values to this size.", needs="encoder.normalize"
    )
    normalize_eps: Positive = option(1e-8, "Added to the variance.", needs="encoder.normalize")
    normalize_double: bool = option(
        False, "Standardise in float64, as SB3's VecNormalize does.", needs="encoder.normalize"
    )


class EncoderOptions(InputOptions, StackOptions):
    critic_hiddens: Maybe[Widths] = option(
        None,
        "Dense layers in the critic's own encoder. Auto: as encoder.hiddens.",
        needs="a critic and shared=false",
    )
    output_size: Maybe[Width] = option(None, "Width of one more dense layer at the end.")
    output_activation: Activation = option("none", "Activation of that layer.", needs=_OUTPUT)
    output_norm: bool = option(False, "Layer norm in that layer.", needs=_OUTPUT)
    output_bias: bool = option(True, "Whether that layer has a bias.", needs=_OUTPUT)
    output_init: Init = option("default", "Initialiser of its weights.", needs=_OUTPUT)
    output_bias_init: Init = option(
        "default", "Initialiser of its bias.", needs=f"{_OUTPUT} with a bias"
    )

    @classmethod
    def inherits(cls, key: str) -> bool:
        # Sizes and activations chosen for one architecture say nothing about another.
        return key in InputOptions.model_fields


class DenseOptions(EncoderOptions):
    """Every leaf flattened and joined, then dense layers."""

    builder = "rlzoo.nn.encoders.encoder:dense_encoder"

    hiddens: Widths = option([256, 256], "Widths of the dense layers.")


class ImageOptions(EncoderOptions):
    layout: Maybe[Word[Literal["hwc", "chw"]]] = option(
        None,
        "Where the channels are. Auto: read from the shape.",
        needs="an image with a channel axis",
    )
    images: Maybe[Leaves[list[str]]] = option(
        None, "The leaves that get a conv stream. Auto: those shaped like images."
    )
    width: Positive = option(1.0, "Multiplies the conv channels.", needs="an image", le=1024)
    flatten: Word[Literal["hwc", "chw", "mean"]] = option(
        "hwc", "Order in which the last map is flattened, or its spatial mean.", needs="an image"
    )
    image_hiddens: Widths = option(
        [], "Dense layers in each image's stream, before the join.", needs="an image"
    )
    dense_activation: ActivationOverride = option(
        None, "Activation of the dense layers. Auto: encoder.activation.", needs="a dense layer"
    )
    dense_init: InitOverride = option(
        None, "Initialiser of the dense layers. Auto: encoder.init.", needs="a dense layer"
    )


class ConvOptions(ImageOptions):
    """A conv stream for each image, joined with the other leaves, then dense layers."""

    builder = "rlzoo.nn.encoders.encoder:conv_encoder"

    filters: Maybe[Filters] = option(
        None,
        "[channels, kernel, stride] for each conv, with an optional padding. Auto: the preset's.",
        needs="an image",
    )
    preset: Word[Literal["rllib", "nature", "drq"]] = option(
        "rllib",
        "The default filters, which are adapted to the image.",
        needs="an image, and encoder.filters left on auto",
    )
    padding: Word[Literal["same", "valid", "last-valid"]] = option(
        "same",
        "Padding of filters that name none; last-valid pads all but the last.",
        needs="a filter that names no padding",
    )


class MultiStreamOptions(ConvOptions):
    """An encoder for each leaf, fused by dense layers that each see the streams again."""

    builder = "rlzoo.nn.encoders.encoder:multi_stream_encoder"

    hiddens: Widths = option([256, 256, 256], "Widths of the fusion layers.")
    fusion_bias: bool = option(
        True, "If false, the fusion layers alone lose their biases.", needs="a fusion layer"
    )
    stream_hiddens: Widths | list[Widths] = option(
        [256],
        "Dense layers of each leaf that is no image, or one list for each such leaf.",
        needs="a leaf that is no image",
    )
    stream_activation: Activation = option(
        "relu", "Activation of those layers.", needs="a dense stream"
    )


class ImpalaOptions(ImageOptions):
    """IMPALA's residual convs for each image, joined with the other leaves, then dense layers."""

    builder = "rlzoo.nn.encoders.encoder:impala_encoder"

    hiddens: Widths = option([256], "Widths of the dense layers.")
    channels: Widths = option([16, 32, 32], "Channels of each stage.", min_length=1)
    stage_blocks: int = option(2, "Residual blocks in each stage.", ge=0, le=100)


class CustomEncoderOptions(Options):
    """A user's module as the encoder. Its options go to their factory unchecked."""

    model_config = ConfigDict(extra="allow")
    builder: ClassVar[str] = "rlzoo.custom.plain:custom_encoder"

    kind: str = option("", "file.py:factory or package.module:factory.")


ENCODERS: dict[str, type[Options]] = {
    "dense": DenseOptions,
    "conv": ConvOptions,
    "impala": ImpalaOptions,
    "multi-stream": MultiStreamOptions,
}
