"""A model in a real environment."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.contract.model import Model
from rlzoo.contract.ports import acting_leaves
from rlzoo.envs.adapters import Env, failing_as
from rlzoo.envs.teams import one_action, team_size
from rlzoo.errors import NonFiniteError, RlzooError, UnfitSpaceError, shorten
from rlzoo.runtime.actor import Actor
from rlzoo.runtime.arguments import STATE_KEPT
from rlzoo.runtime.devices import exact_on
from rlzoo.spaces.leaves import MASK, Leaf, PaddedLeaf, assemble, forms_of, holds_just, leaves_of
from rlzoo.torch_tools.tensors import Tensors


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
    """Whether the environment has the model's actions, and its observations or its actor's."""
    require_same_agents(model, env)
    observed = gives_all(model, env) or holds_just(
        env.observation_space, acting_leaves(model.input_ports)
    )
    return observed and forms_of(model.act_space) == forms_of(one_action(env))


def require_same_agents(model: Model, env: Env) -> None:
    """Refuse a model of one agent in an environment of several, and the other way round."""
    if (agents := team_size(env)) and not model.layout.agents:
        raise UnfitSpaceError(
            f"{model.name} has no axis of agents, but the environment has {agents[0]:,} of them. "
            "`rlzoo list multi-agent` shows the models that act for all."
        )
    if model.layout.agents and not agents:
        raise UnfitSpaceError(
            f"{model.name} acts for several agents, so it needs a PettingZoo parallel environment."
        )


def gives_all(model: Model, env: Env) -> bool:
    """Whether the environment also observes what only the critic reads."""
    return forms_of(model.obs_space) == forms_of(env.observation_space)


def _picker(env: Env) -> Callable[[Leaf, Any], Any]:
    """How to find a leaf in the environment's observation, which may be that leaf alone."""
    alone = not leaves_of(env.observation_space)[0].path
    return lambda leaf, obs: obs if alone and not isinstance(leaf, PaddedLeaf) else leaf.pick(obs)


def observe(model: Model, env: Env, batch: int, seq: int, seed: int) -> tuple[Tensors, Tensor]:
    """Inputs and resets from consecutive steps of a random policy; each row starts an episode."""
    ports, pick, whole = model.input_ports, _picker(env), gives_all(model, env)
    inputs = {
        name: value
        for name, value in model.example_inputs(batch, seq).items()
        if ports[name].role != "target"
        if whole or ports[name].acting or ports[name].role != "obs"
    }
    reset = torch.zeros(batch, seq, dtype=torch.bool)
    env.action_space.seed(seed)
    for row in range(batch):
        done = True
        for step in range(seq):
            if done:
                obs, info = _reset(env, None if row or step else seed)
                seen = {"prev_action": env.action_space.sample(), "prev_reward": 0.0}
            reset[row, step] = done
            if (mask := _env_mask(env, info, model)) is not None and MASK not in inputs:
                inputs[MASK] = torch.ones(batch, seq, *ports[MASK].shape, dtype=torch.bool)
            action = _random_action(model, env, obs, mask)
            following, reward, done, info = _step(env, action)
            seen |= {"obs": obs, "action": action, "next_obs": following}
            seen["target_return"] = model.target_return
            seen["mask"] = np.ones(model.layout.mask_shape) if mask is None else mask
            for name, target in inputs.items():
                port, value = ports[name], seen[ports[name].role]
                if port.leaf:
                    value = pick(port.leaf, value) if port.role == "obs" else port.leaf.pick(value)
                with failing_as(f"take the environment's {name} as {port.shape}"):
                    target[row, step] = torch.tensor(np.array(value).reshape(port.shape))
            obs = following
            seen = {"prev_action": action, "prev_reward": reward}
    return inputs, reset


def roll_out(
    actor: Actor, model: Model, env: Env, steps: int, seed: int, progress: Callable[[int], None]
) -> Rollout:
    """Let an Actor of one environment play, obeying a mask in `info` or `action_masks()`."""
    returns: list[float] = []
    lengths: list[int] = []
    total, length, reward, acting = 0.0, 0, 0.0, 0.0
    obs, info = _reset(env, seed)
    read, pick = acting_leaves(model.input_ports), _picker(env)
    for step in range(steps):
        rows = {leaf.path: np.asarray(pick(leaf, obs))[None] for leaf in read}
        batched, mask = assemble(model.obs_space, rows.get), _env_mask(env, info, model)
        with exact_on(actor.device):
            start = time.perf_counter()
            try:
                action = actor(batched, reset=[length == 0], reward=[reward], mask=mask)
            except NonFiniteError as error:
                cause = str(error).removesuffix(STATE_KEPT).replace(" in environment 0", "")
                raise NonFiniteError(f"at step {step + 1:,}, {cause.rstrip()}") from error
            acting += time.perf_counter() - start
        single = {leaf.path: leaf.pick(action)[0] for leaf in model.layout.leaves}
        obs, reward, done, info = _step(env, assemble(model.act_space, single.__getitem__))
        total, length = total + reward, length + 1
        if done:
            returns.append(total)
            lengths.append(length)
            total, length = 0.0, 0
            obs, info = _reset(env, None)
        if step % (steps // 100 + 1) == 0:
            progress(step)
    mean = sum(returns) / len(returns) if returns else None
    how = (actor.deterministic, actor.backend, actor.backend_note)
    return Rollout(steps, returns, lengths, mean, total, length, *how, acting)


def experience(
    act: Callable[..., Any], model: Model, env: Env, steps: int, seed: int
) -> Iterator[dict[str, Any]]:
    """The model's inputs and `reset` at each step. Where `act` gives None, it acts at random."""
    pick, whole = _picker(env), gives_all(model, env)
    ports = [
        port
        for port in model.input_ports.values()
        if port.role not in ("mask", "noise") and (whole or port.acting or port.role != "obs")
    ]
    dtypes = {port.name: port.leaf.dtype if port.leaf else np.float32 for port in ports}

    def taken(values: dict[str, Any]) -> dict[str, Any]:
        # Copies, since an environment may write each observation over the last.
        row = {}
        for port in (port for port in ports if port.role in values):
            value = values[port.role]
            with failing_as(f"take the environment's {port.name} as {port.shape}"):
                if port.leaf:
                    value = pick(port.leaf, value) if port.role == "obs" else port.leaf.pick(value)
                row[port.name] = np.array(value, dtypes[port.name]).reshape(port.shape)
        return row

    env.action_space.seed(seed)
    read, done = acting_leaves(model.input_ports), True
    for step in range(steps):
        if done:
            obs, info = _reset(env, None if step else seed)
            action, reward = env.action_space.sample(), 0.0
        row = taken({"obs": obs, "prev_action": action, "prev_reward": reward})
        row["reset"] = done
        if (mask := _env_mask(env, info, model)) is not None:
            row[MASK] = mask[0].astype(bool)
        rows = {leaf.path: row[leaf.key("obs")][None] for leaf in read}
        chosen = act(assemble(model.obs_space, rows.get), reset=[done], reward=[reward], mask=mask)
        if chosen is None:
            action = _random_action(model, env, obs, mask)
        else:
            single = {leaf.path: leaf.pick(chosen)[0] for leaf in model.layout.leaves}
            action = assemble(model.act_space, single.__getitem__)
        obs, reward, done, info = _step(env, action)
        yield row | taken({"action": action, "next_obs": obs})


def _env_mask(env: Env, info: dict[str, Any], model: Model) -> Any:
    mask = info.get(MASK)
    if mask is None and model.always_masks and env.has_wrapper_attr("action_masks"):
        mask = env.get_wrapper_attr("action_masks")()
    layout = model.layout
    # A trained policy that never masked must act as it was trained to. Teams always mask.
    wanted = model.always_masks or not model.loaded or layout.agents
    if not (wanted and layout.logits and isinstance(mask, list | np.ndarray)):
        return None
    if np.size(mask) == math.prod(layout.mask_shape):
        return np.reshape(mask, (1, *layout.mask_shape))
    if layout.agents:
        raise RlzooError(
            f"an agent's {MASK} has {np.shape(mask)[-1]:,} flags, but its action has "
            f"{layout.logits:,} choices."
        )
    return None


def _random_action(model: Model, env: Env, obs: Any, mask: Any) -> Any:
    """Uniform among the choices that `mask` and the observation's own masks allow."""
    action, layout, pick = env.action_space.sample(), model.layout, _picker(env)
    masks = {leaf.key("obs"): np.asarray(pick(leaf, obs))[None] for leaf in model.mask_leaves}
    masks |= {} if mask is None else {MASK: mask}
    legal = model.action_mask({name: torch.tensor(flags) for name, flags in masks.items()})
    if legal is None or not layout.logits:
        return action
    logits = layout.masked(torch.zeros(legal.shape), legal)[0]
    means = torch.zeros(*layout.agents, layout.means)
    dist = ActionDistribution(layout, {"logits": logits, "mean": means, "log_std": means})
    seed = int(env.action_space.np_random.integers(2**62))
    drawn = dist.sample(torch.Generator().manual_seed(seed))
    values = {
        leaf.path: leaf.pick(action) if leaf.continuous else leaf.pick(drawn).numpy()[()]
        for leaf in layout.leaves
    }
    return assemble(model.act_space, values.__getitem__)


def _reset(env: Env, seed: int | None) -> Any:
    with failing_as("reset the environment"):
        obs, info = env.reset(seed=seed)
        return obs, info


def _step(env: Env, action: Any) -> tuple[Any, float, bool, dict[str, Any]]:
    """The observation, the reward, whether the episode has ended, and the info."""
    try:
        obs, reward, terminated, truncated, info = env.step(action)
        return obs, float(reward), bool(terminated or truncated), info
    except Exception:
        # Wording the action takes longer than many a step, so it waits for a failure.
        with failing_as(f"step the environment with the action {shorten(action)}"):
            raise
