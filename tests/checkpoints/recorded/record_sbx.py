"""SBX's archives. See recording.py."""

import base64
import itertools
import json
import pickletools
import types
import zipfile

import cloudpickle
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import sbx
from flax import linen as nn
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from tests.checkpoints.recorded.recording import Recorder

recorder = Recorder()
VECTOR, BOX = spaces.Box(-9, 9, (4,)), spaces.Box(-1, 3, (2,))
STATES = ("actor_state", "vf_state", "qf_state", "qf1_state", "qf2_state")


class Env(gymnasium.Env):
    def __init__(self, obs, act):
        self.observation_space, self.action_space = obs, act

    def reset(self, **_):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def without_sources(path):
    """A kept file should hold neither JAX's docstrings nor the paths of the machine."""

    def blanked(entry):
        data = base64.b64decode(entry[":serialized:"])
        steps = list(pickletools.genops(data))
        kept = b""
        for (opcode, value, start), (*_, end) in itertools.pairwise(steps):
            is_source = isinstance(value, str) and ("/" in value or "\n" in value)
            kept += b"\x8c\0" if is_source else b"" if opcode.name == "FRAME" else data[start:end]
        return {":type:": entry[":type:"], ":serialized:": base64.b64encode(kept + b".").decode()}

    with zipfile.ZipFile(path) as archive:
        data, version = json.loads(archive.read("data")), archive.read("_stable_baselines3_version")
    data |= {key: blanked(x) for key, x in data.items() if isinstance(x, dict) and ":type:" in x}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", json.dumps(data))
        archive.writestr("_stable_baselines3_version", version)


def case(name, algorithm, act, obs=VECTOR, policy="MlpPolicy", normalize=False, **settings):
    folder = recorder.folder / name
    folder.mkdir()
    env = DummyVecEnv([lambda: Env(obs, act)])
    env = VecNormalize(env) if normalize else env
    sizes = {"n_steps": 8, "batch_size": 8} if algorithm is sbx.PPO else {"buffer_size": 10}
    agent = algorithm(policy, env, policy_kwargs={"net_arch": [6, 5]} | settings, **sizes)
    if normalize:
        agent.learn(8)
        env.save(folder / "vecnormalize.pkl")
    params = 0
    for key in filter(lambda key: hasattr(agent.policy, key), STATES):
        state = getattr(agent.policy, key)
        state = state.replace(
            params=jax.tree.map(lambda x: jnp.asarray(recorder.shaken(x)), state.params)
        )
        for moments in getattr(state, "batch_stats", {}).values():
            if "mean" in moments:
                moments["mean"] = jnp.asarray(recorder.shaken(moments["mean"]))
                moments["var"] = jnp.asarray(recorder.shaken(moments["var"])) ** 2 + 0.5
        setattr(agent.policy, key, state)
        params += sum(x.size for x in jax.tree.leaves(state.params))
    agent.save(folder / "agent.zip")
    if not recorder.is_live:
        without_sources(folder / "agent.zip")

    def step(given):
        given = env.normalize_obs(given) if normalize else given
        results = {"action": agent.predict(given, deterministic=True)[0]}
        if algorithm is sbx.PPO:
            critic = agent.policy.vf_state
            results["value"] = critic.apply_fn(critic.params, given)[:, 0]
        return results

    shape = obs.shape or {key: own.shape for key, own in obs.items()}
    recorder.add(f"{name}/agent.zip", shape, params, step, pixels=obs.dtype == np.uint8)


if not recorder.is_live:
    cloudpickle.Pickler.dispatch_table[types.CodeType] = lambda code: (str, (code.co_name,))

case("ppo", sbx.PPO, spaces.Discrete(3))
case("ppo_normalized", sbx.PPO, BOX, normalize=True, activation_fn=nn.gelu)
case("dqn", sbx.DQN, spaces.Discrete(3))
keys = spaces.Dict([("z", spaces.Box(-9, 9, (2,))), ("a", spaces.Box(-9, 9, (3,)))])
case("droq_keys", sbx.SAC, BOX, keys, "MultiInputPolicy", layer_norm=True, dropout_rate=0.1)
case("td3", sbx.TD3, BOX, activation_fn=nn.elu)
case("crossq", sbx.CrossQ, BOX)
if recorder.is_live:
    case("sac", sbx.SAC, BOX, activation_fn=nn.swish)
    case("ddpg", sbx.DDPG, BOX, activation_fn=nn.leaky_relu)
    case("tqc", sbx.TQC, BOX)
    case("crossq_plain_actor", sbx.CrossQ, BOX, batch_norm_actor=False)
    case("multi_discrete", sbx.PPO, spaces.MultiDiscrete([2, 3]))
    case("multi_binary", sbx.PPO, spaces.MultiBinary(3))
    frames = spaces.Box(0, 255, (2, 44, 36), np.uint8)
    case("ppo_cnn", sbx.PPO, spaces.Discrete(3), frames, "CnnPolicy", net_arch=[])
    case("dqn_cnn", sbx.DQN, spaces.Discrete(3), frames, "CnnPolicy")
