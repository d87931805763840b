"""Each fault is planted and found, and a sound model has none."""

import gymnasium
import pytest
import torch
from torch import nn
from torch.nn import functional

import rlzoo
from rlzoo.analysis.health import survey
from rlzoo.analysis.health.diagnosis import examine
from rlzoo.runtime.playing import own_play

X = torch.randn(100, 6, generator=torch.Generator().manual_seed(1))


def found(model, observations=X):
    return {(x.code, x.layer) for x in rlzoo.diagnose(model, observations).findings}


def network(activation):
    net = nn.Sequential(
        nn.Linear(6, 64), activation(), nn.Linear(64, 64), activation(), nn.Linear(64, 3)
    )
    return net, rlzoo.wrap(net, "6", "3", returns="logits")


SLOW = ("drqv2", "crossq", "r2d2", "impoola", "impala-lstm", "nature-cnn-lstm", "bro", "cnn")
SLOW += ("act", "diffusion-policy", "bbf", "tdmpc2-19m", "dreamerv3-s")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * (n in SLOW)) for n in rlzoo.list_models()],
)
def test_a_fresh_zoo_model_has_no_finding(name, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE", 4)
    model = rlzoo.create_model(name)
    if [leaf.shape for leaf in model.obs_leaves] == [(84, 84, 4)]:
        model = rlzoo.create_model(name, "36x36x3")
    diagnosis = rlzoo.diagnose(model, model.example_inputs(4, 4))
    assert diagnosis.findings == [] and diagnosis.layers


@torch.no_grad()
def test_a_last_layer_of_zeros_is_a_fault_unless_it_starts_so():
    meant = rlzoo.create_model("sb3-mlp", "6", "3", options={"head.output_init": "zeros"})
    diagnosis = rlzoo.diagnose(meant, X)
    assert diagnosis.findings == [] and "head.out starts at zero" in " ".join(diagnosis.notes)
    wiped = rlzoo.create_model("sb3-mlp", "6", "3")
    wiped.load_state_dict(meant.state_dict())
    assert found(wiped) == {("ignores-observation", "head.out")}


def test_a_briefly_trained_agent_has_no_finding(tmp_path):
    from stable_baselines3 import PPO

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=256, learning_rate=3e-3, seed=0, device="cpu")
    agent.learn(768).save(tmp_path / "ppo.zip")
    model = rlzoo.load(tmp_path / "ppo.zip")
    stream = own_play(model, gymnasium.make("CartPole-v1"), 200, 0, deterministic=True)
    assert examine(model, stream).diagnosis.findings == []


@torch.no_grad()
def test_a_critic_may_saturate_its_last_layer_as_ppos_does():
    model = rlzoo.create_model("sb3-mlp", "6", "3")
    model.critic.encoder.dense[2].bias.fill_(20)
    assert found(model) == set()
    model.critic.encoder.dense[0].weight *= 100
    assert found(model) == {("saturated-units", "critic.encoder.dense.0")}


@pytest.mark.parametrize("fill", [-100, 0])
@torch.no_grad()
def test_dormant_units(fill):
    net, model = network(nn.ReLU)
    net[2].bias[:32], net[2].weight[:32] = fill, 0
    assert found(model) == {("dormant-units", "module.2")}


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
@torch.no_grad()
def test_dead_units_behind_a_norm(norm):
    net, model = network(lambda: nn.Sequential(norm(64), nn.ReLU(inplace=True)))
    assert found(model) == set()
    net[3][0].bias[:32] = -100
    assert found(model) == {("dormant-units", "module.2")}


@torch.no_grad()
def test_most_units_barely_active():
    net, model = network(nn.ReLU)
    net[0].weight[4:] *= 1e-4
    net[0].bias[4:] *= 1e-4
    assert ("dormant-units", "module.0") in found(model)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid])
@torch.no_grad()
def test_saturated_units(activation):
    net, model = network(activation)
    net[0].weight *= 40
    assert found(model) == {("saturated-units", "module.0")}


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@torch.no_grad()
def test_rank_collapse(activation):
    net, model = network(activation)
    net[2].weight.copy_(torch.randn(64, 1) * torch.randn(64) / 8)
    assert found(model) == {("rank-collapse", "module.2")}


@pytest.mark.parametrize(
    ("name", "act"), [("sac", "box:2"), ("td3", "box:2"), ("sb3-mlp", "3"), ("dqn", "3")]
)
@torch.no_grad()
def test_stuck_actions(name, act):
    model = rlzoo.create_model(name, "6", act)
    layer = [x.name for x in rlzoo.diagnose(model, X).layers if "critic" not in x.name][-1]
    model.get_submodule(layer).bias[0] = 25
    assert found(model) == {("stuck-actions", layer)}


def test_a_wide_gaussian_on_a_bound_is_not_stuck():
    assert found(rlzoo.create_model("sb3-mlp", "6", "Box(0, 1, (2,))")) == set()


@torch.no_grad()
def test_ignores_observation():
    net, model = network(nn.Tanh)
    net[0].weight.zero_()
    assert ("ignores-observation", "module.0") in found(model)
    # The same observation again and again says nothing of the network.
    same = rlzoo.diagnose(network(nn.Tanh)[1], X[:1].expand(50, 6))
    assert same.findings == [] and "all the same" in same.notes[-1]


SCALES = torch.tensor([0.05, 1, 1, 8, 1, 1])


class OwnNormaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.full((6,), 0.01))
        self.register_buffer("variance", SCALES**2)
        self.out = nn.Linear(6, 3)

    def forward(self, x):
        return self.out(((x - self.centre) / (self.variance + 1e-8).sqrt()).clamp_(-5, 5))


class NumpyNormaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.std = torch.full((6,), 0.01).numpy(), SCALES.numpy()
        self.out = nn.Linear(6, 3)

    def forward(self, x):
        return self.out((x - torch.as_tensor(self.centre)) / torch.from_numpy(self.std))


def normalised(kind):
    if kind == "own in numpy":
        return rlzoo.wrap(NumpyNormaliser(), "6", "3")
    if kind == "own":
        return rlzoo.wrap(OwnNormaliser(), "6", "3")
    if kind == "batch norm":
        net = nn.Sequential(nn.BatchNorm1d(6, momentum=1.0), nn.Linear(6, 3))
        net(X * SCALES)
        return rlzoo.wrap(net, "6", "3")
    model = rlzoo.create_model("sb3-mlp", "6", "3", options={"encoder.normalize": True})
    assert rlzoo.diagnose(model, X * 9).inputs.out_of_range is None
    model.update_statistics({"obs": X * SCALES})
    return model


@pytest.mark.parametrize("kind", ["zoo", "own", "own in numpy", "batch norm"])
def test_entries_in_the_wrong_order_are_out_of_range(kind):
    model = normalised(kind)
    assert rlzoo.diagnose(model, X * SCALES).inputs.out_of_range == []
    swapped = (X * SCALES)[:, [3, 1, 2, 0, 4, 5]]
    diagnosis = rlzoo.diagnose(model, swapped)
    (outlier,) = diagnosis.inputs.out_of_range
    first = X[:, 0] * SCALES[0]
    mean, std = (0.01, 0.05) if "own" in kind else (first.mean(), first.std())
    scores = ((swapped[:, 0] - mean) / std).abs()
    assert (outlier.name, outlier.share) == ("obs[0]", pytest.approx((scores > 5).sum() / 100))
    assert outlier.deviations == pytest.approx(float(scores.max()), rel=0.01)
    assert diagnosis.findings[0].code == "inputs-out-of-range"


def test_an_entry_outside_its_bounds_is_named_without_a_normaliser():
    model = rlzoo.create_model("mlp", "Box(-2,2,(6,))", "3", options={"encoder.hiddens": [16]})
    sound = X.clamp(-2.1, 2.1)
    assert not found(model, sound)
    in_degrees = sound * torch.tensor([1, 1, 57.3, 1, 1, 1])
    [finding] = (x for x in rlzoo.diagnose(model, in_degrees).findings if "inputs" in x.code)
    assert f": obs[2] in {(in_degrees[:, 2].abs() > 2.4).sum()}% of the" in finding.message


def test_the_bounds_of_sb3s_stack_give_no_finding():
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    envs = VecFrameStack(make_vec_env("Pendulum-v1", seed=0), 4)
    envs.reset()
    rows = [envs.step([[2.0]])[0][0].tolist() for _ in range(100)]
    assert sum(not envs.observation_space.contains(torch.tensor(x).numpy()) for x in rows) > 50
    options = {"encoder.hiddens": [16]}
    model = rlzoo.create_model("mlp", envs.observation_space, "3", options=options)
    assert ("inputs-out-of-range", "") not in found(model, torch.tensor(rows))


@torch.no_grad()
def test_each_gate_of_a_written_out_cell_has_a_row():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gates, self.out = nn.Linear(6, 32), nn.Linear(16, 3)

        def forward(self, x):
            gate, candidate = self.gates(x).chunk(2, -1)
            return self.out(gate.sigmoid() * candidate.tanh())

    net = Gated()
    net.gates.weight[16:] *= 100
    assert found(rlzoo.wrap(net, "6", "3")) == {("saturated-units", "module.gates#2")}


class Logarithm(nn.Module):
    def forward(self, x):
        return x.log()


@torch.no_grad()
def test_non_finite_weights_inputs_and_activations():
    net, model = network(nn.ReLU)
    spoilt = X.clone()
    spoilt[3, 1] = torch.nan
    (finding,) = rlzoo.diagnose(model, spoilt).findings
    assert finding.code == "non-finite" and "1 values of obs" in finding.message
    net[2].weight[0, 0] = torch.nan
    assert found(model) == {("non-finite", "module.2")}
    net[2].weight[0, 0], net[1] = 0, Logarithm()
    assert ("non-finite", "module.2") in found(model)


class Modal(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.step(x, self.training)


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.sigma = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return (
            super().forward(x) + self.sigma * torch.randn(16)
            if self.training
            else super().forward(x)
        )


@pytest.mark.parametrize(
    ("make", "has_gap"),
    [
        (lambda: nn.Dropout(0.5), True),
        (lambda: nn.BatchNorm1d(16), True),
        (lambda: Modal(lambda x, on: functional.dropout(x, 0.1, on)), True),
        (lambda: Modal(lambda x, on: x + on * torch.randn_like(x)), True),
        (lambda: nn.Dropout(0.0), False),
        (lambda: Modal(lambda x, on: functional.dropout(x, 0.1, False)), False),
        (lambda: nn.LayerNorm(16), False),
        (lambda: nn.utils.spectral_norm(nn.Linear(16, 16)), False),
        (Noisy, False),
    ],
)
def test_train_eval_gap(make, has_gap):
    net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), make(), nn.Tanh(), nn.Linear(16, 3))
    findings = rlzoo.summarize(rlzoo.wrap(net, "6", "3")).findings
    assert [(x.code, x.layer) for x in findings] == [("train-eval-gap", "module.2")] * has_gap


def test_dropout_in_a_critic_is_no_gap():
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = nn.Linear(6, 3), nn.Sequential(nn.Dropout(), nn.Linear(6, 1))

        def forward(self, x):
            return self.actor(x), self.critic(x)

    assert rlzoo.summarize(rlzoo.wrap(Agent(), "6", "3")).findings == []


@pytest.mark.parametrize("act", ["Box(-2, 2, (6,))", "Box(0, 1, (2,))", "box:2"])
def test_the_scaling_of_a_critics_action_is_no_normaliser(act):
    diagnosis = rlzoo.diagnose(rlzoo.create_model("sac", "6", act), X)
    assert diagnosis.inputs.out_of_range is None
    assert not any("normaliser" in note for note in diagnosis.notes)
