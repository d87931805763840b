import json

import numpy as np
import pytest
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import rlzoo
from rlzoo.spaces.describe import describe
from tests.custom.libraries.playing import (
    BOX,
    Case,
    assert_plays_alike,
    assert_works_everywhere,
    macs_of,
    space,
)
from tests.support import SpacesOnly, close, count, shaken

SMALL = {"net_arch": [8]}
LSTM = SMALL | {"lstm_hidden_size": 6, "n_lstm_layers": 2}
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
PICTURED = spaces.Dict(image=IMAGE, goal=spaces.Discrete(3), x=spaces.Box(-1, 1, (2,)))
SDE = SMALL | {"use_sde": True}
POLICIES = {
    "ppo": (sb3.PPO, "MlpPolicy", "5", BOX, SMALL),
    "ppo-choices": (sb3.PPO, "MlpPolicy", "Discrete(5)", "MultiDiscrete([3 4])", SMALL),
    "ppo-switches": (sb3.PPO, "MlpPolicy", "5", "MultiBinary(3)", SMALL),
    "ppo-sde": (sb3.PPO, "MlpPolicy", "5", BOX, SDE | {"squash_output": True}),
    "ppo-dict": (sb3.PPO, "MultiInputPolicy", PICTURED, "3", SMALL),
    "sac": (sb3.SAC, "MlpPolicy", "5", BOX, SMALL),
    "sac-sde": (sb3.SAC, "MlpPolicy", "5", BOX, SDE),
    "td3": (sb3.TD3, "MlpPolicy", "5", BOX, SMALL),
    "dqn": (sb3.DQN, "MlpPolicy", "5", "4", SMALL),
    "qrdqn": (contrib.QRDQN, "MlpPolicy", "5", "4", SMALL | {"n_quantiles": 5}),
    "tqc": (contrib.TQC, "MlpPolicy", "5", BOX, SMALL),
    "crossq": (contrib.CrossQ, "MlpPolicy", "5", BOX, SMALL),
    "maskable": (contrib.MaskablePPO, "MlpPolicy", "5", "MultiDiscrete([3 4])", SMALL),
    "lstm": (contrib.RecurrentPPO, "MlpLstmPolicy", "5", BOX, LSTM),
    "lstm-alone": (
        contrib.RecurrentPPO,
        "MlpLstmPolicy",
        "5",
        "3",
        LSTM | {"enable_critic_lstm": False},
    ),
    "ars": (contrib.ARS, "MlpPolicy", "5", "3", SMALL),
    "ars-linear": (contrib.ARS, "LinearPolicy", "5", BOX, {}),
}


def predicting(policy):
    state = None

    def act(obs, reset):
        nonlocal state
        action, state = policy.predict(obs, state, reset, deterministic=True)
        return action

    return act


def built(name):
    """The class by its reference, and the library's own policy with the same weights."""
    algorithm, alias, obs, act, options = POLICIES[name]
    kind, obs, act = algorithm.policy_aliases[alias], space(obs), space(act, "act")
    model = rlzoo.create_model(f"{kind.__module__}:{kind.__name__}", obs, act, options=options)
    seen = DummyVecEnv([lambda: SpacesOnly(obs, act)])
    seen = algorithm._wrap_env(seen).observation_space
    schedule = [] if algorithm is contrib.ARS else [lambda _: 0.0]
    policy = shaken(kind(seen, act, *schedule, **options), 1)
    model.module.load_state_dict(policy.state_dict())
    return model.eval(), Case(policy, obs, act, predicting(policy))


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_class_acts_as_predict_does(name):
    model, case = built(name)
    assert_plays_alike(model, case.theirs)
    summary = rlzoo.summarize(model)
    online = [x for name, x in case.network.named_parameters() if "_target" not in name]
    assert summary.params.total == sum(x.numel() for x in online)
    assert not summary.to_dict()["bounds"] and not model.implicit


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in POLICIES if name != "crossq"])
def test_a_wrapped_policy_checks_and_exports(name, tmp_path):
    assert_works_everywhere(built(name)[1], tmp_path)


@pytest.mark.exhaustive
def test_crossq_exports_although_its_batch_renorm_mixes_a_batch_in_training(tmp_path):
    case = built("crossq")[1]
    model = case.wrapped()
    with pytest.raises(AssertionError, match=r"independent-rows: .* in train mode"):
        rlzoo.check_model(model)
    rlzoo.export(model, tmp_path / "policy.onnx")
    assert_plays_alike(model, case.theirs, "native")


def test_a_shared_trunk_is_counted_once_and_the_value_is_the_librarys():
    model, case = built("ppo-dict")
    policy = case.network
    convs = 8 * 9 * 32 * 3 * 64 + 3 * 3 * 64 * 32 * 16 + 64 * 64 * 9
    macs = rlzoo.summarize(model).macs
    assert macs.total == convs + macs_of(policy)
    assert macs.total - macs.inference == macs_of(policy.mlp_extractor.value_net, policy.value_net)
    inputs = model.example_inputs(2, 1)
    obs = {name.removeprefix("obs."): x[:, 0].numpy() for name, x in inputs.items()}
    close(model(inputs)[0]["value"], policy.predict_values(policy.obs_to_tensor(obs)[0]))


def test_sac_keeps_its_density_and_its_critics_get_the_scaled_action():
    model, case = built("sac")
    inputs, policy = model.example_inputs(4, 1), case.network
    outputs, _ = model(inputs)
    obs, action = inputs["obs"][:, 0], inputs["action"][:, 0]
    scaled = torch.as_tensor(policy.scale_action(action.numpy()))
    close(outputs["q"][:, 0], torch.cat(policy.critic(obs, scaled), -1))
    mean, log_std, _ = policy.actor.get_action_dist_params(obs)
    close((outputs["mean"][:, 0], outputs["log_std"][:, 0]), (mean, log_std))


class Halving(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return super()._predict(observation, deterministic) / 2


class Shifting(ActorCriticPolicy):
    def predict(self, *arguments, **keywords):
        action, state = super().predict(*arguments, **keywords)
        return action + 0.01, state


def test_what_a_subclass_adds_is_followed_or_refused():
    obs = space("5")
    policy = shaken(Halving(obs, BOX, lambda _: 0.0, [8]), 1)
    model = rlzoo.wrap(policy, obs, BOX)
    assert_plays_alike(model, predicting(policy))
    assert not model.has_log_prob
    with pytest.raises(rlzoo.RlzooError, match="its predict gives another action"):
        rlzoo.Actor(rlzoo.wrap(Shifting(obs, BOX, lambda _: 0.0, [8]), obs, BOX))
    with pytest.raises(rlzoo.RlzooError, match=r"other actions.*Give --act"):
        rlzoo.wrap(policy, obs, "box:3")


def test_an_algorithm_acts_by_its_policy_and_is_asked_for_statistics():
    env = DummyVecEnv([lambda: SpacesOnly(space("5"), BOX)])
    algorithm = sb3.TD3("MlpPolicy", env, buffer_size=1, policy_kwargs=SMALL)
    assert_plays_alike(rlzoo.wrap(algorithm, "5", BOX), predicting(shaken(algorithm.policy)))
    algorithm = sb3.PPO("MlpPolicy", VecNormalize(env), policy_kwargs=SMALL)
    assert [question.key for question in rlzoo.wrap(algorithm, "5", BOX).questions] == ["normalize"]


SUBCLASS = """
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, width=4):
        super().__init__(space, width)
        self.layer = nn.Linear(space.shape[0], width)

    def forward(self, x):
        return self.layer(x)

class Policy(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, ortho_init=False, **kwargs)
"""


def test_options_reach_the_base_class_and_a_slip_is_refused(project, cli):
    project.write(SUBCLASS)
    options = ["net_arch.pi=[7]", "net_arch.vf=[]", "features_extractor_class=Extractor"]
    options += ["features_extractor_kwargs.width=3", "activation_fn=nn.ELU"]
    flags = [word for option in options for word in ("--set", option)]
    summary = cli("inspect", "train.py:Policy", *flags, "--json").json
    assert summary["params"]["total"] == 5 * 3 + 4 * 7 + 8 * 2 + 4
    assert "net_arch" in cli("inspect", "train.py:Policy", "--set", "net_arh=[7]", status=2).err


def test_an_archive_as_weights_brings_its_policy_kwargs(project, cli):
    project.write(SUBCLASS)
    env = SpacesOnly(space("4"), space("box:2", "act"))
    keywords = {"net_arch": [7], "activation_fn": nn.ELU}
    # As in a training script, the archive holds this class as code.
    script = {"__name__": "__main__"}
    exec(SUBCLASS, script)
    keywords |= {"features_extractor_class": script["Extractor"]}
    algorithm = sb3.PPO("MlpPolicy", env, policy_kwargs=keywords)
    shaken(algorithm.policy, 1)
    algorithm.save("ppo.zip")
    obs = [0.3, -0.2, 0.1, -0.4]
    flags = ["--act", "box:2", "--weights", "ppo.zip", "--data", obs, "--json"]
    shown = cli("forward", "train.py:Policy", *flags).json
    wanted = algorithm.predict(np.float32(obs), deterministic=True)[0]
    np.testing.assert_allclose(np.ravel(shown["action"]), wanted, atol=1e-4)
    assert cli("inspect", "train.py:Policy", *flags[:4], "--json").json["params"]["total"] == count(
        algorithm.policy
    )


UNSORTED = spaces.Dict([("z", space("2")), ("a", space("3"))])


def test_an_archive_as_weights_brings_the_order_of_its_keys(project, cli):
    algorithm = sb3.PPO("MultiInputPolicy", SpacesOnly(UNSORTED, space("box:2", "act")))
    shaken(algorithm.policy, 1)
    algorithm.save("ppo.zip")
    obs = {"a": [0.01, -0.02, 0.03], "z": [-0.04, 0.05]}
    flags = ["--obs", describe(spaces.Dict(sorted(UNSORTED.items()))), "--act", "box:2"]
    flags += ["--weights", "ppo.zip", "--data", json.dumps(obs), "--json"]
    shown = cli("forward", "stable_baselines3.ppo.policies:MultiInputPolicy", *flags).json
    tensors = algorithm.policy.obs_to_tensor({key: np.float32(x) for key, x in obs.items()})[0]
    wanted = algorithm.policy.get_distribution(tensors).mode().detach().clamp(-1, 1)
    assert wanted.abs().min() < 1
    np.testing.assert_allclose(np.ravel(shown["action"]), wanted[0], atol=1e-4)


def test_a_policy_gets_its_keys_in_its_own_order():
    class Joining(BaseFeaturesExtractor):
        def __init__(self, obs_space):
            super().__init__(obs_space, 5)

        def forward(self, obs):
            return torch.cat(list(obs.values()), 1)

    policy = ActorCriticPolicy(UNSORTED, BOX, lambda _: 0, [], features_extractor_class=Joining)

    def theirs(obs, reset):
        return policy.predict({key: obs[key] for key in UNSORTED}, deterministic=True)[0]

    model = rlzoo.wrap(shaken(policy, 1), spaces.Dict(sorted(UNSORTED.items())), BOX)
    assert_plays_alike(model, theirs)
