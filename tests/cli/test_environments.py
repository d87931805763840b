"""--env, --env-arg and --wrap"""

import re
import shlex
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.envs.classic_control import PendulumEnv
from minigrid.wrappers import FlatObsWrapper, ImgObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from torch import nn

import rlzoo
from rlzoo.envs.making import make_env
from rlzoo.runtime.actor import Actor
from tests.support import lively, shaken, write

OWN = """
import gymnasium
import numpy as np
from gymnasium import spaces

print("importing")

class Walk(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, size=3, nan_at=None):
        self.observation_space, self.nan_at = spaces.Box(0, 9, (size,)), nan_at

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.seen(), {}

    def step(self, action):
        self.time += 1
        return self.seen(), 2.0, self.time == 5, False, {}

    def seen(self):
        value = np.nan if self.time == self.nan_at else self.time
        return np.full(self.observation_space.shape, value, np.float32)

class Old(Walk):
    def reset(self):
        return super().reset()[0]

    def step(self, action):
        obs, reward, done, _, info = super().step(action)
        return obs, reward, done, info

class Duck:
    def __init__(self, size):
        old = Old(size)
        self.reset, self.step = old.reset, old.step
        self.observation_space, self.action_space = old.observation_space, old.action_space

class Configured(Walk):
    def __init__(self, config):
        super().__init__(config["size"])

class Broken(Walk):
    def reset(self, *, seed=None, options=None):
        return 1 / 0

class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return self.by * reward

gymnasium.register("OwnWalk-v0", Walk)

def registered(size):
    return gymnasium.make("OwnWalk-v0", size=size)

def make_env(size, idx, capture_video, run_name):
    return lambda: Walk(size)

def vector():
    return gymnasium.vector.SyncVectorEnv([Walk, Walk])

def old_in_a_wrapper():
    return gymnasium.wrappers.TimeLimit(Old(), 3)

def forgetful(env=None):
    Walk()

made = Walk(7)
"""
pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path, "walks.py", OWN)


@pytest.mark.parametrize(
    "name", ["Walk", "Old", "Duck", "Configured", "registered", "make_env", "made"]
)
def test_own_environments_play(cli, name):
    size = ["--env-arg", "size=7"] * (name != "made")
    wrap = ["--wrap", "walks.py:Scaled(by=3)", "--wrap", "stack:2"]
    flags = ["--env", f"walks.py:{name}", *size, *wrap, "--steps", 11, "--json"]
    ran = cli("forward", "mlp", *flags).json
    assert ran["obs"] == "Box(0.0, 9.0, (2, 7), float32)"
    assert ran["rollout"]["returns"] == [30, 30]


def test_a_package_names_an_id_or_a_class(cli, tmp_path):
    registering = "gymnasium.register('Old-v0', Walk, kwargs={'size': 5})"
    write(tmp_path, "walk_package/__init__.py", OWN + registering)
    for name, size in {"OwnWalk-v0": 3, "OwnWalk": 3, "Old": 5, "made": 7}.items():
        ran = cli("inspect", "mlp", "--env", f"walk_package:{name}", "--json").json
        assert ran["obs"] == f"Box(0.0, 9.0, ({size},), float32)"
    assert "(4,)" in cli("list", "sb3-mlp", "--env", "gymnasium:CartPole").out


@pytest.mark.parametrize(
    "command",
    [
        "list mlp",
        "inspect mlp",
        "check mlp",
        "bench mlp --mode forward --batch 1 --seconds 0.001",
        "export mlp -o mlp.safetensors",
    ],
    ids=lambda command: command.split()[0],
)
def test_every_command_takes_them_in_order(cli, command):
    flags = "--env walks.py:Walk --env-arg size=5 --wrap stack:3 --wrap FlattenObservation --json"
    assert "Box(0.0, 9.0, (15,), float32)" in cli(*command.split(), *flags.split()).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--wrap atari", "--wrap has no effect without --env"),
        ("--env-arg a=1", "--env-arg has no effect without --env"),
        ("--env CartPole-v1 --env-arg a", "--env-arg takes KEY=VALUE"),
        ("--env CartPole-v1 --env-arg mass=1", "unexpected keyword argument 'mass'"),
        ("--env walks.py", "walks.py:NAME"),
        ("--env walks.py:Wlak", "Did you mean Walk?"),
        ("--env walks.py:Walk --env-arg sise=1", "Did you mean size?"),
        ("--env walks.py:make_env", "Add --env-arg size=..."),
        ("--env walks.py:made --env-arg size=1", "made already"),
        ("--env walks.py:vector", "vector environment"),
        ("--env walks.py:forgetful", "gives None, not an environment"),
        ("--env walks.py:old_in_a_wrapper", "gym's old API"),
        ("--env ALE/Pong-v5 --wrap stack:2 --wrap atari", "raw frames of an Atari game"),
        ("--env walks.py:Broken", "return 1 / 0"),
        ("--env CartPole-v1 --wrap walks.py:forgetful", "gives None"),
        ("--env CartPole-v1 --wrap atari", "raw frames of an Atari game"),
        ("--env CartPole-v1 --wrap fire", "FIRE action"),
        ("--env CartPole-v1 --wrap image", "a Dict with the key 'image'"),
        ("--env CartPole-v1 --wrap stack:0", "from 1 to"),
        ("--env CartPole-v1 --wrap stack:99999999999", "from 1 to"),
        ("--env CartPole-v1 --wrap stack:four", "stack:N"),
        ("--env CartPole-v1 --wrap FlatenObservation", "Did you mean FlattenObservation?"),
        ("--env CartPole-v1 --wrap TimeLimit", "It takes max_episode_steps"),
        ("--env CartPole-v1 --wrap GrayscaleObservation", "it refuses"),
        ("--env CartPole-v1 --wrap 'TimeLimit(print(1))'", "numbers, words or lists"),
    ],
)
def test_errors(cli, flags, message):
    assert message in cli("forward", "mlp", *shlex.split(flags), status=2).err


def test_a_value_that_turns_non_finite_while_acting_fails(cli, tmp_path):
    flags = ("--env", "walks.py:Walk", "--steps", 9, "--json")
    fault = cli("forward", "mlp", *flags, "--env-arg", "nan_at=3", status=1).json["fault"]
    assert "step 4" in fault and "NaN" in fault
    model = lively("mlp", "3", "2", options={"encoder.scale": 1e30, "encoder.activation": "relu"})
    next(model.parameters()).data *= 1e12
    rlzoo.save(model, "model.safetensors")
    assert "step 2" in cli("forward", "model.safetensors", *flags, status=1).err


def test_raw_frames_are_noted_and_opencv_is_asked_for(cli, monkeypatch):
    for command in (["list", "mlp"], ["inspect", "vision"]):
        ran = cli(*command, "--env", "ALE/Pong-v5", "--json")
        assert "raw" in ran.err and "--wrap atari" in ran.err and "atari" in ran.json["notes"][-1]
    assert not cli("list", "mlp", "--env", "ALE/Pong-v5", "--env-arg", "obs_type=ram").err
    rlzoo.save(rlzoo.create_model("vision", "4x84x84", "6"), "pong.safetensors")
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert advised(cli, "pong.safetensors", "ALE/Pong-v5") == ["--wrap", "atari"]
    for wrapper in ("atari", "ResizeObservation(shape=[8,8])"):
        refusal = cli("list", "--env", "ALE/Pong-v5", "--wrap", wrapper, status=2).err
        assert "envs extra" in refusal


def advised(cli, model, env, *flags):
    error = cli("forward", model, "--env", env, *flags, status=2).err
    return shlex.split(re.search("The spaces fit with (.*)", error)[1])


def atari(env):
    return wrappers.AtariPreprocessing(env, grayscale_newaxis=True)


def small_and_grey(env):
    return wrappers.ResizeObservation(wrappers.GrayscaleObservation(env), (40, 48))


def gymnasiums_stack(env):
    return wrappers.FrameStackObservation(env, 3)


GRID, RESIZE = "MiniGrid-Empty-Random-5x5-v0", "ResizeObservation(shape=[40,48])"
#: The id, Gymnasium's wrappers, the frames of VecFrameStack, and the flags that stand for those.
TRAINED = {
    "vector": ("CartPole-v1", None, 4, ["stack:4"]),
    "new axis": ("CartPole-v1", gymnasiums_stack, 0, ["stack:3"]),
    "new axis, flat": (
        "CartPole-v1",
        lambda env: wrappers.FlattenObservation(gymnasiums_stack(env)),
        0,
        ["stack:3", "FlattenObservation"],
    ),
    "time": ("CartPole-v1", wrappers.TimeAwareObservation, 0, ["TimeAwareObservation"]),
    "grid": (GRID, ImgObsWrapper, 2, ["image", "stack:2"]),
    "flat grid": (GRID, FlatObsWrapper, 0, ["minigrid.wrappers:FlatObsWrapper"]),
    "atari": ("ALE/Pong-v5", atari, 4, ["atari"]),
    "no skip": ("BreakoutNoFrameskip-v4", atari, 1, ["atari(frames=1)"]),
    "picture": ("PongNoFrameskip-v4", small_and_grey, 0, ["GrayscaleObservation", RESIZE]),
}


@pytest.mark.parametrize("case", TRAINED)
def test_with_the_advised_wrappers_an_sb3_agent_sees_and_does_the_same(cli, monkeypatch, case):
    env_id, wrapper, frames, texts = TRAINED[case]
    if "Pong" in env_id or "Breakout" in env_id:
        pytest.importorskip("cv2")
    made = make_env(env_id, {"frameskip": 1} if wrapper is atari else {})
    env = DummyVecEnv([lambda: wrapper(made) if wrapper else made])
    env = VecFrameStack(env, frames) if frames else env
    agent = PPO("MlpPolicy", env, n_steps=2, batch_size=2, policy_kwargs={"net_arch": [4]})
    shaken(agent.policy, 3.0)
    agent.save("agent.zip")
    flags = advised(cli, "agent.zip", env_id)
    assert flags[1::2] == texts

    steps, call = [], Actor.__call__

    def recorded(actor, obs, **kwargs):
        steps.append((np.array(obs), call(actor, obs, **kwargs).copy()))
        return steps[-1][1]

    monkeypatch.setattr(Actor, "__call__", recorded)
    cli("forward", "agent.zip", "--env", env_id, *flags, "--steps", 40, "--seed", 3)
    env.seed(3)
    obs = env.reset()
    assert len(steps) == 40
    for seen, action in steps:
        np.testing.assert_array_equal(seen, obs)
        assert action == agent.predict(obs, deterministic=True)[0]
        obs, *_ = env.step(action)


def test_advice_builds_on_the_wrappers_given_or_replaces_them(cli):
    rlzoo.save(rlzoo.create_model("mlp", "2x7x7x3", "7"), "grid.safetensors")
    for given in ("image", "FilterObservation(filter_keys=[direction])"):
        flags = advised(cli, "grid.safetensors", GRID, "--wrap", given)
        assert flags[1::2] == ["image", "stack:2"]


def test_no_advice_where_no_wrapper_helps(cli):
    for obs, act in (("5", "2"), ("8", "3")):
        rlzoo.save(rlzoo.create_model("mlp", obs, act), f"{obs}.safetensors")
        ran = cli("forward", f"{obs}.safetensors", "--env", "CartPole-v1", status=2)
        assert "fit with" not in ran.err


def offered(cli, *command):
    """The flags of each answer to the one question that a command stops at."""
    [line] = [line for line in cli(*command, status=2).err.splitlines() if line.startswith("  ")]
    return [shlex.split(flags) for flags in line[line.index(": --") + 2 :].split(" or ")]


def played(cli, monkeypatch, *command):
    """The observations that the Actor got, and the actions that reached Pendulum itself."""
    seen, torques, call, step = [], [], Actor.__call__, PendulumEnv.step
    with monkeypatch.context() as patched:
        patched.setattr(Actor, "__call__", lambda a, x, **k: seen.append(x[0]) or call(a, x, **k))
        patched.setattr(PendulumEnv, "step", lambda env, u: torques.append(u) or step(env, u))
        cli(*command, "--steps", 5)
    return np.array(seen), np.array(torques[-5:])


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda env: wrappers.RescaleAction(env, -1, 1),
        lambda env: wrappers.RescaleObservation(env, -1, 1),
        lambda env: wrappers.RescaleObservation(env, np.float32([0, 0, -1]), np.float32([1, 2, 1])),
    ],
)
def test_other_bounds_ask_and_the_wrapper_named_is_the_trained_one(cli, monkeypatch, wrapper):
    env = wrapper(gymnasium.make("Pendulum-v1"))
    agent = PPO("MlpPolicy", env, policy_kwargs={"net_arch": [4]})
    shaken(agent.policy)
    agent.save("agent.zip")
    command = ("forward", "agent.zip", "--env", "Pendulum-v1")
    fitting, regardless = offered(cli, *command)
    seen, torques = played(cli, monkeypatch, *command, *fitting)
    obs, _ = env.reset(seed=0)
    for own, torque in zip(seen, torques, strict=True):
        np.testing.assert_allclose(own, obs, atol=1e-4)
        obs, *_ = env.step(agent.predict(obs, deterministic=True)[0])
        np.testing.assert_allclose(torque, env.unwrapped.last_u, atol=1e-4)
    cli(*command, *regardless, "--steps", 2)
    assert cli("inspect", *command[1:], "--json").json["questions"][0]["key"] == "wrap"

    bare, model = gymnasium.make("Pendulum-v1"), rlzoo.load("agent.zip")
    for unfit in (model, rlzoo.load("agent.zip", bare.observation_space, bare.action_space)):
        with pytest.raises(rlzoo.RlzooError, match='--wrap "Rescale'):
            rlzoo.export(unfit, "a.safetensors", env=bare)
    rlzoo.export(model, "a.safetensors", env=env)
    stated = rlzoo.load("agent.zip", model.obs_space, model.act_space)
    rlzoo.export(stated, "b.safetensors", env=bare)


@pytest.mark.parametrize("high", [np.inf, [1, 1, 4], [1.5, 2, np.inf]])
def test_bounds_that_a_new_version_adjusts_bring_no_question(cli, high):
    high = np.full(3, high, np.float32)
    model = rlzoo.create_model("mlp", gymnasium.spaces.Box(-high, high), "Box(-2,2,(1,))")
    rlzoo.save(model, "old.safetensors")
    cli("forward", "old.safetensors", "--env", "Pendulum-v1")


def test_pixels_for_a_model_trained_on_other_units_ask(cli, monkeypatch):
    space = gymnasium.spaces.Box(0, 1, (7, 7, 3))
    rlzoo.save(rlzoo.create_model("mlp", space, "7"), "grid.safetensors")
    command = ("forward", "grid.safetensors", "--env", GRID, "--wrap", "image")
    fitting, regardless = offered(cli, *command)
    pixels = played(cli, monkeypatch, *command, *regardless)[0][0]
    np.testing.assert_allclose(
        played(cli, monkeypatch, *command, *fitting)[0][0] * 255, pixels, 1e-5
    )


def test_normalize_observation_around_a_trained_policy_asks(cli):
    flags = ("--env", "CartPole-v1", "--wrap", "NormalizeObservation")
    cli("export", "mlp", *flags, "-o", "mlp.safetensors")
    command = ("forward", "mlp.safetensors", *flags)
    assert offered(cli, *command) == [["--normalize", "FILE"], ["--normalize", "none"]]
    cli(*command, "--normalize", "none")
    np.savez("stats.npz", mean=np.ones(4), var=np.ones(4))
    assert "leave that wrapper out" in cli(*command, "--normalize", "stats.npz", status=2).err


def test_a_cleanrl_agent_is_served(cli):
    pytest.importorskip("cv2")
    convs = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
    layers = [part for conv in convs for part in (conv, nn.ReLU())]
    last = nn.Linear(8, 4)
    # It never presses FIRE itself.
    last.bias.data[0] = 1e3
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 8), nn.ReLU(), last)
    torch.save(nn.ModuleDict({"network": network}).state_dict(), "dqn.cleanrl_model")
    agent = "dqn.cleanrl_model(encoder.activation=relu)"
    cli("export", agent, "-o", "dqn.safetensors")
    flags = ("--env", "ALE/Breakout-v5", "--steps", 200, "--json", "--wrap")
    for file, wrapper, ends in (
        (agent, "atari", True),
        ("dqn.safetensors", "atari", True),
        (agent, "atari(fire=false)", False),
    ):
        assert bool(cli("forward", file, *flags, wrapper).json["rollout"]["returns"]) == ends


def test_an_environment_may_give_only_what_the_actor_reads(cli, tmp_path):
    model = lively(
        "mlp",
        "Dict(policy=3, critic=6)",
        "Box(-2,2,(1,))",
        options={"actor_reads": ["policy"], "encoder.hiddens": [8]},
    )
    rlzoo.save(model, path := tmp_path / "m.safetensors")
    flags = ("--env", "Pendulum-v1", "--backend", "eager", "--episodes", 1, "--deterministic")
    [found] = cli("eval", path, *flags, "--json").json["models"][0]["returns"]
    env, actor = (
        gymnasium.make("Pendulum-v1"),
        rlzoo.Actor(model, backend="eager", deterministic=True),
    )
    obs, total = env.reset(seed=0)[0], 0
    for _ in range(200):
        obs, reward, *_ = env.step(actor(obs[None])[0])
        total += reward
    assert found == pytest.approx(total)
