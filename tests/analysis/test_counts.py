"""Counts on foreign code, against arithmetic written out."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rlzoo
from tests.support import Calls, plain

W = torch.ones
ATTENTION = 4 * 10 * 64 * 64 + 2 * 10 * 10 * 64


def fused_attention(x, m):
    return torch._native_multi_head_attention(
        x, x, x, 64, 4, m.in_proj_weight, m.in_proj_bias, m.out_proj.weight, m.out_proj.bias
    )[0]


@pytest.mark.parametrize(
    ("obs", "module", "macs"),
    [
        ("box:10x3", nn.Linear(3, 8), 1_200 // 5),
        ("25", nn.LSTMCell(25, 32), 7_296),
        ("box:7x25", nn.LSTM(25, 32, batch_first=True), 7 * 7_296),
        (
            "box:7x5",
            nn.LSTM(5, 8, 2, batch_first=True, bidirectional=True, proj_size=3),
            7 * 2 * (32 * (5 + 3) + 32 * (6 + 3) + 2 * 24),
        ),
        ("25", nn.GRUCell(25, 32), 3 * 32 * 57),
        ("box:7x5", nn.GRU(5, 8, batch_first=True, bias=False), 7 * 3 * 8 * 13),
        ("box:7x5", nn.RNN(5, 8, batch_first=True), 7 * 8 * 13),
        (
            "box:7x5",
            Calls(
                lambda x, m: m(nn.utils.rnn.pack_padded_sequence(x, [4] * len(x), True))[1][0],
                nn.GRU(5, 8),
            ),
            4 * 3 * 8 * 13,
        ),
        (
            "box:10x64",
            Calls(lambda x, m: m(x, x, x)[0], nn.MultiheadAttention(64, 4, batch_first=True)),
            353_280 // 2,
        ),
        ("box:10x64", Calls(fused_attention, nn.MultiheadAttention(64, 4)), ATTENTION),
        (
            "box:10x6",
            Calls(
                lambda x, m: m(x[:, :2, :4], x, x[..., :5])[0],
                nn.MultiheadAttention(4, 2, kdim=6, vdim=5, batch_first=True),
            ),
            2 * 2 * 16 + 10 * 4 * (6 + 5) + 2 * 2 * 10 * 4,
        ),
        (
            "box:10x64",
            nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 32, batch_first=True), 2),
            2 * (ATTENTION + 2 * 10 * 64 * 32),
        ),
        (
            "box:2x10x8",
            Calls(lambda x: F.scaled_dot_product_attention(x[:, :, :3], x, x[..., :5])),
            2 * 3 * 10 * (8 + 5),
        ),
        ("box:4x20", nn.Conv1d(4, 6, 3, 2), 9 * 6 * 4 * 3),
        ("box:4x9x9", nn.Conv2d(4, 6, 3, groups=2, dilation=2), 25 * 6 * 2 * 9),
        ("box:2x5x5x5", nn.Conv3d(2, 3, 2), 64 * 3 * 2 * 8),
        ("box:4x5x5", nn.ConvTranspose2d(4, 6, 3, 2, groups=2), 25 * 4 * 3 * 9),
        ("6", Calls(lambda x: F.linear(input=x, weight=W(4, 6)) @ W(4, 3)), 24 + 12),
        ("6", Calls(lambda x: torch.addmm(W(4), x, W(6, 4))), 24),
        ("box:3x6", Calls(lambda x: torch.bmm(x, x.mT)), 54),
        (
            "box:3x6",
            Calls(lambda x: torch.einsum("...ij,jk,kl->...il", x, W(6, 4), W(4, 2))),
            72 + 24,
        ),
        ("box:3x6", Calls(lambda x: torch.tensordot(x, W(3, 6, 5))), 90),
        ("6", Calls(lambda x, m: m(x, x), nn.Bilinear(6, 6, 2)), 72),
        ("6", Calls(lambda x, m: m(m(x).relu()), nn.Linear(6, 6)), 72),
        ("6", nn.LazyLinear(3), 18),
        ("discrete:6", nn.Embedding(6, 4), 0),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else None,
)
def test_macs(obs, module, macs):
    summary = rlzoo.summarize(plain(module, obs), batch=5)
    assert summary.macs.total == sum(layer.macs for layer in summary.layers) == macs
    assert not any(layer.uncounted for layer in summary.layers)
    assert summary.bounds == {}


def test_tied_frozen_and_uncalled_layers():
    first, tied, never, critic = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 9), nn.Linear(4, 1)
    tied.weight = first.weight
    head = nn.Linear(4, 2).requires_grad_(False)
    module = Calls(
        lambda x, a, b, _, h, c: (h(b(a(x).relu()).relu()), c(x)), first, tied, never, head, critic
    )
    summary = rlzoo.summarize(plain(module))
    assert vars(summary.params) == {
        "total": 24 + 45 + 10 + 5,
        "trainable": 24 + 45 + 5,
        "inference": 24 + 10,
    }
    assert vars(summary.macs) == {"total": 32 + 8 + 4, "inference": 32 + 8}
    assert [layer.output_shape for layer in summary.layers if layer.name.endswith(".2")] == [None]


@torch.library.custom_op("rlzoo_tests::secret", mutates_args=())
def secret(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.cdist(x, W(2, 4)), "cdist"),
        (lambda x: torch.fft.rfft(x).real, "fft_rfft"),
        (secret, "secret"),
        (lambda x: torch.vmap(lambda w: x.detach() @ w)(W(5, 4, 2)).mean(0), "vmap"),
        (lambda x: torch.tensor(x.numpy()), "numpy"),
    ],
)
def test_what_cannot_be_counted_is_named(function, name):
    summary = rlzoo.summarize(plain(Calls(function)))
    (finding,) = summary.findings
    assert summary.bounds["macs.total"] == "lower"
    assert finding.code == "uncounted-operation" and name in finding.message


def test_vision_by_hand():
    summary = rlzoo.summarize(rlzoo.create_model("vision"), batch=3, seq=2, depth=1)
    convs = 21 * 21 * 16 * 4 * 64 + 11 * 11 * 32 * 16 * 16 + 256 * 32 * 121
    assert summary.macs.inference == convs + 256 * 6 == 3_790_336
    assert [(layer.name, layer.output_shape, layer.macs) for layer in summary.layers] == [
        ("encoder", [3, 2, 256], convs),
        ("head", [3, 2, 6], 256 * 6),
        ("critic", [3, 2], 256),
    ]
    assert summary.memory.weights_bytes == pytest.approx(4 * 1_005_623, abs=16)
