"""--call, --returns and --weights, and figures that are only bounds."""

import numpy as np
import pytest
import safetensors.torch
import torch

import rlzoo
from tests.support import lively, write

NETS = """
import torch

def net(obs_space, act_space):
    return torch.nn.Linear(4, 2)

def frozen(obs_space, act_space):
    first = torch.jit.freeze(torch.jit.script(torch.nn.Linear(4, 8).eval()))
    return torch.nn.Sequential(first, torch.nn.Linear(8, 2))

class Scaled(torch.nn.Linear):
    def __init__(self, obs_dim, x):
        super().__init__(obs_dim, x["a"])
        assert type(x) is dict and x["b"] == {"c": None}
"""
ZOO = """
[models.mine]
factory = "nets.py:net"
call = "act"
returns = ["probs", "_"]

[models.child]
extends = "mine"
returns = "q"
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "nets.py", NETS)


def test_flags_and_catalogue_keys_become_options(cli, tmp_path):
    def calling(*arguments):
        options = cli("info", *arguments, "--json").json["options"]
        values = {option["key"]: option["value"] for option in options}
        return values["call.method"], values["call.returns"]

    write(tmp_path, "zoo.toml", ZOO)
    assert calling("nets.py:net", "--call", "pi", "--returns", "mean, std") == ("pi", "mean,std")
    assert calling("mine") == ("act", "probs,_")
    assert calling("child") == ("act", "q")
    assert calling("child", "--call", "true") == ("true", "q")


@pytest.mark.parametrize("flag", ["call", "returns"])
def test_they_have_no_effect_on_a_built_in_network_or_a_checkpoint(cli, tmp_path, flag):
    rlzoo.save(rlzoo.create_model("mlp"), "mlp.safetensors")
    for model in ("mlp", "mlp.safetensors"):
        assert f"--{flag} has no effect" in cli("inspect", model, f"--{flag}", "q", status=2).err
    write(tmp_path, "zoo.toml", f'[models.mine]\nextends = "mlp"\n{flag} = "q"')
    assert f"line 3: `{flag}` has no effect" in cli("list", status=2).err


@pytest.mark.parametrize("text", ['{"a": 3, "b": {"c": null}}', "{'a': 3, 'b': {'c': None}}"])
def test_a_dict_can_be_set(cli, text):
    shown = cli("inspect", "nets.py:Scaled", "--set", f"x={text}", "--json").json
    assert shown["params"]["total"] == 15


def test_weights_go_into_a_users_network(cli):
    layer = torch.nn.Linear(4, 2)
    torch.save({"actor": layer.state_dict(), "step": 3}, "run.pt")
    flags = ("--weights", "run.pt:actor", "--data", "[1, 2, 3, 4]", "--json")
    got = cli("forward", "nets.py:net", *flags).json["values"]["probs"]
    wanted = layer(torch.tensor([[1.0, 2, 3, 4]])).softmax(-1).detach()
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_weights_go_into_a_zoo_model_and_are_never_overwritten(cli, tmp_path, monkeypatch):
    model, file = lively("mlp"), tmp_path / "weights.safetensors"
    safetensors.torch.save_file({f"net.{n}": x for n, x in model.state_dict().items()}, file)
    before = file.read_bytes()
    for weights in (file.name, f"{file.name}:net"):
        ran = cli("export", "mlp", "--weights", weights, "-o", file, "--force", status=2)
        assert "never written to" in ran.err and file.read_bytes() == before
    assert "untrained" not in cli("export", "mlp", "--weights", file, "-o", "a.safetensors").err
    torch.testing.assert_close(rlzoo.load("a.safetensors").state_dict(), model.state_dict())
    assert "has its own" in cli("inspect", "a.safetensors", "--weights", file, status=2).err

    # Without --weights, a model past this size is inspected on the meta device.
    monkeypatch.setattr("rlzoo.build._SMALL", 0)
    next(model.parameters()).data[0, 0] = torch.nan
    torch.save(model.state_dict(), "nan.pt")
    found = cli("inspect", "mlp", "--weights", "nan.pt", "--inference-only", "--json").json
    assert "non-finite" in [finding["code"] for finding in found["findings"]]
    assert found["params"]["total"] == found["params"]["inference"]


@pytest.mark.filterwarnings("ignore")
def test_list_and_bench_mark_totals_that_are_bounds(cli, tmp_path):
    write(tmp_path, "zoo.toml", '[models.packed]\nfactory = "nets.py:frozen"')
    for flags in (["--obs", "4"], ["--markdown"]):
        assert "at least 18" in cli("list", "packed", *flags).out
    assert "at least" not in cli("list", "sb3-mlp", "--obs", "4").out
    brief = ("--mode", "forward", "--batch", 1, "--seconds", 0.001)
    assert "at least 18 parameters" in cli("bench", "packed", *brief).out
