"""Archives that were trained under VecNormalize, and are opened without its statistics."""

import warnings

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import rlzoo
from tests.support import SpacesOnly

WIDE, DOUBLE = Box(-20, 20, (4,)), Box(-20, 20, (4,), np.float64)
PIXELS = Box(0, 255, (4, 4, 3), np.uint8)
MIXED = Dict(n=Discrete(3), x=DOUBLE, y=WIDE)


class Unbounded(SpacesOnly):
    """It declares no bounds, and its observations are in the hundreds."""

    def __init__(self):
        super().__init__(Box(-np.inf, np.inf, (4,)), Discrete(2))

    def reset(self, **_):
        return self.observation_space.sample() * 300, {}

    def step(self, action):
        obs, *rest = super().step(action)
        return obs * 300, *rest


def trained(folder, algorithm, space, wrapper, count=1):
    if space is not None:
        space.seed(0)
    envs = make_vec_env(lambda: SpacesOnly(space, Discrete(2)) if space else Unbounded(), count)
    envs = wrapper(envs) if wrapper else envs
    brief = {"n_steps": 12, "batch_size": 12, "n_epochs": 1} if algorithm is PPO else {}
    kind = "MultiInputPolicy" if isinstance(space, Dict) else "MlpPolicy"
    settings = brief or {"buffer_size": 50}
    agent = algorithm(kind, envs, policy_kwargs={"net_arch": []}, seed=0, device="cpu", **settings)
    agent.learn(12).save(folder / "agent.zip")
    return folder / "agent.zip", envs


def warnings_of(path, **flags):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rlzoo.load(path, **flags)
    return [str(warning.message) for warning in caught]


def rewards_only(envs):
    return VecNormalize(envs, norm_obs=False)


def one_key(envs):
    return VecNormalize(envs, norm_obs_keys=["x"])


def then_stacked(envs):
    return VecFrameStack(VecNormalize(envs), 2)


@pytest.mark.parametrize(
    ("algorithm", "space", "wrapper", "count"),
    [
        (PPO, WIDE, VecNormalize, 1),
        (PPO, MIXED, one_key, 2),
        (PPO, DOUBLE, then_stacked, 1),
        (PPO, PIXELS, VecNormalize, 1),
        (DQN, DOUBLE, VecNormalize, 1),
        (DQN, MIXED, one_key, 1),
        (DQN, Box(5, 6, (4,)), VecNormalize, 1),
        (DQN, WIDE, VecNormalize, 4),
        (DQN, None, VecNormalize, 1),
    ],
)
def test_normalised_observations_bring_a_warning(tmp_path, algorithm, space, wrapper, count):
    (warning,) = warnings_of(trained(tmp_path, algorithm, space, wrapper, count)[0])
    assert "VecNormalize" in warning and "--normalize" in warning


@pytest.mark.parametrize(
    ("algorithm", "space", "wrapper", "count"),
    [
        (PPO, WIDE, None, 1),
        (PPO, DOUBLE, rewards_only, 1),
        (PPO, PIXELS, rewards_only, 1),
        (PPO, Discrete(3), rewards_only, 1),
        (DQN, WIDE, rewards_only, 1),
        (DQN, MIXED, rewards_only, 1),
        (DQN, WIDE, None, 4),
        (DQN, MIXED, None, 1),
        (DQN, None, None, 1),
    ],
)
def test_raw_observations_bring_none(tmp_path, algorithm, space, wrapper, count):
    assert warnings_of(trained(tmp_path, algorithm, space, wrapper, count)[0]) == []


def test_every_command_warns_once_until_it_gets_the_statistics(tmp_path, cli):
    path, envs = trained(tmp_path, PPO, WIDE, VecNormalize)
    bench = "bench --mode=forward --batch=1 --seconds=0.001"
    commands = [[name] for name in ("info", "inspect", "forward", "check")]
    for command in (*commands, bench.split(), ["export", "-o", tmp_path / "a.safetensors"]):
        assert cli(*command, path).err.count("--normalize FILE.pkl") == 1
    converted = cli("forward", tmp_path / "a.safetensors").err
    assert "VecNormalize" in converted
    assert str(tmp_path) not in converted
    envs.save(statistics := tmp_path / "stats.pkl")
    PPO.load(path, env=envs, device="cpu").save(path)
    assert f"--normalize {statistics}" in cli("info", path).err
    assert warnings_of(path, normalize=statistics) == []
