"""Code that branches on a value, or draws at random, against that code itself."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal, OneHotCategorical

import rlzoo
from rlzoo import RlzooError
from tests.support import Calls, close, exported_action, shaken

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Trial observations are never as large as the second of these, nor within the third's narrow band.
OBS = np.float32([[0.5, 1, -1, 2], [9, 1, -1, 2], [7.05, 0, 1, 1], [-40, 30, 2, 1]])


class Agent(nn.Module):
    act_space = "box:2"

    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, x):
        return self.actor(x / 20)

    def out(self, state):
        return self(torch.FloatTensor(state.reshape(1, -1))).detach().numpy().flatten()


class Stops(Agent):
    def select_action(self, state):
        a = self.out(state)
        if abs(state[0]) > 8:
            a = np.zeros_like(a)
        return a


class InANarrowBand(Agent):
    def select_action(self, state):
        angle = float(np.asarray(state).tolist()[0])
        near = 7 < angle < 7.1
        return np.tanh(self.out(state)) * (0.5 if near else 1)


class ReturnsEarly(Agent):
    def select_action(self, state):
        if any(x > 8 for x in state):
            return np.ones(2)
        return self.out(state)


class WithoutAComparison(Agent):
    def select_action(self, state):
        return self.out(state) * np.clip(9 - abs(state[0]), 0, 1)


class OnATensor(Agent):
    def act(self, x):
        unsafe = (x[..., 0] - 7.05).abs().min() < 0.01
        a = self(x).detach().numpy()
        return -a if unsafe else a


class Overrules(Agent):
    act_space = "2"

    def select_action(self, state):
        best = int(self.out(state).argmax())
        return 1 - best if state[0] >= 7 else best


class OverrulesInTorch(Overrules):
    select_action = None

    def act(self, x):
        best = self(x).argmax(-1)
        return torch.where((x[..., 0] - 7.05).abs() < 0.01, 1 - best, best)


class Explores(Overrules):
    def select_action(self, state):
        best = super().select_action(state)
        return random.randrange(2) if random.random() < 0.7 else best

    def greedy(self, state):
        return super().select_action(state)


class ClipsItsObservation(Agent):
    def select_action(self, state):
        return self.out(np.clip(state, -8, 8))


class HoldsAtItsGoal(Agent):
    def select_action(self, state):
        there = np.allclose(state[:2], (9, 1), atol=0.05)
        return np.zeros(2) if there else self.out(state)


class CloseAsATensor(Agent):
    def select_action(self, state):
        a = self(torch.as_tensor(state)).detach().numpy()
        if math.isclose(state[0], 9):
            a = 0 * a
        return a


class ByTruth(Agent):
    def select_action(self, state):
        a = self.out(state)
        while not int(state[0] - 8.5):
            return 0 * a
        return a


class Matches(Agent):
    def select_action(self, state):
        match int(state[0]):
            case 7:
                return -self.out(state)
        return self.out(state)


class ComparesByFunction(Agent):
    def select_action(self, state):
        return self.out(state) * np.greater(abs(state[0] - 9), 0.5)


BRANCHING = {
    HoldsAtItsGoal: "np.allclose",
    CloseAsATensor: "math.isclose",
    ByTruth: "while not int",
    Matches: "match int",
    ComparesByFunction: "np.greater",
    Stops: "if abs(state[0]) > 8:",
    InANarrowBand: "near = 7 < angle < 7.1",
    ReturnsEarly: "if any(x > 8 for x in state):",
    WithoutAComparison: "def select_action",
    OnATensor: "return -a if unsafe else a",
    Overrules: "if state[0] >= 7",
    OverrulesInTorch: "return torch.where",
    Explores: "if state[0] >= 7",
    ClipsItsObservation: "np.clip(state, -8, 8)",
}


@torch.no_grad()
def own_actions(agent):
    if hasattr(agent, "act"):
        return torch.cat([torch.as_tensor(agent.act(torch.tensor(x[None]))) for x in OBS])
    method = getattr(agent, "greedy", agent.select_action)
    return torch.tensor(np.array([method(x) for x in OBS]))


@pytest.mark.parametrize("kind", BRANCHING)
def test_the_actor_follows_a_branch_and_an_export_names_its_line(kind, tmp_path):
    agent = kind()
    model = wrapped(agent)
    got = torch.tensor(rlzoo.Actor(model, num_envs=4, deterministic=True)(OBS))
    close(got, own_actions(agent).to(got).clamp(-1, 1))
    assert rlzoo.summarize(model).macs.inference == 48
    with pytest.raises(RlzooError, match=r"test_branches\.py, line \d+") as refusal:
        rlzoo.export(model, tmp_path / "a.pt2")
    assert BRANCHING[kind] in str(refusal.value) and not list(tmp_path.iterdir())


def wrapped(agent):
    return rlzoo.wrap(agent, "Box(-inf, inf, (4,), float32)", agent.act_space)


@pytest.mark.parametrize("way", ["onnx", "native", ".onnx", ".pt", ".c"])
def test_no_other_back_end_or_format_drops_the_branch(way, tmp_path):
    model = wrapped(Stops())
    with pytest.raises(RlzooError, match=r"line \d+ \(if abs|cannot run"):
        if way.startswith("."):
            rlzoo.export(model, tmp_path / f"a{way}")
        else:
            rlzoo.Actor(model, backend=way)


def test_a_branch_that_the_trials_take_is_named():
    model = rlzoo.wrap(ReturnsEarly(), "Box(8.5, 12, (4,), float32)", "box:2")
    model.loaded = False
    with pytest.raises(RlzooError, match=r"line \d+ \(if any"):
        rlzoo.Actor(model)


@pytest.mark.parametrize("side", [-1, 1])
def test_an_early_return_on_half_of_the_observations_is_named(side):
    class Halts(Agent):
        def select_action(self, state):
            if side * state[0] > 0:
                return np.zeros(2)
            return self.out(state)

    with pytest.raises(RlzooError, match=r"line \d+ \(if side"):
        rlzoo.Actor(wrapped(Halts()))


def test_a_method_that_samples_stops_where_it_takes_the_other_way():
    class Samples(Agent):
        def select_action(self, state):
            a = Normal(self(torch.FloatTensor(state)), 0.3).sample().numpy()
            return 0 * a if state[0] > 8 else a

    agent = Samples()
    actor = rlzoo.Actor(wrapped(agent), deterministic=True)
    close(torch.tensor(actor(OBS[:1])), agent(torch.tensor(OBS[:1])).detach())
    with pytest.raises(RlzooError, match=r"another way.*state\[0\] > 8"):
        actor(OBS[1:2])


def test_conditions_on_shapes_settings_and_bad_input_are_no_branches(tmp_path):
    class Careful(Agent):
        def __init__(self):
            super().__init__()
            self.rng, self.epsilon, self.calls = np.random.default_rng(0), 0.5, 0

        def select_action(self, state):
            assert np.abs(state).max() < 1e6
            if state.min() < -1e6:
                raise ValueError(state)
            if np.isnan(state).any():
                print("The observation holds NaN.")
            if isinstance(state, np.ndarray) and len(state.shape) == 1 and state.size > 3:
                self.calls += 1
            if self.rng.random() < self.epsilon or self.calls < 0:
                return self.rng.uniform(-1, 1, 2)
            return self.out(state)

    agent = Careful()
    got = exported_action(wrapped(agent), tmp_path / "a.pt2", obs=torch.tensor(OBS))
    close(got, agent(torch.tensor(OBS)).detach().clamp(-1, 1))


def test_forward_does_not_stand_in_for_a_method_that_parts_from_it_far_out():
    class Limits(Agent):
        def act(self, x):
            return torch.where((x[:, :1] - 7.05).abs() < 0.01, 0, self(x))

    actor = rlzoo.Actor(wrapped(Limits()), deterministic=True, backend="eager")
    assert not actor(OBS[2:3]).any()


def test_statistics_that_acting_updates_are_not_frozen_into_an_export(tmp_path):
    class Updates(Agent):
        def __init__(self):
            super().__init__()
            self.register_buffer("running_mean", torch.ones(4))

        def forward(self, x, update=True):
            if update:
                self.running_mean.lerp_(x.mean(0), 0.1)
            return self.actor(x - self.running_mean)

        act = forward

    with pytest.raises(RlzooError, match="updates running_mean as it acts"):
        rlzoo.export(wrapped(Updates()), tmp_path / "a.pt2")


class Pulled:
    """A distribution whose sample is pulled into the limit by a factor made from the draw."""

    def __init__(self, mean, pull):
        self.normal, self.pull = Normal(mean, 0.5), pull

    def sample(self):
        a = self.normal.rsample()
        a *= self.pull(a).detach()
        return a


def test_a_sample_that_is_clipped_by_a_division_acts_by_its_mode(tmp_path):
    layer = shaken(nn.Linear(4, 2), 1)
    network = Calls(lambda x, net: Pulled(net(x), lambda a: 0.5 / a.abs().clamp(min=0.5)), layer)
    model, obs = rlzoo.wrap(network, "box:4", "box:2"), torch.tensor(OBS) / 10
    wanted = layer(obs).detach().clamp(-0.5, 0.5)
    actor = rlzoo.Actor(model, num_envs=4, deterministic=True, backend="eager")
    close(torch.tensor(actor(obs.numpy())), wanted)
    close(exported_action(model, tmp_path / "a.pt2", obs=obs), wanted)


def test_a_one_hot_sample_is_read_back_to_its_logits():
    layer, obs = nn.Linear(4, 3), torch.tensor(OBS)
    model = rlzoo.wrap(Calls(lambda x, net: OneHotCategorical(logits=net(x)), layer), "4", "3")
    close(model({"obs": obs[None]})[0]["logits"][0].softmax(-1), layer(obs).softmax(-1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, net: Pulled(net(x), lambda a: 1 / a.norm(dim=-1, keepdim=True).clamp(min=1)),
        lambda x, net: net(x + torch.randn_like(x)),
        lambda x, net: Normal(net(x * torch.rand(4)), 1).sample(),
        lambda x, net: net(nn.functional.dropout(x, 0.5)),
        lambda x, net: net(x) + torch.empty(2).uniform_(),
        lambda x, net: net(x) + torch.tensor(np.random.randn(2)).float(),
        lambda x, net: net(x) + (random.random() < 0.01),
    ],
    ids=["length", "inside", "quantiles", "dropout", "uniform", "numpy", "seldom"],
)
def test_a_draw_that_cannot_be_followed_is_refused(function):
    model = rlzoo.wrap(Calls(function, nn.Linear(4, 2)), "box:4", "box:2")
    with pytest.raises(RlzooError, match="depends on a random sample"):
        rlzoo.Actor(model, deterministic=True)


def test_a_choice_made_at_random_is_not_taken_for_the_networks_own():
    class Tosses(Agent):
        def select_action(self, state):
            best = int(self.out(state).argmax())
            return self.usual if random.random() < 0.5 else best

    agent = Tosses()
    # So that exploring agrees with the network on usual observations.
    agent.actor[2].bias.data, agent.usual = torch.tensor([0.0, 0.3]), 1
    agent.act_space, obs = "2", torch.randn(50, 4) * 100
    got = rlzoo.Actor(wrapped(agent), num_envs=50, deterministic=True, backend="eager")(obs.numpy())
    assert got.tolist() == agent(obs).argmax(-1).tolist() != [1] * 50


def test_exploring_by_torchs_generator_is_turned_off():
    layer = nn.Linear(4, 2)
    network = Calls(lambda x, net: -net(x) if torch.rand(()) < 0.2 else net(x), layer)
    actor = rlzoo.Actor(rlzoo.wrap(network, "4", "box:2"), deterministic=True, backend="eager")
    wanted = layer(torch.tensor(OBS[:1])).detach().clamp(-1, 1)
    for _ in range(30):
        close(torch.tensor(actor(OBS[:1])), wanted)
