"""A single-file training script in CleanRL's style, which knows nothing of rlzoo. Try:

rlzoo inspect examples/ppo.py:Agent --env CartPole-v1
python examples/ppo.py
rlzoo forward examples/ppo.py:Agent --env CartPole-v1 --weights ppo.pt --steps 500
"""

import argparse

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

parser = argparse.ArgumentParser()
parser.add_argument("--env-id", default="CartPole-v1")
parser.add_argument("--hidden", type=int, default=64)
parser.add_argument("--updates", type=int, default=40)
args = parser.parse_args()
torch.manual_seed(1)


def tower(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, args.hidden),
        nn.Tanh(),
        nn.Linear(args.hidden, args.hidden),
        nn.Tanh(),
        nn.Linear(args.hidden, outputs),
    )


class Agent(nn.Module):
    def __init__(self, envs):
        super().__init__()
        (inputs,) = envs.single_observation_space.shape
        self.actor = tower(inputs, envs.single_action_space.n)
        self.critic = tower(inputs, 1)

    def get_action_and_value(self, x, action=None):
        policy = Categorical(logits=self.actor(x))
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action), policy.entropy(), self.critic(x)


@torch.no_grad()
def collect(agent, envs, obs, steps=128):
    """Play, and return the last observation and a flat batch with its GAE advantages."""
    rows = []
    for _ in range(steps):
        x = torch.as_tensor(obs)
        action, log_prob, _, value = agent.get_action_and_value(x)
        obs, reward, terminated, truncated, _ = envs.step(action.numpy())
        goes_on = torch.as_tensor(~(terminated | truncated))
        rows.append((x, action, log_prob, value[:, 0], torch.as_tensor(reward).float(), goes_on))
    x, action, log_prob, value, reward, goes_on = map(torch.stack, zip(*rows, strict=True))
    advantage, ahead, later = torch.zeros_like(value), 0, agent.critic(torch.as_tensor(obs))[:, 0]
    for t in reversed(range(steps)):
        ahead = reward[t] - value[t] + 0.99 * goes_on[t] * (later + 0.95 * ahead)
        advantage[t], later = ahead, value[t]
    return obs, [part.flatten(0, 1) for part in (x, action, log_prob, advantage, advantage + value)]


if __name__ == "__main__":
    autoreset = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    envs = gym.make_vec(args.env_id, 8, "sync", vector_kwargs=autoreset)
    agent = Agent(envs)
    optimizer = torch.optim.Adam(agent.parameters(), 1e-3)
    obs, _ = envs.reset(seed=1)
    for _ in range(args.updates):
        obs, (x, action, old_log_prob, advantage, target) = collect(agent, envs, obs)
        advantage = (advantage - advantage.mean()) / advantage.std()
        for rows in torch.cat([torch.randperm(len(x)) for _ in range(8)]).split(256):
            _, log_prob, entropy, value = agent.get_action_and_value(x[rows], action[rows])
            ratio = (log_prob - old_log_prob[rows]).exp()
            gain = torch.min(ratio * advantage[rows], ratio.clamp(0.8, 1.2) * advantage[rows])
            loss = (0.5 * (value[:, 0] - target[rows]).square() - gain - 0.01 * entropy).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    torch.save({"agent": agent.state_dict(), "optimizer": optimizer.state_dict()}, "ppo.pt")
