"""The options of each kind of core, the recurrent part of a network."""

from typing import Annotated

from pydantic import Field

from rlzoo.catalog.options.declaration import Need, Options, option
from rlzoo.catalog.options.types import Depth, Init, InitOverride, Maybe, Positive, Real, Width


class CoreOptions(Options):
    """No hidden state."""

    prev_action: bool = option(False, "Append the previous action to the encoder's features.")
    prev_reward: bool = option(False, "Append the previous reward to the encoder's features.")
    reward_clip: Maybe[Positive] = option(
        None,
        "Clip that reward to this size.",
        needs=Need("core.prev_reward", lambda o, s: o.prev_reward),
    )


class RecurrentOptions(CoreOptions):
    size: Width = option(256, "Width of the hidden state.")
    layers: Depth = option(1, "Stacked layers.")
    init: Init = option("default", "Initialiser of the weights.", changes="training")
    norm: bool = option(False, "Layer norm on its output.")
    concat_input: bool = option(False, "Append what the encoder's dense layers read to its input.")
    concat_output: bool = option(False, "Append the same to its output.")


class GRUOptions(RecurrentOptions):
    """Gated recurrent units (Cho et al., 2014)."""

    recurrent_init: InitOverride = option(
        None, "Initialiser of the hidden-to-hidden weights. Auto: core.init.", changes="training"
    )
    bias: bool = option(True, "Whether the cells have biases.")
    bias_init: Init = option(
        "default",
        "Initialiser of both bias vectors.",
        needs=Need("core.bias", lambda o, s: o.bias),
        changes="training",
    )


class LSTMOptions(GRUOptions):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997)."""

    forget_bias: Real = option(
        0.0,
        "Added to the forget gate's first bias.",
        needs=Need("core.bias", lambda o, s: o.bias),
        changes="training",
    )


class MinGRUOptions(RecurrentOptions):
    """A GRU whose gates ignore the hidden state, so that it runs in parallel over time."""

    expansion: Positive = option(1.0, "Inner width as a multiple of core.size.", changes="tensors")
    span: Maybe[Annotated[int, Field(ge=2, le=100_000)]] = option(
        None,
        "Add biases that start by remembering up to so many steps. Without biases, an input of "
        "zeros halves the hidden state.",
        changes="tensors",
    )


class GTrXLOptions(RecurrentOptions):
    """Gated Transformer-XL over a sliding window."""

    size: Width = option(64, "Width of the stream.")
    init: Init = option("xavier_uniform", "Initialiser of the weights.", changes="training")
    heads: Depth = option(2, "Attention heads.")
    head_size: Width = option(32, "Width of each head.")
    memory: int = option(50, "Past steps that each layer attends to.", ge=1, le=100_000)
    feedforward: Width = option(32, "Hidden width of the feed-forward block.")
    gate_bias: Real = option(
        2.0, "How far the gates start towards passing their input through.", changes="training"
    )


CORES: dict[str, type[Options]] = {
    "none": CoreOptions,
    "lstm": LSTMOptions,
    "gru": GRUOptions,
    "mingru": MinGRUOptions,
    "gtrxl": GTrXLOptions,
}
