"""A folder in the place of a checkpoint."""

import os

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import rlzoo
from rlzoo import RlzooError, limits
from tests.support import shaken, write


@pytest.fixture
def run(tmp_path):
    """As RL Zoo writes it, with the agent and its VecNormalize."""
    envs = VecNormalize(make_vec_env("Pendulum-v1"))
    agent = PPO("MlpPolicy", envs, n_steps=8, batch_size=8, n_epochs=1, seed=0).learn(8)
    shaken(agent.policy)
    folder = tmp_path / "ppo/Pendulum-v1_1"
    write(folder, "Pendulum-v1/config.yml", "normalize: true")
    agent.save(folder / "Pendulum-v1.zip")
    envs.save(folder / "Pendulum-v1/vecnormalize.pkl")
    np.savez(folder / "evaluations.npz", results=np.ones((2, 3)))
    torch.save(nn.Linear(2, 2).state_dict(), folder / "reward_model.pt")
    return folder, agent, envs


def test_a_run_opens_as_its_only_checkpoint(run):
    folder, agent, envs = run
    (folder / "Latest.zip").symlink_to(folder / "Pendulum-v1.zip")
    obs = np.array([[0.6, 0.8, -3]], np.float32)
    wanted = agent.predict(envs.normalize_obs(obs), deterministic=True)[0]
    for path in (folder, folder.parent, folder / "Pendulum-v1"):
        actor = rlzoo.Actor(rlzoo.load(path), backend="eager", deterministic=True)
        np.testing.assert_allclose(actor(obs), wanted, atol=1e-5)


def test_commands_take_a_folder(run, cli, tmp_path):
    folder, exported = run[0], tmp_path / "a.safetensors"
    assert cli("inspect", folder, "--json").json["model"] == "Pendulum-v1.zip"
    cli("export", folder, "-o", exported)
    cli("diff", folder, exported, "--fail-above", "1e-5")
    spaces = ["--env", "Pendulum-v1"]
    cli("export", "sb3-mlp", *spaces, "--weights", folder, "-o", tmp_path / "b.safetensors")
    cli("diff", folder, tmp_path / "b.safetensors", "--fail-above", "1e-5")


def test_several_checkpoints_are_listed_newest_first(run):
    folder, agent, _ = run
    agent.save(folder / "best_model.zip")
    os.utime(folder / "best_model.zip", (1, 1))
    with pytest.raises(RlzooError, match="several checkpoints") as raised:
        rlzoo.load(folder)
    listed = str(raised.value).split()[-2:]
    assert listed == [str(folder / "Pendulum-v1.zip"), str(folder / "best_model.zip")]


def test_a_folder_without_one_or_with_too_many_files(tmp_path, monkeypatch):
    for name in ("a.zip", "policies/notes.txt", "b.onnx"):
        write(tmp_path, name, "hello")
    with pytest.raises(RlzooError, match="holds no checkpoint"):
        rlzoo.load(tmp_path)
    monkeypatch.setattr(limits, "FOLDER_ENTRIES", 3)
    with pytest.raises(RlzooError, match="limit of 3"):
        rlzoo.load(tmp_path)


def test_rllibs_old_stack_is_named(tmp_path):
    write(tmp_path, "checkpoint_000001/policies/default_policy/policy_state.pkl", "")
    with pytest.raises(RlzooError, match="old API stack"):
        rlzoo.load(tmp_path)
