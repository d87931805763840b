"""Any size is inspected in little memory, and what cannot run is refused beforehand."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import rlzoo
from rlzoo.analysis.counting import shapes, trace
from rlzoo.errors import TooLargeError
from tests.support import ROOT, Calls, plain, write

UNDER_A_CAP = """
import json, resource, shlex, sys
resource.setrlimit(resource.RLIMIT_AS, (5 * 10**9,) * 2)
from typer.testing import CliRunner
from rlzoo.cli.app import app
ran = [CliRunner().invoke(app, shlex.split(command)) for command in sys.argv[1:]]
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(json.dumps([int(peak) * 1024, [[r.exit_code, r.stdout or r.stderr] for r in ran]]))
"""


def shapes_of(model, batch, seq):
    layers = rlzoo.summarize(model, batch=batch, seq=seq).layers
    return {layer.name: layer.output_shape for layer in layers}


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
@pytest.mark.exhaustive
def test_huge_passes_under_a_cap():
    wide, many = "impoola --obs 4000x4000x4", "iqn --set head.quantiles=200000"
    inspections = [f"inspect {model} --json" for model in (wide, many, "vision --batch 16000000")]
    refusals = [f"{command} {model}" for command in ("forward", "check") for model in (wide, many)]
    arguments = [sys.executable, "-c", UNDER_A_CAP, *inspections, *refusals]
    peak, ran = json.loads(subprocess.check_output(arguments, cwd=ROOT))
    assert peak < 2 * 2**30 and [status for status, _ in ran] == [0] * 3 + [2] * 4
    assert all("needs about" in text for _, text in ran[3:])
    image, quantiles, batch = (json.loads(text) for _, text in ran[:3])
    first = next(layer for layer in image["layers"] if layer["type"] == "Conv2d")
    assert first["macs"] == 4000 * 4000 * 4 * 9 * first["output_shape"][1]
    few = [rlzoo.create_model("iqn", options={"head.quantiles": n}) for n in (1, 2)]
    one, two = (rlzoo.summarize(model).macs.total for model in few)
    assert quantiles["macs"]["total"] == one + 199_999 * (two - one)
    assert batch["layers"][0]["output_shape"] == [16_000_000, 1, 256]


def test_models_too_large_to_allocate_are_inspected_and_otherwise_refused(tmp_path, cli):
    code = write(
        tmp_path,
        "big.py",
        "from torch import nn\ndef net(o, a):\n"
        "    return nn.Sequential(nn.Linear(4, 10**6), nn.ReLU(), nn.Linear(10**6, 10**6))",
    )
    assert cli("inspect", f"{code}:net", "--json").json["macs"]["total"] == 4 * 10**6 + 10**12
    wide = ("lstm", "--set", "core.size=1000000")
    assert cli("inspect", *wide, "--json").json["params"]["total"] > 4 * 10**12
    assert "needs about" in cli("forward", *wide, status=2).err
    assert "needs about" in cli("forward", "cnn", "--batch", 10**7, status=2).err


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_meta_copy_counts_the_same_and_leaves_the_model_alone(monkeypatch):
    first, tied = nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = first.weight
    last = torch.jit.script(nn.Linear(4, 2))
    models = [
        rlzoo.create_model("rainbow", "8"),
        plain(nn.Sequential(first, nn.ReLU(), tied, last)),
    ]
    real = [rlzoo.summarize(model) for model in models]
    monkeypatch.setattr(trace, "SMALL_PASS", 50)
    for model, wanted in zip(models, real, strict=True):
        got = rlzoo.summarize(model)
        assert "meta device" in got.notes[-1]
        assert (got.params, got.macs, got.layers) == (wanted.params, wanted.macs, wanted.layers)
        assert not any(parameter.is_meta for parameter in model.parameters())


def test_code_that_reads_values_runs_if_it_fits_and_is_refused_if_not(monkeypatch):
    model = plain(Calls(lambda x, m: m(x.repeat(1, 100) * x.max().item()), nn.Linear(400, 2)))
    monkeypatch.setattr(trace, "SMALL_PASS", 1000)
    assert rlzoo.summarize(model).macs.total == 800
    monkeypatch.setattr(trace.memory, "available", lambda: 2000)
    with pytest.raises(TooLargeError, match="meta device"):
        rlzoo.summarize(model)


@pytest.mark.parametrize(("batch", "seq"), [(1, 70), (7, 1), (7, 9)])
@pytest.mark.parametrize("core", ["lstm", "gtrxl", "mingru"])
def test_extended_shapes_are_those_of_a_real_pass(core, batch, seq, monkeypatch):
    model = rlzoo.create_model("vision", "10x10x3", options={"core.kind": core, "core.size": 8})
    real = shapes_of(model, batch, seq)
    monkeypatch.setattr(shapes, "_MOST_STEPS", 0)
    assert list(shapes_of(model, batch, seq).items()) == list(real.items())


class Looping(rlzoo.Model):
    """Small passes would mislead about `before`, `after` and `pairs`."""

    def __init__(self):
        mlp = rlzoo.create_model("mlp", "4", "2")
        super().__init__(mlp.obs_space, mlp.act_space)
        self.before, self.pairs, self.after = nn.Identity(), nn.Identity(), nn.Identity()
        self.cell, self.policy = nn.Linear(4, 4), nn.Linear(4, 2)
        self.steps = 0
        self.count = lambda: setattr(self, "steps", self.steps + 1)

    def forward(self, inputs, state, reset):
        x = inputs["obs"]
        self.before(x[:, :500])
        self.pairs(x @ x.mT)
        steps = [(self.count(), self.cell(now).relu())[1] for now in x.unbind(1)]
        self.after(x[:, :500])
        return {"logits": self.policy(torch.stack(steps, 1))}, {}


def test_a_long_sequence_is_not_run_and_no_shape_is_guessed():
    model = Looping()
    summary = rlzoo.summarize(model, batch=3, seq=100_000)
    assert {layer.name: layer.output_shape for layer in summary.layers} == {
        "(model)": [3, 100_000, 2],
        "before": [3, 500, 4],
        "pairs": [3, 100_000, 100_000],
        "cell": [3, 4],
        "after": None,
        "policy": [3, 100_000, 2],
    }
    assert model.steps < 2000 and "output of after is left blank" in summary.notes[-1]
