"""A model in a real environment."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, first_line
from rlzoo.runtime.actor import Actor
from rlzoo.runtime.devices import exact_on
from rlzoo.spaces.leaves import MASK, assemble, forms_of
from rlzoo.torch_tools.tensors import Tensors

Env = gymnasium.Env[Any, Any]


@dataclass(frozen=True)
class Rollout:
    steps: int
    #: Of the episodes that ended.
    returns: list[float]
    lengths: list[int]
    mean_return: float | None
    unfinished_return: float
    unfinished_length: int
    deterministic: bool
    backend: str
    backend_note: str
    seconds_acting: float


def suits(model: Model, env: Env) -> bool:
    """Whether the environment's observations and actions have the model's leaves and sizes."""
    pairs = ((model.obs_space, env.observation_space), (model.act_space, env.action_space))
    return all(forms_of(ours) == forms_of(theirs) for ours, theirs in pairs)


def observe(model: Model, env: Env, batch: int, seq: int, seed: int) -> tuple[Tensors, Tensor]:
    """Inputs and resets from consecutive steps of a random policy; each row starts an episode."""
    inputs = model.example_inputs(batch, seq)
    reset = torch.zeros(batch, seq, dtype=torch.bool)
    env.action_space.seed(seed)
    for row in range(batch):
        done = True
        for step in range(seq):
            if done:
                obs, _ = env.reset(seed=None if row or step else seed)
                seen = {"prev_action": env.action_space.sample(), "prev_reward": 0.0}
            reset[row, step] = done
            action = env.action_space.sample()
            following, reward, terminated, truncated, _ = _step(env, action)
            seen |= {"obs": obs, "action": action, "next_obs": following}
            for name, target in inputs.items():
                port = model.input_ports[name]
                value = port.leaf.pick(seen[port.role]) if port.leaf else seen[port.role]
                target[row, step] = torch.tensor(np.array(value).reshape(target.shape[2:]))
            obs, done = following, bool(terminated or truncated)
            seen = {"prev_action": action, "prev_reward": float(reward)}
    return inputs, reset


def roll_out(
    actor: Actor, model: Model, env: Env, steps: int, seed: int, progress: Callable[[int], None]
) -> Rollout:
    """Let an Actor of one environment play, obeying a mask in `info` or `action_masks()`."""
    returns: list[float] = []
    lengths: list[int] = []
    total, length, reward, acting = 0.0, 0, 0.0, 0.0
    obs, info = env.reset(seed=seed)
    for step in range(steps):
        rows = {leaf.path: np.asarray(leaf.pick(obs))[None] for leaf in model.obs_leaves}
        batched, mask = assemble(model.obs_space, rows.get), _env_mask(env, info, model)
        with exact_on(actor.device):
            start = time.perf_counter()
            action = actor(batched, reset=[length == 0], reward=[reward], mask=mask)
            acting += time.perf_counter() - start
        single = {leaf.path: leaf.pick(action)[0] for leaf in model.layout.leaves}
        obs, gained, terminated, truncated, info = _step(
            env, assemble(model.act_space, single.__getitem__)
        )
        reward = float(gained)
        total, length = total + reward, length + 1
        if terminated or truncated:
            returns.append(total)
            lengths.append(length)
            total, length = 0.0, 0
            obs, info = env.reset()
        if step % (steps // 100 + 1) == 0:
            progress(step)
    mean = sum(returns) / len(returns) if returns else None
    how = (actor.deterministic, actor.backend, actor.backend_note)
    return Rollout(steps, returns, lengths, mean, total, length, *how, acting)


def _env_mask(env: Env, info: dict[str, Any], model: Model) -> Any:
    mask = info.get(MASK)
    if mask is None and model.always_masks and env.has_wrapper_attr("action_masks"):
        mask = env.get_wrapper_attr("action_masks")()
    # A trained policy that never masked must act as it was trained to.
    wanted = model.always_masks or not model.loaded
    if wanted and isinstance(mask, list | np.ndarray) and np.size(mask) == model.layout.logits:
        return np.reshape(mask, (1, -1))
    return None


def _step(env: Env, action: Any) -> Any:
    try:
        return env.step(action)
    except Exception as error:
        raise RlzooError(
            f"the environment fails on the action {action}: {first_line(error)}"
        ) from error
