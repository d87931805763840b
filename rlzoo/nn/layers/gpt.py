"""GPT-2's transformer layer (Radford et al., 2019)."""

import math

from torch import Tensor, nn
from torch.nn import functional

from rlzoo.nn.layers.by_name import initialised

STD = 0.02


def gpt_linear(features: int, width: int, std: float = STD) -> nn.Linear:
    return initialised(nn.Linear(features, width), f"normal(0, {std})", "zeros")


class SelfAttention(nn.Module):
    """[N, tokens, size] -> the same. `visible` is bool [N or 1, 1, queries, keys]."""

    def __init__(self, size: int, heads: int, dropout: float, out_std: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query_key_value = gpt_linear(size, 3 * size)
        self.out = gpt_linear(size, size, out_std)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in self.query_key_value(x).chunk(3, -1)
        )
        dropout = self.dropout if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(query, key, value, visible, dropout)
        return self.out(mixed.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


class GPTLayer(nn.Module):
    """Attention and a feed-forward, each on the normed stream and added to it."""

    def __init__(self, size: int, heads: int, dropout: float, layers: int) -> None:
        super().__init__()
        # The stream sums two branches of each layer, and should start no larger for that.
        out_std = STD / math.sqrt(2 * layers)
        self.attention_norm = nn.LayerNorm(size)
        self.attention = SelfAttention(size, heads, dropout, out_std)
        self.feedforward_norm = nn.LayerNorm(size)
        self.feedforward = nn.Sequential(
            gpt_linear(size, 4 * size), nn.ReLU(), gpt_linear(4 * size, size, out_std)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), visible))
        return x + self.dropout(self.feedforward(self.feedforward_norm(x)))  # type: ignore[no-any-return]
