"""The options of DreamerV3 and TD-MPC2."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from rlzoo.catalog.options.declaration import ModelOptions, Need, option
from rlzoo.catalog.options.image_leaves import (
    Images,
    Layout,
    images_option,
    layout_option,
    named_or_likely,
)
from rlzoo.catalog.options.inputs import InputOptions
from rlzoo.catalog.options.scope import Input
from rlzoo.catalog.options.types import Count, Depth, Maybe, Real, Width

_BinCount = Annotated[int, Field(ge=2, le=100_000)]
# Beyond 88, a return overflows float32.
_BinRange = Annotated[float, Field(ge=1e-6, le=88)]

_IMAGE = Need("an image", lambda o, s: o.images_among(s.inputs))
_SCALED = Need("an image in 0..255, or encoder.scaled", lambda o, s: o.scaled_among(s.inputs))


class DreamerOptions(ModelOptions):
    width: Width = option(256, "Width of every dense block.", changes="tensors")
    depth: Depth = option(
        1, "Blocks in each head, and in the encoder and decoder of vectors.", changes="tensors"
    )
    recurrent_size: Width = option(256, "Width of the recurrent state h.", changes="tensors")
    latents: Count = option(32, "Categorical variables in the stochastic state z.")
    classes: Count = option(32, "Classes of each of those.")
    unimix: float = option(
        0.01, "Share of a uniform distribution in z and in discrete actions.", ge=1e-6, le=0.5
    )
    bins: _BinCount = option(255, "Bins of the reward and of the value.")
    bin_range: _BinRange = option(20.0, "The outermost bins, on the symlog scale.")


class DreamerEncoderOptions(InputOptions):
    scale: Maybe[Real] = option(
        1 / 128, "Factor on images in 0..255.", needs=_SCALED, changes="leaves"
    )
    offset: Real = option(-1.0, "Added after the scale.", needs=_SCALED, changes="leaves")
    embedding: Maybe[Width] = option(
        None,
        "Embed discrete leaves in place of one-hot.",
        needs=Need("a model that does not reconstruct its inputs", lambda o, s: False),
    )
    symlog: bool = option(
        True,
        "Whether Box leaves that are no images pass through symlog.",
        needs=Need(
            "a Box that is no image",
            lambda o, s: any(x.box and x not in o.images_among(s.inputs) for x in s.inputs),
        ),
    )
    channels: Width = option(
        24, "Channels of the first conv; each of the next three doubles them.", needs=_IMAGE
    )
    images: Images = images_option()
    layout: Layout = layout_option()

    def images_among(self, inputs: Sequence[Input]) -> list[Input]:
        return named_or_likely(self.images, inputs)

    def scaled_among(self, inputs: Sequence[Input]) -> list[Input]:
        scaled = super().scaled_among(inputs)
        return scaled if self.scaled is not None else [found for found in scaled if found.pixels]


class TDMPC2Options(ModelOptions):
    latent_size: Width = option(512, "Width of the latent: a multiple of simplex_size.")
    simplex_size: int = option(8, "Features that each softmax of SimNorm covers.", ge=2, le=4096)
    width: Width = option(
        512, "Width of the dynamics, reward, policy and critics.", changes="tensors"
    )
    depth: Depth = option(2, "Blocks in each of those.", changes="tensors")
    critics: Depth = option(5, "Number of critics.", changes="tensors")
    dropout: float = option(
        0.01, "Dropout after each critic's first layer.", ge=0, le=0.99, changes="training"
    )
    bins: _BinCount = option(101, "Bins of the reward and of each critic.")
    bin_range: _BinRange = option(10.0, "The outermost bins, on the symlog scale.")
