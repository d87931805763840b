"""PPO on a zoo model, in CleanRL's style. It stops once CartPole is solved: python train_ppo.py"""

import argparse
from collections import deque

import gymnasium as gym
import numpy as np
import torch

import rlzoo

parser = argparse.ArgumentParser()
parser.add_argument("--env-id", default="CartPole-v1")
parser.add_argument("--model", default="sb3-mlp", help="one with a value; memory is welcome")
parser.add_argument("--total-steps", type=int, default=300_000)
parser.add_argument("--solved", type=float, default=475, help="mean return of 100 episodes")
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args()
NUM_ENVS, NUM_STEPS, EPOCHS, MINIBATCHES = 16, 64, 8, 4
LEARNING_RATE, GAMMA, LAMBDA, CLIP = 1e-3, 0.98, 0.9, 0.2
torch.manual_seed(args.seed)
torch.set_num_threads(1)

envs = gym.make_vec(args.env_id, NUM_ENVS, "sync")
envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
model = rlzoo.create_model(args.model, envs.single_observation_space, envs.single_action_space)
optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, eps=1e-5)
actor = rlzoo.Actor(model, num_envs=NUM_ENVS, live=True, seed=args.seed)

obs, _ = envs.reset(seed=args.seed)
reset, done, scores = np.ones(NUM_ENVS, bool), np.zeros(NUM_ENVS, bool), deque(maxlen=100)
for step in range(0, args.total_steps, NUM_ENVS * NUM_STEPS):
    state = {name: torch.as_tensor(x) for name, x in actor.state.items()}
    rows = []
    for _ in range(NUM_STEPS):
        record = actor.step(obs, reset=reset)
        next_obs, reward, terminated, truncated, info = envs.step(record.action)
        # The step after `done` only resets the environment. It gives a value, and is not trained.
        taken = (record.sample, record.log_prob, record.value)
        rows.append((obs, reset, *taken, reward.astype(np.float32), ~terminated, ~done))
        obs, reset, done = next_obs, done, terminated | truncated
        if "episode" in info:
            scores.extend(info["episode"]["r"][done])
    columns = (torch.as_tensor(np.stack(column, 1)) for column in zip(*rows, strict=True))
    observations, resets, actions, log_probs, values, rewards, alive, valid = columns

    score = np.mean(scores) if scores else np.nan
    print(f"step {step + NUM_ENVS * NUM_STEPS:7,}  return {score:6.1f}", flush=True)
    if len(scores) == scores.maxlen and score >= args.solved:
        print("solved")
        break

    # The last step is there for its value alone.
    advantages, valid[:, -1] = torch.zeros_like(values), False
    for t in reversed(range(NUM_STEPS - 1)):
        ahead = alive[:, t] * GAMMA * (values[:, t + 1] + LAMBDA * advantages[:, t + 1])
        advantages[:, t] = valid[:, t] * (rewards[:, t] + ahead - values[:, t])
    returns = advantages + values
    advantages = (advantages - advantages[valid].mean()) / (advantages[valid].std() + 1e-8)

    optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / args.total_steps)
    for _ in range(EPOCHS):
        for batch in torch.randperm(NUM_ENVS).chunk(MINIBATCHES):
            first = {name: x[batch] for name, x in state.items()}
            outputs, _ = model({"obs": observations[batch]}, first, resets[batch])
            ratio = (model.distribution(outputs).log_prob(actions[batch]) - log_probs[batch]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.min(ratio * advantages[batch], clipped * advantages[batch])
            loss = 0.5 * (outputs["value"] - returns[batch]).square() - gain
            optimizer.zero_grad()
            loss[valid[batch]].mean().backward()
            for group in model.parameter_groups().values():
                torch.nn.utils.clip_grad_norm_(group, 0.5)
            optimizer.step()
            model.after_update()

rlzoo.save(model, "ppo.safetensors")
