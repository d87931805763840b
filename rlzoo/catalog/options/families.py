"""The options that belong to one family of networks."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from rlzoo import limits
from rlzoo.catalog.options.declaration import ModelOptions, Need, ObservationKey, Options, option
from rlzoo.catalog.options.inputs import (
    Images,
    InputOptions,
    LayoutChoice,
    images_option,
    layout_option,
    named_or_likely,
)
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.catalog.options.types import (
    Activation,
    Count,
    Depth,
    KeyNames,
    Maybe,
    Positive,
    Real,
    Width,
    Widths,
    Word,
)

_CRITIC = Need("a critic", lambda o, s: s.critic)


class PolicyOptions(ModelOptions):
    shared: Literal[True, False, "encoder"] = option(
        True,
        "Whether the critic reads the actor's tower, has its own, or shares only the encoder.",
        needs=_CRITIC,
        changes="tensors",
    )
    actor_reads: Maybe[KeyNames[list[str]]] = option(
        None,
        "The observation keys that the actor reads, joined in this order. Auto: all.",
        changes="per_key",
    )
    critic_reads: Maybe[KeyNames[list[str]]] = option(
        None,
        "The observation keys that the critic reads. Auto: all, or the actor's if shared is set.",
        needs=_CRITIC,
        changes="per_key",
    )
    reads_by_name: bool = option(
        False,
        "Where those are on auto, give the key called policy to the actor and the one called "
        "critic to the critic.",
        changes="per_key",
    )
    mask: Literal[True, False, "input"] = option(
        True,
        "Whether the observation key action_mask masks the actions; input: it does not, and "
        "exports always take a mask.",
        changes="tensors",
    )
    either_layout: Maybe[KeyNames[list[str]]] = option(
        None,
        "Images that may come channels-first or -last and are read channels-first, as in SB3.",
        changes="per_key",
    )

    def reads_masks(self) -> bool:
        return self.mask is not True


class BBFOptions(ModelOptions):
    feature_size: Width = option(2048, "Width of the projection and of the predictor.")


class ICMOptions(ModelOptions):
    feature_size: Width = option(288, "Width of phi.")
    beta: float = option(
        0.2, "Weight of the forward loss; the inverse has 1 - beta.", ge=0, le=1, changes="training"
    )
    eta: float = option(1.0, "Factor on the intrinsic reward (not on the loss).", ge=0, le=1e30)
    detach_target: bool = option(
        False, "Keep the forward loss from training next_phi.", changes="training"
    )


class RNDOptions(ModelOptions):
    feature_size: Width = option(512, "Width of the target's output.")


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
    recurrent_size: Width = option(256, "Width of the hidden state h.", changes="tensors")
    latents: Count = option(32, "Categorical variables in the stochastic state z.")
    classes: Count = option(32, "Classes of each of those.")
    unimix: float = option(
        0.01, "Share of a uniform distribution in z and in discrete actions.", ge=1e-6, le=0.5
    )
    bins: _BinCount = option(255, "Bins of the reward and of the value.")
    bin_range: _BinRange = option(20.0, "The outermost bins, on the symlog scale.")


class DreamerEncoderOptions(InputOptions):
    scale: Maybe[Real] = option(
        1 / 128, "Factor on images in 0..255.", needs=_SCALED, changes="per_key"
    )
    offset: Real = option(-1.0, "Added after the scale.", needs=_SCALED, changes="per_key")
    embedding: Maybe[Width] = option(
        None,
        "Embed discrete observations in place of one-hot.",
        needs=Need("a model that does not reconstruct its inputs", lambda o, s: False),
    )
    symlog: bool = option(
        True,
        "Whether Box keys that are not images pass through symlog.",
        needs=Need(
            "a Box that is not an image",
            lambda o, s: any(x.box and x not in o.images_among(s.inputs) for x in s.inputs),
        ),
    )
    channels: Width = option(
        24, "Channels of the first conv; each of the next three doubles them.", needs=_IMAGE
    )
    images: Images = images_option()
    layout: LayoutChoice = layout_option()

    def images_among(self, inputs: Sequence[ObservationKey]) -> list[ObservationKey]:
        return named_or_likely(self.images, inputs)

    def scaled_among(self, inputs: Sequence[ObservationKey]) -> list[ObservationKey]:
        scaled = super().scaled_among(inputs)
        return scaled if self.scaled is not None else [key for key in scaled if key.pixels]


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


_SUPPORT = "Values and rewards have a bin for each integer from minus this to this."


class PlaneOptions(InputOptions):
    """One board or image, and a constant plane for each value of any other key."""

    layout: Maybe[Word[Literal["hwc", "chw"]]] = option(
        None,
        "Where the planes are. Auto: read from the shape.",
        needs=Need(
            "a board with an axis of planes",
            lambda o, s: any(image.axes > 2 for image in o.images_among(s.inputs)),
        ),
        changes="per_key",
    )

    def images_among(self, inputs: Sequence[ObservationKey]) -> list[ObservationKey]:
        boards = [key for key in inputs if key.could_be_image]
        return [key for key in boards if key.looks_like_image] or boards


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


class DecisionTransformerOptions(ModelOptions):
    size: Width = option(128, "Width of each token; the feed-forward has four times as much.")
    layers: Depth = option(3, "Transformer layers.", changes="tensors")
    heads: Count = option(1, "Attention heads, which share that width.")
    window: Count = option(20, "The most recent steps that each action is chosen from.")
    max_steps: Count = option(
        1000, "Steps of an episode with an embedding; later ones share the last.", changes="tensors"
    )
    dropout: float = option(
        0.1, "On embeddings, attention and both branches.", ge=0, lt=1, changes="training"
    )
    return_scale: Positive = option(1.0, "Divides the return-to-go; the authors use 1000.")
    target_return: Real = option(
        0.0, "The return to aim for, where the input of that name is left out.", changes="training"
    )


StepCount = Annotated[int, Field(ge=1, le=limits.SEQUENCE)]


class TransformerOptions(Options):
    width: Width = option(512, "Width of each token.", changes="tensors")
    feed_forward: Width = option(3200, "Width inside each feed-forward.", changes="tensors")
    heads: Count = option(8, "Attention heads; they must divide the width.")
    encoder_layers: Depth = option(4, "Layers on the observation's tokens.", changes="tensors")
    decoder_layers: Depth = option(1, "Layers on the actions' tokens.", changes="tensors")
    dropout: float = option(0.1, "Dropout rate in train mode.", ge=0, lt=1, changes="training")
    activation: Activation = option("relu", "Activation inside each feed-forward.")
    pre_norm: bool = option(False, "Normalise the input of each branch, in place of the sum.")
    cell_tokens: bool = option(
        False,
        "Give each cell of an image's last map a token, in place of one for the image.",
        needs=Need("an image", lambda o, s: any(key.could_be_image for key in s.inputs)),
    )


_INFERRED = Need("style.inferred", lambda o, s: o.inferred)


class StyleOptions(Options):
    size: Count = option(32, "Width of the latent style.", changes="tensors")
    layers: Depth = option(4, "Layers of the style encoder.", needs=_INFERRED, changes="tensors")
    kl_weight: float = option(
        10.0,
        "Weight of the KL term in the loss.",
        needs=_INFERRED,
        ge=0,
        le=1e30,
        changes="training",
    )
    inferred: bool = option(
        True, "Whether training has a style encoder; if not, the style is zero.", changes="tensors"
    )
    reads: Maybe[KeyNames[Annotated[list[str], Field(max_length=1)]]] = option(
        None,
        "The observation key that it reads beside the actions, or [] for none. Auto: the one "
        "called state, or else the first with the fewest axes.",
        needs=_INFERRED,
        changes="training",
    )


class ChunkOptions(Options):
    horizon: StepCount = option(100, "Actions that the network predicts.")
    played: Maybe[StepCount] = option(
        None, "Actions that are played before it runs again. Auto: all from the present on."
    )
    centre: Maybe[list[Real]] = option(
        None, "For each entry, the action that an output of 0 stands for. Auto: by the bounds."
    )
    radius: Maybe[list[Positive]] = option(
        None, "For each entry, what an output of 1 adds to that. Auto: by the bounds."
    )


class EnsembledChunkOptions(ChunkOptions):
    ensemble: Maybe[Annotated[float, Field(ge=-10, le=10)]] = option(
        None,
        "Run at every step, and average the predictions for it with weights exp(-this * i), where "
        "i is 0 for the oldest. The authors use 0.01.",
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
    out_groups: Maybe[Count] = option(None, "Groups of the last norm. Auto: unet.groups.")
    film_scale: bool = option(
        True, "Whether the condition scales the features as well as shifts them.", changes="tensors"
    )


_BETAS = Need("a diffusion.schedule other than cosine", lambda o, s: o.schedule != "cosine")


class DiffusionOptions(Options):
    levels: StepCount = option(100, "Noise levels of the schedule that it trains on.")
    steps: Maybe[StepCount] = option(
        None, "Denoising steps in a decision. Auto: one for each level."
    )
    sampler: Maybe[Word[Literal["ddpm", "ddim"]]] = option(
        None, "How it denoises. Auto: ddim if there are fewer steps than levels, else ddpm."
    )
    schedule: Word[Literal["cosine", "linear", "scaled-linear"]] = option(
        "cosine", "The squared cosine, or betas that rise linearly, or whose roots do."
    )
    beta_start: float = option(1e-4, "The first level's beta.", needs=_BETAS, ge=1e-8, lt=1)
    beta_end: float = option(0.02, "The last level's beta.", needs=_BETAS, ge=1e-8, lt=1)
    predicts: Word[Literal["noise", "actions"]] = option("noise", "What the U-Net gives.")
    clip: Maybe[Positive] = option(1.0, "Each step clips its guess of the scaled chunk to this.")


class FlowOptions(OutputOptions):
    steps: StepCount = option(10, "Euler steps that integrate the flow.", changes="training")


class AgentOptions(ModelOptions):
    #: What training adds to the agents' network reads the state, and so shares nothing with it.
    shared: ClassVar[bool] = False

    last_action: bool = option(False, "Append an agent's previous action to its observation.")
    agent_index: bool = option(False, "Append its one-hot index, so that agents can differ.")
    input_norm: bool = option(False, "Layer norm before an encoder's dense layers.")


class SumOptions(Options):
    """The team's value is the sum of the agents', as in VDN."""


class MonotonicOptions(Options):
    """A network whose positive weights come from the state, as in QMIX."""

    size: Width = option(32, "Width of the mixing layer.", changes="tensors")
    hyper_size: Maybe[Width] = option(
        64,
        "Hidden width of the networks that give its weights; none: one layer.",
        changes="tensors",
    )


MIXERS: dict[str, type[Options]] = {"sum": SumOptions, "monotonic": MonotonicOptions}
