"""Whole scripts through the commands: loaded, read, given weights, run and exported."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import rlzoo

EXAMPLE = Path(__file__).parents[2] / "examples/ppo.py"
OBS = [0.1, 0.5, -0.1, 0.3]


@pytest.mark.exhaustive
def test_a_policy_that_the_example_trained_acts_as_its_weights_say(tmp_path, cli):
    subprocess.run([sys.executable, EXAMPLE, "--updates", "1"], cwd=tmp_path, check=True)
    trained = [f"{EXAMPLE}:Agent", "--env", "CartPole-v1", "--weights", tmp_path / "ppo.pt"]
    weights = torch.load(tmp_path / "ppo.pt")["agent"]
    x = torch.tensor(OBS)
    for layer in (0, 2, 4):
        x = weights[f"actor.{layer}.weight"] @ x + weights[f"actor.{layer}.bias"]
        x = x.tanh() if layer < 4 else x.softmax(0)
    values = cli("forward", *trained, "--data", str(OBS), "--json").json["values"]
    np.testing.assert_allclose(values["probs"], [x.numpy()], atol=1e-6)
    cli("export", *trained, "-o", tmp_path / "ppo.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "ppo.onnx")
    assert session.run(["action"], {"obs": np.float32([OBS])})[0] == [x.argmax()]


AGENT = """
import copy
import torch
from torch import nn

class Agent:
    def __init__(self, state_dim, action_dim, max_action):
        self.actor = nn.Sequential(nn.Linear(state_dim, action_dim), nn.Tanh())
        self.actor_target = copy.deepcopy(self.actor)
        self.optimizer = torch.optim.Adam(self.actor.parameters())
        self.bound = max_action

    def select_action(self, state):
        x = torch.FloatTensor(state.reshape(1, -1))
        return (self.bound * self.actor(x)).detach().numpy().flatten()
"""


def test_a_plain_object_takes_its_actors_weights_and_can_be_saved(tmp_path, cli):
    (tmp_path / "td3.py").write_text(AGENT)
    actor = nn.Sequential(nn.Linear(4, 2), nn.Tanh())
    torch.save(actor.state_dict(), tmp_path / "td3_actor")
    reference, saved = f"{tmp_path}/td3.py:Agent", tmp_path / "td3.safetensors"
    spaces = ["--obs", "4", "--act", "Box(-3, 3, (2,))"]
    cli("export", reference, *spaces, "--weights", tmp_path / "td3_actor", "-o", saved)
    acted = rlzoo.Actor(rlzoo.load(saved, factory=reference), deterministic=True, backend="eager")
    wanted = 3 * actor(torch.tensor(OBS)).detach().numpy()
    np.testing.assert_allclose(acted(np.float32([OBS]))[0], wanted, atol=1e-6)


NET = """
from torch import nn
import not_installed_anywhere as helpers

class Net(nn.Module):
    def __init__(self, state_dim, n_actions, args):
        super().__init__()
        self.layer, self.args = nn.Linear(state_dim, n_actions), args

    def forward(self, x{parameters}):
        return {result}
"""


@pytest.mark.parametrize(
    ("result", "says"),
    [
        ("helpers.squash(self.layer(x))", "not_installed_anywhere"),
        ("self.layer(x) / self.args.temperature", "--set args.temperature=VALUE"),
    ],
)
def test_what_only_the_call_needs_is_an_error_that_names_it(tmp_path, cli, result, says):
    (tmp_path / "net.py").write_text(NET.format(parameters="", result=result))
    assert says in cli("inspect", f"{tmp_path}/net.py:Net", status=2).err


@pytest.mark.parametrize("command", ["check", "forward", "bench"])
def test_a_network_that_can_only_be_counted_passes_nothing(tmp_path, cli, command):
    (tmp_path / "net.py").write_text(NET.format(parameters=", tau", result="self.layer(x) / tau"))
    reference = f"{tmp_path}/net.py:Net"
    assert cli("inspect", reference, "--json").json["params"]["total"] == 10
    assert "--set call.tau=VALUE" in cli(command, reference, status=2).err
    cli("forward", reference, "--set", "call.tau=2")


def test_a_factory_keeps_a_parameter_named_call(tmp_path):
    code = "import torch\ndef net(obs, act, call): return torch.nn.Linear(4, call['width'])"
    (tmp_path / "net.py").write_text(code)
    model = rlzoo.create_model(f"{tmp_path}/net.py:net", options={"call.width": 2})
    assert rlzoo.summarize(model).params.total == 10
