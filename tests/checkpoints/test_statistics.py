"""--normalize for any policy, from any of the usual files."""

import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import rlzoo
from rlzoo import RlzooError
from rlzoo.toolchain import find_compiler
from tests.support import SMALL, SpacesOnly, close, exported_action, lively, shaken, write

OBS, ACT = Box(-np.inf, np.inf, (3,)), Box(-np.inf, np.inf, (2,))
MEAN, VAR = np.array([1.0, -2.0, 300.0]), np.array([1e-6, 0.25, 90.0])
# Some rows lie beyond any clip.
RAW = np.float32(MEAN + np.random.default_rng(0).normal(0, 8, (6, 3)) * np.sqrt(VAR))
SEEN = np.float32((RAW - MEAN) / np.sqrt(VAR + 1e-8))
NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 8), nn.ELU(), nn.Linear(8, 2))
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("stats.npz", mean=MEAN, var=VAR)


@pytest.fixture
def net():
    return nn.Sequential(nn.Linear(3, 8), nn.ELU(), nn.Linear(8, 2)).eval().requires_grad_(False)


def actions(model, x=RAW, backend="eager"):
    rows = len(next(iter(x.values())) if isinstance(x, dict) else x)
    return torch.tensor(rlzoo.Actor(model, num_envs=rows, backend=backend, deterministic=True)(x))


def wrapped(net, normalize, obs=OBS):
    return rlzoo.wrap(net, obs, ACT, returns="action", normalize=normalize)


def pickled(value):
    Path("stats.pkl").write_bytes(pickle.dumps(value))
    return "stats.pkl"


def test_gymnasiums_wrapper_and_its_statistics(net):
    env = NormalizeObservation(gymnasium.make("Pendulum-v1"), epsilon=0.01)
    env.reset(seed=0)
    for _ in range(20):
        env.step([1.0])
    env.update_running_mean = False
    for held in (env, gymnasium.wrappers.TimeLimit(env, 9)):
        close(actions(wrapped(net, pickled(held))), net(torch.tensor(env.observation(RAW))), 1e-4)
    env.epsilon = 1e-8
    wanted = net(torch.tensor(env.observation(RAW)))
    close(actions(wrapped(net, pickled(env.obs_rms))), wanted, 1e-4)
    with pytest.raises(RlzooError, match="FrameStackObservation changes the observations"):
        wrapped(net, pickled(FrameStackObservation(env, 2)))


def test_vecnormalize_and_its_statistics(net):
    envs = VecNormalize(make_vec_env(lambda: SpacesOnly(OBS, Box(-1, 1))), clip_obs=3, epsilon=0.1)
    envs.obs_rms.mean, envs.obs_rms.var = MEAN, VAR
    envs.save("vecnormalize.pkl")
    close(actions(wrapped(net, "vecnormalize.pkl")), net(torch.tensor(envs.normalize_obs(RAW))))
    close(actions(wrapped(net, pickled(envs.obs_rms))), net(torch.tensor(SEEN).clamp(-10, 10)))


@pytest.mark.parametrize(
    ("arrays", "seen"),
    [
        ({"mean": MEAN, "var": VAR, "count": 9}, SEEN),
        ({"obs_mean": MEAN[None], "obs_var": VAR[None], "ret_mean": 1, "ret_var": 2}, SEEN),
        ({"mean": MEAN, "std": np.sqrt(VAR)}, (RAW - MEAN) / (np.sqrt(VAR) + 1e-8)),
        (
            {"mean": MEAN, "var": VAR, "epsilon": 1, "clip": 2},
            ((RAW - MEAN) / np.sqrt(VAR + 1)).clip(-2, 2),
        ),
    ],
)
def test_arrays_by_name(net, arrays, seen):
    np.savez("stats.npz", **arrays)
    torch.save({name: torch.tensor(np.array(x)) for name, x in arrays.items()}, "stats.pt")
    for file in ("stats.npz", "stats.pt", pickled(arrays)):
        close(actions(wrapped(net, file)), net(torch.tensor(seen).float()))


@pytest.mark.parametrize(
    "names", ["a.mean a.var", "a_mean a_var", "mean_a var_a", "obs.a/mean obs.a/var"]
)
def test_some_keys_of_a_dict(names):
    np.savez("stats.npz", **dict(zip(names.split(), (MEAN, VAR), strict=True)))
    model = lively("mlp", Dict(a=OBS, b=OBS), ACT, options={"encoder.hiddens": [8]})
    rlzoo.save(model, "model.safetensors")
    got = actions(rlzoo.load("model.safetensors", normalize="stats.npz"), {"a": RAW, "b": RAW})
    close(got, actions(model, {"a": SEEN, "b": RAW}))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"mean": np.zeros(3), "var": np.ones(3), "count": 1e-4}, "never updated"),
        ({"mean": MEAN[:1], "var": VAR[:1]}, r"shape \(1,\)"),
        ({"mean": MEAN, "var": VAR[:2]}, r"shape \(3,\)"),
        ({"mean": MEAN, "std": -VAR}, "below 0"),
        ({"mean": MEAN * np.nan, "var": VAR}, "NaN"),
        ({"mean": MEAN}, "both a mean and a var"),
        ({"obs": RAW}, "no observation statistics"),
        ({"mean": MEAN, "var": VAR, "action_mean": MEAN, "action_std": VAR}, "for action"),
        ({"mean": np.array([{}]), "var": VAR}, "never unpickled"),
    ],
)
def test_faulty_files(net, arrays, message):
    np.savez("stats.npz", **arrays)
    with pytest.raises(RlzooError, match=message):
        wrapped(net, "stats.npz")


@pytest.mark.parametrize("kind", ["onnx", "pt", "safetensors", "code"])
def test_any_policy_takes_them_and_refuses_a_second_set(tmp_path, cli, net, kind):
    wanted, source = net(torch.tensor(SEEN)), [f"net.{kind}"]
    torch.jit.script(net).save("net.pt")
    if kind == "onnx":
        torch.onnx.export(net, (torch.zeros(1, 3),), "net.onnx", dynamo=False)
    elif kind == "safetensors":
        rlzoo.save(rlzoo.load("net.pt"), "net.safetensors")
    elif kind == "code":
        torch.save(net.state_dict(), "weights.pt")
        source = [f"{write(tmp_path, 'net.py', NET)}:Net", "--weights", "weights.pt"]
        source += ["--obs", OBS, "--act", ACT, "--returns", "action"]
    source += ["--normalize", "stats.npz"]
    np.save("raw.npy", RAW)
    ran = cli("forward", *source, "--data", "raw.npy", "--json").json
    close(torch.tensor(ran["values"]["action"]), wanted, 1e-4)
    assert "stats.npz" in str(cli("inspect", *source, "--json").json["notes"])
    cli("check", *source)
    cli("diagnose", *source, "--data", "raw.npy")
    if kind == "onnx":
        model = rlzoo.load("net.onnx", normalize="stats.npz")
        close(actions(model, backend="onnx"), wanted, 1e-4)
        return
    cli("export", *source, "-o", "whole.safetensors")
    factory = source[0] if kind == "code" else None
    for normalize in (None, "none"):
        close(
            actions(rlzoo.load("whole.safetensors", factory=factory, normalize=normalize)), wanted
        )
    with pytest.raises(RlzooError, match="already holds"):
        rlzoo.load("whole.safetensors", factory=factory, normalize="stats.npz")


class Standardising(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.register_buffer("obs_mean", torch.tensor(MEAN).float())
        self.register_buffer("obs_std", torch.tensor(VAR).sqrt().float())

    def forward(self, obs):
        return self.net((obs - self.obs_mean) / self.obs_std)


def test_statistics_inside_a_network_count_as_a_first_set(net):
    zoo = rlzoo.create_model("mlp", OBS, ACT, options={"encoder.normalize": True})
    zoo.update_statistics({"obs": torch.tensor(RAW)})
    rlzoo.save(zoo, "zoo.safetensors")
    torch.onnx.export(Standardising(net), (torch.zeros(1, 3),), "net.onnx", dynamo=False)
    for file in ("zoo.safetensors", "net.onnx"):
        with pytest.raises(RlzooError, match="already holds"):
            rlzoo.load(file, normalize="stats.npz")
    with pytest.raises(RlzooError, match="already holds"):
        wrapped(Standardising(net), "stats.npz")
    net.obs_rms = RunningMeanStd(shape=(3,))
    bounded = Box(np.float32([-1, -9, 0]), np.float32([2, 9, 400]))
    close(actions(wrapped(net, "stats.npz", bounded)), net(torch.tensor(SEEN)))
    net.obs_rms.update(RAW)
    with pytest.raises(RlzooError, match="already holds"):
        wrapped(net, "stats.npz")


@pytest.mark.parametrize("name", ["lstm", "diffusion-policy", "icm"])
def test_zoo_models_of_other_families(name):
    model = lively(name, OBS, Box(-1, 1, (2,)), options=SMALL.get(name))
    given = rlzoo.wrap(model, OBS, model.act_space, normalize="stats.npz")
    assert model.given_statistics is None
    inputs = model.example_inputs(2, 3)
    raw, seen = (
        inputs | {key: torch.tensor(x).view(2, 3, 3) for key in inputs if key.endswith("obs")}
        for x in (RAW, SEEN)
    )
    close(given(raw), model(seen), 1e-4)
    first = [{key: x[:, 0] for key, x in each.items()} for each in (raw, seen)]
    state = model.initial_state(2)
    close(given.next_state(first[0], state, None), model.next_state(first[1], state, None), 1e-4)


def test_stacked_frames_on_every_back_end_and_in_every_export(tmp_path):
    net = nn.Sequential(nn.Flatten(), nn.Linear(9, 2)).requires_grad_(False)
    model = wrapped(net, "stats.npz", Box(-np.inf, np.inf, (3, 3)))
    raw, seen = (np.stack([x[:3], x[3:]]) for x in (RAW, SEEN))
    raw[0, :2] = seen[0, :2] = 0
    wanted = net(torch.tensor(seen))
    for backend in ("eager", "onnx", *(["native"] if find_compiler() else [])):
        close(actions(model, raw, backend), wanted)
    for suffix in ("onnx", "pt2"):
        close(exported_action(model, tmp_path / f"a.{suffix}", obs=torch.tensor(raw)), wanted)
    rlzoo.export(model, "a.pt")
    close(torch.jit.load("a.pt")(torch.tensor(raw)), wanted)
    assert rlzoo.export(model, "old.onnx", opset=13).max_error < 1e-5


def test_a_file_of_cleanrls_gets_its_clip(net):
    agent = nn.ModuleDict({"critic": nn.Sequential(nn.Linear(3, 1)), "actor_mean": net})
    agent.actor_logstd = nn.Parameter(torch.zeros(1, 2))
    torch.save(agent.state_dict(), "ppo.cleanrl_model")
    options = {"encoder.activation": "elu"}
    model = rlzoo.load("ppo.cleanrl_model", options=options, normalize="stats.npz")
    close(actions(model), net(torch.tensor(SEEN).clamp(-10, 10)))


def test_an_actor_takes_no_weights_that_were_clipped_otherwise():
    rlzoo.save(lively("mlp", OBS, ACT), "model.safetensors")
    np.savez("clipped.npz", mean=MEAN, var=VAR, clip=2)
    actor = rlzoo.Actor(rlzoo.load("model.safetensors", normalize="stats.npz"), backend="eager")
    with pytest.raises(RlzooError, match="normalize_clip"):
        actor.load_weights(rlzoo.load("model.safetensors", normalize="clipped.npz"))


def test_diff_never_gives_the_shared_flag_to_the_exported_file(cli):
    agent = PPO("MlpPolicy", SpacesOnly(OBS, Box(-9, 9, (2,))), policy_kwargs={"net_arch": [4]})
    shaken(agent.policy)
    agent.save("ppo.zip")
    cli("export", "ppo.zip", "-o", "bare.safetensors", "--normalize", "none")
    cli("export", "ppo.zip", "-o", "whole.safetensors", "--normalize", "stats.npz")
    gate = ("--normalize", "stats.npz", "--fail-above", 1e-4)
    cli("diff", "ppo.zip", "whole.safetensors", *gate)
    assert "ppo.zip alone" in cli("diff", "bare.safetensors", "ppo.zip", *gate, status=1).err
    cli("diff", "ppo.zip", "bare.safetensors(--normalize=stats.npz)", *gate)
    refused = cli("diff", "bare.safetensors", "whole.safetensors", *gate, status=2)
    assert "bare.safetensors(--normalize=stats.npz)" in refused.err
