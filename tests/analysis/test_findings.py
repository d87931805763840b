"""Each finding on a planted fault, and silence on its mended twin."""

import pytest
import torch
from torch import nn

import rlzoo
from rlzoo.analysis.findings.table import FINDERS
from tests.support import ROOT, Calls, plain

S, L, C = nn.Sequential, nn.Linear, nn.Conv2d


def image(prepare, *layers):
    return Calls(lambda x, m: m(prepare(x)), S(*layers))


def right(x):
    return x.permute(0, 3, 1, 2) / 255


def product(function, shape):
    """A faulty and a mended module that pass flat pixels and a weight to `function`."""
    return [
        Calls(lambda x, m, by=by: function(x.flatten(1) / by, m.weight), L(*shape, bias=False))
        for by in (1, 255)
    ]


def listed(layer):
    return Calls(lambda x, last: last(layer(x).relu()), L(8, 2))


@pytest.mark.parametrize(
    ("code", "obs", "faulty", "mended", "says"),
    [
        (
            "linear-chain",
            "4",
            S(L(4, 8), nn.Dropout(), L(8, 2)),
            S(L(4, 8), nn.Tanh(), L(8, 2)),
            "module.0 feeds module.2",
        ),
        (
            "linear-chain",
            "box:1x5x5",
            S(C(1, 2, 3), nn.Flatten(), L(18, 2)),
            S(C(1, 2, 3), nn.MaxPool2d(3), nn.Flatten(), L(2, 2)),
            "module.0",
        ),
        (
            "activation-on-logits",
            "4",
            Calls(lambda x, net: {"logits": net(x)}, S(L(4, 2), nn.Softmax(-1))),
            S(L(4, 2), nn.Softmax(-1)),
            "softmax",
        ),
        (
            "activation-on-logits",
            "4",
            S(L(4, 2), nn.ReLU(inplace=True)),
            L(4, 2),
            "module.1 applies relu",
        ),
        (
            "norm-of-one-value",
            "4",
            S(L(4, 1), nn.LayerNorm(1), nn.Tanh(), L(1, 2)),
            S(L(4, 3), nn.LayerNorm(3), nn.Tanh(), L(3, 2)),
            "module.1 normalises a single value, which leaves a constant",
        ),
        (
            "norm-of-one-value",
            "1",
            S(nn.RMSNorm(1), L(1, 2)),
            L(1, 2),
            "only its sign",
        ),
        ("unread-pixels", "box:1x10x12", C(1, 2, 4, 4), C(1, 2, 2, 2), "2 of 10 rows of"),
        (
            "unread-pixels",
            "box:1x12x12",
            C(1, 2, 1, 4),
            C(1, 2, 4, 4),
            "9 of 12 rows and 9 of 12 columns",
        ),
        (
            "unread-pixels",
            "box:1x10x10",
            S(C(1, 2, 2, 2), nn.ReLU(), C(2, 2, 2, 2)),
            S(C(1, 2, 2, 2), nn.ReLU(), C(2, 2, 3, 2)),
            "2 of 10",
        ),
        (
            "mostly-padding",
            "box:1x5x5",
            S(nn.ZeroPad2d(3), C(1, 2, 7)),
            C(1, 2, 3, padding=1),
            "spends 57%",
        ),
        (
            "unscaled-pixels",
            "8x8x3",
            image(lambda x: x.permute(0, 3, 1, 2), C(3, 2, 3)),
            image(right, C(3, 2, 3)),
            "up to 255",
        ),
        (
            "unscaled-pixels",
            "8x8x3",
            S(nn.Flatten(), L(192, 2)),
            S(nn.Flatten(), nn.LayerNorm(192), L(192, 2)),
            "module.1",
        ),
        (
            "channel-axis",
            "8x8x3",
            image(lambda x: x / 255, C(8, 2, 3)),
            image(right, C(3, 2, 3)),
            "8 channels of 8x3",
        ),
        (
            "channel-axis",
            "8x8x3",
            image(lambda x: x.reshape(-1, 3, 8, 8) / 255, C(3, 2, 3)),
            image(right, C(3, 2, 3)),
            "scrambles",
        ),
        (
            "unused-parameters",
            "4",
            Calls(lambda x, a, b: (b(x), a(x))[1], L(4, 2), L(4, 3)),
            L(4, 2),
            "15 parameters",
        ),
        (
            "unregistered-parameters",
            "4",
            listed(L(4, 8)),
            listed(L(4, 8).requires_grad_(False)),
            "uses 40 trainable values",
        ),
        (
            "linear-chain",
            "4",
            Calls(lambda x, a, b: (h := a(x), h.relu(), b(h))[2], L(4, 8), L(8, 2)),
            Calls(lambda x, a, b: (h := a(x), h.relu_(), b(h))[2], L(4, 8), L(8, 2)),
            "parts.0 feeds",
        ),
        (
            "linear-chain",
            "box:4x8",
            S(nn.Conv1d(4, 4, 3), nn.AvgPool1d(2), nn.Flatten(), L(12, 2)),
            S(nn.Conv1d(4, 4, 3), nn.MaxPool1d(2), nn.Flatten(), L(12, 2)),
            "module.0 feeds",
        ),
        (
            "unread-pixels",
            "8x8x3",
            Calls(lambda x, a, b: a(right(x)) + b(right(x)), C(3, 2, 1, 2), C(3, 2, 1, 2)),
            Calls(lambda x, a, b: a(right(x)) + b(right(x)), C(3, 2, 1, 2), C(3, 2, 2, 2)),
            "4 of 8 rows",
        ),
        (
            "uncounted-operation",
            "4",
            Calls(lambda x, m: torch.cosine_similarity(x[:, None], m.weight, -1), L(4, 2, False)),
            L(4, 2),
            "cosine_similarity",
        ),
        *[
            ("unscaled-pixels", "4x4x3", *product(function, (48, 2)), "up to 255")
            for function in (
                lambda x, w: torch.einsum("bi,oi->bo", x, w),
                lambda x, w: torch.addmm(torch.zeros(2), x, w.T),
                lambda x, w: (w @ x.T).T,
            )
        ],
    ],
)
def test_planted_faults(code, obs, faulty, mended, says):
    findings = rlzoo.summarize(plain(faulty, obs)).findings
    # The chain with a dropout in it has that fault too.
    (finding,) = (finding for finding in findings if finding.code != "train-eval-gap")
    assert finding.code == code and says in finding.message
    assert rlzoo.summarize(plain(mended, obs)).findings == []


@pytest.mark.parametrize(
    ("name", "obs", "options", "code"),
    [
        ("cnn", None, {}, "mostly-padding"),
        ("mlp", None, {"encoder.activation": "none"}, "linear-chain"),
        ("vision", None, {"encoder.scale": 1}, "unscaled-pixels"),
        ("vision", None, {"head.final_linear": False}, "activation-on-logits"),
        ("vision", "4x84x84", {"encoder.layout": "hwc"}, "channel-axis"),
        ("nature-cnn", "64x64x3", {}, "unread-pixels"),
    ],
)
def test_zoo_models(name, obs, options, code):
    assert code in {
        f.code for f in rlzoo.summarize(rlzoo.create_model(name, obs, options=options)).findings
    }


def test_only_the_layers_that_are_linear_on_purpose_are_exempt():
    def chained(model):
        return [f.layer for f in rlzoo.summarize(model).findings if f.code == "linear-chain"]

    network = nn.Sequential(L(4, 8), L(8, 8), L(8, 2))
    network.linear_parts = ("0",)
    assert chained(rlzoo.wrap(network, "4", "2")) == ["module.1"]
    bare = {"encoder.activation": "none", "encoder.hiddens": [8]}
    assert chained(rlzoo.create_model("deepsets", options=bare)) == ["encoder.dense.0"]


def test_a_softmax_passed_as_logits():
    def found(argument):
        def policy(x, layer):
            return torch.distributions.Categorical(**{argument: layer(x).softmax(-1)})

        return [f.code for f in rlzoo.summarize(plain(Calls(policy, L(4, 2)))).findings]

    assert (found("logits"), found("probs")) == (["activation-on-logits"], [])


def test_sound_networks_that_look_suspicious():
    def routed(x, left, right):
        if len(x) == 1:
            return left(x)
        return torch.where(x[:, :1] > 0, left(x), right(x))

    def beta(x, layer):
        return torch.distributions.Beta(*layer(x).exp().chunk(2, -1))

    separable = plain(S(C(2, 2, 3, groups=2), C(2, 4, 1)), "box:2x5x5")
    board = plain(C(7, 4, 2), "box:7x6x7")
    experts = plain(Calls(routed, L(4, 2), L(4, 2)))
    for model in (experts, plain(Calls(beta, L(4, 4))), separable, board):
        assert rlzoo.summarize(model).findings == []


def test_a_parameter_lost_to_arithmetic_is_unregistered():
    class Scaled(nn.Module):
        def __init__(self, make):
            super().__init__()
            self.layer = L(4, 2)
            self.gain = make(self)

        def forward(self, x):
            return self.layer(x) * self.gain + torch.autograd.Variable(torch.zeros(2), True)

    lost = plain(Scaled(lambda _: nn.Parameter(torch.ones(2)) * 0.5))
    assert [f.code for f in rlzoo.summarize(lost).findings] == ["unregistered-parameters"]
    with pytest.raises(AssertionError, match="1 of its checks:\n  gradients"):
        rlzoo.check_model(lost)
    assert rlzoo.summarize(plain(Scaled(lambda self: self.layer.bias[None]))).findings == []


@pytest.mark.parametrize(
    ("shape", "order", "mistaken"),
    [
        *[(scans, "chw", False) for scans in ((3, 1, 360), (8, 1, 64), (16, 2, 360), (8, 360, 1))],
        *[(scans, "hwc", False) for scans in ((1, 360, 3), (360, 1, 8), (2, 100, 12))],
        *[(board, "chw", False) for board in ((16, 4, 4), (111, 8, 8), (20, 4, 5))],
        *[(image, "chw", True) for image in ((210, 160, 3), (10, 12, 3), (32, 256, 3), (9, 9, 6))],
        *[(image, "hwc", True) for image in ((3, 210, 160), (1, 28, 28), (3, 1, 360))],
    ],
)
def test_channel_axis(shape, order, mistaken):
    first = order == "chw"
    conv = C(shape[0 if first else 2], 2, 1)
    module = Calls(lambda x, m: m(x if first else x.permute(0, 3, 1, 2)), conv)
    findings = rlzoo.summarize(plain(module, "box:{}x{}x{}".format(*shape))).findings
    assert [f.code for f in findings] == ["channel-axis"] * mistaken


def test_scans_in_the_zoo():
    assert rlzoo.summarize(rlzoo.create_model("vision", "box:3x1x360")).findings == []


def test_every_finding_is_documented():
    page = (ROOT / "docs/inspect.md").read_text("utf-8")
    assert [code for code in FINDERS if f"| `{code}` |" not in page] == []
