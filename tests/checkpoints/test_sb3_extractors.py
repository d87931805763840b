"""Archives whose features extractor is the user's own, or a zoo model's encoder."""

import tomllib

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import rlzoo
from rlzoo import RlzooError
from rlzoo.interop.sb3 import ZooExtractor, policy_kwargs
from tests.checkpoints.test_sb3_archives import IMAGE, MIXED, THREE, TORQUE, VECTOR, saved
from tests.checkpoints.test_sb3_versions import acts_as
from tests.released.observe import FILES
from tests.support import SpacesOnly, close, count, exported_action, observations, shaken, write

MINE = """
import torch
from gymnasium.spaces import Dict, utils
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

class Small(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim=6, activation=nn.ReLU, gain=lambda x: x):
        super().__init__(observation_space, features_dim)
        self.keys = list(observation_space) if isinstance(observation_space, Dict) else None
        linear = nn.Linear(utils.flatdim(observation_space), features_dim)
        self.net = nn.Sequential(linear, nn.BatchNorm1d(features_dim), activation())
        self.gain = gain

    def forward(self, obs):
        parts = [obs[key] for key in self.keys] if self.keys else [obs]
        return self.gain(self.net(torch.cat([part.flatten(1) for part in parts], 1)))

def doubled(space, **arguments):
    return Small(space, gain=lambda x: 2 * x, **arguments)

def encoder(obs_space, width=3):
    return nn.Linear(obs_space.shape[0], width)
"""
SMALL = {"encoder.hiddens": [8]}
TINY_CONV = {"encoder.filters": [[2, 8, 8]], **SMALL}


@pytest.fixture
def mine(tmp_path):
    """The file, and `policy_kwargs` with its class as a training script would have that."""
    script = {"__name__": "__main__"}
    exec(MINE, script)

    def kwargs(**arguments):
        return {"features_extractor_class": script["Small"], "features_extractor_kwargs": arguments}

    return write(tmp_path, "mine.py", MINE), kwargs


def online(agent):
    return sum(
        p.numel() for p in {p for n, p in agent.policy.named_parameters() if "_target" not in n}
    )


@pytest.mark.parametrize(
    ("algorithm", "obs", "act", "arguments"),
    [
        (PPO, VECTOR, THREE, {}),
        (SAC, IMAGE, TORQUE, {"features_dim": 4, "activation": nn.ELU}),
        (DQN, Discrete(5), THREE, {}),
        (RecurrentPPO, MIXED, TORQUE, {}),
    ],
)
def test_a_users_extractor_runs_once_it_is_named(
    tmp_path, cli, mine, algorithm, obs, act, arguments
):
    file, kwargs = mine
    agent, path = saved(tmp_path, algorithm, obs, act, kwargs(**arguments) | {"net_arch": [8]})
    assert cli("inspect", path, "--json").json["params"]["total"] == online(agent)
    assert "--factory FILE.py:CLASS" in cli("forward", path, status=2).err
    model = rlzoo.load(path, obs, factory=f"{file}:Small")
    assert count(model) == online(agent)
    acts_as(model, agent)

    rlzoo.save(model, own := tmp_path / "agent.safetensors")
    acts_as(rlzoo.load(own, factory=f"{file}:Small"), agent)
    with pytest.raises(RlzooError, match="never imports"):
        rlzoo.load(own)


def test_it_exports_from_a_policy_file(tmp_path, mine, monkeypatch):
    file, kwargs = mine
    # torch.save looks the class up by its name.
    monkeypatch.setattr("__main__.Small", kwargs()["features_extractor_class"], raising=False)
    agent, _ = saved(tmp_path, PPO, VECTOR, TORQUE, kwargs())
    agent.policy.save(tmp_path / "policy.pt")
    model, x = rlzoo.load(tmp_path / "policy.pt", factory=f"{file}:Small"), torch.randn(4, 5)
    wanted = agent.predict(x.numpy(), deterministic=True)[0]
    close(exported_action(model, tmp_path / "policy.onnx", obs=x), torch.from_numpy(wanted), 1e-4)


def test_an_argument_that_is_code_must_come_from_the_user(tmp_path, mine):
    file, kwargs = mine
    agent, path = saved(tmp_path, PPO, VECTOR, TORQUE, kwargs(features_dim=4, gain=lambda x: 2 * x))
    with pytest.raises(RlzooError, match="cannot pass on its extractor's argument gain"):
        rlzoo.load(path, factory=f"{file}:Small")
    acts_as(rlzoo.load(path, factory=f"{file}:doubled"), agent)


def test_a_factory_for_an_archive_without_code_is_refused(tmp_path, mine):
    with pytest.raises(RlzooError, match="no effect"):
        rlzoo.load(saved(tmp_path, PPO, VECTOR, THREE, {})[1], factory=f"{mine[0]}:Small")


@pytest.mark.filterwarnings("ignore:SB3 ")
@pytest.mark.parametrize(
    ("algorithm", "obs", "act", "kwargs"),
    [
        (PPO, VECTOR, THREE, policy_kwargs("mlp", {"encoder": {"activation": nn.ELU}, **SMALL})),
        (SAC, IMAGE, TORQUE, policy_kwargs("vision", TINY_CONV)),
        (DQN, MIXED, THREE, policy_kwargs("multi-stream", SMALL | {"encoder.preset": "nature"})),
        (RecurrentPPO, VECTOR, TORQUE, policy_kwargs("simba", encoder_only=True)),
        (SAC, Dict(policy=VECTOR, critic=IMAGE), TORQUE, policy_kwargs("rsl-rl", SMALL)),
        (PPO, IMAGE, THREE, {"features_extractor_class": ZooExtractor}),
    ],
)
def test_a_zoo_encoder_needs_no_flag(tmp_path, algorithm, obs, act, kwargs):
    agent, path = saved(tmp_path, algorithm, obs, act, kwargs | {"net_arch": [8]})
    model = rlzoo.load(path, obs)
    assert count(model) == online(agent)
    x = {key: space.sample()[None] for key, space in obs.items()} if obs.shape is None else None
    x = obs.sample()[None] if x is None else x
    got = rlzoo.Actor(model, backend="eager", deterministic=True)(x)
    np.testing.assert_allclose(got, agent.predict(x, deterministic=True)[0], atol=1e-4)


def test_the_archive_that_the_release_trained():
    acts_as(
        rlzoo.load(FILES / "sb3-adapter.zip"), PPO.load(FILES / "sb3-adapter.zip", device="cpu")
    )


def test_a_users_encoder_in_the_adapter_is_never_imported_on_the_files_word(tmp_path, mine):
    reference = f"{mine[0]}:encoder"
    kwargs = policy_kwargs("mlp", {"encoder.kind": reference, "encoder.width": 7})
    agent, path = saved(tmp_path, PPO, VECTOR, TORQUE, kwargs)
    with pytest.raises(RlzooError, match="Name its code"):
        rlzoo.load(path)
    acts_as(rlzoo.load(path, factory=reference), agent)


@pytest.mark.parametrize("own", [True, False])
def test_vecnormalize_comes_before_either(tmp_path, mine, own):
    space = Dict(b=VECTOR, a=Box(-9, 9, (2, 2)))
    envs = VecNormalize(make_vec_env(lambda: SpacesOnly(space, TORQUE)), norm_obs_keys=["b"])
    envs.obs_rms["b"].mean, envs.obs_rms["b"].var = np.arange(5.0), np.full(5, 0.3)
    kwargs = mine[1]() if own else policy_kwargs("multi-stream", SMALL)
    agent = SAC("MultiInputPolicy", envs, buffer_size=9, policy_kwargs=kwargs | {"net_arch": [8]})
    shaken(agent.policy)
    agent.save(path := tmp_path / "sac.zip")
    envs.save(statistics := tmp_path / "stats.pkl")
    model = rlzoo.load(path, normalize=statistics, factory=f"{mine[0]}:Small" if own else None)
    x = observations(model, 4, 0)
    got = rlzoo.Actor(model, num_envs=4, backend="eager", deterministic=True)(x)
    np.testing.assert_allclose(
        got, agent.predict(envs.normalize_obs(x), deterministic=True)[0], atol=1e-4
    )


def test_fit_widens_a_users_extractor(tmp_path, cli, mine):
    file, kwargs = mine
    _, path = saved(tmp_path, PPO, MIXED, THREE, kwargs(activation=nn.ELU) | {"net_arch": [8]})
    found = cli("fit", path, "--factory", f"{file}:Small", "--params", "200k", "--json").json
    width, [hidden] = (found["options"][key] for key in ("encoder.features_dim", "head.hiddens"))
    wider, _ = saved(
        tmp_path, PPO, MIXED, THREE, kwargs(features_dim=width) | {"net_arch": [hidden]}
    )
    assert width > 6
    assert 190_000 <= found["params"] == online(wider) <= 200_000

    config = write(tmp_path, "zoo.toml", found["toml"])
    [name] = tomllib.loads(found["toml"])["models"]
    flags = (found["model"], "--obs", found["obs"], "--act", found["act"], *found["flags"])
    for again in (flags, (name, "--config", config)):
        assert cli("inspect", *again, "--json").json["params"]["total"] == found["params"]
