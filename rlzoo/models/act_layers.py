"""ACT's tokens, and the layers of its transformers, which are DETR's (Carion et al., 2020)."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo.catalog.options.families import StyleOptions, TransformerOptions
from rlzoo.catalog.options.settings import OptionError
from rlzoo.errors import shorten
from rlzoo.nn.encoders.encoder import Encoder, ObservationEncoder
from rlzoo.nn.encoders.images import ImageStream, MapShape
from rlzoo.nn.layers.by_name import optional_activation
from rlzoo.spaces.leaves import Leaf
from rlzoo.torch_tools.tensors import Array, Constant, join, split

T = TypeVar("T")


class TokenLayout:
    """Which parts of the encoder's features are a token each, and which a map of tokens."""

    def __init__(
        self, encoder: ObservationEncoder, options: TransformerOptions, style: StyleOptions
    ) -> None:
        # An encoder that mixes the keys gives one token for them all.
        parts: list[tuple[Leaf | None, Any]] = [(None, encoder)]
        if isinstance(encoder, Encoder) and encoder.dense is None:
            parts = list(zip(encoder.leaves, encoder.streams, strict=True))
        self._sizes = [stream.width for _, stream in parts]
        self._are_maps = [options.cell_tokens and _gives_cells(stream) for _, stream in parts]
        if options.cell_tokens and not any(self._are_maps):
            raise OptionError(
                "transformer.cell_tokens needs the last map of an image as it is: "
                "encoder.flatten=hwc, with no dense layer after it.",
                "transformer.cell_tokens",
            )
        tokens, maps = self._sorted(parts)
        #: The width of each token, and the shape of each map.
        self.widths: list[int] = [stream.width for _, stream in tokens]
        self.maps: list[MapShape] = [stream.convs.shape for _, stream in maps]
        #: The place of the token that the style encoder reads.
        self.state = _state_place([leaf for leaf, _ in tokens], style.reads)

    def apart(self, features: Tensor) -> list[Tensor]:
        """Each token's features, and then those of any maps as one."""
        tokens, maps = self._sorted(split(features, self._sizes))
        return [*tokens, join(maps)] if maps else tokens

    def _sorted(self, parts: Sequence[T]) -> tuple[list[T], list[T]]:
        pairs = list(zip(parts, self._are_maps, strict=True))
        return [x for x, is_map in pairs if not is_map], [x for x, is_map in pairs if is_map]


def _gives_cells(stream: nn.Module) -> bool:
    return isinstance(stream, ImageStream) and stream.order == "hwc" and stream.dense is None


def _state_place(leaves: list[Leaf | None], named: list[str] | None) -> int | None:
    if named is None:
        ranks = [(x.name != "state", max(len(x.shape), 1)) if x else (True, 1) for x in leaves]
        return ranks.index(min(ranks)) if ranks else None
    names = [leaf.name or "obs" for leaf in leaves if leaf]
    if named and named[0] not in names:
        raise OptionError(
            f"style.reads names {shorten(named[0])!r}, which has no token of its own. Those that "
            f"have: {', '.join(names) or 'none'}.",
            "style.reads",
        )
    return names.index(named[0]) if named else None


class Cells(nn.Module):
    """The cells of all maps as tokens: [..., cells * channels] -> [..., cells, width]"""

    def __init__(self, maps: list[MapShape], width: int) -> None:
        super().__init__()
        if width % 4:
            raise OptionError(
                "transformer.cell_tokens needs a transformer.width that is a multiple of 4.",
                "transformer.width",
            )
        self.token = nn.Linear(maps[0][0], width)
        self.positions = Constant(np.concatenate([cell_positions(*x[1:], width) for x in maps]))

    def forward(self, maps: Tensor) -> Tensor:
        y: Tensor = self.token(torch.unflatten(maps, -1, (-1, self.token.in_features)))
        return y


class EncoderLayer(nn.Module):
    """[N, tokens, width] -> the same. Positions are added to queries and keys, never to values."""

    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        self.attention = Attention(options)
        self.feed_forward = FeedForward(options)

    def forward(self, x: Tensor, positions: Tensor, padding: Tensor | None = None) -> Tensor:
        y: Tensor = self.feed_forward(self.attention(x, positions, padding=padding))
        return y


class DecoderLayer(nn.Module):
    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        self.attention = Attention(options)
        self.cross_attention = Attention(options)
        self.feed_forward = FeedForward(options)

    def forward(self, x: Tensor, queries: Tensor, encoded: Tensor, positions: Tensor) -> Tensor:
        x = self.attention(x, queries)
        y: Tensor = self.feed_forward(self.cross_attention(x, queries, (encoded, positions)))
        return y


class Attention(nn.Module):
    """Adds to `x` what it reads from itself, or from a `source` of tokens and their positions."""

    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        width, rate = options.width, options.dropout
        self.heads = nn.MultiheadAttention(width, options.heads, rate, batch_first=True)
        self.dropout = nn.Dropout(rate)
        self.norm, self.pre_norm = nn.LayerNorm(width), options.pre_norm

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        source: tuple[Tensor, Tensor] | None = None,
        padding: Tensor | None = None,
    ) -> Tensor:
        own = self.norm(x) if self.pre_norm else x
        values, places = source or (own, positions)
        read, _ = self.heads(own + positions, values + places, values, padding, need_weights=False)
        x = x + self.dropout(read)
        y: Tensor = x if self.pre_norm else self.norm(x)
        return y


class FeedForward(nn.Module):
    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(options.width, options.feed_forward),
            optional_activation(options.activation) or nn.Identity(),
            nn.Dropout(options.dropout),
            nn.Linear(options.feed_forward, options.width),
            nn.Dropout(options.dropout),
        )
        self.norm, self.pre_norm = nn.LayerNorm(options.width), options.pre_norm

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.layers(self.norm(x) if self.pre_norm else x)
        y: Tensor = x if self.pre_norm else self.norm(x)
        return y


def sine_positions(places: Array, width: int) -> Array:
    """[places] -> [places, width]: a sine and a cosine at each of width / 2 frequencies."""
    columns = np.arange(width)
    angles = places[:, None] / 10_000 ** (2 * (columns // 2) / width)
    return np.where(columns % 2, np.cos(angles), np.sin(angles))


def cell_positions(rows: int, columns: int, width: int) -> Array:
    """[rows * columns, width]: a cell's row and then its column, each as a share of a turn."""
    row, column = np.indices((rows, columns)).reshape(2, -1) + 1
    turns = row / (rows + 1e-6), column / (columns + 1e-6)
    return np.concatenate([sine_positions(2 * np.pi * x, width // 2) for x in turns], 1)
