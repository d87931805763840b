"""Weights onto other spaces: the old outputs stay, whatever the new inputs hold."""

import copy
import json

import pytest
import torch
from stable_baselines3 import PPO
from torch import nn
from torch.distributions import Normal

import rlzoo
from rlzoo import RlzooError
from tests.support import close, lively, plain, shaken, write

SMALL = {"encoder.hiddens": [8]}
FEEDBACK = {"core.prev_action": True, "core.prev_reward": True, "core.size": 8}
AB, ABC = "Dict(a=3, c=5)", "Dict(a=3, b=2, c=5)"


def corner(small, large):
    return large[tuple(slice(size) for size in small.shape)]


def outputs_of_both(old, new, names=None):
    """On the same values of the old inputs, and random ones of the new."""
    before, after = old.example_inputs(3, 2), new.example_inputs(3, 2, seed=5)
    for name, value in before.items():
        corner(value, after[(names or {}).get(name, name)]).copy_(value)
    with torch.no_grad():
        return old(before)[0], new(after)[0]


def require_kept(old, new, names=None):
    before, after = outputs_of_both(old, new, names)
    assert before.keys() - {"features"}
    for name in before.keys() - {"features"}:
        close(corner(before[name], after[name]), before[name], 2e-5)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "old", "new"),
    [
        ("mlp", SMALL, ("4", "2"), ("6", "3")),
        ("mlp", SMALL, ("4", "box:2"), ("4", "box:3")),
        ("mlp", SMALL, ("Discrete(4)", "2"), ("Discrete(6)", "2")),
        ("mlp", SMALL | {"encoder.embedding": 3}, ("Discrete(4)", "2"), ("Discrete(6)", "2")),
        ("mlp", SMALL | {"encoder.normalize": True}, (AB, "2"), (ABC, "2")),
        ("sb3-mlp", {}, ("Dict(b=2, c=5)", "box:1"), (ABC, "box:2")),
        ("multi-stream", {}, (AB, "2"), (ABC, "2")),
        ("sac", SMALL, ("4", "box:2"), ("7", "box:3")),
        ("td3", SMALL, (AB, "box:2"), (ABC, "box:3")),
        ("lstm", FEEDBACK, ("4", "2"), ("6", "5")),
        ("gru", FEEDBACK, ("4", "box:2"), ("7", "box:3")),
        ("nature-cnn", {}, ("36x36x1", "2"), ("36x36x3", "4")),
        ("dueling-dqn", {}, ("4", "2"), ("5", "4")),
        ("rainbow", {"head.atoms": 5}, ("4", "2"), ("4", "3")),
        ("qr-dqn", {"head.quantiles": 4}, ("4", "3"), ("4", "5")),
        ("iqn", {}, ("4", "3"), ("5", "4")),
    ],
)
def test_old_outputs_stay(name, options, old, new, bare):
    source = lively(name, *old, options=options)
    source.update_statistics(source.example_inputs(4, 2))
    target = rlzoo.create_model(name, *new, options=options, seed=1).eval()
    report = rlzoo.transfer(source.state_dict() if bare else source, target)
    require_kept(source, target)
    assert report.grown and not report.unused and not report.cut
    assert sorted(report.copied + report.grown + report.left) == sorted(target.state_dict())
    assert report.max_difference is None if bare else report.max_difference < 1e-4
    assert ("names no spaces" in str(report)) == bare


@pytest.mark.parametrize(
    ("name", "options", "old", "new", "names"),
    [
        ("mlp", SMALL, "Dict(a=3, b=2)", "Dict(a=5, b=2)", {}),
        ("mlp", SMALL, "Box(-1, 1, (2, 3))", "Box(-1, 1, (3, 4))", {}),
        ("mlp", SMALL, "MultiDiscrete([2, 3])", "MultiDiscrete([4, 3, 2])", {}),
        ("mlp", SMALL, "5", ABC, {"obs": "obs.c"}),
        ("vision", {}, "Dict(b=12x12x1)", "Dict(a=10x10x3, b=12x12x2, c=2)", {}),
        ("gtrxl", {}, AB, ABC, {}),
    ],
)
def test_a_model_knows_where_its_leaves_were(name, options, old, new, names):
    source, target = lively(name, old, options=options), lively(name, new, options=options)
    rlzoo.transfer(source, target)
    require_kept(source, target, names)


def test_new_feedback_and_wider_layers():
    source = lively("mlp-lstm", "4", "3", options=SMALL | {"core.size": 6})
    for given in (source, source.state_dict()):
        target = lively("mlp-lstm", "4", "3", options=SMALL | FEEDBACK | {"core.size": 6})
        rlzoo.transfer(given, target)
        require_kept(source, target)
        target = lively("mlp-lstm", "4", "3", options={"encoder.hiddens": [11], "core.size": 9})
        rlzoo.transfer(given, target)
        require_kept(source, target)


@pytest.mark.parametrize(("name", "output"), [("mlp", "logits"), ("dqn", "q")])
def test_each_entry_keeps_its_choices_and_no_new_one_wins(name, output):
    source = lively(name, "4", "MultiDiscrete([2, 3])")
    target = lively(name, "4", "MultiDiscrete([4, 3, 2])")
    rlzoo.transfer(source, target)
    before, after = (outputs[output] for outputs in outputs_of_both(source, target))
    close(after[..., [0, 1, 4, 5, 6]], before)
    assert after[..., :4].argmax(-1).equal(before[..., :2].argmax(-1))


def test_what_cannot_be_kept_is_said():
    source = lively("mlp", ABC, "box:3", options=SMALL)
    target = lively("mlp", AB, "Box(-2, 2, (2,))", options=SMALL)
    report = rlzoo.transfer(source, target)
    old, new = source.encoder.dense[0].weight, target.encoder.dense[0].weight
    close(new, old[:, [0, 1, 2, 5, 6, 7, 8, 9]], 0)
    close(target.head.out.bias, source.head.out.bias[[0, 1, 3, 4]], 0)
    assert report.shapes["encoder.dense.0.weight"] == [[8, 10], [8, 8]] and report.cut
    assert report.max_difference > 0.01 and "other bounds" in str(report)
    other = {"encoder.hiddens": [4], "encoder.activation": "relu"}
    before = copy.deepcopy(target := lively("mlp", ABC, "box:3", options=other))
    report = rlzoo.transfer(source, target)
    assert "encoder.activation was tanh" in str(report) and "head.out.weight" in report.left
    close(target.encoder.state_dict(), before.encoder.state_dict(), 0)


def test_a_state_dict_that_fits_in_two_ways_is_not_guessed():
    target = lively("mlp", "Dict(a=3, b=3)", options=SMALL)
    with pytest.raises(RlzooError, match=r"obs.a as new, or with obs.b as new"):
        rlzoo.transfer(lively("mlp", "3", options=SMALL).state_dict(), target)
    with pytest.raises(RlzooError, match="no tensor"):
        rlzoo.transfer(nn.Linear(2, 2), target)


class Agent(nn.Module):
    def __init__(self, obs, act):
        super().__init__()
        self.register_buffer("obs_mean", torch.rand(1, obs))
        self.actor = nn.Sequential(nn.Linear(obs, 8), nn.ReLU(), nn.Linear(8, 2 * act))
        self.critic = Critic(obs + act)

    def forward(self, obs):
        mean, log_std = self.actor(obs - self.obs_mean).chunk(2, -1)
        return Normal(mean, log_std.exp())


class Critic(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(features, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, obs, action):
        return self.layers(torch.cat([action, obs], -1))


@pytest.mark.parametrize("form", ["model", "module", "parts"])
def test_a_users_own_network(tmp_path, form):
    old, new = shaken(Agent(4, 2)), Agent(6, 3)
    source = {"model": plain(old, "4", "box:2"), "module": old, "parts": tmp_path / "a.pt"}[form]
    torch.save({"agent": old.state_dict(), "target": Agent(4, 2).state_dict()}, tmp_path / "a.pt")
    report = rlzoo.transfer(source, plain(new, "6", "box:3"))
    x, action = torch.randn(3, 6), torch.randn(3, 3)
    close(new(x).loc[:, :2], old(x[:, :4]).loc)
    close(new(x).scale[:, :2], old(x[:, :4]).scale)
    close(new.critic(x, action), old.critic(x[:, :4], action[:, :2]))
    assert "actor.0.weight" in report.grown and not report.left


def test_plain_modules_grow_at_the_end():
    old, new = (nn.Sequential(nn.Linear(n, 8), nn.Tanh(), nn.Linear(8, n)) for n in (2, 3))
    report = rlzoo.transfer(old, new)
    x = torch.randn(3, 3)
    close(new(x)[:, :2], old(x[:, :2]))
    assert report.copied == ["0.bias"] and "come last" in str(report)


def test_the_flag(tmp_path, cli):
    trained = PPO("MlpPolicy", "CartPole-v1", device="cpu")
    shaken(trained.policy)
    trained.save(file := tmp_path / "ppo.zip")
    wanted = trained.policy.get_distribution(torch.ones(1, 4)).distribution.probs[0]
    same = ("forward", "sb3-mlp", "--obs", "4", "--act", "2", "--weights", file, "--json")
    close(torch.tensor(cli(*same, "--data", "[1,1,1,1]").json["values"]["probs"][0]), wanted)
    longer = ("forward", "sb3-mlp", "--obs", "6", "--act", "2", "--weights", file, "--json")
    assert "--partial" in cli(*longer, status=2).err
    ran = cli(*longer, "--partial", "--data", "[1,1,1,1,5,-5]")
    close(torch.tensor(ran.json["values"]["probs"][0]), wanted)
    assert len(ran.json["transfer"]["grown"]) == 2 and "(64x4 to 64x6)" in ran.err
    assert "--weights" in cli("inspect", "mlp", "--partial", status=2).err


def test_a_file_that_cannot_be_rebuilt_is_an_error_for_inspect_too(tmp_path, cli):
    layers = {"actor.0.weight": torch.ones(3, 4), "actor.2.weight": torch.ones(2, 5)}
    torch.save(layers | {"std": torch.ones(2)}, file := tmp_path / "model_1.pt")
    assert "model_1.pt" in cli("inspect", "mlp", "--weights", file, "--partial", status=2).err


def test_a_file_of_a_users_network_brings_its_spaces(tmp_path, cli):
    code = write(
        tmp_path,
        "mine.py",
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self, obs_space, act_space):\n"
        "        super().__init__()\n"
        "        self.out = torch.nn.Linear(sum(s.shape[0] for s in obs_space.values()), 2)\n"
        "    def forward(self, obs):\n"
        "        return self.out(torch.cat([obs[key] for key in sorted(obs)], -1))\n",
    )
    source = rlzoo.create_model(f"{code}:Net", "Dict(b=3)", "2")
    rlzoo.save(source, file := tmp_path / "old.safetensors")
    target = rlzoo.create_model(f"{code}:Net", "Dict(a=3, b=3)", "2")
    report = rlzoo.transfer(file, target)
    require_kept(source, target)
    assert json.loads(json.dumps(report.to_dict()))["grown"] == ["out.weight"]


def test_a_frameworks_file_is_told_what_the_target_says(tmp_path):
    def side(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 8), nn.ELU(), nn.Linear(8, outputs))

    theirs = nn.ModuleDict({"actor": side(4, 2), "critic": side(4, 1)})
    torch.save(theirs.state_dict() | {"std": torch.ones(2)}, file := tmp_path / "model_1.pt")
    target = rlzoo.create_model("rsl-rl", "6", "Box(-inf, inf, (3,))", options=SMALL)
    report = rlzoo.transfer(file, target)
    x = torch.randn(3, 1, 6)
    close(target({"obs": x})[0]["mean"][..., :2], theirs.actor(x[..., :4]))
    assert report.max_difference < 1e-5 and "does not say its encoder.activation" in str(report)


def test_weights_that_no_plain_layer_holds():
    def network(obs):
        made = nn.utils.parametrizations.weight_norm(nn.Linear(obs, 2))
        made.matrix = nn.Parameter(torch.ones(obs, 2))
        return made

    old, new = network(4), network(6)
    assert "how matrix is applied" in str(rlzoo.transfer(old, new))
    close(new(x := torch.randn(3, 6)), old(x[:, :4]))


@pytest.mark.parametrize("name", ["icm", "rnd"])
def test_an_intrinsic_reward_is_checked_too(name):
    source = lively(name, "4", "3")
    assert rlzoo.transfer(source, lively(name, "6", "4")).max_difference < 1e-4
    assert rlzoo.transfer(source, lively(name, "2", "3")).max_difference > 1e-3


@pytest.mark.parametrize("sizes", [(4, 4), (4, 9), (6, 9)])
def test_a_critic_that_gains_a_leaf_of_its_own_keeps_its_value(tmp_path, cli, sizes):
    source, obs = lively("sb3-mlp", "4", "box:2"), "Dict(policy={}, critic={})".format(*sizes)
    sides = {"actor_reads": ["policy"], "critic_reads": ["critic"]}
    target = lively("sb3-mlp", obs, "box:2", options=sides)
    report = rlzoo.transfer(source, target)
    assert report.max_difference < 1e-5 and not report.left
    inputs = target.example_inputs(3, 2)
    for leaf, output in (("obs.policy", "mean"), ("obs.critic", "value")):
        close(target(inputs)[0][output], source({"obs": inputs[leaf][..., :4]})[0][output], 2e-5)
    if sizes == (4, 4):
        rlzoo.save(source, path := tmp_path / "old.safetensors")
        flags = [word for side, [leaf] in sides.items() for word in ("--set", f"{side}=[{leaf}]")]
        ran = cli("forward", "sb3-mlp", "--obs", obs, "--act", "box:2", *flags, "--weights", path)
        assert "otherwise" not in ran.err


@pytest.mark.parametrize(
    ("old", "new", "hiddens"), [("3", "5", ([], [])), (AB, ABC, ([], [])), ("3", "3", ([4], [6]))]
)
def test_each_step_of_a_window_keeps_its_columns(old, new, hiddens):
    small = {"unet.channels": [8], "unet.groups": 2, "unet.step_size": 4, "diffusion.levels": 2}
    source, target = (
        rlzoo.create_model(
            "diffusion-policy", obs, "box:2", options=small | {"encoder.hiddens": own}, seed=seed
        ).eval()
        for seed, (obs, own) in enumerate(zip((old, new), hiddens, strict=True))
    )
    assert rlzoo.transfer(source, target).max_difference < 1e-4
    before, after = outputs_of_both(source, target)
    close(after["mean"], before["mean"], 1e-4)
