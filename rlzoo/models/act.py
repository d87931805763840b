"""ACT: a transformer that gives a chunk of actions, trained as a conditional VAE."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.encoders import build_encoder
from rlzoo.catalog.options.families import EnsembledChunkOptions, StyleOptions, TransformerOptions
from rlzoo.catalog.options.settings import OptionError, Settings
from rlzoo.contract.ports import Port, output
from rlzoo.models.act_layers import Cells, DecoderLayer, EncoderLayer, TokenLayout, sine_positions
from rlzoo.models.imitation import PADDING, TARGET, ChunkPolicy, training_noise
from rlzoo.models.zoo_model import Stage, TrainingStage
from rlzoo.nn.cores.windows import TemporalEnsemble
from rlzoo.nn.encoders.images import MapShape
from rlzoo.nn.layers.by_name import initialise
from rlzoo.torch_tools.tensors import (
    Constant,
    Inputs,
    Tensors,
    at_least_float32,
    cast,
    cleared,
)

STYLE_NOISE = "noise.style"


class ACT(ChunkPolicy):
    """Action Chunking with Transformers (Zhao et al., 2023).

    Each observation key is a token, or each cell of an image's map, and so is a latent style.
    Training infers the style from the demonstrated chunk; acting sets it to zero.
    """

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        chunk = _with_played(settings.group("chunk", EnsembledChunkOptions))
        super().__init__(chunk, context)
        options = settings.group("transformer", TransformerOptions)
        style = settings.group("style", StyleOptions)
        self.encoder = build_encoder(settings.groups["encoder"], context)
        self.tokens = TokenLayout(self.encoder, options, style)
        self.style_size, self.kl_weight = style.size, style.kl_weight
        self.infers_style = style.inferred
        widths = [style.size, *self.tokens.widths]
        self.transformer = Transformer(widths, self.tokens.maps, self.horizon, options)
        self.head = nn.Linear(options.width, self.layout.means)
        self.style: StyleEncoder | None = None
        if style.inferred and not context.inference_only:
            state = None if self.tokens.state is None else self.tokens.widths[self.tokens.state]
            self.style = StyleEncoder(state, *self.chunk_shape, style, options)
        self.ensemble: TemporalEnsemble | None = None
        if chunk.ensemble is not None and self.horizon > 1:
            self.ensemble = TemporalEnsemble(*self.chunk_shape, chunk.ensemble)
            self.exact_state = tuple(self.ensemble.shapes)

    def decode(self, style: Tensor | None, tokens: Sequence[Tensor]) -> Tensor:
        """The CVAE's decoder, which is the policy: a scaled chunk, [..., horizon, entries]."""
        if style is None:
            style = tokens[0].new_zeros(*tokens[0].shape[:-1], self.style_size)
        return at_least_float32(self.head(self.transformer(style, *tokens)))

    def encode_style(
        self, tokens: Sequence[Tensor], chunk: Tensor, padding: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The CVAE's encoder: the mean and log-variance of a demonstrated chunk's style."""
        encoder = self.present(self.style, "style encoder")
        state = None if self.tokens.state is None else tokens[self.tokens.state]
        mean, log_var = encoder(state, chunk, padding).chunk(2, -1)
        return mean, log_var

    def loss(self, tokens: Sequence[Tensor], inputs: Inputs) -> Tensors:
        """The L1 error of the reconstructed chunk, plus the weighted KL to a unit normal style."""
        padding = inputs[PADDING].bool() if PADDING in inputs else None
        target = cleared(self.scaled(at_least_float32(inputs[TARGET])), padding)
        style, outputs = None, {}
        if self.infers_style:
            mean, log_var = self.encode_style(tokens, target, padding)
            style = mean + (0.5 * log_var).exp() * training_noise(self, inputs, STYLE_NOISE, mean)
            mean, log_var = at_least_float32(mean), at_least_float32(log_var)
            outputs = {"style_mean": mean, "style_log_var": log_var}
        predicted = self.decode(style, tokens)
        loss = self.mean_error((predicted - cast(target, predicted.dtype)).abs(), inputs)
        if self.infers_style:
            kl = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum(-1)
            loss = loss + self.kl_weight * kl
        return outputs | {"predicted_chunk": self.unscaled(predicted), "loss": loss}

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        tokens = self.tokens.apart(self.encoder(inputs))
        outputs: Tensors = {}
        next_state: Tensors = {}
        if "act" in stages:
            chunk = self.decode(None, tokens)
            if self.ensemble is not None:
                chunk, next_state = self.ensemble(chunk, state, reset)
            outputs |= self.chunk_outputs(chunk)
        if "loss" in stages:
            outputs |= self.loss(tokens, inputs)
        return outputs, next_state

    def declare_stages(self) -> dict[str, Stage]:
        shapes: dict[str, tuple[int, ...]] = {"predicted_chunk": self.chunk_shape}
        noise = {}
        if self.infers_style:
            shapes |= dict.fromkeys(("style_mean", "style_log_var"), (self.style_size,))
            noise[STYLE_NOISE] = shapes["style_mean"]
        losses = [output(n, *shape, acting=False) for n, shape in (*shapes.items(), ("loss", ()))]
        planned = {} if self.ensemble is None else self.ensemble.shapes
        state = [Port(name, "state", shape) for name, shape in planned.items()]
        return {
            "encode": Stage(reads=self.observation),
            "act": Stage(self.chunk_ports, after=["encode"], state=state),
            "loss": TrainingStage(losses, ["encode"], [TARGET], noise=noise, parts=["style"]),
        }

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "actor", "style": "style"}


class Transformer(nn.Module):
    """[..., width] for each token, and then any maps, joined -> [..., horizon, options.width]"""

    def __init__(
        self, widths: list[int], maps: list[MapShape], horizon: int, options: TransformerOptions
    ) -> None:
        super().__init__()
        if options.width % options.heads:
            raise OptionError(
                f"transformer.heads={options.heads} must divide transformer.width={options.width}.",
                "transformer.heads",
            )
        self.tokens = nn.ModuleList(nn.Linear(width, options.width) for width in widths)
        self.cells = Cells(maps, options.width) if maps else None
        self.positions = nn.Embedding(len(widths), options.width)
        self.encoder = nn.ModuleList(EncoderLayer(options) for _ in range(options.encoder_layers))
        self.encoder_norm = nn.LayerNorm(options.width) if options.pre_norm else None
        self.queries = nn.Parameter(torch.randn(horizon, options.width))
        self.decoder = nn.ModuleList(DecoderLayer(options) for _ in range(options.decoder_layers))
        self.norm = nn.LayerNorm(options.width)
        # The decoder starts from zeros, so a norm that comes first has nothing to scale.
        self.inert_parts = ["decoder.0.attention.norm.weight"] if options.pre_norm else []
        for weight in (*self.encoder.parameters(), *self.decoder.parameters()):
            if weight.dim() > 1:
                initialise(weight, "xavier_uniform")

    def forward(self, *parts: Tensor) -> Tensor:
        tokens = torch.stack([token(x) for token, x in zip(self.tokens, parts, strict=False)], -2)
        positions = self.positions(torch.arange(len(self.tokens), device=tokens.device))
        if self.cells is not None:
            tokens = torch.cat([tokens, self.cells(parts[-1])], -2)
            positions = torch.cat([positions, cast(self.cells.positions.on(tokens), tokens.dtype)])
        encoded = tokens.flatten(0, -3)
        for layer in self.encoder:
            encoded = layer(encoded, positions)
        if self.encoder_norm is not None:
            encoded = self.encoder_norm(encoded)
        x = encoded.new_zeros(encoded.shape[0], *self.queries.shape)
        for layer in self.decoder:
            x = layer(x, self.queries, encoded, positions)
        y: Tensor = self.norm(x)
        return y.reshape(*tokens.shape[:-2], *self.queries.shape)


class StyleEncoder(nn.Module):
    """[..., state], [..., horizon, entries] -> [..., the mean and the log-variance of the style]"""

    def __init__(
        self,
        state: int | None,
        horizon: int,
        entries: int,
        style: StyleOptions,
        own: TransformerOptions,
    ) -> None:
        super().__init__()
        self.summary = nn.Parameter(torch.randn(own.width))
        self.state = None if state is None else nn.Linear(state, own.width)
        self.action = nn.Linear(entries, own.width)
        self.layers = nn.ModuleList(EncoderLayer(own) for _ in range(style.layers))
        self.norm = nn.LayerNorm(own.width) if own.pre_norm else None
        self.out = nn.Linear(own.width, 2 * style.size)
        #: How many tokens come before the actions.
        self.leading = 1 if state is None else 2
        self.positions = Constant(sine_positions(np.arange(self.leading + horizon), own.width))

    def forward(self, state: Tensor | None, actions: Tensor, padding: Tensor | None) -> Tensor:
        tokens = [] if self.state is None else [self.state(state).unsqueeze(-2)]
        tokens.append(self.action(cast(actions, self.summary.dtype)))
        x = torch.cat([self.summary.expand_as(tokens[0][..., :1, :]), *tokens], -2).flatten(0, -3)
        if padding is not None:
            padding = nn.functional.pad(padding.flatten(0, -2), (self.leading, 0))
        positions = cast(self.positions.on(x), x.dtype)
        for layer in self.layers:
            x = layer(x, positions, padding)
        summary = x[:, 0].reshape(*actions.shape[:-2], -1)
        style: Tensor = self.out(summary if self.norm is None else self.norm(summary))
        return style


def _with_played(chunk: EnsembledChunkOptions) -> EnsembledChunkOptions:
    if chunk.ensemble is None:
        return chunk
    if chunk.played not in (None, 1):
        raise OptionError(
            f"chunk.ensemble runs the network at every step, but chunk.played is {chunk.played}. "
            "Set chunk.played=1.",
            "chunk.played",
        )
    return chunk.model_copy(update={"played": 1})
