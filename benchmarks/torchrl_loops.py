"""Short TorchRL training loops for learning.py. Each yields its model after every batch."""

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymWrapper
from torchrl.modules import EGreedyModule
from torchrl.objectives import ClipPPOLoss, DistributionalDQNLoss, DQNLoss, SoftUpdate
from torchrl.objectives.value import GAE

from rlzoo.interop.torchrl import actor, critic, sac_loss


def batches(env, policy, steps):
    return Collector(
        GymWrapper(env), policy, frames_per_batch=steps, auto_register_policy_transforms=True
    )


def update(model, loss, optimizer, batch):
    optimizer.zero_grad()
    sum(value for key, value in loss(batch).items() if key.startswith("loss")).backward()
    torch.nn.utils.clip_grad_norm_(loss.parameters(), 10)
    optimizer.step()
    model.after_update()


def ppo(model, env):
    policy, value = actor(model), critic(model)
    loss = ClipPPOLoss(policy, value, entropy_bonus=False, normalize_advantage=True)
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=value)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for batch in batches(env, policy, 528):
        with torch.no_grad():
            advantage(batch)
        for half in 4 * batch.chunk(2):
            update(model, loss, optimizer, half)
        yield batch.numel()


def from_replay(model, env, policy, loss, steps, updates, sequence=None, rate=1e-3):
    """Replays single steps, or whole sequences of so many steps."""
    optimizer, targets = torch.optim.Adam(loss.parameters(), rate), SoftUpdate(loss, tau=0.02)
    replay = ReplayBuffer(storage=LazyTensorStorage(100_000 // (sequence or 1)))
    for batch in batches(env, policy, steps):
        replay.extend(batch.reshape(-1, sequence) if sequence else batch)
        model.update_statistics({"obs": batch["observation"]})
        for _ in range(updates):
            update(model, loss, optimizer, replay.sample(16 if sequence else 128))
            targets.step()
        yield batch.numel()


def sac(model, env):
    loss = sac_loss(model, loss_function="l2")
    loss.make_value_estimator(gamma=0.98)
    return from_replay(model, env, loss.actor_network, loss, 50, 50)


def recurrent_dqn(model, env):
    policy = actor(model)
    exploring = TensorDictSequential(policy, EGreedyModule(policy.spec, eps_init=0.3, eps_end=0.3))
    return from_replay(model, env, exploring, DQNLoss(policy), 264, 16, sequence=11)


def distributional_dqn(model, env):
    """It explores by its noisy layers."""
    policy = actor(model)
    loss = DistributionalDQNLoss(policy, gamma=0.98)
    return from_replay(model, env, policy, loss, 256, 96, rate=2.3e-3)
