"""The options of the networks that a tree search calls."""

from collections.abc import Sequence
from typing import Literal

from rlzoo.catalog.options.declaration import ModelOptions, Need, option
from rlzoo.catalog.options.inputs import InputOptions
from rlzoo.catalog.options.scope import Input
from rlzoo.catalog.options.types import Count, Depth, Maybe, Width, Word

_SUPPORT = "Values and rewards have a bin for each integer from minus this to this."


class PlaneOptions(InputOptions):
    """One board or image, and a constant plane for each value of any other leaf."""

    layout: Maybe[Word[Literal["hwc", "chw"]]] = option(
        None,
        "Where the planes are. Auto: read from the shape.",
        needs=Need(
            "a board with an axis of planes",
            lambda o, s: any(image.axes > 2 for image in o.images_among(s.inputs)),
        ),
        changes="leaves",
    )

    def images_among(self, inputs: Sequence[Input]) -> list[Input]:
        boards = [found for found in inputs if found.could_be_image]
        return [found for found in boards if found.looks_like_image] or boards


class AlphaZeroOptions(ModelOptions):
    channels: Width = option(128, "Channels of the tower.", changes="tensors")
    blocks: Depth = option(10, "Residual blocks of the tower.", changes="tensors")
    hidden: Width = option(128, "Width of the value head's dense layer.", changes="tensors")


class MuZeroOptions(ModelOptions):
    channels: Width = option(64, "Channels of the latent.", changes="tensors")
    blocks: Depth = option(3, "Residual blocks in each of the three functions.", changes="tensors")
    hidden: Width = option(64, "Width of each head's dense layer.", changes="tensors")
    head_channels: Count = option(2, "Channels of the value and reward heads.", changes="tensors")
    policy_channels: Count = option(4, "Channels of the policy head.", changes="tensors")
    support: Count = option(10, _SUPPORT, changes="tensors")


class EfficientZeroOptions(ModelOptions):
    channels: Width = option(64, "Channels of the latent; the stem has half.", changes="tensors")
    blocks: Depth = option(1, "Residual blocks at each place that has one.", changes="tensors")
    hidden: Width = option(32, "Width of each head's dense layer.", changes="tensors")
    head_channels: Count = option(16, "Channels of each head.", changes="tensors")
    support: Count = option(300, _SUPPORT, changes="tensors")
    lstm_size: Width = option(512, "Width of the value prefix's LSTM.", changes="tensors")
    horizon: Count = option(5, "Imagined steps after which the value prefix starts again.")
    projection: Width = option(1024, "Width of the consistency projection.", changes="tensors")
    predictor: Width = option(512, "Hidden width of its predictor.", changes="tensors")
