"""The options of ACT, Diffusion Policy and flow Q-learning."""

from typing import Annotated, Literal

from pydantic import Field

from rlzoo import limits
from rlzoo.catalog.options.declaration import Options, option
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.catalog.options.types import Count, Depth, Maybe, Width, Widths, Word

Steps = Annotated[int, Field(ge=1, le=limits.SEQUENCE)]


class TransformerOptions(Options):
    width: Width = option(512, "Width of each token.", changes="tensors")
    feed_forward: Width = option(3200, "Width inside each feed-forward.", changes="tensors")
    heads: Count = option(8, "Attention heads; they must divide the width.")
    encoder_layers: Depth = option(4, "Layers on the observation's tokens.", changes="tensors")
    decoder_layers: Depth = option(1, "Layers on the actions' tokens.", changes="tensors")
    dropout: float = option(0.1, "Dropout rate in train mode.", ge=0, lt=1, changes="training")


class StyleOptions(Options):
    size: Count = option(32, "Width of the latent style.", changes="tensors")
    layers: Depth = option(4, "Layers of the style encoder.", changes="tensors")
    kl_weight: float = option(
        10.0, "Weight of the KL term in the loss.", ge=0, le=1e30, changes="training"
    )


class ChunkOptions(Options):
    horizon: Steps = option(100, "Actions that the network predicts.")
    played: Maybe[Steps] = option(
        None, "Actions that are played before it runs again. Auto: all from the present on."
    )


class WindowedChunkOptions(ChunkOptions):
    window: Depth = option(2, "Observations that it reads; the horizon starts at the first.")


class UNetOptions(Options):
    channels: Widths = option(
        [256, 512, 1024], "Channels at each level, each half as long.", changes="tensors"
    )
    kernel: Count = option(5, "Length of the kernels; odd.", changes="tensors")
    groups: Count = option(8, "Groups of the norms; they must divide the channels.")
    step_size: Width = option(256, "Width of the noise level's embedding; even.", changes="tensors")


class DiffusionOptions(Options):
    levels: Steps = option(100, "Noise levels of the squared-cosine schedule that it trains on.")
    steps: Maybe[Steps] = option(None, "Denoising steps in a decision. Auto: one for each level.")
    sampler: Maybe[Word[Literal["ddpm", "ddim"]]] = option(
        None, "How it denoises. Auto: ddim if there are fewer steps than levels, else ddpm."
    )


class FlowOptions(OutputOptions):
    steps: Steps = option(10, "Euler steps that integrate the flow.", changes="training")
