"""The share of the return that `shrink` keeps: python benchmarks/shrink.py AGENTS

AGENTS is a copy of DLR-RM/rl-trained-agents. Each student trains on one core for the default time,
and its C file then plays 100 episodes. Each figure is the median of three seeds. The recurrent
teacher is trained first, by sb3-contrib, and kept in --folder.
"""

import argparse
import statistics
import tempfile
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import torch

import rlzoo

RECURRENT = "recurrent/CartPole without velocities"
FLASH = {
    "sac/HalfCheetah-v3_1": "16KB",
    "ppo/Hopper-v3_1": "5KB",
    "tqc/Walker2d-v3_1": "12KB",
    "dqn/LunarLander-v2_1": "3KB",
    "sac/Pendulum-v1_1": "2KB",
    RECURRENT: "8KB",
}


def positions_only():
    space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[::2], space)


def recurrent_teacher(folder):
    """With RL Zoo's settings for this task."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    if not (folder / "teacher.zip").exists():
        env = VecNormalize(make_vec_env(positions_only, 8, seed=0), gamma=0.98)
        network = {"lstm_hidden_size": 64, "net_arch": {"pi": [64], "vf": [64]}}
        agent = RecurrentPPO(
            "MlpLstmPolicy",
            env,
            learning_rate=lambda left: 1e-3 * left,
            clip_range=lambda left: 0.2 * left,
            n_steps=32,
            batch_size=256,
            n_epochs=20,
            gamma=0.98,
            gae_lambda=0.8,
            policy_kwargs=network | {"activation_fn": torch.nn.ReLU, "ortho_init": False},
            seed=0,
        )
        agent.learn(100_000).save(folder / "teacher.zip")
        env.save(folder / "vecnormalize.pkl")
    return rlzoo.load(folder / "teacher.zip")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("agents", type=Path)
    parser.add_argument("--only", default="", help="a part of the agent's name")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the files")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        for name in (name for name in FLASH if args.only in name):
            is_own = name == RECURRENT
            teacher = recurrent_teacher(folder) if is_own else rlzoo.load(args.agents / name)
            stem = name.partition("/")[2].partition("-")[0].split()[0].lower()
            results = [
                rlzoo.shrink(
                    teacher,
                    positions_only if is_own else None,
                    flash=FLASH[name],
                    seed=1000 * seed,
                    episodes=100,
                    output=folder / f"{stem}_{seed}.c",
                    force=True,
                )
                for seed in range(args.seeds)
            ]
            middle = statistics.median_low(result.kept for result in results)
            median = next(result for result in results if result.kept == middle)
            shares = ", ".join(f"{result.kept:.1%}" for result in results)
            print(
                f"{name:38} {median.teacher.flash_bytes:8,} B {median.teacher.mean:7,.0f}  ->"
                f"{median.student.flash_bytes:7,} B {median.student.mean:7,.0f}  "
                f"keeps {middle:6.1%} ({shares}), {median.rounds} rounds",
                flush=True,
            )


if __name__ == "__main__":
    main()
