"""Text and grids of category codes, through embeddings."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo import limits
from rlzoo.errors import RlzooError
from rlzoo.nn.encoders.inputs import channels_last
from rlzoo.nn.encoders.sets import pooled
from rlzoo.spaces.images import Layout
from rlzoo.spaces.leaves import Leaf, stated_bounds
from rlzoo.spaces.ragged import Tokens
from rlzoo.torch_tools.tensors import Constant, cleared, flatten_last


class TextStream(nn.Module):
    """Each token's embedding plus its place's, a dense layer, and the mean over the text.

    [..., tokens] -> [..., width]
    """

    def __init__(self, text: Tokens, width: int) -> None:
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


class Codes(nn.Module):
    """[..., *shape] -> [..., size * width]. Cells share their rows; each channel has its own."""

    def __init__(self, leaf: Leaf, layout: Layout | None, width: int) -> None:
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

    def __init__(self, leaf: Leaf, layout: Layout, width: int) -> None:
        super().__init__(leaf, layout, width)
        self.layout = Layout(
            "hwc", layout.height, layout.width, layout.colours * width, layout.frames
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedded(x)
        x = x.movedim(-4, -2) if self.channels_first else x
        return channels_last(x, self.layout).permute(0, 3, 1, 2)
