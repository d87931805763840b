"""Trains the SB3 agents that diagnose's thresholds were set on: python train_agents.py FOLDER

Each is saved five times along the way. Those named `sick-` have a learning rate far too high.
"""

import sys
from pathlib import Path

import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

PPO_TUNED = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
DQN_TUNED = {
    "batch_size": 64,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
SMALL = {"gamma": 0.98, "batch_size": 128, "policy_kwargs": {"net_arch": [64, 64]}}
CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"

#: name: algorithm, environment, copies of it, steps, learning rate, other settings
AGENTS = {
    "ppo": (PPO, CARTPOLE, 8, 40_000, 1e-3, PPO_TUNED),
    "sick-ppo": (PPO, CARTPOLE, 8, 15_000, 0.3, PPO_TUNED),
    "sick-dqn": (DQN, CARTPOLE, 1, 5_000, 0.3, DQN_TUNED),
    "sick-td3": (TD3, PENDULUM, 1, 1_000, 0.1, SMALL),
    "dqn": (DQN, CARTPOLE, 1, 35_000, 2.3e-3, DQN_TUNED),
    "td3": (TD3, PENDULUM, 1, 8_000, 2e-3, SMALL | {"learning_starts": 1000}),
    "ppo-normalised": (PPO, CARTPOLE, 8, 30_000, 1e-3, PPO_TUNED),
    "a2c": (A2C, CARTPOLE, 8, 80_000, 7e-4, {}),
    "sac": (SAC, PENDULUM, 1, 5_000, 3e-3, SMALL),
}


def train(name, folder):
    algorithm, env_id, copies, steps, rate, settings = AGENTS[name]
    env = make_vec_env(env_id, copies, seed=0)
    env = VecNormalize(env, norm_reward=False) if name.endswith("normalised") else env
    agent = algorithm("MlpPolicy", env, learning_rate=rate, seed=0, device="cpu", **settings)
    (folder / name).mkdir(parents=True, exist_ok=True)
    saves = 0

    def save(*_):
        nonlocal saves
        if agent.num_timesteps >= saves * steps // 4 and saves < 4:
            agent.save(folder / name / f"{saves * steps // 4}_steps.zip")
            saves += 1
        return True

    agent.learn(steps, callback=save)
    agent.save(folder / name / f"{steps}_steps.zip")
    if isinstance(env, VecNormalize):
        env.save(folder / name / "vecnormalize.pkl")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[2:] or AGENTS:
        train(name, Path(sys.argv[1]))
        print(name, flush=True)
