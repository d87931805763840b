"""What a script or its checkpoint says of training, against the network as it was trained."""

import argparse
import json
import runpy
import shlex
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

from tests.support import close

OBS = torch.tensor([[0.3, -0.5, 0.8, 0.1], [9, 1, -2, 0.5]])
MEAN, STD = torch.tensor([1.0, -2, 3, 0.5]), torch.tensor([2.0, 3, 5, 7])
MODEL = ("train.py:Net", "--obs", "4", "--act", "Box(-99, 99, (2,))", "--weights", "w.pt")
SCRIPT = """\
import random, gymnasium, numpy as np, torch
from torch import nn
{before}
class Net(nn.Module):
    def __init__(self, obs_dim=4, act_dim=2, hidden=8, gain=1.0, activation=nn.ReLU, seed=0):
        super().__init__()
        self.first, self.last = nn.Linear(obs_dim, hidden), nn.Linear(hidden, act_dim)
        self.gain, self.between = gain, activation()
        {building}
    def forward(self, x):
        return self.gain * self.last(self.between(self.first({reading})))
    {methods}
if __name__ == "__main__":
    {main}
"""


@pytest.fixture
def trained(project):
    def trained(building="", reading="x", methods="", main="pass", before="", **arguments):
        text = SCRIPT.format(
            before=before, building=building, reading=reading, methods=methods, main=main
        )
        Path("train.py").write_text(text)
        network = runpy.run_path("train.py")["Net"](**arguments)
        torch.save(network.state_dict(), "w.pt")
        return network

    return trained


@pytest.fixture
def acted(cli):
    def acted(*flags, model=MODEL):
        data = ("--data", json.dumps(OBS.tolist()), "--deterministic", "--json")
        return torch.tensor(cli("forward", *model, *flags, *data).json["values"]["action"])

    return acted


@pytest.fixture
def asked(cli):
    def asked(*flags):
        shown = cli("inspect", *MODEL, *flags, "--json").json
        return [question["flags"] for question in shown["questions"]]

    return asked


@pytest.mark.parametrize(
    ("main", "flags", "arguments"),
    [
        ("Net(4, 2, 8, 2.0)", "--set gain=2.0 or --set gain=1.0", {"gain": 2.0}),
        pytest.param(
            "G = {'gain': 2.0}; Net(**G)",
            "--set gain=2.0 or --set gain=1.0",
            {"gain": 2.0},
            marks=pytest.mark.exhaustive,
        ),
        (
            "net = Net(); net.gain = 2.0",
            "--set self.gain=2.0 or --set self.gain=1.0",
            {"gain": 2.0},
        ),
        (
            "Net(activation=nn.Tanh)",
            "--set activation=nn.Tanh or --set activation=initial",
            {"activation": nn.Tanh},
        ),
    ],
)
def test_an_argument_or_attribute_that_the_script_gives(
    trained, asked, acted, main, flags, arguments
):
    network = trained(main=main, **arguments)
    assert asked() == [flags]
    stated, default = map(shlex.split, flags.split(" or "))
    close(acted(*stated), network(OBS))
    network.gain, network.between = 1.0, nn.ReLU()
    close(acted(*default), network(OBS))


def test_only_an_argument_that_changes_the_action_is_asked_for(trained, asked):
    trained(main="Net(hidden=int(input()), gain=float(input()), seed=3); Net(4, 1, 8, 5.0)")
    assert asked() == ["--set gain=VALUE or --set gain=1.0"]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            {"hyper_parameters": {"activation": nn.Tanh, "gain": 2.0, "hidden": 8}},
            marks=pytest.mark.exhaustive,
        ),
        {"args": argparse.Namespace(activation="tanh", gain=2.0, hidden=5, lr=0.1)},
    ],
)
def test_the_arguments_in_the_file_are_applied(trained, acted, cli, settings):
    hidden = getattr(settings.get("args"), "hidden", 8)
    network = trained(activation=nn.Tanh, gain=2.0, hidden=hidden)
    torch.save({"model": network.state_dict(), **settings}, "w.pt")
    cli("export", *MODEL, "-o", "a.safetensors")
    close(acted(model=("a.safetensors", "--factory", MODEL[0])), network(OBS))
    close(acted(model=(*MODEL[:-1], "a.safetensors")), network(OBS))


def test_arguments_that_may_be_another_runs_or_are_no_names_are_asked_for(trained, asked):
    network = trained()
    torch.save({"model": network.state_dict(), "config": {"activation": "print(1)"}}, "w.pt")
    Path("config.json").write_text('{"model": {"gain": 3.0}}')
    assert asked() == [
        "--set gain=3.0 or --set gain=1.0",
        "--set activation=VALUE or --set activation=initial",
    ]


@pytest.mark.parametrize(
    "parts",
    [
        {"building": "self.extra = [nn.Linear(4, 4)]", "reading": "self.extra[0](x)"},
        {"building": "self.k = random.random()", "reading": "x * self.k", "main": "random.seed(0)"},
        {"before": "B = torch.tensor(np.random.rand(4)).float()", "reading": "x * B"},
    ],
)
def test_random_values_that_the_weights_lack(trained, asked, parts):
    trained(**parts)
    assert asked() == ["--weights FILE"]


def test_random_values_from_the_file_or_from_a_seed(trained, asked, acted):
    building = "torch.manual_seed(seed); self.B = torch.randn(4, 4)"
    network = trained(building, "x @ self.B", seed=7)
    assert asked() == ["--set seed=VALUE or --set seed=0"]
    close(acted("--set", "seed=7"), network(OBS))
    network = trained("self.B = torch.randn(4, 4)", "x @ self.B")
    torch.save({"model": network.state_dict(), "B": network.B}, "w.pt")
    close(acted(), network(OBS))


def running():
    statistics = RunningMeanStd(shape=(4,))
    statistics.mean, statistics.var = MEAN.numpy(), STD.numpy() ** 2
    return statistics


@pytest.mark.parametrize(
    "pack",
    [
        lambda weights: (weights, MEAN, STD),
        lambda weights: {"net": weights, "obs_min": -STD, "obs_max": MEAN},
        lambda weights: {
            "net": weights,
            "filter": {"_n": 9, "_M": MEAN.numpy(), "_S": STD.numpy()},
        },
    ],
)
def test_statistics_of_any_name_in_the_file(trained, asked, pack):
    torch.save(pack(trained().state_dict()), "w.pt")
    assert asked() == ["--normalize FILE or --normalize none"]


def test_statistics_in_a_list_beside_the_file_or_in_the_script(trained, asked, acted):
    for main in (
        "gymnasium.wrappers.NormalizeObservation(env)",
        "rms = RunningMeanStd(shape=(4,))",
    ):
        trained(main=main)
        assert asked() == ["--normalize FILE or --normalize none"]
    network = trained()
    torch.save([network.state_dict(), running()], "w.pt")
    assert asked() == ["--normalize FILE or --normalize none"]
    close(acted("--normalize", "w.pt"), network((OBS - MEAN) / STD))
    torch.save(network.state_dict(), "w.pt")
    np.savez("run.npz", mean=MEAN, std=STD)
    assert asked() == ["--normalize FILE or --normalize none"]


@pytest.mark.parametrize(
    ("building", "reading", "wanted"),
    [
        (
            "self.mu, self.var = torch.zeros(4), torch.zeros(4)",
            "(x / 4 - self.mu) / (self.var.sqrt() + 0.01)",
            (OBS / 4 - MEAN) / (STD + 0.01),
        ),
        (
            "self.obs_mean = self.obs_std = None",
            "x if self.obs_mean is None else (x - self.obs_mean) / self.obs_std",
            (OBS - MEAN) / STD,
        ),
    ],
    ids=["zeros", "None"],
)
def test_given_statistics_go_into_the_codes_own(
    trained, asked, acted, cli, building, reading, wanted
):
    network = trained(building, reading, "def fit(self, x): self.obs_mean, self.obs_std = x")
    assert asked() == ["--normalize FILE or --normalize none"]
    np.savez("runs/s.npz", mean=MEAN, std=STD)
    cli("export", *MODEL, "--normalize", "runs/s.npz", "-o", "a.safetensors")
    got = acted(model=("a.safetensors", "--factory", MODEL[0]))
    close(got, network.last(network.first(wanted).relu()))


def test_attributes_of_other_names_that_a_method_sets(trained, asked, acted):
    building = "self.shift, self.scale = torch.zeros(4), torch.ones(4)"
    update = "def update(self, x): self.shift = x.mean(0); self.scale.copy_(x.std(0))"
    network = trained(building, "(x - self.shift) / self.scale", update)
    assert asked() == [f"--set self.{n}=VALUE or --normalize none" for n in ("shift", "scale")]
    close(acted("--normalize", "none"), network(OBS))
    network.shift, network.scale = MEAN, STD
    flags = (f"--set=self.shift={MEAN.tolist()}", f"--set=self.scale={STD.tolist()}")
    close(acted(*flags), network(OBS))


def test_statistics_that_have_no_one_place_are_refused(trained, cli):
    trained("self.a_mean, self.b_mean = torch.zeros(4), torch.zeros(4)", "x - self.a_mean")
    np.savez("runs/s.npz", mean=MEAN, std=STD)
    assert "self.a_mean=" in cli("forward", *MODEL, "--normalize", "runs/s.npz", status=2).err


def test_a_sound_script_is_asked_nothing(trained, acted):
    methods = """
        def act(self, x):
            if DEBUG: print(x)
            if random.random() < EPS: return np.random.uniform(-1, 1, 2)
            if self.cache is None: self.cache = torch.ones(2)
            return torch.normal(self(torch.as_tensor(x)) * self.cache, STD * self.std).numpy()
        def set_std(self, std): self.std = std
        def to(self, device): self.scale = self.scale.to(device)
    """
    network = trained(
        "self.scale, self.std, self.cache, self.steps = torch.full((4,), 2.0), 1.0, None, 0",
        "x * self.scale",
        dedent(methods).replace("\n", "\n    "),
        "net = Net(4, 2, gain=1.0); net.steps += 1; EPS *= 0.9; DEBUG = True; STD = 0.1",
        "EPS, DEBUG, STD = 1.0, False, 0.6",
    )
    others = {"last_obs": OBS[0], "obs": STD, "space": {"low": -STD, "high": STD}}
    torch.save({"model": network.state_dict(), "config": {"gain": 1.0}, **others}, "w.pt")
    close(acted(), network(OBS))


def test_statistics_beside_a_bare_state_dict(project, cli):
    network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    torch.save(network.state_dict(), "w.pt")
    np.save("obs_mean.npy", MEAN)
    questions = cli("inspect", "w.pt", "--json").json["questions"]
    assert any("obs_mean.npy lies beside it" in question["about"] for question in questions)
