"""TorchScript and quantised parts, against the same layers in Python."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import rlzoo
from tests.support import Calls, plain, write

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

S, L = nn.Sequential, nn.Linear


def around(middle):
    return S(L(4, 32), nn.Tanh(), middle, L(32, 2))


def block():
    return S(L(32, 32), nn.ReLU())


def dense(x, weight, bias):
    return F.linear(x, weight, bias).relu()


def calling(function):
    return Calls(lambda x, m: function(x, m.weight, m.bias), L(32, 32))


def warmed_up(module):
    """TorchScript optimises a graph once it has run a few times."""
    with torch.no_grad():
        for _ in range(5):
            module(torch.ones(1, 32))
    return module


ONES = torch.ones(3, 32)
FORMS = {
    "scripted": lambda: around(torch.jit.script(block())),
    "warmed up": lambda: around(warmed_up(torch.jit.script(block().eval()))),
    "traced": lambda: around(torch.jit.trace(block(), ONES)),
    "nested": lambda: around(torch.jit.script(S(S(torch.jit.trace(block(), ONES))))),
    "whole": lambda: torch.jit.script(around(block())),
    "scripted function": lambda: around(calling(torch.jit.script(dense))),
    "traced function": lambda: around(
        calling(torch.jit.trace(dense, (ONES, ONES[:1].expand(32, 32), ONES[0])))
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_part_in_torchscript_counts_and_passes_as_in_python(form):
    model = plain(FORMS[form]())
    summary = rlzoo.summarize(model, batch=3)
    assert set(vars(summary.params).values()) == {5 * 32 + 33 * 32 + 33 * 2}
    assert set(vars(summary.macs).values()) == {4 * 32 + 32 * 32 + 32 * 2}
    assert (summary.findings, summary.bounds) == ([], {})
    if "function" not in form:
        weighted = [(layer.params, layer.macs) for layer in summary.layers if layer.macs]
        assert weighted == [(160, 128), (1056, 1024), (66, 64)]
    skipped = {check.name for check in rlzoo.check_model(model) if check.status == "skip"}
    assert skipped <= {"cuda-agrees", "reset", "masks"}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = S(
            nn.Conv2d(2, 4, 3, padding=1, groups=2),
            nn.MaxPool2d(3, 1, 1),
            nn.ConvTranspose2d(4, 2, 2),
            nn.ReLU(),
        )
        self.lstm = nn.LSTM(36, 8, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(16, 8, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.policy, self.value, self.spare = L(8, 2), L(8, 1), L(3, 3)

    def forward(self, x):
        x = self.attention(self.gru(self.lstm(self.convs(x).flatten(2))[0])[0])
        x = F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None])[:, 0, 0]
        return self.policy(x).softmax(-1).relu(), self.value(x)


def test_every_kind_of_layer_and_true_findings():
    module = Mixed().eval()
    python, script = (
        rlzoo.summarize(plain(m, "box:2x5x5")) for m in (module, torch.jit.script(module))
    )
    assert (script.params, script.macs, script.bounds) == (python.params, python.macs, {})
    assert script.params.inference == script.params.total - 9 - 12
    assert [f.code for f in script.findings] == [f.code for f in python.findings]
    assert "unused-parameters" in [f.code for f in script.findings]


def test_frozen_weights_make_the_parameter_count_a_bound():
    frozen = torch.jit.freeze(torch.jit.script(block().eval()), ["training"])
    summary = rlzoo.summarize(plain(around(frozen)))
    assert (summary.params.total, summary.macs.total) == (226, 1216)
    assert summary.bounds["params.total"] == "lower" and "macs.total" not in summary.bounds


def test_quantised_layers_are_counted_or_called_a_bound(tmp_path, cli):
    code = """
import torch
from torch import nn
def net(obs, act, cell=False):
    layers = nn.Linear(4, 32), nn.GRUCell(32, 32) if cell else nn.ReLU(), nn.Linear(32, 2)
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(*layers))
"""
    command = ("inspect", f"{write(tmp_path, 'q.py', code)}:net", "--obs", 4, "--act", 2)
    shown = cli(*command, "--json").json
    assert shown["macs"] == {"total": 192, "inference": 192} and shown["findings"] == []
    assert (shown["params"]["total"], shown["bounds"]) == (226, {})
    text = cli(*command, "--set", "cell=true").out
    assert "at least 192 in all, at least 192 for inference" in text
