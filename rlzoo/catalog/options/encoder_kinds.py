"""The table of encoders, with the options of those for signals and for timm's networks."""

from collections.abc import Sequence
from typing import Annotated, Literal

from rlzoo.catalog.options.declaration import Need, Options, Widens, option
from rlzoo.catalog.options.encoders import (
    ConvOptions,
    DenseOptions,
    ImageOptions,
    ImpalaOptions,
    MultiStreamOptions,
)
from rlzoo.catalog.options.scope import Input, Scope, named
from rlzoo.catalog.options.types import Filters, Leaves, Maybe, Positive, Widths, Word

# Below this, two axes are more likely a small table than a signal.
_SHORTEST_SIGNAL = 8


def _could_be_signal(found: Input) -> bool:
    """A scan is often shaped as an image of one row, such as 3x1x360, for the sake of 2-D convs."""
    fits = found.axes in (1, 2) or found.shape[1:-1] == (1,)
    return fits and not (found.discrete or found.has_own_stream)


class Conv1dOptions(ImageOptions):
    """1-D convs for each scan or time series, joined with the other leaves, then dense layers."""

    builder = "rlzoo.nn.encoders.conv1d:conv1d_encoder"

    hiddens: Widths = option([256], "Widths of the dense layers.", changes="tensors")
    layout: Maybe[Word[Literal["hwc", "chw"]]] = option(
        None,
        "Channels last (hwc) or first (chw). Auto: the shorter axis is the channels.",
        needs=Need(
            "a signal with two axes",
            lambda o, s: any(signal.axes > 1 for signal in o.images_among(s.inputs)),
        ),
        changes="leaves",
    )
    images: Maybe[Leaves[list[str]]] = option(
        None,
        "The leaves that get convs. Auto: the longest, and those with two axes.",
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
        changes="leaves",
    )
    padding: Word[Literal["valid", "same", "circular"]] = option(
        "valid",
        "Padding of filters that name none; circular suits a scan of a whole turn.",
        needs=Need(
            "a filter that names no padding",
            lambda o, s: o.filters is None or 3 in map(len, o.filters),
        ),
        changes="leaves",
    )

    def images_among(self, inputs: Sequence[Input]) -> list[Input]:
        arrays = [f for f in inputs if _could_be_signal(f)]
        if self.images is not None:
            return named("encoder.images", self.images, arrays)
        signals = [f for f in arrays if f.axes > 1 and max(f.shape) >= _SHORTEST_SIGNAL]
        longest = max((max(found.shape) for found in arrays), default=0)
        return [f for f in arrays if f in signals or max(f.shape) == longest]


class TimmOptions(ImageOptions):
    """One of timm's networks for each image, joined with the other leaves, then dense layers."""

    builder = "rlzoo.nn.encoders.backbone:timm_encoder"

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
    image_hiddens: Widths = option([], "Dense layers in each image's stream, before the join.")

    def has_convs(self, scope: Scope) -> bool:
        """None that the options of layers describe."""
        return False

    def uses_dense_activation(self, scope: Scope) -> bool:
        return self.has_joined_layers(scope) or bool(self.image_hiddens)


ENCODERS: dict[str, type[Options]] = {
    "dense": DenseOptions,
    "conv": ConvOptions,
    "impala": ImpalaOptions,
    "multi-stream": MultiStreamOptions,
    "conv1d": Conv1dOptions,
    "timm": TimmOptions,
}
