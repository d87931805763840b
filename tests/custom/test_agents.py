"""Agents that explore or finish their action outside torch, and readings that outlast training."""

import random
import textwrap

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

import rlzoo
from rlzoo import RlzooError
from tests.support import close, exported_action, shaken, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OBS = np.random.default_rng(0).normal(0, 2, (40, 5)).astype(np.float32)


class Agent:
    """`greedy` is the action that its own method stands for."""

    act_space = "3"

    def __init__(self):
        self.net = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))
        nn.init.uniform_(self.net[2].weight, -3e-3, 3e-3)
        nn.init.zeros_(self.net[2].bias)

    def out(self, obs):
        return self.net(torch.as_tensor(obs)).detach().numpy()

    def greedy(self, obs):
        return self.out(obs / 10).argmax()


class EpsilonInAnAttribute(Agent):
    def __init__(self):
        super().__init__()
        self.epsilon = 1.0

    def act(self, state):
        if np.random.rand() < self.epsilon:
            return np.random.randint(3)
        return self.net(torch.tensor(np.array([state])) / 10).argmax().item()


class EpsilonMeansGreed(EpsilonInAnAttribute):
    def act(self, state):
        if random.random() < self.epsilon / 2:
            return self.net(torch.as_tensor(state) / 10).argmax().item()
        return random.randrange(3)


class EpsilonInTheCode(Agent):
    def act(self, state):
        return self.greedy(state) if random.random() > 0.9 else random.randrange(3)


class Rescales(Agent):
    act_space = "Box(1, 5, (3,), float32)"

    def act(self, state):
        return 1 + (np.tanh(self.out(state)) + 1) * 2

    greedy = act


class NoisyAndClipped(Agent):
    act_space = "Box(-2, 2, (3,), float32)"

    def __init__(self):
        super().__init__()
        self.sigma = 0.1

    def act(self, state):
        return np.clip(3 * self.out(state) + self.sigma * np.random.randn(3), -1.5, 0.5)

    def greedy(self, obs):
        return np.clip(3 * self.out(obs), -1.5, 0.5)


class UnusualName(Agent):
    act_space = "Box(-2, 2, (3,), float32)"

    def __init__(self):
        super().__init__()
        self.bound = nn.Parameter(torch.full((3,), 2.0), requires_grad=False)

    def sample_normal(self, state):
        return torch.tanh(Normal(self.net(state), 0.5).rsample()) * self.bound

    def greedy(self, obs):
        return 2 * np.tanh(self.out(obs))


@pytest.mark.parametrize(
    "kind",
    [
        *(EpsilonInAnAttribute, EpsilonMeansGreed, EpsilonInTheCode),
        *(Rescales, NoisyAndClipped, UnusualName),
    ],
)
def test_read_before_training_it_acts_as_its_own_code_does_after(kind):
    agent = kind()
    first = agent.net[2].weight.clone()
    model = rlzoo.wrap(agent, "box:5", kind.act_space)
    assert torch.equal(agent.net[2].weight, first)
    assert not model.assumptions
    shaken(agent.net, 1)
    actor = rlzoo.Actor(model, num_envs=len(OBS), deterministic=True, backend="eager")
    close(torch.tensor(actor(OBS)), torch.tensor(np.array([agent.greedy(x) for x in OBS])), 1e-4)
    assert getattr(agent, "epsilon", 1) == 1


def test_steps_in_numpy_are_exported(tmp_path):
    agent = Rescales()
    model = rlzoo.wrap(agent, "box:5", agent.act_space)
    shaken(agent.net, 1)
    got = exported_action(model, tmp_path / "a.pt2", obs=torch.tensor(OBS))
    close(got, torch.tensor(agent.act(OBS)), 1e-4)


def test_noise_that_cannot_be_turned_off_is_told():
    class Noisy(Agent):
        def act(self, state):
            return 2 * self.out(state) + np.random.laplace(size=3)

    with pytest.warns(UserWarning, match="through net, and may differ from its own code: act"):
        rlzoo.wrap(Noisy(), "box:5", "box:3")


class Normalises(nn.Module):
    """Until it is trained, `forward` and `act` agree."""

    def __init__(self):
        super().__init__()
        self.q_net = nn.Linear(5, 3)
        self.register_buffer("centre", torch.zeros(5))

    def forward(self, x):
        q_values = self.q_net(x)
        return q_values  # noqa: RET504

    def act(self, x):
        return self(x - self.centre).argmax(-1)


def test_a_step_that_changes_nothing_yet_is_kept():
    network, obs = Normalises(), torch.tensor(OBS)
    model = rlzoo.wrap(network, "box:5", "3")
    network.centre += 3
    close(model({"obs": obs[:, None]})[0]["q"][:, 0], network(obs - 3))


def test_gumbel_noise_makes_scores_logits():
    class Gumbel(Normalises):
        def act(self, x):
            logits = self(x)
            return (logits - (-torch.rand_like(logits).log()).log()).argmax(-1)

    network, obs = Gumbel(), torch.tensor(OBS)
    model = rlzoo.wrap(network, "box:5", "3", call="act")
    close(model({"obs": obs[:, None]})[0]["logits"][:, 0], network(obs))


class TwoHeads(nn.Module):
    def __init__(self, first, second, widths):
        super().__init__()
        self.heads = nn.ModuleDict({first: nn.Linear(5, widths), second: nn.Linear(5, widths)})

    def forward(self, x):
        return tuple(head(x) for head in self.heads.values())


@pytest.mark.parametrize(("act", "width", "name"), [("3", 3, "logits"), ("box:1", 1, "mean")])
def test_a_critic_that_comes_first_does_not_act(act, width, name):
    network, obs = TwoHeads("critic", "actor", width), torch.tensor(OBS)
    outputs, _ = rlzoo.wrap(network, "box:5", act)({"obs": obs[:, None]})
    close(outputs[name][:, 0], network.heads["actor"](obs))


def test_two_results_that_may_each_be_the_scores_are_asked_about():
    model = rlzoo.wrap(TwoHeads("one", "two", 3), "box:5", "3")
    with pytest.raises(RlzooError, match="--returns logits,_ or --returns _,logits"):
        rlzoo.Actor(model)


def test_a_required_size_outranks_an_optional_one_and_a_missing_gpu_is_no_obstacle(tmp_path):
    script = """
        import torch
        device = torch.device("cuda:0")

        class Net(torch.nn.Module):
            def __init__(self, num_inputs, num_actions, state_size=16):
                super().__init__()
                self.a = torch.nn.Linear(num_inputs, state_size)
                self.b = torch.nn.Linear(state_size, num_actions)

            def forward(self, x):
                return self.b(self.a(x if torch.cuda.is_available() else x.to(device)).relu())
    """
    model = rlzoo.create_model(
        f"{write(tmp_path, 'net.py', textwrap.dedent(script))}:Net", "box:4", "2"
    )
    assert model.acts
    assert rlzoo.summarize(model).params.total == 5 * 16 + 17 * 2
