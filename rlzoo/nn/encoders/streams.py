"""Streams for text, category codes and 1-D signals, and RLlib's fusion of streams."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo import limits
from rlzoo.errors import RlzooError
from rlzoo.nn.encoders.inputs import Values, channels_last
from rlzoo.nn.encoders.sets import pooled
from rlzoo.nn.layers.dense import FeatureModule, Stack, unless_empty
from rlzoo.spaces.images import ImageLayout
from rlzoo.spaces.leaves import Leaf, stated_bounds
from rlzoo.spaces.ragged import PaddedText
from rlzoo.torch_tools.tensors import Constant, cleared, flatten_last


class TextStream(FeatureModule):
    """Token and position embeddings, a dense layer, and the mean over the text.

    [..., tokens] -> [..., width]
    """

    def __init__(self, text: PaddedText, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(text.count + 1, width)
        self.places = nn.Parameter(torch.randn(text.limit, width))
        self.mix = nn.Linear(width, width)
        self.width = width

    def forward(self, tokens: Tensor) -> Tensor:
        padding = (tokens < 1) | (tokens >= self.table.num_embeddings)
        x = self.table(cleared(tokens.long(), padding)) + self.places
        # Without the ReLU, the mean would forget which token stood where.
        return pooled(torch.relu(self.mix(x)), padding, "mean")


class Codes(FeatureModule):
    """[..., *shape] -> [..., size * width]. Each channel has its own embeddings of the codes."""

    def __init__(self, leaf: Leaf, layout: ImageLayout | None, width: int) -> None:
        super().__init__()
        self.axes, self.width = len(leaf.shape), leaf.size * width
        self.channels_first = layout is not None and layout.order == "chw"
        channel = self.axes - (3 if self.channels_first else 1) if self.axes > 2 else None
        cells = tuple(axis for axis in range(self.axes) if axis != channel)
        low, high = (np.broadcast_to(bound, leaf.shape) for bound in stated_bounds(leaf))
        low, high = low.min(cells, keepdims=True), high.max(cells, keepdims=True)
        counts = np.floor(high) - np.ceil(low) + 1
        if not math.isfinite(rows := counts.sum()):
            raise RlzooError(f"encoder.codes needs finite bounds, and {leaf.key('obs')} has none.")
        limits.within(int(rows), limits.WIDTH, f"the number of codes in {leaf.key('obs')}")
        self.low, self.high = Constant(np.ceil(low), "int64"), Constant(np.floor(high), "int64")
        self.shift = Constant(counts.cumsum().reshape(low.shape) - counts - np.ceil(low), "int64")
        self.table = nn.Embedding(int(rows), width)

    def embedded(self, x: Tensor) -> Tensor:
        """[..., *shape, width], with zeros for a code outside the space."""
        x = x.long()
        outside = (x < self.low.on(x)) | (x > self.high.on(x))
        return cleared(self.table(cleared(x + self.shift.on(x), outside)), outside)

    def forward(self, x: Tensor) -> Tensor:
        return flatten_last(self.embedded(x), self.axes + 1)


class CodeMap(Codes):
    """[..., *shape] -> [N, channels * width, height, width], for convs."""

    def __init__(self, leaf: Leaf, layout: ImageLayout, width: int) -> None:
        super().__init__(leaf, layout, width)
        self.layout = ImageLayout(
            "hwc", layout.height, layout.width, layout.colours * width, layout.frames
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedded(x)
        x = x.movedim(-4, -2) if self.channels_first else x
        return channels_last(x, self.layout).permute(0, 3, 1, 2)


class SignalNorm(nn.LayerNorm):
    """Layer norm over the channels of each position."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.transpose(1, 2)).transpose(1, 2)


class SignalStream(FeatureModule):
    """1-D convs on a signal whose two axes are `shape`: [..., *signal] -> [..., width]."""

    def __init__(
        self,
        values: Values,
        shape: tuple[int, int],
        channels_last: bool,
        convs: Sequence[nn.Module],
        flatten: Literal["hwc", "chw", "mean"],
        dense: Stack,
    ) -> None:
        super().__init__()
        self.values, self.convs, self.dense = values, nn.Sequential(*convs), unless_empty(dense)
        self.shape, self.channels_last = shape, channels_last
        self.order, self.width = flatten, dense.width

    def forward(self, signal: Tensor) -> Tensor:
        x = self.values(signal).reshape(-1, *self.shape)
        x = self.convs(x.transpose(1, 2) if self.channels_last else x)
        if self.order == "mean":
            x = x.mean(2)
        else:
            x = (x.transpose(1, 2) if self.order == "hwc" else x).flatten(1)
        x = x.reshape(*signal.shape[: -self.values.axes], x.shape[1])
        return x if self.dense is None else self.dense(x)


class Fusion(nn.ModuleList, FeatureModule):
    """Dense blocks. Each after the first reads the output before it and the joined streams."""

    def __init__(self, blocks: Sequence[Stack]) -> None:
        super().__init__(blocks)
        self.width = blocks[-1].width

    def forward(self, joined: Tensor) -> Tensor:
        x = joined
        for number, block in enumerate(self):
            x = block(torch.cat([x, joined], -1) if number else joined)
        return x
