"""Steps and CPU seconds until zoo networks solve small tasks: python benchmarks/learning.py

Each network trains through an adapter, with three seeds, on one thread. At fixed intervals
`rlzoo.evaluate` plays the zoo model itself, and a run stops once it reaches the task's return.
Seconds count training only. Each run is appended to the results file, and is skipped from then on.
"""

import argparse
import fnmatch
import itertools
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import torch
import torchrl_loops
from sb3_contrib import QRDQN, TQC, CrossQ, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

import rlzoo
from rlzoo.interop.sb3 import policy


class Cue(gymnasium.Env):
    """The first observation shows one of the cues, and the one 10 steps later asks for it.

    Those between are zeros. A right answer earns 1, and a wrong one -1.
    """

    DELAY = 10

    def __init__(self, cues=2):
        self.observation_space = gymnasium.spaces.Box(0, 1, (cues + 1,))
        self.action_space = gymnasium.spaces.Discrete(cues)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(self.action_space.n)), 0
        return self.observation(), {}

    def step(self, action):
        answers = self.time == self.DELAY
        reward = 0.0
        if answers:
            reward = 1.0 if action == self.cue else -1.0
        self.time += 1
        return self.observation(), reward, answers, False, {}

    def observation(self):
        flags = np.zeros(self.observation_space.shape, np.float32)
        flags[self.cue], flags[-1] = self.time == 0, self.time == self.DELAY
        return flags


@dataclass(frozen=True)
class Task:
    name: str
    make: Callable[[], gymnasium.Env]
    #: The mean return over `episodes` that solves it.
    goal: float
    episodes: int
    deterministic: bool


CARTPOLE = Task("CartPole-v1", partial(gymnasium.make, "CartPole-v1"), 475, 20, True)
PENDULUM = Task("Pendulum-v1", partial(gymnasium.make, "Pendulum-v1"), -200, 20, True)
# Sampled, since the mode of an untrained network can answer both cues right by chance.
CUE = Task("Cue", Cue, 0.9, 200, False)
# A Q-network has only its mode, so it gets more cues.
FOUR_CUES = Task("Four cues", partial(Cue, 4), 1, 40, True)


@dataclass(frozen=True)
class SB3:
    """An algorithm of SB3 with its settings. Every network under it gets the same ones."""

    algorithm: type
    envs: int
    #: The steps between evaluations, and the most steps of a run.
    every: int
    most: int
    settings: dict

    @property
    def name(self):
        return f"SB3 {self.algorithm.__name__}"

    def train(self, network, options, task, seed, is_solved):
        env = make_vec_env(task.make, self.envs, seed)
        kind = policy(network, options)
        agent = self.algorithm(kind, env, seed=seed, device="cpu", **self.settings)

        def goes_on(*_):
            steps = agent.num_timesteps
            return bool(steps % self.every) or not is_solved(agent.policy.model, steps)

        agent.learn(self.most, goes_on)


@dataclass(frozen=True)
class TorchRL:
    """A loop of torchrl_loops.py, on one environment."""

    name: str
    loop: Callable
    every: int
    most: int

    def train(self, network, options, task, seed, is_solved):
        torch.manual_seed(seed)
        env = task.make()
        env.reset(seed=seed)
        model = rlzoo.create_model(
            network, env.observation_space, env.action_space, options=options
        )
        for steps in itertools.accumulate(self.loop(model, env)):
            if (steps % self.every == 0 and is_solved(model, steps)) or steps >= self.most:
                return


_PPO = {"n_steps": 64, "batch_size": 256, "n_epochs": 10, "gamma": 0.98, "gae_lambda": 0.8}
_RECURRENT = {"n_steps": 33, "batch_size": 264, "n_epochs": 4, "learning_rate": 1e-3}
_DQN = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "learning_starts": 1000,
    "target_update_interval": 256,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.08,
    "exploration_final_eps": 0.04,
}
_SAC = {"learning_rate": 1e-3, "batch_size": 128, "gamma": 0.98, "tau": 0.02}
_TD3 = _SAC | {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.2))}
_CROSSQ = {key: value for key, value in _SAC.items() if key != "tau"}

BY_PPO = SB3(PPO, 8, 2048, 200_000, _PPO | {"learning_rate": 1e-3})
BY_A2C = SB3(A2C, 8, 2000, 300_000, {})
BY_RECURRENT_PPO = SB3(RecurrentPPO, 16, 2112, 150_000, _RECURRENT)
BY_DQN, BY_QRDQN = (SB3(each, 1, 1024, 100_000, _DQN) for each in (DQN, QRDQN))
BY_SAC, BY_TQC = (SB3(each, 1, 250, 15_000, _SAC) for each in (SAC, TQC))
BY_TD3 = SB3(TD3, 1, 250, 15_000, _TD3)
BY_CROSSQ = SB3(CrossQ, 1, 250, 15_000, _CROSSQ)
BY_PPO_LOSS = TorchRL("TorchRL PPO", torchrl_loops.ppo, 2112, 100_000)
BY_SAC_LOSS = TorchRL("TorchRL SAC", torchrl_loops.sac, 250, 15_000)
BY_DQN_LOSS = TorchRL("TorchRL DQN", torchrl_loops.recurrent_dqn, 1056, 40_000)
BY_C51_LOSS = TorchRL("TorchRL C51", torchrl_loops.distributional_dqn, 512, 40_000)


@dataclass(frozen=True)
class Case:
    task: Task
    trainer: SB3 | TorchRL
    network: str
    options: dict = field(default_factory=dict)

    @property
    def name(self):
        return f"{self.task.name}/{self.trainer.name}/{self.network}"


# At their published widths these would take hours, on a task with three inputs.
LAYERS = {"head.hiddens": [64, 64], "critic.hiddens": [64, 64]}
BLOCKS = {"head.hiddens": [32], "critic.hiddens": [64], "critic.blocks": 1}
CORE = {"core.size": 64}
SIZES = {*LAYERS, *BLOCKS, *CORE}
CASES = [
    Case(CARTPOLE, BY_PPO, "mlp"),
    Case(CARTPOLE, BY_PPO, "sb3-mlp"),
    Case(CARTPOLE, BY_PPO, "multi-stream"),
    Case(CARTPOLE, BY_A2C, "actor-critic"),
    Case(CUE, BY_RECURRENT_PPO, "lstm", CORE),
    Case(CUE, BY_RECURRENT_PPO, "lstm", CORE | {"core.forget_bias": 3}),
    Case(CUE, BY_RECURRENT_PPO, "gru", CORE),
    Case(CUE, BY_RECURRENT_PPO, "mingru", CORE),
    Case(CUE, BY_RECURRENT_PPO, "mingru", CORE | {"core.span": 64}),
    Case(CUE, BY_RECURRENT_PPO, "gtrxl"),
    Case(CUE, BY_PPO_LOSS, "gtrxl"),
    Case(FOUR_CUES, BY_DQN_LOSS, "r2d2", CORE | {"head.hiddens": [64]}),
    Case(CARTPOLE, BY_DQN, "dqn"),
    Case(CARTPOLE, BY_DQN, "dueling-dqn"),
    Case(CARTPOLE, BY_DQN, "pqn"),
    Case(CARTPOLE, BY_QRDQN, "qr-dqn", {"head.quantiles": 10}),
    Case(CARTPOLE, BY_C51_LOSS, "rainbow", {"head.v_min": 0, "head.v_max": 50}),
    Case(PENDULUM, BY_SAC, "sac", LAYERS),
    Case(PENDULUM, BY_SAC, "simba", BLOCKS),
    Case(PENDULUM, BY_SAC, "simba-v2", BLOCKS | {"critic.bins": None}),
    Case(PENDULUM, BY_TD3, "td3", LAYERS),
    Case(PENDULUM, BY_TQC, "bro", BLOCKS | {"critic.quantiles": 10}),
    Case(PENDULUM, BY_CROSSQ, "crossq", LAYERS),
    Case(PENDULUM, BY_SAC_LOSS, "sac", LAYERS),
]


def run(case, seed):
    task, start = case.task, time.process_time()
    result = {"case": case.name, "options": case.options, "seed": seed, "seconds": 0.0}
    resumed = start

    def is_solved(model, steps):
        nonlocal resumed
        result["seconds"] += time.process_time() - resumed
        # Other seeds than those of training.
        mean = rlzoo.evaluate(
            model,
            task.make,
            episodes=task.episodes,
            seed=1000,
            deterministic=task.deterministic,
            backend="eager",
        ).mean
        result.update(steps=steps, mean=round(mean, 2), solved=bool(mean >= task.goal))
        resumed = time.process_time()
        return result["solved"]

    case.trainer.train(case.network, case.options, task, seed, is_solved)
    total = time.process_time() - start
    return result | {"seconds": round(result["seconds"], 1), "with_evaluation": round(total, 1)}


def table(results):
    """Markdown: the steps of each seed, and the median of their seconds."""
    lines = ["| Task | Network | Trainer | Steps | Seconds |", "|---|---|---|---|--:|"]
    for case in CASES:
        if runs := [r for r in results if (r["case"], r["options"]) == (case.name, case.options)]:
            steps = " / ".join(f"{r['steps']:,}" if r["solved"] else "unsolved" for r in runs)
            seconds = statistics.median(r["seconds"] for r in runs)
            changed = [f"{key}={x}" for key, x in case.options.items() if key not in SIZES]
            network = f"{case.network}({', '.join(changed)})" if changed else case.network
            cells = [case.task.name, f"`{network}`", case.trainer.name, steps]
            lines.append(f"| {' | '.join(cells)} | {seconds:.0f} |")
    return "\n".join(lines)


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("learning.jsonl"))
    parser.add_argument("--only", default="*", help="a glob on TASK/TRAINER/NETWORK, as in 'Cue/*'")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for seed in range(args.seeds):
        for case in CASES:
            done = [(r["case"], r["options"], r["seed"]) for r in read_results(args.results)]
            if (
                fnmatch.fnmatch(case.name, args.only)
                and (case.name, case.options, seed) not in done
            ):
                line = json.dumps(run(case, seed))
                print(line, flush=True)
                with args.results.open("a") as file:
                    file.write(f"{line}\n")
    results = read_results(args.results)
    minutes = sum(result["with_evaluation"] for result in results) / 60
    print(f"\n{table(results)}\n\n{minutes:.0f} CPU-minutes in all, evaluation included")


if __name__ == "__main__":
    main()
