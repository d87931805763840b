"""Users' networks without memory, against the policy that their own code stands for."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Beta, Categorical, MultivariateNormal, Normal
from torch.nn import functional as F

import rlzoo
from rlzoo import RlzooError
from tests.support import Calls, close, count, exported_action, shaken

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

L = nn.Linear
TORQUES = "Box(-2, 2, (3,), float32)"


def mlp(inputs, outputs):
    return nn.Sequential(L(inputs, 8), nn.Tanh(), L(8, outputs))


class OnlySamples(nn.Module):
    """It has no forward, and its distribution never leaves the method."""

    act_space = "3"

    def __init__(self):
        super().__init__()
        self.actor, self.critic = mlp(5, 3), mlp(5, 1)

    def get_action_and_value(self, x, action=None):
        policy = self.policy_of(x)
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action), policy.entropy(), self.critic(x)

    def policy_of(self, x):
        return Categorical(logits=self.actor(x))

    def best(self, x):
        return self.actor(x).argmax(-1)


class Gaussian(OnlySamples):
    act_space = TORQUES

    def __init__(self):
        super().__init__()
        self.spread = nn.Parameter(torch.zeros(1, 3))

    def policy_of(self, x):
        return Normal(self.actor(x), self.spread.exp())

    def best(self, x):
        return self.actor(x).clamp(-2, 2)


class OneAtATime(OnlySamples):
    """NumPy in, a number out, and a list that grows with every call."""

    get_action_and_value = None

    def __init__(self):
        super().__init__()
        self.saved = []

    def select_action(self, state):
        policy = self.policy_of(torch.from_numpy(state).float().unsqueeze(0))
        action = policy.sample()
        self.saved.append(policy.log_prob(action))
        return action.item()

    def policy_of(self, x):
        return Categorical(self.actor(x).softmax(-1))


class Squashed(nn.Module):
    """`forward` gives the mean before its tanh, which would act wrongly."""

    act_space = TORQUES

    def __init__(self):
        super().__init__()
        self.body, self.mean, self.log_std = mlp(5, 8), L(8, 3), L(8, 3)
        self.register_buffer("scale", torch.full((3,), 2.0))

    def forward(self, x):
        x = self.body(x)
        return self.mean(x), self.log_std(x).clamp(-5, 2)

    def sample(self, x):
        mean, log_std = self(x)
        normal = Normal(mean, log_std.exp())
        raw = normal.rsample()
        return raw.tanh() * self.scale, self.log_prob(normal, raw), mean.tanh() * self.scale

    def log_prob(self, normal, raw):
        return (normal.log_prob(raw) - (self.scale * (1 - raw.tanh() ** 2)).log()).sum(-1)

    def best(self, x):
        return self.sample(x)[2]


class WithSwitch(nn.Module):
    act_space = TORQUES

    def __init__(self):
        super().__init__()
        self.net = mlp(5, 6)

    def act(self, obs, deterministic=False):
        with torch.no_grad():
            mean, spread = self.net(obs).chunk(2, -1)
            raw = mean if deterministic else mean + F.softplus(spread) * torch.randn_like(mean)
            return (2 * torch.tanh(raw)).numpy()

    def best(self, x):
        return torch.from_numpy(self.act(x, deterministic=True))


class TwoBetaParameters(nn.Module):
    act_space = TORQUES

    def __init__(self):
        super().__init__()
        self.alpha, self.beta = mlp(5, 3), mlp(5, 3)

    def forward(self, x):
        return F.softplus(self.alpha(x)) + 1, F.softplus(self.beta(x)) + 1

    def best(self, x):
        return 4 * Beta(*self(x)).mean - 2


class Atoms(nn.Module):
    act_space = "3"

    def __init__(self):
        super().__init__()
        self.net = mlp(5, 3 * 11)
        self.register_buffer("support", torch.linspace(-10, 10, 11))

    def forward(self, x):
        return self.net(x).view(-1, 3, 11).softmax(-1)

    def best(self, x):
        return (self(x) * self.support).sum(-1).argmax(-1)


class Learner:
    """No module: it holds networks, their target copies and an optimiser."""

    act_space = TORQUES

    def __init__(self):
        self.actor = Calls(lambda x, net: 2 * net(x).tanh(), mlp(5, 3))
        self.critic = TwinCritic()
        self.actor_target, self.critic_target = map(copy.deepcopy, (self.actor, self.critic))
        self.optimizer = torch.optim.SGD(self.actor.parameters())

    def select_action(self, state):
        return self.actor(torch.FloatTensor(state.reshape(1, -1))).data.numpy().flatten()

    def train(self, replay_buffer):
        raise AssertionError("this is the method that learns")

    def best(self, x):
        return torch.from_numpy(np.stack([self.select_action(row) for row in x.numpy()]))


class TwinCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.q1, self.q2 = mlp(8, 1), mlp(8, 1)

    def forward(self, state, action):
        both = torch.cat([state, action], -1)
        return self.q1(both), self.q2(both)


KINDS = [OnlySamples, Gaussian, OneAtATime, Squashed, WithSwitch, TwoBetaParameters, Atoms, Learner]


def wrapped(kind, **flags):
    network = kind()
    model = rlzoo.wrap(network, "box:5", kind.act_space, **flags)
    return network, shaken(model, 1)


def outputs_of(model, x, **inputs):
    timed = {name: value[:, None] for name, value in {"obs": x, **inputs}.items()}
    return {name: value[:, 0] for name, value in model(timed)[0].items()}


@pytest.mark.parametrize("kind", KINDS)
def test_it_acts_and_exports_as_its_own_code_does(kind, tmp_path):
    network, model = wrapped(kind)
    x = torch.randn(12, 5)
    wanted = network.best(x).detach()
    assert len(wanted.unique(dim=0)) > 1
    actor = rlzoo.Actor(model, num_envs=12, deterministic=True, backend="eager")
    close(torch.from_numpy(actor(x.numpy())), wanted)
    suffix = ".onnx" if kind in (OnlySamples, OneAtATime, Squashed) else ".pt2"
    close(exported_action(model, tmp_path / f"a{suffix}", obs=x), wanted)


@pytest.mark.parametrize("kind", [OnlySamples, Gaussian, OneAtATime])
def test_a_method_that_only_samples_gives_its_log_probability_and_value(kind):
    network, model = wrapped(kind)
    x = torch.randn(6, 5)
    own, outputs = network.policy_of(x), outputs_of(model, x)
    action = own.sample()
    close(model.distribution(outputs).log_prob(action), own.log_prob(action).view(6, -1).sum(-1))
    close(outputs["value"], network.critic(x)[:, 0])
    outputs.get("logits", outputs.get("mean")).square().sum().backward()
    assert network.actor[0].weight.grad.any()


def test_a_tanh_and_its_scale_are_in_the_log_probability():
    network, model = wrapped(Squashed)
    x, raw = torch.randn(6, 5), torch.randn(6, 3)
    mean, log_std = network(x)
    got = model.distribution(outputs_of(model, x)).log_prob(2 * raw.tanh())
    close(got, network.log_prob(Normal(mean, log_std.exp()), raw), atol=1e-3)


def test_a_beta_keeps_its_density_when_it_is_stretched_over_the_bounds():
    network, model = wrapped(TwoBetaParameters)
    x, unit = torch.randn(6, 5), torch.rand(6, 3) * 0.9 + 0.05
    wanted = (Beta(*network(x)).log_prob(unit) - np.log(4)).sum(-1)
    close(model.distribution(outputs_of(model, x)).log_prob(4 * unit - 2), wanted, atol=1e-3)


def test_a_bare_softmax_is_read_as_probabilities_unless_told_otherwise():
    network, x = nn.Sequential(L(5, 3), nn.Softmax(-1)), torch.randn(4, 5)
    close(outputs_of(rlzoo.wrap(network, "box:5", "3"), x)["logits"].softmax(-1), network(x))
    close(outputs_of(rlzoo.wrap(network, "box:5", "3", returns="logits"), x)["logits"], network(x))


def test_one_action_with_a_log_std_is_told_from_one_with_a_value():
    layers, x = (L(5, 1), L(5, 1)), torch.randn(4, 5)
    clamped = Calls(lambda x, a, b: (a(x), b(x).clamp(-20, 2)), *layers)
    close(outputs_of(rlzoo.wrap(clamped, "box:5", "box:1"), x)["log_std"], clamped(x)[1])
    silent = Calls(lambda x, a, b: (a(x), b(x)), *layers)
    with pytest.raises(RlzooError, match="--returns mean,log_std or --returns mean,value"):
        rlzoo.Actor(rlzoo.wrap(silent, "box:5", "box:1"))
    for role in ("log_std", "value"):
        outputs = outputs_of(rlzoo.wrap(silent, "box:5", "box:1", returns=["mean", role]), x)
        assert outputs.keys() == {"mean", role}
        close(outputs[role].flatten(), silent(x)[1].flatten())


def test_every_part_is_counted_once_and_the_acting_one_is_marked():
    network, model = wrapped(Learner)
    summary = rlzoo.summarize(model)
    assert summary.params.total == count(network.actor) + count(network.critic)
    assert summary.params.inference == count(network.actor)
    assert (summary.macs.total, summary.macs.inference) == (64 + 2 * 72, 64)
    assert summary.bounds == {}
    assert "Acting needs actor, and not critic." in summary.notes
    x, action = torch.randn(4, 5), torch.rand(4, 3)
    close(outputs_of(model, x, action=action)["q"], torch.cat(network.critic(x, action), -1))


@pytest.mark.parametrize("kind", [OneAtATime, Gaussian])
def test_wrapping_shares_the_weights_and_changes_nothing(kind):
    network = kind()
    before = set(vars(network)), random.getstate(), torch.get_rng_state().tolist()
    model = rlzoo.wrap(network, "box:5", kind.act_space)
    outputs_of(model, torch.ones(2, 5))
    assert before == (set(vars(network)), random.getstate(), torch.get_rng_state().tolist())
    assert network.training and not getattr(network, "saved", [])
    assert list(map(id, model.parameters())) == list(map(id, network.parameters()))


def test_call_names_a_method_or_a_submodule():
    network, x = Squashed(), torch.randn(4, 5)
    model = rlzoo.wrap(network, "box:5", TORQUES, call="forward", returns="mean,_")
    assert outputs_of(model, x).keys() >= {"mean"}
    close(model.distribution(outputs_of(model, x)).mode(), network(x)[0])
    close(outputs_of(rlzoo.wrap(network, "box:5", "8", call="body"), x)["logits"], network.body(x))


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ({"call": "smaple"}, "no method or submodule 'smaple'. Did you mean sample?"),
        ({"returns": "mean,sigma"}, "unknown role 'sigma'"),
        ({"call": "forward", "returns": "mean"}, "names 1 results, but forward gives 2"),
        ({"call": "forward", "returns": "value,mean"}, "needs 1 values for each observation"),
        ({"options": {"call.temperature": 2}}, "call.temperature has no effect"),
        ({"options": {"call.pixel_scale": 2}}, "call.pixel_scale has no effect"),
        ({"options": {"hidden": 2}}, "hidden has no effect"),
    ],
)
def test_wrong_requests(flags, says):
    with pytest.raises(RlzooError, match=says):
        rlzoo.wrap(Squashed(), "box:5", TORQUES, **flags)


class Correlated(Gaussian):
    def policy_of(self, x):
        return MultivariateNormal(self.actor(x), torch.eye(3) + 0.5)


def test_a_method_that_cannot_be_read_is_named_when_a_part_acts_in_its_place():
    with pytest.warns(UserWarning, match="acts through actor, and may differ.*full covariance"):
        rlzoo.wrap(Correlated(), "box:5", TORQUES)


def test_what_cannot_act_says_why_and_is_still_counted_and_checked():
    network = Correlated()
    model = rlzoo.wrap(network, "box:5", TORQUES, call="get_action_and_value")
    with pytest.raises(RlzooError, match="full covariance"):
        rlzoo.Actor(model)
    assert rlzoo.summarize(model).params.total == count(network)
    statuses = {c.name: c.status for c in rlzoo.check_model(model, raise_on_failure=False)}
    assert (statuses["finite"], statuses["actions-in-space"]) == ("pass", "skip")


def convs():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), L(4 * 6 * 8, 3))


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (lambda x, net: net(x / 255), lambda hwc: hwc.permute(0, 3, 1, 2)),
        (lambda x, net: net(x), lambda hwc: hwc.permute(0, 3, 1, 2) / 255),
        (lambda x, net: net(x.permute(0, 3, 1, 2)), lambda hwc: hwc),
    ],
    ids=["scales itself", "expects 0..1", "channels last"],
)
def test_images_arrive_in_the_layout_and_scale_that_the_code_expects(function, given):
    network, frames = Calls(function, convs()), torch.randint(256, (2, 8, 10, 3), dtype=torch.uint8)
    model = rlzoo.wrap(network, "8x10x3", "3")
    close(outputs_of(model, frames)["logits"], network(given(frames.float())), atol=1e-3)


def test_an_assumed_scale_is_said_and_can_be_overridden():
    network, frames = convs(), torch.randint(256, (2, 3, 8, 10), dtype=torch.uint8)
    with pytest.warns(UserWarning, match="call.pixel_scale=1 overrides"):
        rlzoo.wrap(network, "3x8x10", "3")
    model = rlzoo.wrap(network, "3x8x10", "3", options={"call.pixel_scale": 1})
    close(outputs_of(model, frames)["logits"], network(frames.float()), atol=1e-3)
