"""What a user's code leaves open: each answer against the action that it stands for."""

import random
import shlex

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

import rlzoo
from rlzoo import RlzooError
from rlzoo.analysis.checks.table import run_check
from rlzoo.questions import UnansweredError
from tests.support import Calls, close, count, exported_action, shaken, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

L = nn.Linear
TORQUES = "Box(-2, 2, (2,), float32)"
OBS = torch.tensor(np.random.default_rng(0).normal(0, 1, (6, 4)), dtype=torch.float32)


def acted(model, obs=OBS):
    actor = rlzoo.Actor(model, num_envs=len(obs), deterministic=True, backend="eager")
    return torch.tensor(actor(obs.numpy()))


def asked(model):
    with pytest.raises(UnansweredError) as error:
        rlzoo.Actor(model)
    return [question.flags for question in error.value.questions]


class Samples(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.other = L(4, 2), L(4, 2)

    def act(self, x):
        return Normal(self.body(x), 0.5).sample()


def test_two_methods_that_act_differently_are_both_named():
    class Deployed(Samples):
        def act_inference(self, x):
            return self.other(x)

    network = Deployed()
    assert asked(rlzoo.wrap(network, "4", TORQUES)) == ["--call act_inference or --call act"]
    for method, layer in (("act", network.body), ("act_inference", network.other)):
        close(acted(rlzoo.wrap(network, "4", TORQUES, call=method)), layer(OBS).clamp(-2, 2))


def test_methods_that_agree_or_give_a_value_raise_no_question():
    class Agrees(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.critic = L(4, 1), L(4, 1)

        act = Samples.act

        def act_inference(self, x):
            return self.body(x)

        def predict(self, x):
            return self.critic(x).detach().numpy()

    network = Agrees()
    close(acted(rlzoo.wrap(network, "4", "box:1")), network.body(OBS).clamp(-1, 1))


def test_a_method_that_finishes_anothers_action_is_the_one_that_acts():
    class Finishes(Samples):
        def predict(self, x):
            return 2 * self.act(x).tanh()

    network = Finishes()
    close(acted(rlzoo.wrap(network, "4", TORQUES)), 2 * network.body(OBS).tanh())


def test_one_that_does_so_unreadably_is_asked_about():
    class Rounds(Samples):
        def predict(self, x):
            return self.act(x).numpy().round()

    assert asked(rlzoo.wrap(Rounds(), "4", TORQUES)) == ["--call act or --call METHOD"]


@pytest.mark.parametrize("name", ["inference", "compute_torque"])
@pytest.mark.parametrize("in_numpy", [False, True])
def test_a_method_of_any_name_that_changes_the_action_is_asked_about(name, in_numpy):
    def finish(self, x):
        action = 2 * self._inner(torch.as_tensor(x)).tanh()
        return action.detach().numpy() if in_numpy else action

    class Plain(nn.Linear):
        def _inner(self, x):
            return self(x)

    network = type("Finishes", (Plain,), {name: finish})(4, 2)
    model = rlzoo.wrap(network, "4", TORQUES)
    if not (in_numpy and name == "inference"):
        assert asked(model) == [f"--call {name} or --call forward"]
        model = rlzoo.wrap(network, "4", TORQUES, call=name)
    close(acted(model), 2 * network(OBS).tanh())


def test_an_agents_method_around_its_actor_is_asked_about():
    class Holds:
        def __init__(self):
            self.actor = L(4, 2)

        def control(self, x):
            return (3 * self.actor(x)).detach().numpy().round()

    assert asked(rlzoo.wrap(Holds(), "4", TORQUES)) == ["--call control or --call actor.forward"]


def test_other_callers_of_the_method_raise_no_question_and_do_not_train():
    class Busy(nn.Linear):
        def same(self, x):
            return self(x).clamp(-2, 2)

        def entropy(self, x):
            return self(x).abs()

        def score(self, x, action):
            return self(x) - action

        def improve(self, x):
            self.weight.data += 1
            self(x).sum().backward()
            return self(x)

    network = Busy(4, 2)
    wanted = network(OBS).clamp(-2, 2)
    close(acted(rlzoo.wrap(network, "4", TORQUES)), wanted)


@pytest.mark.parametrize(
    "finish",
    [
        lambda a: (1.5 * a[0] + np.random.normal(0, 0.1, 2)).clip(-2, 2),
        lambda a: np.clip(1.5 * a[0], -2, 2),
        lambda a: np.random.randn(2) if np.random.rand() < 0.3 else 1.5 * a[0] + np.random.randn(2),
    ],
)
def test_noise_and_a_clip_in_numpy_raise_no_question(finish):
    class Noisy(nn.Linear):
        def select_action(self, state):
            if len(state.shape) == 1:
                state = state[None]
            return finish(self(torch.as_tensor(state)).detach().numpy())

    network = Noisy(4, 2)
    close(acted(rlzoo.wrap(network, "4", TORQUES)), (1.5 * network(OBS)).clamp(-2, 2))


def test_other_noise_in_numpy_is_not_taken_for_a_shift():
    class Uniform(nn.Linear):
        def select_action(self, state):
            return self(torch.as_tensor(state)).detach().numpy() + np.random.uniform(-0.1, 0.1, 2)

    assert asked(rlzoo.wrap(Uniform(4, 2), "4", TORQUES)) == ["--call forward or --call METHOD"]


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: (x - x.mean()) / (x.std() + 1e-8),
        lambda x: x / x.abs().max(),
        lambda x: x / x.norm(dim=0),
        lambda x: x / (x.abs().max() / 20).clamp(min=1),
    ],
)
def test_a_forward_for_one_observation_gets_one_at_a_time(prepare):
    network = Calls(lambda x, layer: layer(prepare(x)), L(4, 2))
    model, obs = rlzoo.wrap(network, "4", TORQUES), torch.cat([OBS, 50 * OBS[:1]])
    close(acted(model, obs), torch.stack([network(x) for x in obs]).clamp(-2, 2))


def test_such_a_forward_is_exported_for_each_observation_alone(tmp_path):
    network = Calls(lambda x, layer: layer(x / (1 + x.norm())), L(4, 2))
    model = rlzoo.wrap(network, "4", TORQUES)
    got = exported_action(model, tmp_path / "a.pt2", obs=OBS)
    close(got, torch.stack([network(x) for x in OBS]))
    assert run_check("independent-rows", model).status == "fail"
    close(acted(rlzoo.wrap(network, "4", TORQUES, options={"call.batched": True})), network(OBS))


def test_exploration_in_a_method_of_its_own_gives_the_std():
    class Explores(nn.Linear):
        def explore(self, x):
            return self(x) + 0.7 * torch.randn(len(x), 2)

    outputs, _ = rlzoo.wrap(Explores(4, 2), "4", TORQUES)({"obs": OBS[None]})
    close(outputs["log_std"].exp(), torch.full((1, 6, 2), 0.7))


class InADict(nn.Module):
    def __init__(self, keys):
        super().__init__()
        self.front, self.policy, self.keys = L(4, 4), L(4, 2), keys

    def forward(self, batch):
        return self.policy(self.front(sum(batch[key] for key in self.keys)))


def test_an_observation_goes_under_the_key_that_the_code_looks_up():
    network = InADict(["state"])
    close(acted(rlzoo.wrap(network, "4", TORQUES)), network({"state": OBS}).clamp(-2, 2))


def test_no_part_acts_for_a_forward_that_fails():
    model = rlzoo.wrap(InADict(["state", "goal"]), "4", TORQUES)
    model.loaded = False
    with pytest.raises(RlzooError, match=r"test_doubts.py, line.*--call policy"):
        rlzoo.Actor(model)


class Takes(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.back = L(2, 2)


def test_an_epsilon_keeps_its_default_unless_it_explores():
    class Guards(Takes):
        def forward(self, x, eps=0.5):
            return super().forward(x / (x.norm(dim=-1, keepdim=True) + eps))

    class Both(Guards):
        def __init__(self):
            super().__init__()
            self.eps = 0.25

        def act(self, x, epsilon=0.9, sigma=0.5):
            best = self(x * sigma, self.eps).detach().numpy()
            return np.random.randn(*best.shape) if random.random() < epsilon else best

    network = Guards()
    close(acted(rlzoo.wrap(network, "4", TORQUES)), network(OBS))
    network = Both()
    model = rlzoo.wrap(network, "4", TORQUES)
    close(acted(model), torch.tensor(network.act(OBS, 0)))
    assert "act(obs, epsilon=0.0, sigma=0.5)." in model.notes[0]


def test_the_deterministic_action_is_the_one_that_the_codes_own_switch_gives():
    class Switches(Samples):
        def forward(self, x, deterministic=False):
            return self.other(x) if deterministic else Normal(self.body(x), 1).sample()

        act = None

    network = Switches()
    close(acted(rlzoo.wrap(network, "4", TORQUES)), network(OBS, True).clamp(-2, 2))


def test_a_flag_that_does_more_than_zero_the_memory_is_refused():
    class Starts(nn.GRUCell):
        def forward(self, x, h, is_first):
            h = super().forward(x, torch.where(is_first[:, None] > 0, 0.5, h))
            return 2 * h, h

    with pytest.raises(RlzooError, match="is_first makes forward do more"):
        rlzoo.Actor(rlzoo.wrap(Starts(4, 2), "4", "2"))


def test_a_step_is_refused_if_the_action_depends_on_it():
    class Ramps(Takes):
        def act(self, x, t):
            return (self(x) * min(1, t / 100)).detach().numpy()

    class Anneals(Takes):
        def act(self, x, step):
            return Normal(self(x), max(0.1, 1 - step / 100)).sample()

    network = Ramps()
    with pytest.raises(RlzooError, match=r"depends on t.*--set call.t=VALUE"):
        rlzoo.Actor(rlzoo.wrap(network, "4", TORQUES))
    close(acted(rlzoo.wrap(network, "4", TORQUES, options={"call.t": 50})), network(OBS) / 2)
    network = Anneals()
    close(acted(rlzoo.wrap(network, "4", TORQUES)), network(OBS).clamp(-2, 2))


class Follows(Takes):
    def forward(self, x, prev_action=None):
        last = x.new_zeros(len(x), 2) if prev_action is None else prev_action
        return 2 * (super().forward(x) + self.back(last)).tanh()


@torch.no_grad()
def test_the_previous_action_is_fed_back(tmp_path):
    network = Follows()
    model = rlzoo.wrap(network, "4", TORQUES)
    actor, last = rlzoo.Actor(model, deterministic=True, backend="eager"), None
    for time, x in enumerate(OBS[:, None]):
        last = network(x, None if time == 3 else last)
        close(torch.tensor(actor(x.numpy(), reset=[time == 3])), last)
    feeds = {"obs": OBS, "prev_action": OBS[:, :2].clone(), "reset": torch.zeros(6, dtype=bool)}
    close(exported_action(model, tmp_path / "a.pt2", **feeds), network(OBS, OBS[:, :2]))
    rlzoo.check_model(model)


def test_what_else_comes_from_the_step_before_is_refused_if_it_is_read():
    class Rewarded(Takes):
        def forward(self, x, prev_reward=None, last_info=None):
            return super().forward(x if prev_reward is None else x + prev_reward)

    network = Rewarded()
    with pytest.raises(RlzooError, match=r"--set call\.prev_reward=None"):
        rlzoo.Actor(rlzoo.wrap(network, "4", "2"))
    model = rlzoo.wrap(network, "4", "2", options={"call.prev_reward": None})
    close(acted(model), network(OBS).argmax(-1))


@pytest.mark.parametrize(
    "function", [lambda x, net: net(x).tanh(), lambda x, net: Normal(net(x), 1).sample().tanh()]
)
def test_a_bare_tanh_on_other_bounds(function):
    layer, bounds = L(4, 2), "Box(1, 5, (2,), float32)"
    network, unit = Calls(function, layer), layer(OBS).tanh()
    flags = "--set call.rescale=true or --set call.rescale=false"
    assert asked(rlzoo.wrap(network, "4", bounds)) == [flags]
    close(acted(rlzoo.wrap(network, "4", bounds, options={"call.rescale": True})), 3 + 2 * unit)
    close(acted(rlzoo.wrap(network, "4", TORQUES, options={"call.rescale": False})), unit)
    close(acted(rlzoo.wrap(network, "4", "box:2")), unit)


def test_a_recurrent_layer_without_its_state():
    network = Calls(lambda x, cell: cell(x), nn.GRUCell(4, 2))
    assert asked(rlzoo.wrap(network, "4", "2")) == ["--call forward or --call METHOD"]
    close(acted(rlzoo.wrap(network, "4", "2", call="forward")), network(OBS).argmax(-1))


def test_results_that_only_their_order_tells_apart():
    network = Calls(lambda x, a, b: (a(x), b(x)), L(4, 2), L(4, 2))
    assert asked(rlzoo.wrap(network, "4", TORQUES))[0].startswith("--returns mean,log_std or")


SCRIPT = """
import torch
from torch import nn

class Pixels(nn.Sequential):
    def __init__(self, n_actions):
        super().__init__(nn.Conv2d(3, 2, 8), nn.Tanh(), nn.Flatten(), nn.Linear(2, n_actions))

class Bounded(nn.Linear):
    def __init__(self, state_dim, action_dim, max_action=1.0):
        super().__init__(state_dim, action_dim)
        self.max_action = max_action
    def forward(self, x):
        return self.max_action * super().forward(x).tanh()

class InABuffer(Bounded):
    def __init__(self, state_dim, action_dim, max_action=1.0):
        nn.Linear.__init__(self, state_dim, action_dim)
        self.register_buffer("max_action", torch.tensor(max_action))

class Tempered(nn.Linear):
    def __init__(self, state_dim, action_dim, tau, lr):
        super().__init__(state_dim, action_dim)
        self.tau, self.lr = tau, lr
    def act(self, x):
        return (self(x) * self.tau).detach().numpy()

class Inner(nn.Sequential):
    def __init__(self, env, input_size=32, output_dim=8, n_actions=6):
        width = env.observation_space.shape[0]
        super().__init__(
            nn.Linear(width, input_size), nn.Linear(input_size, output_dim),
            nn.Linear(output_dim, n_actions),
        )

class TwoSides(nn.Module):
    def __init__(self, num_actor_obs, num_critic_obs, num_actions):
        super().__init__()
        self.actor = nn.Linear(num_actor_obs, num_actions)
        self.critic = nn.Linear(num_critic_obs, 1)

class ChannelsLast(nn.Module):
    def __init__(self, label, obs_space, action_space):
        super().__init__()
        self.conv, self.out = nn.Conv2d(obs_space.shape[-1], 8, 3), nn.Linear(8, action_space.n)
    def forward(self, x, lengths):
        return self.out(self.conv(x.permute(0, 3, 1, 2)).mean((2, 3)))

class Finishes(nn.Linear):
    def __init__(self, state_dim, action_dim):
        super().__init__(state_dim, action_dim)
    def sample(self, x):
        return torch.distributions.Normal(self(x), 1).sample().tanh()
    def predict(self, x):
        return 2 * self.sample(x)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(tmp_path, "nets.py", SCRIPT)


def trained(name, obs, act, **options):
    network = shaken(rlzoo.create_model(f"nets.py:{name}", obs, act, options=options).module)
    torch.save(network.state_dict(), "run.pt")
    return network, (f"nets.py:{name}", "--obs", obs, "--act", act, "--weights", "run.pt")


def answers(cli, model):
    (question,) = cli("inspect", *model, "--json").json["questions"]
    assert question["flags"] in cli("export", *model, "-o", "a.safetensors", status=2).err
    return [shlex.split(flags) for flags in question["flags"].split(" or ")]


def exported(cli, model, flags, obs=OBS):
    cli("export", *model, *flags, "-o", "a.safetensors", "--force")
    return acted(rlzoo.load("a.safetensors", factory=model[0]), obs)


def test_the_scale_of_pixels_is_asked_of_a_trained_network_only(cli, script):
    network, model = trained("Pixels", "3x8x8", "box:2")
    frames = torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8)
    for flags, scale in zip(answers(cli, model), (1, 1 / 255), strict=True):
        close(exported(cli, model, flags, frames), network(frames * float(scale)).clamp(-1, 1))
    assert cli("inspect", *model[:-2], "--json").json["questions"] == []
    assert exported(cli, model[:-2], [], frames).shape == (6, 2)


@pytest.mark.parametrize(
    ("bounds", "high"), [(TORQUES, 2.0), ("Box([-2, -3], [2, 3], (2,), float32)", [2.0, 3])]
)
def test_a_default_bound_that_the_space_contradicts(cli, script, bounds, high):
    network, model = trained("Bounded", "4", bounds, max_action=1.0)
    for flags, scale in zip(answers(cli, model), (high, 1.0), strict=True):
        close(exported(cli, model, flags), torch.tensor(scale) * network(OBS))


def test_a_bound_that_the_weights_hold_is_not_asked_for(cli, script):
    network, model = trained("InABuffer", "4", TORQUES, max_action=1.0)
    close(exported(cli, model, []), network(OBS))


def test_a_value_that_was_taken_to_matter_only_in_training(cli, script):
    network, model = trained("Tempered", "4", "box:2", tau=0.5)
    assert answers(cli, model)[1] == ["--set", "tau=VALUE"]
    close(exported(cli, model, ["--set", "tau=0.5"]), torch.tensor(network.act(OBS)).clamp(-1, 1))


def test_a_default_stays_if_it_is_no_size_of_a_space(script):
    model = rlzoo.create_model("nets.py:Inner", "4", "box:3")
    assert [layer.out_features for layer in model.module] == [32, 8, 3]


def test_counts_that_rest_on_a_second_observations_size(cli, script):
    shown = cli("inspect", "nets.py:TwoSides", "--json").json
    assert shown["bounds"]["params.total"] == "assumed"
    assert any("--set num_critic_obs=VALUE" in note for note in shown["notes"])
    assert "perhaps 15 in all" in cli("inspect", "nets.py:TwoSides").out
    shown = cli("inspect", "nets.py:TwoSides", "--set", "num_critic_obs=20", "--json").json
    assert shown["params"]["total"] == 31 and "params.total" not in shown["bounds"]


@pytest.mark.parametrize("options", [{}, {"call.lengths": 1}], ids=["counted", "run"])
def test_a_conv_is_built_over_the_images_channels(script, options):
    model = rlzoo.create_model(
        "nets.py:ChannelsLast", "16x16x3", "4", options={"label": 0} | options
    )
    assert count(model) == 260


def test_what_wrap_was_told_is_saved(script):
    network = rlzoo.create_model("nets.py:Finishes", "4", TORQUES).module
    model = rlzoo.wrap(network, "4", TORQUES, call="sample", options={"call.rescale": False})
    rlzoo.save(model, "a.safetensors")
    model = rlzoo.load("a.safetensors", factory="nets.py:Finishes")
    close(acted(model), network(OBS).tanh())
