"""ACT: a transformer that gives a chunk of actions, trained as a conditional VAE."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.encoders import build_encoder
from rlzoo.catalog.options.families import ChunkOptions, StyleOptions, TransformerOptions
from rlzoo.catalog.options.settings import OptionError, Settings
from rlzoo.contract.ports import output
from rlzoo.models.imitation import PADDING, TARGET, ChunkPolicy, training_noise
from rlzoo.models.zoo_model import Stage, TrainingStage
from rlzoo.nn.encoders.encoder import Encoder, ObservationEncoder
from rlzoo.nn.layers.by_name import initialise
from rlzoo.nn.layers.dense import FeatureModule
from rlzoo.torch_tools.tensors import (
    Constant,
    Inputs,
    Tensors,
    at_least_float32,
    cast,
    cleared,
    split,
)

STYLE_NOISE = "noise.style"


class ACT(ChunkPolicy):
    """Action Chunking with Transformers (Zhao et al., 2023).

    Each observation key is a token, and so is a latent style. Training infers the style
    from the demonstrated chunk; acting sets it to zero.
    """

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(settings.group("chunk", ChunkOptions), context)
        options = settings.group("transformer", TransformerOptions)
        style = settings.group("style", StyleOptions)
        if options.width % options.heads:
            raise OptionError(
                f"transformer.heads={options.heads} must divide transformer.width={options.width}.",
                "transformer.heads",
            )
        self.encoder = build_encoder(settings.groups["encoder"], context)
        self.widths, self.state_token = _tokens_of(self.encoder)
        self.style_size, self.kl_weight = style.size, style.kl_weight
        self.transformer = Transformer([style.size, *self.widths], self.horizon, options)
        self.head = nn.Linear(options.width, self.layout.means)
        self.style: StyleEncoder | None = None
        if not context.inference_only:
            state = self.widths[self.state_token]
            self.style = StyleEncoder(state, *self.chunk_shape, style, options)

    def decode(self, style: Tensor, tokens: Sequence[Tensor]) -> Tensor:
        """The CVAE's decoder, which is the policy: a scaled chunk, [..., horizon, entries]."""
        return at_least_float32(self.head(self.transformer(style, *tokens)))

    def encode_style(
        self, tokens: Sequence[Tensor], chunk: Tensor, padding: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The CVAE's encoder: the mean and log-variance of a demonstrated chunk's style."""
        encoder = self.present(self.style, "style encoder")
        mean, log_var = encoder(tokens[self.state_token], chunk, padding).chunk(2, -1)
        return mean, log_var

    def loss(self, tokens: Sequence[Tensor], inputs: Inputs) -> Tensors:
        """The L1 error of the reconstructed chunk, plus the weighted KL to a unit normal style."""
        padding = inputs[PADDING].bool() if PADDING in inputs else None
        target = cleared(self.scaled(at_least_float32(inputs[TARGET])), padding)
        mean, log_var = self.encode_style(tokens, target, padding)
        noise = training_noise(self, inputs, STYLE_NOISE, mean)
        predicted = self.decode(mean + (0.5 * log_var).exp() * noise, tokens)
        mean, log_var = at_least_float32(mean), at_least_float32(log_var)
        kl = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum(-1)
        error = self.mean_error((predicted - cast(target, predicted.dtype)).abs(), inputs)
        return {
            "style_mean": mean,
            "style_log_var": log_var,
            "predicted_chunk": self.unscaled(predicted),
            "loss": error + self.kl_weight * kl,
        }

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        tokens = split(self.encoder(inputs), self.widths)
        outputs: Tensors = {}
        if "act" in stages:
            no_style = tokens[0].new_zeros(*tokens[0].shape[:-1], self.style_size)
            outputs |= self.chunk_outputs(self.decode(no_style, tokens))
        if "loss" in stages:
            outputs |= self.loss(tokens, inputs)
        return outputs, {}

    def declare_stages(self) -> dict[str, Stage]:
        style = (self.style_size,)
        shapes = {"predicted_chunk": self.chunk_shape, "style_mean": style, "style_log_var": style}
        losses = [output(n, *shape, acting=False) for n, shape in (*shapes.items(), ("loss", ()))]
        return {
            "encode": Stage(reads=self.observation),
            "act": Stage(self.chunk_ports, after=["encode"]),
            "loss": TrainingStage(
                losses, ["encode"], [TARGET], noise={STYLE_NOISE: style}, parts=["style"]
            ),
        }

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "actor", "style": "style"}


class Transformer(nn.Module):
    """[..., width] for each token -> [..., horizon, options.width]"""

    def __init__(self, widths: list[int], horizon: int, options: TransformerOptions) -> None:
        super().__init__()
        self.tokens = nn.ModuleList(nn.Linear(width, options.width) for width in widths)
        self.positions = nn.Embedding(len(widths), options.width)
        self.encoder = nn.ModuleList(EncoderLayer(options) for _ in range(options.encoder_layers))
        self.queries = nn.Parameter(torch.randn(horizon, options.width))
        self.decoder = nn.ModuleList(DecoderLayer(options) for _ in range(options.decoder_layers))
        self.norm = nn.LayerNorm(options.width)
        for weight in (*self.encoder.parameters(), *self.decoder.parameters()):
            if weight.dim() > 1:
                initialise(weight, "xavier_uniform")

    def forward(self, *parts: Tensor) -> Tensor:
        tokens = torch.stack([token(x) for token, x in zip(self.tokens, parts, strict=True)], -2)
        encoded = tokens.flatten(0, -3)
        positions = self.positions(torch.arange(len(parts), device=encoded.device))
        for layer in self.encoder:
            encoded = layer(encoded, positions)
        x = encoded.new_zeros(encoded.shape[0], *self.queries.shape)
        for layer in self.decoder:
            x = layer(x, self.queries, encoded, positions)
        y: Tensor = self.norm(x)
        return y.reshape(*tokens.shape[:-2], *self.queries.shape)


class StyleEncoder(nn.Module):
    """[..., state], [..., horizon, entries] -> [..., the mean and the log-variance of the style]"""

    def __init__(
        self, state: int, horizon: int, entries: int, style: StyleOptions, own: TransformerOptions
    ) -> None:
        super().__init__()
        self.summary = nn.Parameter(torch.randn(own.width))
        self.state = nn.Linear(state, own.width)
        self.action = nn.Linear(entries, own.width)
        self.layers = nn.ModuleList(EncoderLayer(own) for _ in range(style.layers))
        self.out = nn.Linear(own.width, 2 * style.size)
        columns = np.arange(own.width)
        angles = np.arange(2 + horizon)[:, None] / 10_000 ** (2 * (columns // 2) / own.width)
        self.positions = Constant(np.where(columns % 2, np.cos(angles), np.sin(angles)))

    def forward(self, state: Tensor, actions: Tensor, padding: Tensor | None) -> Tensor:
        first = self.state(state).unsqueeze(-2)
        tokens = [self.summary.expand_as(first), first, self.action(cast(actions, first.dtype))]
        x = torch.cat(tokens, -2).flatten(0, -3)
        if padding is not None:
            padding = nn.functional.pad(padding.flatten(0, -2), (2, 0))
        positions = cast(self.positions.on(x), x.dtype)
        for layer in self.layers:
            x = layer(x, positions, padding)
        style: Tensor = self.out(x[:, 0].reshape(*state.shape[:-1], -1))
        return style


class EncoderLayer(nn.Module):
    """[N, tokens, width] -> the same. Positions are added to queries and keys, never to values."""

    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        self.attention = Attention(options)
        self.feed_forward = FeedForward(options)

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor | None = None) -> Tensor:
        y: Tensor = self.feed_forward(self.attention(x, positions, x, positions, padding))
        return y


class DecoderLayer(nn.Module):
    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        self.attention = Attention(options)
        self.cross_attention = Attention(options)
        self.feed_forward = FeedForward(options)

    def forward(self, x: Tensor, queries: Tensor, encoded: Tensor, positions: Tensor) -> Tensor:
        x = self.attention(x, queries, x, queries)
        y: Tensor = self.feed_forward(self.cross_attention(x, queries, encoded, positions))
        return y


class Attention(nn.Module):
    """Adds to `x` what it reads from `source`, and normalises the sum."""

    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        width, rate = options.width, options.dropout
        self.heads = nn.MultiheadAttention(width, options.heads, rate, batch_first=True)
        self.dropout = nn.Dropout(rate)
        self.norm = nn.LayerNorm(width)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        source: Tensor,
        source_positions: Tensor,
        padding: Tensor | None = None,
    ) -> Tensor:
        queries, keys = x + positions, source + source_positions
        read, _ = self.heads(queries, keys, source, padding, need_weights=False)
        y: Tensor = self.norm(x + self.dropout(read))
        return y


class FeedForward(nn.Module):
    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(options.width, options.feed_forward),
            nn.ReLU(),
            nn.Dropout(options.dropout),
            nn.Linear(options.feed_forward, options.width),
            nn.Dropout(options.dropout),
        )
        self.norm = nn.LayerNorm(options.width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(x + self.layers(x))
        return y


def _tokens_of(encoder: ObservationEncoder) -> tuple[list[int], int]:
    """The widths of the tokens in its features, and the place of the one that the style reads.

    That is the key called state, or else the first of those with the fewest axes.
    """
    if not isinstance(encoder, Encoder) or encoder.dense is not None:
        return [encoder.width], 0
    ranks = [(leaf.name != "state", max(len(leaf.shape), 1)) for leaf in encoder.leaves]
    widths = [stream.width for stream in encoder.streams if isinstance(stream, FeatureModule)]
    return widths, ranks.index(min(ranks))
