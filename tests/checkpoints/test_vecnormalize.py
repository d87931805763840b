"""SB3 archives and the VecNormalize statistics that lie beside them, or are missing."""

import copy
import json
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import yaml
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3 import DQN, PPO, TD3
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import rlzoo
from rlzoo.questions import UnansweredError
from tests.support import SpacesOnly, count, observations, shaken, write

WIDE, DOUBLE = Box(-20, 20, (4,)), Box(-20, 20, (4,), np.float64)
PIXELS = Box(0, 255, (4, 4, 3), np.uint8)
MIXED = Dict(n=Discrete(3), x=DOUBLE, y=WIDE)
TORQUE = Box(-9, 9, (2,))


class Unbounded(SpacesOnly):
    """It declares no bounds, and its observations are in the hundreds."""

    def __init__(self, act, seed):
        super().__init__(Box(-np.inf, np.inf, (4,), seed=seed), act)

    def reset(self, **_):
        return self.observation_space.sample() * 300, {}

    def step(self, action):
        obs, *rest = super().step(action)
        return obs * 300, *rest


@pytest.fixture(autouse=True)
def seeded_spaces():
    """They are shared, so their samples would depend on the tests that ran before."""
    for space in (WIDE, DOUBLE, PIXELS, MIXED, TORQUE):
        space.seed(0)


def trained(folder, algorithm=PPO, space=WIDE, wrapper=VecNormalize, count=1, seed=0, **learning):
    """The agent, saved as agent.zip, and its environments. `space` may also be an id."""
    act = Discrete(5) if algorithm is DQN else TORQUE
    if isinstance(space, str):
        envs = make_vec_env(space, count, seed=seed)
    elif space is None:
        envs = make_vec_env(lambda: Unbounded(act, seed), count)
    else:
        space.seed(seed)
        envs = make_vec_env(lambda: SpacesOnly(space, act), count)
    envs = wrapper(envs) if wrapper else envs
    brief = {"n_steps": 12, "batch_size": 12, "n_epochs": 1}
    settings = brief if algorithm is PPO else {"buffer_size": 50}
    kind = "MultiInputPolicy" if isinstance(space, Dict) else "MlpPolicy"
    agent = algorithm(kind, envs, policy_kwargs={"net_arch": []}, seed=seed, **settings)
    shaken(agent.policy)
    agent.learn(12, **learning).save(folder / "agent.zip")
    return agent, envs


def question(path):
    with pytest.raises(UnansweredError, match="--normalize FILE or --normalize none") as raised:
        rlzoo.load(path)
    return str(raised.value)


def assert_acts_as(model, agent, normalise=lambda x: x):
    x = observations(model, 16, 0)
    got = rlzoo.Actor(model, num_envs=16, backend="eager", deterministic=True)(x)
    np.testing.assert_allclose(got, agent.predict(normalise(x), deterministic=True)[0], atol=1e-5)


def rewards_only(envs):
    return VecNormalize(envs, norm_obs=False)


def one_key(envs):
    return VecNormalize(envs, norm_obs_keys=["x"])


def then_stacked(envs):
    return VecFrameStack(VecNormalize(envs, clip_obs=1.5), 3)


def zoo_config(folder, **settings):
    config = OrderedDict(policy="MlpPolicy", n_timesteps=12, **settings)
    write(folder, "config.yml", yaml.dump(config))


@pytest.mark.parametrize(
    ("algorithm", "space", "wrapper", "count"),
    [
        (PPO, WIDE, VecNormalize, 1),
        (PPO, MIXED, one_key, 2),
        (PPO, PIXELS, VecNormalize, 1),
        (DQN, DOUBLE, VecNormalize, 1),
        (DQN, MIXED, one_key, 1),
        (DQN, Box(5, 6, (4,)), VecNormalize, 1),
        (DQN, WIDE, VecNormalize, 4),
        (DQN, None, VecNormalize, 1),
    ],
)
def test_it_asks_until_its_statistics_lie_beside_it(tmp_path, algorithm, space, wrapper, count):
    agent, envs = trained(tmp_path, algorithm, space, wrapper, count)
    path = tmp_path / "agent.zip"
    assert "VecNormalize" in question(path)
    envs.save(tmp_path / "any name.pkl")
    assert_acts_as(rlzoo.load(path), agent, envs.normalize_obs)
    assert_acts_as(rlzoo.load(path, normalize="none"), agent)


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
def test_raw_observations_bring_no_question(tmp_path, algorithm, space, wrapper, count):
    agent, _ = trained(tmp_path, algorithm, space, wrapper, count)
    assert_acts_as(rlzoo.load(tmp_path / "agent.zip"), agent)


def test_a_last_observation_that_lies_near_the_mean_still_asks(tmp_path):
    agent, envs = trained(tmp_path, DQN, None)
    raw = envs.obs_rms.mean + 0.2 * np.sqrt(envs.obs_rms.var)
    agent._last_original_obs = raw[None].astype(np.float32)
    agent._last_obs = envs.normalize_obs(agent._last_original_obs)
    agent.save(tmp_path / "agent.zip")
    assert "VecNormalize" in question(tmp_path / "agent.zip")


@pytest.mark.parametrize(("algorithm", "space"), [(PPO, WIDE), (DQN, DOUBLE), (DQN, WIDE)])
def test_statistics_or_a_config_beside_a_raw_archive_ask(tmp_path, algorithm, space):
    other = trained(tmp_path, PPO, space, seed=1)[1]
    agent, _ = trained(tmp_path, algorithm, space, None)
    agent.save(tmp_path / "second.zip")
    writers = {
        "vec_normalize": other.save,
        "agent/vec_normalize.pkl": other.save,
        "obs_rms.pkl": lambda path: path.write_bytes(pickle.dumps(other.obs_rms)),
        "stats.npz": lambda path: np.savez(path, mean=np.ones(4), var=np.ones(4)),
        "cut.pkl": lambda path: path.write_bytes(pickle.dumps(other)[:300]),
        "config.yml": lambda path: zoo_config(path.parent, normalize=True),
        "agent/config.yml": lambda path: zoo_config(path.parent, normalize=True),
        "Env-v0/config.yml": lambda path: zoo_config(path.parent, normalize=True),
    }
    for name, save in writers.items():
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        save(path)
        assert path.name in question(tmp_path / "agent.zip"), name
        path.unlink()
    np.savez(tmp_path / "other_env.npz", mean=np.ones(7), var=np.ones(7))
    assert_acts_as(rlzoo.load(tmp_path / "agent.zip"), agent)


def test_a_link_and_a_repository_of_the_hub_get_their_statistics(tmp_path):
    (hub := tmp_path / "hub").mkdir()
    _, envs = trained(hub, TD3, callback=CheckpointCallback(4, str(tmp_path)))
    archive = (tmp_path / "rl_model_4_steps.zip").replace(hub / "agent.zip")
    write(hub, "train_eval_metrics.zip", "")
    zoo_config(hub, normalize=True)
    envs.save(hub / "vec_normalize.pkl")
    (tmp_path / "latest.zip").symlink_to(archive)
    for path in (archive, tmp_path / "latest.zip"):
        assert_acts_as(rlzoo.load(path), TD3.load(archive), envs.normalize_obs)


@pytest.mark.parametrize("seed", range(4))
def test_td3_on_pendulum(tmp_path, seed):
    """Its normalised observations are often within the bounds, and of the raw ones' size."""
    agent, envs = trained(tmp_path, TD3, "Pendulum-v1", seed=seed)
    question(path := tmp_path / "agent.zip")
    envs.save(tmp_path / "stats.pkl")
    assert_acts_as(rlzoo.load(path), agent, envs.normalize_obs)
    (tmp_path / "stats.pkl").unlink()
    agent, _ = trained(tmp_path, TD3, "Pendulum-v1", None, seed=seed)
    assert_acts_as(rlzoo.load(path), agent)


@pytest.mark.parametrize("algorithm", [PPO, TD3])
def test_another_runs_statistics_are_never_taken(tmp_path, algorithm):
    trained(tmp_path, algorithm, seed=1)[1].save(tmp_path / "vecnormalize.pkl")
    agent, envs = trained(tmp_path, algorithm)
    zoo_config(tmp_path / "agent", normalize=True)
    (tmp_path / "agent/vecnormalize.pkl").write_bytes((tmp_path / "vecnormalize.pkl").read_bytes())
    assert "vecnormalize.pkl may be another run's" in question(tmp_path / "agent.zip")
    envs.save(tmp_path / "z.pkl")
    assert_acts_as(rlzoo.load(tmp_path / "agent.zip"), agent, envs.normalize_obs)


@pytest.mark.parametrize("algorithm", [PPO, TD3])
def test_each_checkpoint_of_a_callback_gets_its_own(tmp_path, algorithm):
    callback = CheckpointCallback(4, str(tmp_path), save_vecnormalize=True)
    _, envs = trained(tmp_path, algorithm, callback=callback)
    for step in (4, 8, 12):
        path = tmp_path / f"rl_model_{step}_steps.zip"
        own = tmp_path / f"rl_model_vecnormalize_{step}_steps.pkl"
        theirs = algorithm.load(path), VecNormalize.load(own, envs.venv).normalize_obs
        assert_acts_as(rlzoo.load(path), *theirs)
        assert_acts_as(rlzoo.load(path.rename(tmp_path / "best_model.zip")), *theirs)
        own.unlink()
        question(tmp_path / "best_model.zip")


def test_rl_zoos_folders(tmp_path):
    _, envs = trained(tmp_path, TD3, callback=CheckpointCallback(4, str(tmp_path)))
    best = (tmp_path / "rl_model_4_steps.zip").rename(tmp_path / "best_model.zip")
    zoo_config(tmp_path / "agent", normalize=True)
    assert "config.yml" in question(best) and "config.yml" in question(tmp_path / "agent.zip")
    envs.save(tmp_path / "agent/vecnormalize.pkl")
    for path in (best, tmp_path / "agent.zip", tmp_path / "rl_model_8_steps.zip"):
        assert_acts_as(rlzoo.load(path), TD3.load(path), envs.normalize_obs)


def test_rewards_alone_are_told_by_the_config_or_the_wrappers_file(tmp_path):
    agent, envs = trained(tmp_path, wrapper=rewards_only)
    question(path := tmp_path / "agent.zip")
    for setting in ("dict(norm_obs=False)", "{'norm_obs': False}", {"norm_obs": False}):
        zoo_config(tmp_path / "agent", normalize=setting)
        assert_acts_as(rlzoo.load(path), agent)
    zoo_config(tmp_path / "agent")
    question(path)
    envs.save(tmp_path / "stats.pkl")
    assert_acts_as(rlzoo.load(path), agent)


def test_an_agent_that_was_loaded_and_saved_again_is_known_by_its_count(tmp_path):
    agent, envs = trained(tmp_path, count=2)
    PPO.load(path := tmp_path / "agent.zip", env=envs).save(path)
    envs.training = False
    envs.reset()
    envs.save(tmp_path / "vec_normalize.pkl")
    assert_acts_as(rlzoo.load(path), agent, envs.normalize_obs)


def test_statistics_that_were_never_updated_or_do_not_fit(tmp_path):
    _, envs = trained(tmp_path)
    VecNormalize(envs.venv).save(fresh := tmp_path / "vecnormalize.pkl")
    path = tmp_path / "agent.zip"
    assert "never updated" in question(path)
    with pytest.raises(rlzoo.RlzooError, match="never updated"):
        rlzoo.load(path, normalize=fresh)
    half = VecNormalize(make_vec_env(lambda: SpacesOnly(Box(1, 2, (2,)), TORQUE)))
    half.reset()
    half.save(tmp_path / "half.pkl")
    with pytest.raises(rlzoo.RlzooError, match=r"shape \(2,\)"):
        rlzoo.load(path, normalize=tmp_path / "half.pkl")


@pytest.mark.parametrize("space", [WIDE, Dict(a=Box(1, 5, (2, 2)), b=DOUBLE)], ids=["box", "dict"])
def test_frames_that_were_stacked_after_normalising(tmp_path, space):
    agent, stacked = trained(tmp_path, PPO, space, then_stacked)
    stacked.venv.save(tmp_path / "stats.pkl")
    stacked.venv.training = False
    rlzoo.save(rlzoo.load(tmp_path / "agent.zip"), tmp_path / "agent.safetensors")
    actor = rlzoo.Actor(
        rlzoo.load(tmp_path / "agent.safetensors"), backend="eager", deterministic=True
    )
    twin = make_vec_env(lambda: SpacesOnly(space, TORQUE))
    runs = []
    for envs in (stacked, VecFrameStack(twin, 3)):
        space.seed(1)
        envs.unwrapped.envs[0].unwrapped.time = 0
        runs.append([copy.deepcopy(envs.reset())])
        runs[-1] += [copy.deepcopy(envs.step([[0, 0]])[0]) for _ in range(10)]
    for seen, raw in zip(*runs, strict=True):
        wanted = agent.predict(seen, deterministic=True)[0]
        np.testing.assert_allclose(actor(raw), wanted, atol=1e-5)


def test_stacks_of_an_environment_that_starts_at_zero_are_left_to_the_caller(tmp_path, monkeypatch):
    monkeypatch.setattr(SpacesOnly, "reset", lambda self, **_: (np.zeros(4, np.float32), {}))
    trained(tmp_path, wrapper=then_stacked)[1].venv.save(tmp_path / "stats.pkl")
    for normalize in (None, tmp_path / "stats.pkl"):
        with pytest.raises(rlzoo.RlzooError, match=r"observation of zeros.*--normalize none"):
            rlzoo.load(tmp_path / "agent.zip", normalize=normalize)


def test_commands_that_act_stop_and_the_others_go_on(tmp_path, cli):
    agent, envs = trained(tmp_path)
    path, exported = tmp_path / "agent.zip", tmp_path / "a.safetensors"
    for command in (["forward"], ["check"], ["export", "-o", exported]):
        assert "--normalize FILE or --normalize none" in cli(*command, path, status=2).err
    assert "--normalize" in cli("info", path).err
    assert cli("inspect", path, "--json").json["questions"][0]["key"] == "normalize"
    cli("export", path, "-o", exported, "--normalize", "none")
    assert_acts_as(rlzoo.load(exported), agent)
    envs.save(tmp_path / "stats.pkl")
    assert "stats.pkl are applied" in str(cli("inspect", path, "--json").json["notes"])


@pytest.mark.parametrize(
    "settings", [[], ["--set", "encoder.normalize=true", "--set", "encoder.critic_normalize=false"]]
)
def test_they_come_with_the_weights_into_a_zoo_model(tmp_path, cli, settings):
    envs = VecNormalize(make_vec_env(lambda: SpacesOnly(WIDE, TORQUE)))
    agent = PPO("MlpPolicy", envs, n_steps=12, batch_size=12, n_epochs=1, seed=0).learn(12)
    shaken(agent.policy)
    agent.save(tmp_path / "agent.zip")
    flags = ["--obs", WIDE, "--act", TORQUE, "--weights", tmp_path / "agent.zip", *settings]
    if not settings:
        assert "--normalize FILE" in cli("forward", "sb3-mlp", *flags, status=2).err
    envs.save(tmp_path / "stats.pkl")
    cli("export", "sb3-mlp", *flags, "-o", tmp_path / "a.safetensors")
    assert_acts_as(rlzoo.load(tmp_path / "a.safetensors"), agent, envs.normalize_obs)


def test_a_file_that_the_release_saved_with_a_warning_opens_and_asks(tmp_path, cli):
    agent, envs = trained(tmp_path)
    rlzoo.save(
        rlzoo.load(tmp_path / "agent.zip", normalize="none"), path := tmp_path / "a.safetensors"
    )
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["rlzoo"])
    released = (
        "written_by",
        "name",
        "factory",
        "options",
        "obs",
        "act",
        "inference_only",
        "params",
    )
    header = {key: header[key] for key in released} | {"warnings": ["Under VecNormalize."]}
    metadata = {"format_version": "1", "rlzoo": json.dumps(header)}
    safetensors.torch.save_file(safetensors.torch.load_file(path), path, metadata)
    with pytest.warns(UserWarning, match="Under VecNormalize"):
        model = rlzoo.load(path)
    assert cli("inspect", path, "--json").json["params"]["total"] == count(agent.policy)
    with pytest.raises(UnansweredError, match="--normalize"):
        rlzoo.Actor(model)
    envs.save(tmp_path / "stats.pkl")
    assert_acts_as(rlzoo.load(path, normalize=tmp_path / "stats.pkl"), agent, envs.normalize_obs)
    assert_acts_as(rlzoo.load(path, normalize="none"), agent)
