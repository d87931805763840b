"""rlzoo.evaluate against SB3's evaluate_policy, and with two jobs: python benchmarks/evaluate.py

Both play the same archive on one thread, in alternating rounds. Each figure is the median of the
rounds' ratios of steps per second. Start-up is left out by timing a run of few episodes too, and
taking its time and its steps away.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import rlzoo

#: For each environment: the hidden layers, SB3's episodes in a round, and rlzoo's.
CASES = {"CartPole-v1": ([64, 64], 6, 128), "Hopper-v5": ([256, 256], 3, 64)}


def lasting_agent(env_id, hiddens):
    """An agent whose episodes last as a trained one's do, so that resets weigh as little."""
    agent = PPO("MlpPolicy", env_id, policy_kwargs={"net_arch": hiddens}, seed=0, device="cpu")
    if env_id == "CartPole-v1":
        # It learns to push towards where the pole is falling.
        obs = torch.randn(4096, 4) * torch.tensor([1, 0.5, 0.05, 0.5])
        wanted = (obs @ torch.tensor([0.05, 0.2, 3, 0.8]) > 0).long()
        optimizer = torch.optim.Adam(agent.policy.parameters(), 1e-2)
        for _ in range(200):
            optimizer.zero_grad()
            (-agent.policy.get_distribution(obs).log_prob(wanted).mean()).backward()
            optimizer.step()
    return agent


def speed(play, few, many, clock):
    """Steps per second, without what `few` episodes take too. `play` returns its steps."""
    timed = []
    for episodes in (few, few + many):
        start = clock()
        timed.append((play(episodes), clock() - start))
    (few_steps, few_seconds), (steps, seconds) = timed
    return (steps - few_steps) / (seconds - few_seconds)


def report(name, ratios, detail):
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{name:34} {statistics.median(ratios):5.2f}x  ({spread})  {detail}", flush=True)


def compare(env_id, folder, args):
    hiddens, their_episodes, our_episodes = CASES[env_id]
    agent = lasting_agent(env_id, hiddens)
    agent.save(folder / "agent.zip")
    model, env = rlzoo.load(folder / "agent.zip"), Monitor(gymnasium.make(env_id))
    clock = time.process_time if args.cpu_time else time.perf_counter

    def sb3(episodes):
        return sum(evaluate_policy(agent, env, episodes, return_episode_rewards=True)[1])

    def ours(episodes, jobs=1):
        played = rlzoo.evaluate(model, env_id, episodes=episodes, jobs=jobs, backend=args.backend)
        return sum(played.lengths)

    ours(1)
    speeds = [
        (speed(ours, 32, our_episodes, clock), speed(sb3, 1, their_episodes, clock))
        for _ in range(args.rounds)
    ]
    medians = (statistics.median(side) for side in zip(*speeds, strict=True))
    detail = "{:,.0f} against {:,.0f} steps a second".format(*medians)
    report(f"{env_id} against SB3", [a / b for a, b in speeds], detail)
    if args.long_run:
        # The first call starts the workers.
        ours(2, jobs=2)
        speeds = [
            [speed(lambda n, j=j: ours(n, j), 64, args.long_run, time.perf_counter) for j in (2, 1)]
            for _ in range(args.rounds)
        ]
        report(f"{env_id}, 2 jobs against 1", [a / b for a, b in speeds], "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--long-run", type=int, default=1024, help="episodes for --jobs 2, or 0")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        for case in CASES:
            compare(case, Path(scratch), arguments)
