"""The options of each kind of encoder."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field

from rlzoo.catalog.options.declaration import (
    Need,
    ObservationKey,
    Options,
    Scope,
    Widens,
    named,
    option,
)
from rlzoo.catalog.options.inputs import (
    Images,
    LayoutChoice,
    SetOptions,
    TokenOptions,
    images_option,
    layout_option,
    named_or_likely,
)
from rlzoo.catalog.options.stacks import StackOptions
from rlzoo.catalog.options.types import (
    Activation,
    ActivationOverride,
    Count,
    Counts,
    Depth,
    Filters,
    Init,
    InitOverride,
    KeyNames,
    Maybe,
    Pools,
    Positive,
    Width,
    Widths,
    Word,
)

_OUTPUT = Need("encoder.output_size", lambda o, s: o.output_size)
_IMAGE = Need("an image", lambda o, s: o.has_convs(s))


class EncoderOptions(TokenOptions, SetOptions, StackOptions):
    critic_hiddens: Maybe[Widths] = option(
        None,
        "Dense layers in the critic's own encoder. Auto: as encoder.hiddens.",
        needs=Need("a critic and shared=false", lambda o, s: s.critic_encoder),
        changes="tensors",
    )
    output_size: Maybe[Width] = option(None, "Width of one more dense layer at the end.")
    output_activation: Activation = option("none", "Activation of that layer.", needs=_OUTPUT)
    output_norm: bool = option(False, "Layer norm in that layer.", needs=_OUTPUT)
    output_bias: bool = option(True, "Whether that layer has a bias.", needs=_OUTPUT)
    output_init: Init = option(
        "default", "Initialiser of its weights.", needs=_OUTPUT, changes="training"
    )
    output_bias_init: Init = option(
        "default",
        "Initialiser of its bias.",
        needs=Need("encoder.output_size with a bias", lambda o, s: o.output_size and o.output_bias),
        changes="training",
    )

    @classmethod
    def inherits(cls, key: str) -> bool:
        # Sizes and activations chosen for one architecture say nothing about another.
        return key in TokenOptions.model_fields or key in SetOptions.model_fields

    def for_critic(self) -> Self:
        own = {"hiddens": self.critic_hiddens, "normalize": self.critic_normalize}
        return self.model_copy(update={key: x for key, x in own.items() if x is not None})

    def has_joined_layers(self, scope: Scope) -> bool:
        """Whether dense layers follow the join of the streams, for the actor or the critic."""
        return bool(self.hiddens or (scope.critic_encoder and self.critic_hiddens))

    def has_dense_layers(self, scope: Scope) -> bool:
        return self.has_joined_layers(scope)

    def has_norms(self, scope: Scope) -> bool:
        return super().has_norms(scope) or bool(self.output_size and self.output_norm)


class DenseOptions(EncoderOptions):
    """Every observation key flattened and joined, then dense layers."""

    hiddens: Widths = option([256, 256], "Widths of the dense layers.", changes="tensors")


class ImageOptions(EncoderOptions):
    layout: LayoutChoice = layout_option()
    images: Images = images_option()
    width: Annotated[Positive, Widens(multiplies=("channels", "filters"))] = option(
        1.0, "Multiplies the conv channels.", needs=_IMAGE, changes="tensors"
    )
    flatten: Word[Literal["hwc", "chw", "mean", "max"]] = option(
        "hwc", "Order in which the last map is flattened, or its spatial mean or max.", needs=_IMAGE
    )
    image_hiddens: Widths = option(
        [], "Dense layers in each image's stream, before the join.", needs=_IMAGE
    )
    dense_activation: ActivationOverride = option(
        None,
        "Activation of the dense layers. Auto: encoder.activation.",
        needs=Need("a dense layer", lambda o, s: o.uses_dense_activation(s)),
    )
    dense_init: InitOverride = option(
        None,
        "Initialiser of the dense layers. Auto: encoder.init.",
        needs=Need("a dense layer", lambda o, s: o.has_dense_layers(s)),
        changes="training",
    )

    def for_dense_layers(self, **changed: Any) -> Self:
        """These options as the dense layers take them, with any further changes."""
        activation, init = self.dense_activation or self.activation, self.dense_init or self.init
        return self.model_copy(update={"activation": activation, "init": init} | changed)

    def images_among(self, inputs: Sequence[ObservationKey]) -> list[ObservationKey]:
        # A small matrix, such as a board, counts as an image only when nothing else does.
        return named_or_likely(self.images, inputs) or [i for i in inputs if i.could_be_image]

    def has_convs(self, scope: Scope) -> bool:
        return True

    def uses_dense_activation(self, scope: Scope) -> bool:
        return self.has_joined_layers(scope) or (self.has_convs(scope) and bool(self.image_hiddens))

    def has_dense_layers(self, scope: Scope) -> bool:
        return self.uses_dense_activation(scope)

    def has_layers(self, scope: Scope) -> bool:
        return self.has_convs(scope) or self.has_dense_layers(scope)

    def has_plain_layers(self, scope: Scope) -> bool:
        return self.has_convs(scope) or super().has_plain_layers(scope)

    def uses_activation(self, scope: Scope) -> bool:
        inherited = self.uses_dense_activation(scope) and not self.dense_activation
        return self.has_convs(scope) or inherited

    def uses_init(self, scope: Scope) -> bool:
        return self.has_convs(scope) or (self.has_dense_layers(scope) and not self.dense_init)


class ConvOptions(ImageOptions):
    """A conv stream for each image, joined with the other keys, then dense layers."""

    filters: Maybe[Filters] = option(
        None,
        "[channels, kernel, stride] for each conv, with an optional padding. Auto: the preset's.",
        needs=_IMAGE,
        changes="per_key",
    )
    pools: Maybe[Pools] = option(
        None,
        "[kernel, stride, padding] of a max pooling after each conv's activation, or [] for none.",
        needs=Need("an image and encoder.filters", lambda o, s: o.has_convs(s) and o.filters),
        changes="per_key",
    )
    preset: Word[Literal["rllib", "nature", "drq"]] = option(
        "rllib",
        "The default filters, which are adapted to the image.",
        needs=Need(
            "an image, and encoder.filters left on auto",
            lambda o, s: o.has_convs(s) and o.filters is None,
        ),
        changes="per_key",
    )
    padding: Word[Literal["same", "valid", "last-valid"]] = option(
        "same",
        "Padding of filters that name none; last-valid pads all but the last.",
        needs=Need(
            "a filter that names no padding",
            lambda o, s: o.has_convs(s) and (o.filters is None or 3 in map(len, o.filters)),
        ),
        changes="per_key",
    )
    norm_over: Word[Literal["channels", "map"]] = option(
        "channels",
        "What the norm of a conv spans: each pixel's channels, or the whole map.",
        needs=Need("an image and norm=true", lambda o, s: o.has_convs(s) and o.norm),
        changes="tensors",
    )


class MultiStreamOptions(ConvOptions):
    """An encoder for each key, fused by dense layers that each see the streams again."""

    hiddens: Widths = option([256, 256, 256], "Widths of the fusion layers.", changes="tensors")
    fusion_bias: bool = option(
        True,
        "If false, the fusion layers alone lose their biases.",
        needs=Need("a fusion layer", lambda o, s: o.bias and o.has_joined_layers(s)),
    )
    stream_hiddens: Widths | list[Widths] = option(
        [256],
        "Dense layers of each key that is not an image, or one list for each such key.",
        needs=Need("an observation key that is not an image", lambda o, s: o.has_vector_keys(s)),
        changes="tensors",
    )
    stream_activation: Activation = option(
        "relu",
        "Activation of those layers.",
        needs=Need("a dense stream", lambda o, s: o.has_dense_streams(s)),
    )

    def images_among(self, inputs: Sequence[ObservationKey]) -> list[ObservationKey]:
        return named_or_likely(self.images, inputs)

    def has_convs(self, scope: Scope) -> bool:
        return bool(self.images_among(scope.inputs))

    def has_vector_keys(self, scope: Scope) -> bool:
        images = self.images_among(scope.inputs)
        return any(key not in images and not key.has_own_stream for key in scope.inputs)

    def has_dense_streams(self, scope: Scope) -> bool:
        return self.has_vector_keys(scope) and any(self.stream_hiddens)

    def has_dense_layers(self, scope: Scope) -> bool:
        return super().has_dense_layers(scope) or self.has_dense_streams(scope)

    def has_biases(self, scope: Scope) -> bool:
        in_streams = self.has_convs(scope) or self.has_dense_streams(scope)
        return super().has_biases(scope) and (self.fusion_bias or in_streams)


class ImpalaOptions(ImageOptions):
    """IMPALA's residual convs for each image, joined with the other keys, then dense layers."""

    hiddens: Widths = option([256], "Widths of the dense layers.", changes="tensors")
    channels: Counts = option(
        [16, 32, 32], "Channels of each stage.", changes="tensors", min_length=1
    )
    stage_blocks: int = option(2, "Residual blocks in each stage.", ge=0, le=100)


class CustomEncoderOptions(Options):
    """A user's module as the encoder. Its options go to their factory unchecked."""

    model_config = ConfigDict(extra="allow")

    kind: str = option("", "file.py:factory or package.module:factory.")
    sb3_inputs: dict[str, Any] | None = option(
        None,
        "For a features extractor of SB3: the built-in encoders' options for its input.",
        needs=Need("a policy from SB3", lambda o, s: o.sb3_inputs is not None),
    )


# Below this, two axes are more likely a small table than a signal.
_SHORTEST_SIGNAL = 8


def _could_be_signal(key: ObservationKey) -> bool:
    """A scan is often shaped as an image of one row, such as 3x1x360, for the sake of 2-D convs."""
    fits = key.axes in (1, 2) or key.shape[1:-1] == (1,)
    return fits and not (key.discrete or key.has_own_stream)


class Conv1dOptions(ImageOptions):
    """1-D convs for each scan or time series, joined with the other keys, then dense layers."""

    hiddens: Widths = option([256], "Widths of the dense layers.", changes="tensors")
    layout: Maybe[Word[Literal["hwc", "chw"]]] = option(
        None,
        "Channels last (hwc) or first (chw). Auto: the shorter axis is the channels.",
        needs=Need(
            "a signal with two axes",
            lambda o, s: any(signal.axes > 1 for signal in o.images_among(s.inputs)),
        ),
        changes="per_key",
    )
    images: Maybe[KeyNames[list[str]]] = option(
        None,
        "The observation keys that get convs. Auto: the longest, and those with two axes.",
        changes="tensors",
    )
    width: Annotated[Positive, Widens(multiplies=("filters",))] = option(
        1.0, "Multiplies the conv channels.", changes="tensors"
    )
    flatten: Word[Literal["hwc", "chw", "mean"]] = option(
        "chw", "Order in which the last map is flattened, or its mean along the length."
    )
    filters: Maybe[Filters] = option(
        None,
        "[channels, kernel, stride] for each conv, with an optional padding. "
        "Auto: [32,5,2], [32,3,2].",
        changes="per_key",
    )
    padding: Word[Literal["valid", "same", "circular"]] = option(
        "valid",
        "Padding of filters that name none; circular suits a scan of a whole turn.",
        needs=Need(
            "a filter that names no padding",
            lambda o, s: o.filters is None or 3 in map(len, o.filters),
        ),
        changes="per_key",
    )

    def images_among(self, inputs: Sequence[ObservationKey]) -> list[ObservationKey]:
        arrays = [f for f in inputs if _could_be_signal(f)]
        if self.images is not None:
            return named("encoder.images", self.images, arrays)
        signals = [f for f in arrays if f.axes > 1 and max(f.shape) >= _SHORTEST_SIGNAL]
        longest = max((max(key.shape) for key in arrays), default=0)
        return [f for f in arrays if f in signals or max(f.shape) == longest]


class BackboneOptions(ImageOptions):
    """For a network whose convs are its own, so that the options of layers do not describe them."""

    image_hiddens: Widths = option([], "Dense layers in each image's stream, before the join.")

    def has_convs(self, scope: Scope) -> bool:
        return False

    def uses_dense_activation(self, scope: Scope) -> bool:
        return self.has_joined_layers(scope) or bool(self.image_hiddens)


class TimmOptions(BackboneOptions):
    """One of timm's networks for each image, joined with the other keys, then dense layers."""

    name: str = option("resnet18", "The network, such as resnet18.a1_in1k.")
    pretrained: bool | str = option(
        False,
        "Start from its published weights, or from this .safetensors file of them.",
        changes="training",
    )
    frozen: bool = option(False, "Keep its weights out of training.", changes="training")
    width: Positive = option(
        1.0, "Not for timm.", needs=Need("convs of rlzoo's own", lambda o, s: False)
    )
    flatten: Word[Literal["hwc", "chw", "mean"]] = option(
        "mean", "The network's own pooling (mean), or the order in which its last map is flattened."
    )


_RowsAndColumns = Annotated[
    list[Annotated[int, Field(ge=1, le=8192)]], Field(min_length=2, max_length=2)
]


class ResNetOptions(BackboneOptions):
    """A ResNet for each camera, joined with the other keys, then dense layers."""

    channels: Counts = option(
        [64, 128, 256, 512], "Channels of each stage.", changes="tensors", min_length=1
    )
    stage_blocks: list[Depth] = option(
        [2, 2, 2, 2], "Residual blocks in each stage; ResNet-34 has 3,4,6,3.", changes="tensors"
    )
    width: Annotated[Positive, Widens(multiplies=("channels",))] = option(
        1.0, "Multiplies the conv channels.", changes="tensors"
    )
    conv_norm: Word[Literal["group", "batch", "frozen"]] = option(
        "group",
        "Group norms; batch norms that keep their statistics; or ones that train nothing.",
        changes="tensors",
    )
    resize: Maybe[_RowsAndColumns] = option(None, "Rows and columns that an image is resized to.")
    crop: Maybe[_RowsAndColumns] = option(None, "Rows and columns of the centre that is then kept.")
    keypoints: Maybe[Count] = option(
        None, "End in a spatial softmax with this many points.", changes="tensors"
    )
    flatten: Word[Literal["hwc", "chw", "mean"]] = option(
        "mean",
        "The spatial mean of the last map, or the order in which it is flattened.",
        needs=Need("a map, and not encoder.keypoints", lambda o, s: not o.keypoints),
    )
    shared: bool = option(
        False,
        "Whether all images pass one network, up to the join.",
        needs=Need("several images", lambda o, s: len(o.images_among(s.inputs)) > 1),
    )


ENCODERS: dict[str, type[Options]] = {
    "dense": DenseOptions,
    "conv": ConvOptions,
    "impala": ImpalaOptions,
    "multi-stream": MultiStreamOptions,
    "conv1d": Conv1dOptions,
    "timm": TimmOptions,
    "resnet": ResNetOptions,
}


_NO_MAP = Need("a model that does not keep the last map as its latent", lambda o, s: False)


class LatentMapOptions(ImpalaOptions):
    """IMPALA's residual convs for each image, whose last map is the latent."""

    hiddens: Widths = option([], "Dense layers after the maps.", needs=_NO_MAP)
    image_hiddens: Widths = option([], "Dense layers in each image's stream.", needs=_NO_MAP)
    output_size: Maybe[Width] = option(None, "One more dense layer.", needs=_NO_MAP)
    flatten: Word[Literal["hwc"]] = option("hwc", "Order in which the last map is flattened.")
