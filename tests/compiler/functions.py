"""What users' networks do to a tensor, by group. Each takes [2, 4, 6, 6] and some layers."""

import torch
from torch import nn
from torch.nn import functional as F


def index(x, length):
    return (x.abs() * 7).long() % length


def assigned(x):
    y = x.clone()
    y[:, 1:3, ::2] = 2 * x[:, :2, :3]
    return y


FUNCTIONS = {
    "pointwise": [
        *(torch.sin, torch.cos, torch.atan, torch.sinh, torch.cosh, torch.asinh, torch.erf),
        *(torch.floor, torch.ceil, torch.round, torch.sign, torch.trunc, torch.expm1, torch.frac),
        *(F.celu, F.selu, F.gelu, F.silu, F.mish, F.softsign, F.softplus, F.hardswish, F.relu6),
        *(F.hardsigmoid, F.hardtanh, F.hardshrink, F.softshrink, F.tanhshrink, F.logsigmoid),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.leaky_relu(x, 0.2) + F.threshold(x, 0.3, -1) + F.elu(x, 0.4),
        lambda x: (
            1e-8 / (x.round() + 1e-8) + 1e3 * (x.round() * 0.99999 - x.round()).round(decimals=4)
        ),
        lambda x: F.glu(x, 1),
        lambda x: x.abs().log() + x.abs().log1p() + x.abs().log2() + (x.abs() + 1).rsqrt(),
        lambda x: x.tanh().asin() + x.tanh().acos() + (0.9 * x.tanh()).atanh() + x.tanh().tan(),
        lambda x: x.abs() ** 1.5 + 2**x + x**3 + (x.abs() + 1) ** -2,
        lambda x: x % 0.7 + x.fmod(-0.7) + x // 0.3,
        lambda x: torch.atan2(x, x.flip(1)) + torch.lerp(x, x.flip(2), 0.3),
        lambda x: torch.nan_to_num(1 / x.round()).clamp(-9, 9) + x.isinf() + x.isfinite(),
    ],
    "whole numbers": [
        lambda x: (5 * x).long() % 3 + (5 * x).long() // 2 + (5 * x).int().abs() ** 2,
        lambda x: ((5 * x).long() & 6) | (~(3 * x).long() ^ 1),
        lambda x: (index(x, 5) << 2) + (index(x, 9) >> 1),
        lambda x: ((x > 0) & (x < 1) | (x == 0)) ^ (x <= -1),
        lambda x: (x > 1).any(1) & (x > -2).all(1),
        lambda x: (x > 0).sum((1, 3)) + (x.abs() * 50).to(torch.uint8).amax((1, 3)),
        lambda x: F.one_hot(index(x[:, 0, 0], 5), 5),
        lambda x: (x.double() * 1e-3 + 1).log() * 1e3,
    ],
    "reductions": [
        lambda x: x.sum(1) + x.mean(1) + x.prod(1) + x.amin(1) + x.max(1).values,
        lambda x: x.var((1, 2)) + x.std((1, 2)) + x.logsumexp((1, 2)),
        lambda x: x.norm(dim=1) + x.norm(1, 1) + F.normalize(x, dim=1)[:, 0],
        lambda x: x.argmax(1) + x.argmin(1) + x.min(1).indices,
        lambda x: x.softmax(2) + x.log_softmax(1) + x.cumsum(3),
        lambda x: torch.cat([part.float() for part in x.topk(3, 2)], 2),
        lambda x: x.sort(1).values + x.argsort(3, descending=True),
        lambda x: F.cosine_similarity(x, x.flip(2)),
    ],
    "indexing": [
        *(torch.tril, lambda x: x.triu(1), assigned),
        lambda x: x.roll(2, 2) + x.flip((1, 3)),
        lambda x: x.repeat(1, 2, 1, 2)[:, 1::3, -4:, 3:-2],
        lambda x: x.repeat_interleave(2, 1),
        lambda x: torch.stack(x.unbind(1)[::-1], -1),
        lambda x: torch.cat(x.split([1, 3, 2], 2)[::-1], 2) + torch.cat(x.chunk(4, 3), 3),
        lambda x: x.gather(2, index(x[:, :3, :2], 6)),
        lambda x: x.scatter(1, x.argmax(1, True), 9.0) + x.scatter_add(3, index(x, 6), x),
        lambda x: x[torch.arange(2), index(x[:, 0, 0, 0], 4)],
        lambda x: x[:, [3, 0, 0]] + x.index_select(1, torch.tensor([1, 2, 3])),
        lambda x: x.masked_fill(x < 0, -1).diagonal(0, 2, 3),
        lambda x: x.unfold(3, 3, 2),
        lambda x: F.pad(x, (1, 2, -1, 1), value=3) + F.pad(x, (1, 2, 0, 0), "reflect"),
        lambda x: F.pad(x, (2, 1, 1, 0), "replicate") + F.pad(x, (2, 1, 1, 0), "circular"),
        lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 3),
    ],
    "images": [
        lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True) + F.avg_pool2d(x, 3, 2, ceil_mode=True),
        lambda x: F.max_pool2d(x, 2, 1, 1, 2) + F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        lambda x: F.adaptive_avg_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 1),
        lambda x: F.max_pool1d(x[:, 0], 2) + F.avg_pool1d(x[:, 0], 2),
        lambda x: F.max_pool3d(x[:, None], 2),
        lambda x: F.interpolate(x, scale_factor=2) + F.interpolate(x, 12, mode="bilinear"),
        lambda x: F.interpolate(x, (4, 9), mode="bicubic", align_corners=True),
        lambda x: F.unfold(x, 3, padding=1, stride=2),
        lambda x: F.fold(x[:, :, 0, :4], 3, 2),
        lambda x: F.local_response_norm(x, 3),
        lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False),
        lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), "nearest", "border", True),
        lambda x: torch.view_as_real(torch.fft.rfft(x)),
    ],
    "products": [
        lambda x: x @ x.transpose(2, 3) + x[:, :1] @ x,
        lambda x: torch.einsum("bcij,bdj,bk->bkdi", x, x[:, 0], x[:, 0, 0]),
        lambda x: torch.einsum("...ii->...i", x),
        lambda x: F.scaled_dot_product_attention(x, x.flip(2), x, is_causal=True),
        lambda x: torch.baddbmm(x[:, 0], x[:, 1], x[:, 2], beta=0.5, alpha=2),
    ],
}


def layers():
    """Each with what it is given."""
    tokens, whole = (lambda x: x[:, 0]), (lambda x: x)
    statistics = nn.BatchNorm2d(4)
    statistics(torch.randn(8, 4, 2, 2) * 2 + 1)
    return [
        (nn.Conv1d(6, 5, 3, 2, 1), tokens),
        (nn.Conv2d(4, 6, (2, 3), padding="same", groups=2, padding_mode="reflect"), whole),
        (nn.Conv3d(1, 3, 2, (1, 2, 1)), lambda x: x[:, None]),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), whole),
        (nn.ConvTranspose1d(6, 3, 4, 2, 1), tokens),
        (nn.Sequential(nn.Conv2d(4, 4, 1), statistics, nn.PReLU(4)), whole),
        *((norm, whole) for norm in (nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.RMSNorm(6))),
        (nn.LayerNorm((6, 6)), whole),
        (nn.Embedding(5, 3), lambda x: index(x[:, 0], 5)),
        (nn.LSTM(6, 3, 2, batch_first=True), tokens),
        (nn.GRU(6, 3, batch_first=True, bidirectional=True), tokens),
        (nn.RNN(6, 3, nonlinearity="relu", batch_first=True), tokens),
        (nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), tokens),
        (nn.utils.parametrizations.weight_norm(nn.Linear(6, 2)), whole),
    ]
