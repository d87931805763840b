"""Filling a constructor's arguments from the spaces."""

import copy
import random
from textwrap import dedent, indent

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rlzoo import RlzooError
from rlzoo.custom.constructing.factory import constructions
from rlzoo.graph.size_limits import BuildLimit, BuildTooLarge
from tests.support import write

VECTOR, CHOICES, TORQUES = spaces.Box(-1, 1, (5,)), spaces.Discrete(3), spaces.Box(-2, 2, (2,))
IMAGE = spaces.Box(0, 255, (20, 20, 3), np.uint8)


@pytest.fixture
def net(tmp_path):
    def written(parameters, body, top="", bottom=""):
        code = f"import numpy as np, random, torch\nfrom torch import nn\n{dedent(top)}\n"
        code += f"class Net(nn.Module):\n    def __init__(self, {parameters}):\n"
        code += indent(f"super().__init__()\n{dedent(body)}\n", " " * 8) + dedent(bottom)
        return f"{write(tmp_path, 'net.py', code)}:Net"

    return written


def first(reference, options=None, obs=VECTOR, act=CHOICES):
    return next(constructions(reference, options or {}, obs, act))


@pytest.mark.parametrize(
    ("parameters", "sizes", "with_spaces"),
    [
        ("o, a", "o.shape[0], a.n", True),
        ("state_dim, action_dim", "state_dim.shape[0], action_dim.n", True),
        ("state_size, num_actions, seed, lr", "state_size, num_actions", False),
        ("n_actions=18, n_observations=128", "n_observations, n_actions", False),
        ("s, a, /", "s, a", False),
        ("obs_shape, action_shape", "obs_shape[0], action_shape[0]", False),
        ("input_shape, action_space", "input_shape, action_space", False),
        ("num_inputs, action_space", "num_inputs, action_space.n", False),
        ("action_space, obs_space", "obs_space.shape[0], action_space.n", False),
        ("obs_space, action_space", "obs_space['image'][0], action_space.n", False),
        ("envs", "envs.single_observation_space.shape[0], envs.single_action_space.n", False),
        ("task", "task.observation_space.shape[0], task.action_space.n", False),
        ("args", "args.state_dim, args.n_actions", False),
        ("config", "config['obs_dim'], config.get('act_dim', 9)", False),
        ("cfg", "cfg.task.obs_shape[0], getattr(cfg, 'outputs_here', 3)", False),
        ("**kwargs", "kwargs['state_dim'], kwargs['action_dim']", False),
        ("", "state_dim, env.action_space.n", False),
        ("obs_shape, n_actions, state_size=3", "obs_shape[0], state_size", False),
        ("state_dim, sizes=(3,), output_dim=1", "state_dim, sizes[0] * output_dim", False),
        ("use_bias=False, big=False", "5, 9 if big else 3", False),
    ],
)
def test_sizes_in_every_form(net, parameters, sizes, with_spaces):
    built = first(
        net(parameters, f"self.kept = dict(locals(), self=0)\nself.fc = nn.Linear({sizes})")
    )
    assert copy.deepcopy(built.network).fc.weight.shape == (3, 5)
    assert bool(built.call.spaces) == with_spaces


def test_bounds_kinds_and_the_note(net):
    parameters = "act_dim, is_continuous, device, max_action=1.0, action_space=None, act=nn.ReLU"
    built = first(net(parameters, "self.got = max_action, action_space, act"), act=TORQUES)
    assert built.network.got == (2.0, TORQUES, nn.ReLU)
    assert "Net(act_dim=2, is_continuous=True, device='cpu', max_action=2.0," in built.notes[0]
    reference = net("max_action", "self.bound = max_action")
    uneven = spaces.Box(np.float32([-1, -3]), np.float32([1, 3]))
    assert first(reference, act=uneven).network.bound.tolist() == [1, 3]
    assert first(reference, {"max_action": 0.5}, act=uneven).network.bound == 0.5


def test_images_are_offered_in_both_layouts(net):
    def offered(parameters, value):
        found = constructions(net(parameters, f"self.got = {value}"), {}, IMAGE, CHOICES)
        return list(dict.fromkeys(each.network.got for each in found))

    assert offered("obs_shape", "obs_shape[:]") == [(3, 20, 20), (20, 20, 3)]
    assert offered("o, a", "o.shape") == [(20, 20, 3), (3, 20, 20)]
    assert offered("num_inputs", "int(num_inputs)") == [3, 1200]
    assert offered("state_dim", "nn.Linear(state_dim, 1).in_features") == [1200]
    assert offered("args", "args.history_length") == [3]


def test_all_that_is_missing_is_one_error(net):
    top = "def body(options):\n    return nn.Linear(options.state_dim, options.width)"
    forward = "    def forward(self, x):\n        return x * self.args.tau"
    reference = net("args, depth", "self.args, self.body = args, body(args)\n" + "args.lr", top)
    with pytest.raises(RlzooError, match=r"Add: --set depth=VALUE --set args.width=VALUE$"):
        first(reference)
    assert first(reference, {"depth": 1, "args.width": 7}).network.body.out_features == 7
    with pytest.raises(RlzooError, match=r"Did you mean args\.width"):
        first(reference, {"depth": 1, "args.width": 7, "args.widht": 7})
    with pytest.raises(RlzooError, match=r"Did you mean args\.width"):
        first(reference, {"depth": 1, "width": 7})
    reference = net("args", "self.args = args", bottom=f"\n#\n{forward}")
    with pytest.raises(RlzooError, match=r"args\.tau=VALUE"):
        first(reference)


@pytest.mark.parametrize(
    ("parameters", "top", "bottom"),
    [
        ("args", "", "if __name__ == '__main__':\n    p.add_argument('--hidden-dim', default=6)"),
        ("", "", "if __name__ == '__main__':\n    p.add_argument('--hidden-dim', default=6)"),
        ("args", "class Args:\n    hidden_dim: int = 6", ""),
        ("args: A", "import dataclasses\n@dataclasses.dataclass\nclass A: hidden_dim: int = 6", ""),
        (
            "",
            "import argparse\np = argparse.ArgumentParser()\n"
            "p.add_argument('--hidden-dim', default=6)\nargs = p.parse_args()",
            "",
        ),
    ],
)
def test_the_scripts_own_defaults(net, parameters, top, bottom):
    reference = net(parameters, "self.width = args.hidden_dim + args.n_actions - 3", top, bottom)
    assert first(reference, {"args.hidden_dim": 9}).network.width == 9
    assert first(reference).network.width == 6


def test_globals_that_only_the_main_guard_sets(net):
    top = "def head():\n    return nn.Linear(width, n_actions).to(device)"
    reference = net("args", "self.head, self.act = head(), args.activation()", top)
    with pytest.raises(RlzooError, match=r"Add: --set width=VALUE --set args.activation=VALUE$"):
        first(reference)
    built = first(reference, {"width": 7, "args.activation": "Tanh"}).network
    assert built.head.weight.shape == (3, 7) and type(built.act) is nn.Tanh


def test_keywords_that_become_attributes(net):
    body = "self.__dict__.update(kwargs)\nself.fc = nn.Linear(self.state_dim, self.net_width)"
    with pytest.raises(RlzooError, match=r"Add: --set net_width=VALUE$"):
        first(net("**kwargs", body))
    assert first(net("**kwargs", body), {"net_width": 2}).network.fc.weight.shape == (2, 5)


@pytest.mark.parametrize("text", ["nn.Tanh", "Tanh", "tanh", "torch.nn.Tanh"])
@pytest.mark.parametrize("start", ["o, a", "obs_dim"])
def test_a_class_can_be_set(net, start, text):
    reference = net(f"{start}, activation=nn.ReLU", "self.layer = activation()")
    assert type(first(reference, {"activation": text}).network.layer) is nn.Tanh


def test_the_released_call_gets_plain_options(net):
    reference = net("o, a, activation=None, cfg=None", "self.got = activation, cfg")
    built = first(reference, {"activation": "Tanh", "cfg.a.b": [1]})
    assert built.call.spaces and built.network.got == ("Tanh", {"a": {"b": [1]}})


def test_a_constructor_that_seeds_or_prints(net, capsys):
    body = "print(1)\ntorch.manual_seed(seed), np.random.seed(1), random.seed(1)\ntorch.rand(9)"
    before = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    first(net("seed", body))
    after = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    assert after == before and capsys.readouterr().out == ""


def test_an_unseeded_build_draws_from_torchs_generator(net):
    reference = net("", "self.drawn = torch.rand(2)")
    drawn = torch.cat([first(reference).network.drawn for _ in range(2)])
    assert torch.initial_seed() == 0
    assert torch.equal(drawn, torch.rand(4, generator=torch.Generator().manual_seed(0)))


def test_the_meta_device_and_the_budget(net):
    reference = net("obs_dim, device", "self.fc = nn.Linear(obs_dim, 10**9).to(device)")
    with torch.device("meta"):
        assert first(reference).network.fc.weight.is_meta
    with pytest.raises(BuildTooLarge), BuildLimit(1000):
        first(reference)


def test_failures_show_the_line_and_the_call(net):
    with pytest.raises(RlzooError, match=r"(?s)line 7: KeyError.*Net\(obs_dim=5\)"):
        first(net("obs_dim", "raise KeyError(1)"))
    with pytest.raises(RlzooError, match="gone is not installed"):
        first(net("obs_dim", "self.fc = gone.Layer(obs_dim)", "import gone"))


def test_info_runs_nothing(net, cli):
    reference = net("state_dim, args, depth=2", "args.width, args.n_actions", "raise SystemExit")
    options = {o["key"]: o for o in cli("info", reference, "--json").json["options"]}
    assert list(options) == ["state_dim", "args.width", "args.n_actions", "depth"]
    assert options["args.width"]["description"] == "Required." and options["depth"]["value"] == 2
