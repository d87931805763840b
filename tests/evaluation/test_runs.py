"""An RL Zoo run's folder gives the environment, its arguments and its wrappers."""

from collections import OrderedDict, deque

import gymnasium
import numpy as np
import pytest
import yaml
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import rlzoo
from rlzoo.checkpoints.frameworks.sb3.rl_zoo import ZooRun
from rlzoo.envs.recipe import EnvRecipe
from rlzoo.envs.wrappers import WrapperSpec
from tests.support import shaken

FAST = ("--backend", "eager", "--episodes", 6)


def write_run(folder, agent, env_id, config, env_kwargs=None):
    (folder / env_id).mkdir(parents=True, exist_ok=True)
    agent.save(folder / f"{env_id}.zip")
    files = {"config": {"policy": "MlpPolicy"} | config}
    files["args"] = {"env": env_id, "env_kwargs": env_kwargs}
    for name, values in files.items():
        (folder / env_id / f"{name}.yml").write_text(yaml.dump(OrderedDict(values)))
    return folder


@pytest.fixture(scope="module")
def plain():
    return PPO("MlpPolicy", "CartPole-v1", seed=0)


def test_a_folder_alone_plays_as_sb3_does_in_its_wrappers(cli, tmp_path):
    arguments = {"sutton_barto_reward": False, "max_episode_steps": 40}
    inner = DummyVecEnv([lambda: TimeFeatureWrapper(gymnasium.make("CartPole-v1", **arguments))])
    normalised = VecNormalize(inner, norm_reward=False)
    env = VecFrameStack(normalised, 3)
    agent = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=2).learn(64)
    shaken(agent.policy, 0.5)
    config = {"normalize": True, "frame_stack": 3}
    config["env_wrapper"] = ["sb3_contrib.common.wrappers.TimeFeatureWrapper"]
    run = write_run(tmp_path / "CartPole-v1_1", agent, "CartPole-v1", config, arguments)
    normalised.save(run / "CartPole-v1" / "vecnormalize.pkl")
    normalised.training, wanted = False, []
    for seed in range(6):
        env.seed(seed)
        obs, length, done = env.reset(), 0, False
        while not done:
            obs, _, (done,), _ = env.step(agent.predict(obs, deterministic=True)[0])
            length += 1
        wanted.append(length)
    ran = cli("eval", run, *FAST, "--json")
    assert ran.json["models"][0]["returns"] == wanted and len(set(wanted)) > 1
    assert "max_episode_steps=40" in ran.err and '--wrap "time"' in ran.err
    assert rlzoo.evaluate(rlzoo.load(run), episodes=6, backend="eager").returns == wanted
    cli("forward", run, "--env", "CartPole-v1", "--steps", 3)
    assert "was trained on" in cli("eval", run, "--wrap", "none", status=2).err


def test_an_unknown_wrapper_is_asked_for_and_never_imported(cli, plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def Same(env, by):\n    print('imported')\n    return env")
    run = write_run(
        tmp_path / "run", plain, "CartPole-v1", {"env_wrapper": [{"mine.Same": {"by": 2}}]}
    )
    asked = cli("eval", run, status=2).err
    assert '--wrap "mine:Same(by=2)" or --wrap none' in asked and "imported" not in asked
    cli("inspect", run, "--env", "CartPole-v1")
    cli("eval", run, *FAST, "--wrap", "none")
    assert "imported" in cli("eval", run, *FAST, "--wrap", "mine:Same(by=2)").err


@pytest.mark.parametrize(
    ("env_id", "config"),
    [
        ("mine:CartPole-v1", {}),
        ("CartPole-v1", {"env_wrapper": {"gymnasium.wrappers.RecordVideo": {"video_folder": "x"}}}),
        ("CartPole-v1", {"env_wrapper": {"gymnasium.wrappers.TimeLimit": {"mine.py:f(x": 1}}}),
    ],
)
def test_a_file_cannot_name_code_or_have_files_written(cli, plain, tmp_path, env_id, config):
    run = write_run(tmp_path / "run", plain, env_id, config)
    assert "No such file" not in cli("eval", run, status=2).err


def test_the_training_return_is_shown_and_points_to_sampling(cli, plain, tmp_path):
    plain.ep_info_buffer = deque([{"r": np.float32(800)}, {"r": 850.0}], 100)
    printed = cli("eval", write_run(tmp_path, plain, "CartPole-v1", {}), *FAST, columns=200).out
    assert "earned 825.0 in training" in printed and "--sample" in printed


def test_runs_of_other_environments_are_not_compared(cli, plain, tmp_path):
    runs = [write_run(tmp_path / name, plain, name, {}) for name in ("CartPole-v1", "Acrobot-v1")]
    assert "Evaluate them apart" in cli("eval", *runs, status=2).err


def test_atari_runs_play_whole_games():
    wrapper = "stable_baselines3.common.atari_wrappers.AtariWrapper"
    config = {"env_wrapper": [{wrapper: {"terminal_on_life_loss": False}}], "frame_stack": 4}
    assert ZooRun(None, config)._wrappers() == (("atari(size=84,frames=4,padding='zero')",), ())
    (asked,) = ZooRun(None, {"env_wrapper": {wrapper: {"frame_skip": 2}}})._wrappers()[1]
    assert "frame_skip=2,terminal_on_life_loss=False,clip_reward=False" in asked


def test_history_and_repeat():
    bare, env = (
        gymnasium.make("Pendulum-v1"),
        EnvRecipe("Pendulum-v1", {}, [*map(WrapperSpec.parse, ("repeat:2", "history:2"))])(),
    )
    first, action = bare.reset(seed=0)[0], np.float32([0.5])
    assert env.reset(seed=0)[0].tolist() == [0, 0, 0, *first, 0, 0]
    (_, one, *_), (second, two, *_) = bare.step(action), bare.step(action)
    obs, reward, *_ = env.step(action)
    assert obs.tolist() == [*first, *second, 0, 0.5] and reward == one + two
