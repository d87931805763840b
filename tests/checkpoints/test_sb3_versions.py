"""Archives in the layouts of SB3's earlier versions, and parts of a policy that are saved alone."""

import io
import json
import zipfile

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from sb3_contrib import ARS, QRDQN, CrossQ, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import rlzoo
from tests.checkpoints.test_sb3_archives import GOALS, IMAGE, THREE, TORQUE, VECTOR, saved
from tests.support import SpacesOnly, close, count, observations, shaken

X = torch.linspace(-2, 2, 20).reshape(4, 5)


def as_of(path, version, tensors, **kwargs):
    """The archive as that version, or one that recorded none, would have written it."""
    with zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data")) | {"policy_kwargs": kwargs}
    torch.save(tensors, weights := io.BytesIO())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", json.dumps(data))
        archive.writestr("policy.pth", weights.getvalue())
        if version:
            archive.writestr("_stable_baselines3_version", version)
    return rlzoo.load(path)


def renamed(module, *pairs):
    tensors = module.state_dict()
    for old, new in pairs:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def with_layer(policy, name, features, width):
    layer = shaken(nn.Sequential(nn.Linear(features, width), nn.Tanh()))
    return layer, policy.state_dict() | layer.state_dict(prefix=f"{name}.")


def outputs(model):
    return {name: x[:, 0] for name, x in model({"obs": X[:, None]})[0].items()}


def acts_as(model, agent):
    x = observations(model, 4, 0)
    got = rlzoo.Actor(model, num_envs=4, backend="eager", deterministic=True)(x)
    np.testing.assert_allclose(got, agent.predict(x, deterministic=True)[0], atol=1e-4)


def test_a_shared_net(tmp_path):
    agent, path = saved(tmp_path, PPO, VECTOR, TORQUE, {"net_arch": {"pi": [4], "vf": []}})
    trunk, tensors = with_layer(agent.policy, "mlp_extractor.shared_net", 5, 5)
    model = as_of(path, "1.6.2", tensors, net_arch=[5, {"pi": [4]}], sde_net_arch=None)
    assert count(model) == count(agent.policy) + count(trunk)
    close(outputs(model)["mean"], agent.policy.get_distribution(trunk(X)).mode())
    close(outputs(model)["value"], agent.policy.predict_values(trunk(X))[:, 0])


def test_a_shared_net_after_two_lstms_is_counted_once(tmp_path, cli):
    agent, path = saved(tmp_path, RecurrentPPO, VECTOR, TORQUE, {"lstm_hidden_size": 4})
    policy = agent.policy
    trunk, tensors = with_layer(policy, "mlp_extractor.shared_net", 4, 4)
    latent = policy.mlp_extractor.policy_net(trunk(policy.lstm_actor(X[None])[0][0]))
    close(outputs(as_of(path, "1.6.2", tensors))["mean"], policy.action_net(latent))
    shown = cli("inspect", path, "--json").json
    assert shown["params"]["total"] == count(policy) + count(trunk)
    assert any("critic is left out" in note for note in shown["notes"])


@pytest.mark.parametrize(("version", "arch"), [("1.2.0", [5]), ("1.2.0", []), ("1.3.0", [])])
def test_gsde_with_an_input_of_its_own(tmp_path, version, arch):
    agent, path = saved(tmp_path, PPO, VECTOR, TORQUE, {"net_arch": [5]}, use_sde=True)
    policy = agent.policy
    layer, tensors = with_layer(policy, "sde_features_extractor", 5, 5)
    model = as_of(path, version, tensors if arch else policy.state_dict(), sde_net_arch=arch)
    read = layer(X) if arch else X if version < "1.3" else policy.mlp_extractor.policy_net(X)
    variance = read.square() @ policy.log_std.exp().square() + 1e-6
    close(outputs(model)["log_std"], variance.sqrt().log())
    acts_as(model, agent)


def test_the_first_sac_shared_its_extractor_without_saying_so(tmp_path):
    kwargs = {"share_features_extractor": True, "net_arch": [8]}
    agent, path = saved(tmp_path, SAC, IMAGE, TORQUE, kwargs)
    tensors = renamed(agent.policy, ("qf0", "q1_net"), ("qf1", "q2_net"))
    model = as_of(path, None, tensors, device="cpu")
    assert count(model) == count(nn.ModuleList([agent.actor, agent.critic]))
    acts_as(model, agent)


def test_ars_before_its_layers_were_numbered_and_its_tanh_optional(tmp_path):
    agent, path = saved(tmp_path, ARS, VECTOR, TORQUE, {}, kind="Linear")
    acts_as(as_of(path, "1.3.1a9", renamed(agent.policy, (".0.", "."))), agent)
    agent, path = saved(tmp_path, ARS, VECTOR, TORQUE, {"squash_output": False})
    agent.policy.action_net.append(nn.Tanh())
    acts_as(as_of(path, "1.6.2", agent.policy.state_dict(), squash_output=False), agent)


def test_her_before_dict_policies_with_its_statistics(tmp_path):
    envs = VecNormalize(make_vec_env(lambda: SpacesOnly(GOALS, TORQUE)))
    for running in envs.obs_rms.values():
        running.mean = np.random.default_rng(len(running.mean)).normal(size=running.mean.shape)
    envs.save(tmp_path / "stats.pkl")
    agent, path = saved(tmp_path, SAC, Box(-3, 3, (7,)), TORQUE, {"net_arch": [8]})
    envs.reset()
    envs.save(tmp_path / "later.pkl")
    with pytest.raises(rlzoo.RlzooError, match=r"later\.pkl may be another run's"):
        rlzoo.load(path)
    (tmp_path / "later.pkl").replace(tmp_path / "stats.pkl")
    raw, model = GOALS.sample(), rlzoo.load(path, normalize=tmp_path / "stats.pkl")
    x, seen = (np.r_[o["observation"], o["desired_goal"]] for o in (raw, envs.normalize_obs(raw)))
    got = rlzoo.Actor(model, backend="eager", deterministic=True)(x[None])[0]
    np.testing.assert_allclose(got, agent.predict(seen, deterministic=True)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "obs", "act", "part"),
    [
        (SAC, IMAGE, TORQUE, "actor"),
        (TD3, VECTOR, TORQUE, "actor"),
        (CrossQ, VECTOR, TORQUE, "actor"),
        (DQN, VECTOR, THREE, "q_net"),
        (QRDQN, VECTOR, THREE, "quantile_net"),
    ],
)
def test_an_actor_that_was_saved_alone(tmp_path, algorithm, obs, act, part):
    agent, _ = saved(tmp_path, algorithm, obs, act, {"net_arch": [8]})
    getattr(agent.policy, part).save(tmp_path / "part.pt")
    model = rlzoo.load(tmp_path / "part.pt")
    assert count(model) == count(getattr(agent.policy, part))
    acts_as(model, agent)
