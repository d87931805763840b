"""SAC on a zoo model, in CleanRL's style. It stops once Pendulum is solved: python train_sac.py"""

import argparse
import copy
from collections import deque

import gymnasium as gym
import numpy as np
import torch

import rlzoo

parser = argparse.ArgumentParser()
parser.add_argument("--env-id", default="Pendulum-v1")
parser.add_argument("--model", default="sac", help="one with a squashed head and no memory")
parser.add_argument("--total-steps", type=int, default=20_000)
parser.add_argument("--learning-starts", type=int, default=500)
parser.add_argument("--solved", type=float, default=-200, help="mean return of 10 episodes")
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args()
BATCH_SIZE, LEARNING_RATE, GAMMA, TAU = 128, 1e-3, 0.98, 0.01
torch.manual_seed(args.seed)
torch.set_num_threads(1)

env = gym.wrappers.RecordEpisodeStatistics(gym.make(args.env_id))
model = rlzoo.create_model(args.model, env.observation_space, env.action_space)
target = copy.deepcopy(model).requires_grad_(False)
# A live Actor acts on the model's current weights, so there is nothing to copy after an update.
actor = rlzoo.Actor(model, live=True, seed=args.seed)

groups = model.parameter_groups()
log_alpha = torch.zeros((), requires_grad=True)
critic_optimizer = torch.optim.Adam(groups["critic"] + groups["shared"], LEARNING_RATE, fused=True)
actor_optimizer = torch.optim.Adam([*groups["actor"], log_alpha], LEARNING_RATE, fused=True)


def sample(obs):
    outputs, _ = model({"obs": obs}, only=["mean", "log_std"])
    return model.distribution(outputs).sample_with_log_prob()


def q_values(network, obs, action):
    return network({"obs": obs, "action": action}, only=["q"])[0]["q"]  # [B, T, critics]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.mean().backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
    model.after_update()


def update(obs, action, reward, next_obs, terminated):
    alpha = log_alpha.detach().exp()
    with torch.no_grad():
        next_action, log_prob = sample(next_obs)
        value = q_values(target, next_obs, next_action).amin(-1) - alpha * log_prob
        wanted = reward + GAMMA * (1 - terminated) * value
    descend(critic_optimizer, (q_values(model, obs, action) - wanted[..., None]).square())

    action, log_prob = sample(obs)
    alpha_loss = log_alpha * (action.shape[-1] - log_prob.detach())
    descend(actor_optimizer, alpha * log_prob - q_values(model, obs, action).amin(-1) + alpha_loss)
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, TAU)


obs, _ = env.reset(seed=args.seed)
replay, scores = [], deque(maxlen=10)
for step in range(args.total_steps):
    action = actor(obs[None])[0]
    next_obs, reward, terminated, truncated, info = env.step(action)
    transition = (obs, action, reward, next_obs, terminated)
    replay = replay or [torch.zeros(args.total_steps, *np.shape(x)) for x in transition]
    for column, x in zip(replay, transition, strict=True):
        column[step] = torch.as_tensor(x)
    obs = next_obs

    if step >= args.learning_starts:
        batch = torch.randint(step + 1, (BATCH_SIZE, 1))  # [B, T], each of one step
        update(*(column[batch] for column in replay))
    if terminated or truncated:
        obs, _ = env.reset()
        scores.append(info["episode"]["r"])
        print(f"step {step + 1:6,}  return {np.mean(scores):7.1f}", flush=True)
        if len(scores) == scores.maxlen and np.mean(scores) >= args.solved:
            print("solved")
            break

rlzoo.save(model, "sac.safetensors")
