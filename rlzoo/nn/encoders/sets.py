"""Sets of elements, whose order and padding change nothing."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlzoo.nn.encoders.inputs import Embed, Flat, OneHot, Values
from rlzoo.nn.layers.dense import FeatureModule, Stack
from rlzoo.torch_tools.tensors import cleared, join


class SetStream(FeatureModule):
    """The arrays of a set, [..., elements, *shape] each, and any mask -> [..., width].

    `inputs` names them, the mask last. `marks` is what the mask is true for: "elements",
    "padding", or "" without a mask.
    """

    def __init__(
        self,
        inputs: Sequence[str],
        marks: str,
        parts: Sequence[Flat | OneHot | Embed],
        network: "DeepSet | SetTransformer",
    ) -> None:
        super().__init__()
        self.inputs, self.marks, self.element_axes = inputs, marks, parts[0].axes
        self.parts = nn.ModuleList(parts)
        self.network = network
        self.width = network.width

    def forward(self, *arrays: Tensor) -> Tensor:
        padding = self._padding(arrays)
        # Cleared first, since even a zero weight lets NaN through.
        x = join([cleared(part(x), padding) for part, x in zip(self.parts, arrays, strict=False)])
        features: Tensor = self.network(x, padding)
        return features

    def observe(self, *arrays: Tensor) -> None:
        padding = self._padding(arrays)
        for part, x in zip(self.parts, arrays, strict=False):
            if isinstance(part, Values) and (real := x if padding is None else x[~padding]).numel():
                part.observe(real)

    def _padding(self, arrays: Sequence[Tensor]) -> Tensor | None:
        if not self.marks:
            return None
        # A mask may be a column.
        flags = arrays[-1].bool()
        if flags.dim() > arrays[0].dim() - self.element_axes:
            flags = flags.squeeze(-1)
        return flags if self.marks == "padding" else ~flags


class DeepSet(nn.Module):
    """Dense layers on each element, then pooling (Zaheer et al., 2017). An empty set gives zeros.

    [..., elements, features] -> [..., width]
    """

    def __init__(self, features: int, hiddens: Sequence[int], pooling: str) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width in hiddens:
            layers += [nn.Linear(features, width), nn.ReLU()]
            features = width
        self.each = Stack(layers[:-1], features)
        self.linear_parts = (f"each.{len(layers) - 2}",)
        self.pooling, self.width = pooling, features

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        return pooled(self.each(x), padding, self.pooling)


def pooled(x: Tensor, padding: Tensor | None, pooling: str) -> Tensor:
    """The mean, sum or max of [..., elements, features] over the real elements."""
    if padding is None:
        return {"mean": torch.mean, "sum": torch.sum, "max": torch.amax}[pooling](x, -2)  # type: ignore[operator, no-any-return]
    count = (~padding).to(x.dtype).sum(-1, keepdim=True)
    if pooling == "max":
        largest = x.masked_fill(padding.unsqueeze(-1), torch.finfo(x.dtype).min).amax(-2)
        return largest.masked_fill(count == 0, 0)
    total = cleared(x, padding).sum(-2)
    return total if pooling == "sum" else total / count.clamp(min=1)


class AttentionBlock(nn.Module):
    """Queries attend to a context (MAB in Lee et al., 2019).

    [..., queries, features], [..., elements, features] -> [..., queries, width]
    """

    def __init__(self, queries: int, context: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(queries, width)
        self.key = nn.Linear(context, width)
        self.value = nn.Linear(context, width)
        self.out = nn.Linear(width, width)
        # By the whole width, as the authors do, and not by a head's.
        self.scale = 1 / math.sqrt(width)

    def forward(self, queries: Tensor, context: Tensor, padding: Tensor | None = None) -> Tensor:
        q = self.query(queries)
        k, v = self._by_head(self.key(context)), self._by_head(self.value(context))
        scores = self._by_head(q * self.scale) @ k.transpose(-1, -2)
        if padding is None:
            # Flat, since torch.compile fails to fuse attention that has several leading axes.
            weights = scores.flatten(0, -2).softmax(-1).view_as(scores)
        else:
            hidden = padding[..., None, None, :]
            weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1)
            # An empty set would otherwise attend evenly to its padding.
            weights = weights.masked_fill(hidden, 0)
        x: Tensor = q + (weights @ v).transpose(-2, -3).flatten(-2)
        return x + torch.relu(self.out(x))

    def _by_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (self.heads, -1)).transpose(-2, -3)


class AttentionPool(nn.Module):
    """Learned vectors attend to a set: [..., elements, features] -> [..., count, width]."""

    def __init__(self, count: int, features: int, width: int, heads: int) -> None:
        super().__init__()
        # The authors' tensor has a leading axis of 1, which decides Xavier's fans.
        start = nn.init.xavier_uniform_(torch.empty(1, count, width))
        self.points = nn.Parameter(start[0])
        self.attend = AttentionBlock(width, features, width, heads)

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        summary: Tensor = self.attend(self.points.expand(*x.shape[:-2], -1, -1), x, padding)
        return summary


class InducedLayer(nn.Module):
    """Each element attends to a summary of the set, at a cost that is linear in their number."""

    def __init__(self, features: int, width: int, heads: int, points: int) -> None:
        super().__init__()
        self.summary = AttentionPool(points, features, width, heads)
        self.attend = AttentionBlock(features, width, width, heads)

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        elements: Tensor = self.attend(x, self.summary(x, padding))
        return elements


class SetTransformer(nn.Module):
    """Induced layers, pooling by one seed, and two blocks on that token (Lee et al., 2019).

    [..., elements, features] -> [..., width]
    """

    def __init__(self, features: int, width: int, heads: int, layers: int, points: int) -> None:
        super().__init__()
        self.width = width
        sizes = [features] + [width] * (layers - 1)
        self.induced = nn.ModuleList(InducedLayer(size, width, heads, points) for size in sizes)
        self.pool = AttentionPool(1, width, width, heads)
        self.blocks = nn.ModuleList(AttentionBlock(width, width, width, heads) for _ in range(2))
        #: Attention to a single token does not depend on its key. The authors count these too.
        self.inert_parts = [f"blocks.{number}.key" for number in range(len(self.blocks))]
        if points == 1:
            self.inert_parts += [f"induced.{number}.attend.key" for number in range(len(sizes))]

    def forward(self, x: Tensor, padding: Tensor | None) -> Tensor:
        for layer in self.induced:
            x = layer(x, padding)
        token: Tensor = self.pool(x, padding)
        for block in self.blocks:
            token = block(token, token)
        return token.squeeze(-2)
