"""skrl's models, and rsl_rl's from version 3 on."""

import copy
import importlib
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlzoo
from tests.custom.libraries.playing import (
    BOX,
    ENVS,
    Case,
    assert_plays_alike,
    assert_works_everywhere,
    macs_of,
    space,
)
from tests.oracles import oracle
from tests.support import close, count, shaken, write


@pytest.fixture(scope="module", autouse=True)
def _needs():
    with oracle("robotics_needs"):
        yield


SKRL = """
import torch
from skrl.models.torch import CategoricalMixin, DeterministicMixin, GaussianMixin, Model
from torch import nn

NEW = hasattr(Model, "enable_training_mode")
KEY = "observations" if NEW else "states"

def gaussian(mean, log_std, extras):
    return (mean, extras | {"log_std": log_std}) if NEW else (mean, log_std, extras)

class Shared(GaussianMixin, DeterministicMixin, Model):
    def __init__(self, observation_space, action_space, device):
        Model.__init__(
            self, observation_space=observation_space, action_space=action_space, device=device
        )
        GaussianMixin.__init__(self, clip_actions=True, role="policy")
        DeterministicMixin.__init__(self, role="value")
        self.net = nn.Sequential(nn.Linear(self.num_observations, 8), nn.ELU(inplace=True))
        self.mean, self.value = nn.Linear(8, self.num_actions), nn.Linear(8, 1)
        self.log_std = nn.Parameter(torch.zeros(self.num_actions))

    def act(self, inputs, role):
        mixin = GaussianMixin if role == "policy" else DeterministicMixin
        return mixin.act(self, inputs, role=role)

    def compute(self, inputs, role):
        if role == "policy":
            return gaussian(self.mean(self.net(inputs[KEY])), self.log_std, {})
        return self.value(self.net(inputs[KEY])), {}

class Recurrent(GaussianMixin, Model):
    def __init__(self, observation_space, action_space, device, num_envs=16):
        Model.__init__(
            self, observation_space=observation_space, action_space=action_space, device=device
        )
        GaussianMixin.__init__(self)
        self.num_envs = num_envs
        self.lstm = nn.LSTM(self.num_observations, 6, 2, batch_first=True)
        self.mean = nn.Linear(6, self.num_actions)
        self.log_std = nn.Parameter(torch.zeros(self.num_actions))

    def get_specification(self):
        return {"rnn": {"sequence_length": 128, "sizes": [(2, self.num_envs, 6)] * 2}}

    def compute(self, inputs, role):
        steps = 128 if self.training else 1
        x, state = self.lstm(inputs[KEY].view(-1, steps, self.num_observations), inputs["rnn"])
        return gaussian(2 * self.mean(x.flatten(0, 1)).tanh(), self.log_std, {"rnn": list(state)})

class Choosing(CategoricalMixin, Model):
    def __init__(self, observation_space, action_space, device):
        Model.__init__(
            self, observation_space=observation_space, action_space=action_space, device=device
        )
        CategoricalMixin.__init__(self, unnormalized_log_prob=False)
        self.net = nn.Linear(self.num_observations, self.num_actions)

    def compute(self, inputs, role):
        return self.net(inputs[KEY]).softmax(-1), {}

class Plain(DeterministicMixin, Model):
    def __init__(self, observation_space, action_space, device):
        Model.__init__(
            self, observation_space=observation_space, action_space=action_space, device=device
        )
        DeterministicMixin.__init__(self)
        self.net = nn.Linear(self.num_observations, self.num_actions)

    def compute(self, inputs, role):
        return self.net(inputs[KEY]), {}

class Critic(Plain):
    def compute(self, inputs, role):
        return (self.net(inputs[KEY]) * inputs["taken_actions"]).sum(-1, True), {}
"""
KEYED = spaces.Dict([("b", space("2")), ("a", space("3"))])
SKRL_MODELS = {
    "shared": ("Shared", KEYED, BOX),
    "recurrent": ("Recurrent", "5", BOX),
    "choosing": ("Choosing", "5", "4"),
    "q": ("Plain", "5", "4"),
    "deterministic": ("Plain", "5", BOX),
}


@pytest.fixture(scope="module", params=["1", "2"])
def skrl_file(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("skrl")
    write(folder, "models.py", SKRL)
    with oracle(f"skrl_{request.param}"):
        yield folder / "models.py"


def as_agent(network):
    from skrl.utils.spaces.torch import flatten_tensorized_space, tensorize_space

    sizes = network.get_specification().get("rnn", {}).get("sizes", [])
    state = [torch.zeros(size[0], ENVS, size[2]) for size in sizes]

    def act(obs, reset):
        nonlocal state
        flat = flatten_tensorized_space(tensorize_space(network.observation_space, obs))
        state = [x * torch.as_tensor(~reset)[:, None] for x in state]
        inputs = {"states": flat, "observations": flat, "rnn": state}
        result, *_, extras = network.eval().act(inputs, role="policy")
        state = extras.get("rnn", [])
        if isinstance(network.action_space, spaces.Discrete):
            return extras.get("net_output", result).argmax(-1)
        return extras.get("mean_actions", result).numpy().clip(BOX.low, BOX.high)

    return act


def skrl_case(file, name):
    kind, obs, act = SKRL_MODELS[name]
    model = rlzoo.create_model(f"{file}:{kind}", obs, act)
    network = copy.deepcopy(shaken(model.module, 1))
    return model, Case(network, obs, act, as_agent(network))


@pytest.mark.parametrize("name", SKRL_MODELS)
def test_a_skrl_model_acts_as_under_its_agent(skrl_file, name):
    model, case = skrl_case(skrl_file, name)
    assert_plays_alike(model, case.theirs)
    summary = rlzoo.summarize(model)
    assert (summary.params.total, summary.macs.total) == (
        count(case.network),
        macs_of(case.network),
    )
    assert ("value" in model.output_ports) == (name == "shared") and not model.implicit


def test_a_skrl_critic_takes_the_action(skrl_file):
    model = rlzoo.create_model(f"{skrl_file}:Critic", "5", BOX)
    inputs = model.example_inputs(2, 1)
    close(model(inputs)[0]["q"], (model.module.net(inputs["obs"]) * inputs["action"]).sum(-1, True))
    assert not model.acts


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SKRL_MODELS)
def test_a_skrl_model_checks_and_exports(skrl_file, name, tmp_path):
    assert_works_everywhere(skrl_case(skrl_file, name)[1], tmp_path)


GROUPS = spaces.Dict(policy=space("5"), critic=space("7"))
OLD = {"actor_hidden_dims": [8], "critic_hidden_dims": [8], "actor_obs_normalization": True}
NEW = {"hidden_dims": [8], "obs_normalization": True}


def headed(name, **keywords):
    return NEW | {"distribution_cfg": {"class_name": f"{name}Distribution", **keywords}}


RSL_RL = {
    "3-mlp": ("modules:ActorCritic", GROUPS, OLD | {"noise_std_type": "log"}),
    "3-lstm": ("modules:ActorCriticRecurrent", GROUPS, OLD | {"rnn_hidden_dim": 6}),
    "3-student": (
        "modules:StudentTeacherRecurrent",
        "5",
        {"student_hidden_dims": [8], "teacher_hidden_dims": [8], "rnn_hidden_dim": 6}
        | {"teacher_recurrent": True},
    ),
    "4-gru": (
        "models:RNNModel",
        "5",
        NEW | {"rnn_type": "gru", "rnn_hidden_dim": 6, "stochastic": True},
    ),
    "6-plain": ("models:MLPModel", GROUPS, NEW),
    "6-lstm": ("models:RNNModel", "5", headed("Gaussian") | {"rnn_hidden_dim": 6}),
    "6-squashed": ("models:MLPModel", "5", headed("SquashedGaussian", action_range=[-2, 3])),
    "6-beta": ("models:MLPModel", "5", headed("Beta", action_range=[-2, 3])),
}


def as_runner(network):
    from tensordict import TensorDict

    def act(obs, reset):
        network.eval()
        network.reset(torch.as_tensor(reset))
        obs = TensorDict(obs if isinstance(obs, dict) else {"policy": obs}, [ENVS])
        return getattr(network, "act_inference", network)(obs).numpy().clip(-9, 9)

    return act


@pytest.fixture(params=RSL_RL)
def rsl_rl_case(request):
    reference, obs, options = RSL_RL[request.param]
    with oracle(f"rsl_rl_{request.param[0]}"):
        importlib.import_module(f"rsl_rl.{reference.partition(':')[0]}")
        model = rlzoo.create_model(f"rsl_rl.{reference}", obs, "Box(-9, 9, (3,))", options=options)
        for name, x in shaken(model.module, 0.5).named_buffers():
            if "normalizer" in name and x.is_floating_point():
                x += torch.rand_like(x)
        for name, x in model.module.named_parameters():
            if name.endswith(("std", "std_param")) and "log" not in name:
                x.data.abs_()
        network = copy.deepcopy(model.module)
        yield model, Case(network, obs, model.act_space, as_runner(network))


def test_an_rsl_rl_module_acts_as_under_its_runner(rsl_rl_case):
    model, case = rsl_rl_case
    assert_plays_alike(model, case.theirs)
    summary = rlzoo.summarize(model)
    assert (summary.params.total, summary.macs.total) == (
        count(case.network),
        macs_of(case.network),
    )
    assert len(model.for_inference().obs_leaves) == 1 and not model.implicit


@pytest.mark.exhaustive
def test_an_rsl_rl_module_checks_and_exports(rsl_rl_case, tmp_path):
    assert_works_everywhere(rsl_rl_case[1], tmp_path)


def test_a_run_as_weights_brings_its_config(tmp_path, cli):
    with oracle("rsl_rl_6"):
        importlib.import_module("rsl_rl.models")
        reference, _, options = RSL_RL["6-squashed"]
        options = options | {"activation": "tanh"}
        actor = rlzoo.create_model(f"rsl_rl.{reference}", "5", "box:3", options=options).module
        torch.save({"actor_state_dict": shaken(actor, 1).state_dict()}, tmp_path / "model_9.pt")
        obs = np.float32([[0.3, -0.2, 0.1, -0.4, 0.9]] * ENVS)
        flags = ["--obs", "5", "--act", "Box(-2, 3, (3,))", "--data", obs[0].tolist(), "--json"]
        config = {"actor": options | {"class_name": "MLPModel"}, "obs_groups": {"actor": ["base"]}}
        write(tmp_path, "params/agent.yaml", json.dumps(config))
        shown = cli("forward", f"rsl_rl.{reference}", "--weights", tmp_path / "model_9.pt", *flags)
        with torch.no_grad():
            wanted = as_runner(actor)(obs, np.ones(ENVS, bool))[0]
        np.testing.assert_allclose(np.ravel(shown.json["action"]), wanted, atol=1e-4)


GATED = """
class Gated(Plain):
    def __init__(self, observation_space, action_space, device):
        super().__init__(observation_space, action_space, device)
        self.gate = nn.Parameter(torch.full((self.num_actions,), 0.1))

    def compute(self, inputs, role):
        return self.gate * self.net(inputs[KEY]), {}
"""


def test_an_agents_scaler_stands_before_a_class_that_no_reader_rebuilds(skrl_file, tmp_path, cli):
    from skrl.resources.preprocessors.torch import RunningStandardScaler

    write(tmp_path, "gated.py", SKRL + GATED)
    name = f"{tmp_path / 'gated.py'}:Gated"
    network = rlzoo.create_model(name, "5", "box:3").module
    scaler = RunningStandardScaler(size=5, device="cpu")
    scaler(1 + torch.rand(50, 5), train=True)
    key = "observation" if hasattr(network, "num_states") else "state"
    agent = {"policy": network.state_dict(), f"{key}_preprocessor": scaler.state_dict()}
    torch.save(agent, tmp_path / "agent.pt")
    obs = [1.3, -2.0, 0.1, 1.4, 9.0]
    flags = ["--obs", "5", "--act", "box:3", "--data", obs, "--json"]
    shown = cli("forward", name, "--weights", tmp_path / "agent.pt", *flags).json
    wanted = network.gate * network.net(scaler(torch.tensor([obs])))
    np.testing.assert_allclose(np.ravel(shown["action"]), wanted.detach()[0], atol=1e-4)
    torch.save({"left": agent, "right": {"policy": agent["policy"]}}, team := tmp_path / "team.pt")
    of_team = cli("forward", name, "--weights", f"{team}:left.policy", *flags, status=2)
    assert "--normalize" in of_team.err
