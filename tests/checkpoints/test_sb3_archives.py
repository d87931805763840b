"""Archives that SB3 writes during the test act as SB3 does."""

import functools
import subprocess
import sys

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from sb3_contrib.crossq.policies import CrossQPolicy
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import rlzoo
from rlzoo import RlzooError
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.load import read_checkpoint
from tests.support import SpacesOnly, close, count, observations, shaken

VECTOR, IMAGE = Box(-3, 3, (5,)), Box(0, 255, (40, 44, 3), np.uint8)
# Not in sorted order, and with a leaf that looks like pixels but is none for SB3.
MIXED = Dict(
    z=VECTOR,
    image=IMAGE,
    grid=Box(0, 255, (2, 3), np.uint8),
    action_mask=MultiBinary(3),
    k=Discrete(3),
)
TORQUE = Box(np.float32([-2, 0]), np.float32([2, 0.2]))
THREE = Discrete(3)
SQUASHED_LINEAR = {"with_bias": True, "squash_output": True}
GOALS = Dict(observation=VECTOR, desired_goal=Box(-1, 1, (2,)), achieved_goal=Box(-1, 1, (2,)))


def saved(tmp_path, algorithm, obs, act, kwargs, **settings):
    kind = "MultiInput" if isinstance(obs, Dict) else "Cnn" if obs == IMAGE else "Mlp"
    kind = settings.pop("kind", kind) + ("LstmPolicy" if algorithm is RecurrentPPO else "Policy")
    kind = settings.pop("policy", kind)
    settings |= (
        {"buffer_size": 10} if algorithm in (DQN, QRDQN, SAC, TD3, DDPG, TQC, CrossQ) else {}
    )
    agent = algorithm(kind, SpacesOnly(obs, act), policy_kwargs=kwargs, device="cpu", **settings)
    shaken(agent.policy, 0.6)
    for name, statistic in agent.policy.named_buffers():
        if name.endswith(("mean", "var")):
            statistic.uniform_(0.2, 2)
    agent.save(tmp_path / "agent.zip")
    return agent, tmp_path / "agent.zip"


CASES = [
    (PPO, VECTOR, THREE, {}, {}),
    (
        PPO,
        Discrete(7),
        MultiDiscrete([2, 3]),
        {"net_arch": {"pi": [8], "vf": [4, 6]}, "activation_fn": nn.PReLU},
        {},
    ),
    (PPO, MultiDiscrete([3, 2]), MultiBinary(3), {"net_arch": [], "activation_fn": nn.ELU}, {}),
    (
        PPO,
        IMAGE,
        TORQUE,
        {"share_features_extractor": False, "features_extractor_kwargs": {"features_dim": 16}},
        {},
    ),
    (PPO, IMAGE, THREE, {"net_arch": [8]}, {"kind": "Mlp"}),
    (
        PPO,
        MIXED,
        TORQUE,
        {"activation_fn": functools.partial(nn.LeakyReLU, negative_slope=0.3)},
        {},
    ),
    (
        PPO,
        MIXED,
        TORQUE,
        {"net_arch": [], "squash_output": True, "full_std": False, "use_expln": True},
        {"use_sde": True},
    ),
    (A2C, VECTOR, TORQUE, {}, {"use_sde": True}),
    (DQN, VECTOR, THREE, {}, {}),
    (DQN, MIXED, THREE, {"normalize_images": False, "net_arch": [8]}, {}),
    (QRDQN, IMAGE, THREE, {"n_quantiles": 5}, {}),
    (SAC, VECTOR, TORQUE, {"net_arch": {"pi": [8], "qf": [6, 6]}, "n_critics": 3}, {}),
    (SAC, MIXED, TORQUE, {"share_features_extractor": True, "clip_mean": 0.5}, {"use_sde": True}),
    (TD3, IMAGE, TORQUE, {"net_arch": [8]}, {}),
    (DDPG, VECTOR, Box(-1, 3, (2,)), {}, {}),
    (RecurrentPPO, VECTOR, THREE, {}, {}),
    (
        RecurrentPPO,
        MIXED,
        TORQUE,
        {"n_lstm_layers": 2, "lstm_hidden_size": 8, "lstm_kwargs": {"bias": False}},
        {},
    ),
    (RecurrentPPO, VECTOR, TORQUE, {"shared_lstm": True, "enable_critic_lstm": False}, {}),
    (
        RecurrentPPO,
        IMAGE,
        THREE,
        {"enable_critic_lstm": False, "share_features_extractor": False},
        {},
    ),
    (MaskablePPO, MIXED, MultiDiscrete([2, 3]), {}, {}),
    (MaskablePPO, VECTOR, MultiBinary(2), {}, {}),
    (TRPO, VECTOR, TORQUE, {}, {}),
    (TQC, IMAGE, TORQUE, {"net_arch": [8], "n_quantiles": 5}, {"use_sde": True}),
    (TQC, GOALS, TORQUE, {"net_arch": [8]}, {"replay_buffer_class": HerReplayBuffer}),
    (CrossQ, VECTOR, TORQUE, {"net_arch": [8, 6], "batch_norm_eps": 0.1}, {}),
    (CrossQ, VECTOR, TORQUE, {"net_arch": [8], "batch_norm": False}, {}),
    (
        CrossQ,
        GOALS,
        TORQUE,
        {
            "net_arch": [8, 6],
            "features_extractor_class": CombinedExtractor,
            "activation_fn": nn.Identity,
        },
        {"policy": CrossQPolicy, "use_sde": True},
    ),
    (ARS, VECTOR, TORQUE, {}, {}),
    (ARS, Discrete(4), THREE, {"net_arch": [8], "with_bias": False}, {}),
    (ARS, VECTOR, TORQUE, {}, {"kind": "Linear"}),
    (ARS, VECTOR, TORQUE, SQUASHED_LINEAR, {"kind": "Linear"}),
    (ARS, VECTOR, TORQUE, {"net_arch": []}, {}),
]


# Between them these have every part that an archive can bring into an exported graph, once.
ALWAYS_EXPORTED = [
    CASES[6],
    (QRDQN, VECTOR, THREE, {"n_quantiles": 5, "net_arch": []}, {}),
    (TD3, VECTOR, TORQUE, {"net_arch": []}, {}),
    (RecurrentPPO, VECTOR, TORQUE, CASES[16][3] | {"net_arch": []}, {}),
    (
        MaskablePPO,
        Dict(z=VECTOR, action_mask=MultiBinary(3)),
        MultiDiscrete([2, 3]),
        {"net_arch": []},
        {},
    ),
    CASES[24],
]


@pytest.mark.parametrize(("algorithm", "obs", "act", "kwargs", "settings"), CASES)
def test_actions_equal_predict(tmp_path, cli, algorithm, obs, act, kwargs, settings):
    agent, path = saved(tmp_path, algorithm, obs, act, kwargs, **settings)
    model = rlzoo.load(path)
    if algorithm not in (DQN, QRDQN, ARS):
        require_same_critic_and_spread(agent, model)
    online = {p for n, p in agent.policy.named_parameters() if "_target" not in n}
    assert count(model) == sum(parameter.numel() for parameter in online)
    actor = rlzoo.Actor(model, num_envs=4, backend="eager", deterministic=True)
    for x, reset, mask, wanted in predictions(agent, rlzoo.load(path, obs)):
        np.testing.assert_allclose(actor(x, reset=reset, mask=mask), wanted, atol=1e-4)

    # policy.save records fewer settings, and ARS's squash_output not at all.
    agent.policy.save(tmp_path / "policy.pt")
    options = {}
    if algorithm is ARS and kwargs in ({"net_arch": []}, SQUASHED_LINEAR):
        with pytest.raises(rlzoo.RlzooError, match=r"--set head\.mean_activation=tanh or"):
            rlzoo.load(tmp_path / "policy.pt")
        assert len(cli("inspect", tmp_path / "policy.pt", "--json").json["questions"]) == 2
        options = {"head.mean_activation": "tanh", "head.rescale": True}
    alone = rlzoo.load(tmp_path / "policy.pt", options=options)
    assert count(alone) == count(model) == read_checkpoint(path, LoadFlags()).params
    if algorithm is ARS and act is TORQUE and not options:
        assert "--set head.mean_activation=" in alone.assumptions[0]
    inputs = model.example_inputs(2, 3)
    close(alone(inputs)[0], model(inputs)[0])
    assert alone.layout.units == model.layout.units


@pytest.mark.parametrize(
    ("algorithm", "obs", "act", "kwargs", "settings"),
    ALWAYS_EXPORTED
    + [pytest.param(*c, marks=pytest.mark.exhaustive) for c in CASES if c not in ALWAYS_EXPORTED],
)
def test_exported_actions_equal_predict(tmp_path, algorithm, obs, act, kwargs, settings):
    agent, path = saved(tmp_path, algorithm, obs, act, kwargs, **settings)
    model = rlzoo.load(path, obs)
    rlzoo.export(model, tmp_path / "agent.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    carried = {f"state.{k}": v.numpy() for k, v in model.for_inference().initial_state(4).items()}
    for x, reset, mask, wanted in predictions(agent, model):
        feeds = {f"obs.{k}": v for k, v in x.items()} if isinstance(x, dict) else {"obs": x}
        feeds |= {"reset": reset, "action_mask": mask, **carried}
        action, *after = session.run(
            None, {port.name: feeds[port.name] for port in session.get_inputs()}
        )
        np.testing.assert_allclose(action, wanted, atol=1e-4)
        carried = dict(zip(carried, after, strict=True))


def predictions(agent, model):
    """Observations, resets, masks and the agent's own actions, for four environments."""
    rng, state = np.random.default_rng(0), None
    for step in range(8):
        x, reset, mask = observations(model, 4, step), rng.random(4) < 0.3, None
        if isinstance(agent, MaskablePPO):
            mask = rng.random((4, model.layout.logits)) < 0.6
            mask[:, [0, -1]] = True
        masks = {} if mask is None else {"action_masks": mask}
        action, state = agent.predict(x, state, reset, deterministic=True, **masks)
        yield x, reset, mask, action


def require_same_critic_and_spread(agent, model):
    algorithm, policy = type(agent), agent.policy
    inputs = model.example_inputs(3, 1)
    got = {name: value[:, 0] for name, value in model(inputs)[0].items()}
    x = policy.obs_to_tensor(observations(model, 3, 0))[0]
    if "q" in got:
        action = torch.from_numpy(policy.scale_action(inputs["action"][:, 0].numpy()))
        wanted = policy.eval().critic(x, action)
        close(got["q"], wanted.mean(-1) if algorithm is TQC else torch.cat(wanted, -1), 1e-4)
        return
    memory = (
        ([torch.zeros(policy.lstm_actor.num_layers, 3, policy.lstm_output_dim)] * 2, torch.zeros(3))
        if algorithm is RecurrentPPO
        else ()
    )
    close(got["value"], policy.predict_values(x, *memory)[:, 0], 1e-4)
    if "log_std" in got and not memory:
        close(got["log_std"].exp(), policy.get_distribution(x).distribution.stddev, 1e-4)


def test_a_trained_policy_with_vecnormalize_solves_cartpole(tmp_path, cli):
    envs = VecNormalize(make_vec_env("CartPole-v1", 8, seed=0))
    agent = PPO("MlpPolicy", envs, n_steps=128, n_epochs=1, seed=0, device="cpu").learn(1024)
    # Imitating a linear controller takes a second, where PPO takes a minute.
    raw = np.random.default_rng(0).normal(0, [0.5, 0.5, 0.05, 0.5], (512, 4))
    seen, push = torch.tensor(envs.normalize_obs(raw)), torch.tensor(raw @ [1, 2, 20, 4] > 0)
    optimiser = torch.optim.Adam(agent.policy.parameters(), 1e-2)
    for _ in range(150):
        optimiser.zero_grad()
        (-agent.policy.get_distribution(seen).log_prob(push.long()).mean()).backward()
        optimiser.step()
    agent.save(path := tmp_path / "ppo.zip")
    envs.save(statistics := tmp_path / "vecnormalize.pkl")
    ran = cli(
        "forward",
        path,
        "--normalize",
        statistics,
        "--env",
        "CartPole-v1",
        "--steps",
        1500,
        "--json",
    )
    assert ran.json["rollout"]["mean_return"] >= 475 and "warning" not in ran.err

    model, env = rlzoo.load(path, normalize=statistics), gymnasium.make("CartPole-v1")
    rlzoo.save(model, tmp_path / "ppo.safetensors")
    actor = rlzoo.Actor(
        rlzoo.load(tmp_path / "ppo.safetensors"), backend="eager", deterministic=True
    )
    obs, _ = env.reset(seed=3)
    for _ in range(300):
        action = actor(obs[None])[0]
        assert action == agent.predict(envs.normalize_obs(obs), deterministic=True)[0]
        obs, *_ = env.step(action)


def test_vecnormalize_on_some_keys_with_a_large_mean(tmp_path):
    space = Dict(a=Box(999, 1001, (3,), np.float64), b=VECTOR, image=IMAGE)
    envs = VecNormalize(
        make_vec_env(lambda: SpacesOnly(space, TORQUE)), norm_obs_keys=["a"], clip_obs=2
    )
    envs.obs_rms["a"].mean, envs.obs_rms["a"].var = (
        np.full(3, 1000.123456),
        np.array([1e-4, 1, 0.1]),
    )
    agent = SAC("MultiInputPolicy", envs, buffer_size=10, device="cpu")
    agent.save(tmp_path / "sac.zip")
    envs.save(tmp_path / "stats.pkl")
    model = rlzoo.load(tmp_path / "sac.zip", space, normalize=tmp_path / "stats.pkl")
    x = observations(model, 6, 0)
    x["a"][:, 0] = 1000.12 + np.arange(6) / 300
    got = rlzoo.Actor(model, num_envs=6, backend="onnx", deterministic=True)(x)
    np.testing.assert_allclose(
        got, agent.predict(envs.normalize_obs(x), deterministic=True)[0], atol=1e-5
    )


class Doubling(FlattenExtractor):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "cause"),
    [
        (PPO, {"features_extractor_class": Doubling}, "Doubling"),
        (PPO, {"activation_fn": lambda: nn.Tanh()}, "activation"),
        (RecurrentPPO, {"lstm_kwargs": {"batch_first": True}}, "batch_first"),
    ],
)
def test_what_cannot_be_rebuilt_is_shown_but_never_run(tmp_path, cli, algorithm, kwargs, cause):
    agent, path = saved(tmp_path, algorithm, VECTOR, THREE, kwargs)
    shown = cli("inspect", path, "--json").json
    assert (shown["params"]["total"], shown["act"]) == (count(agent.policy), "Discrete(3)")
    assert cause in shown["obstacle"] and "action_net.weight" in cli("inspect", path).out
    assert cause in cli("info", path, "--json").json["notes"][0]
    for command in ("forward", "bench", "check"):
        assert cause in cli(command, path, status=2).err


def test_atari_counts_once_and_needs_neither_library(tmp_path):
    _, path = saved(tmp_path, PPO, Box(0, 255, (84, 84, 4), np.uint8), Discrete(6), {}, kind="Cnn")
    script = (
        "import sys; sys.modules.update(stable_baselines3=None, sb3_contrib=None, ray=None);"
        "import rlzoo;"
        "print(rlzoo.summarize(rlzoo.load(sys.argv[1])).params.total)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path]).strip() == b"1687719"
    with pytest.raises(RlzooError, match="was trained on"):
        rlzoo.load(path, "210x160x3")
