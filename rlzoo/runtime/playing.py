"""A model playing one environment, for the observations that it meets there."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from rlzoo.checkpoints.environments import require_fitting_env
from rlzoo.contract.model import Model
from rlzoo.contract.ports import Port
from rlzoo.data.stream import Chunk, ObservationStream
from rlzoo.envs.adapters import Env, failing_as
from rlzoo.envs.making import make_env
from rlzoo.envs.rollout import (
    BatchPolicy,
    Rollout,
    gives_all,
    leaf_picker,
    one_after_another,
    random_policy,
    suits,
)
from rlzoo.envs.teams import TeamEnv, has_agents
from rlzoo.errors import NonFiniteError, RlzooError, shorten
from rlzoo.runtime.actor import Actor
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import MASK, assemble, leaves_of
from rlzoo.spaces.padding import marked
from rlzoo.spaces.ragged import KeyPath
from rlzoo.torch_tools.tensors import Tensors

_EXPORT_STEPS = 512
_NOT_FINITE = "Where the model's action was not finite, a random one was taken."


def played_stream(
    model: Model, env: Env, policy: BatchPolicy, steps: int, seed: int | None
) -> ObservationStream:
    """The model's inputs at each step of `policy`'s play. Without a seed, the generators go on."""

    def chunks(rows: int) -> Iterator[Chunk]:
        played = itertools.islice(_inputs(model, env, policy, seed), steps)
        # An environment may give a mask at some steps only.
        all_legal, first = np.ones(model.layout.mask_shape, bool), True
        while part := list(itertools.islice(played, rows)):
            names = dict.fromkeys(name for step in part for name in step)
            arrays = {n: np.stack([step.get(n, all_legal) for step in part]) for n in names}
            inputs = {name: torch.from_numpy(x)[None] for name, x in arrays.items()}
            yield Chunk(inputs, inputs.pop("reset"), first)
            first = False

    return ObservationStream(steps, chunks)


def own_play(
    model: Model, env: Env, steps: int, seed: int, deterministic: bool
) -> ObservationStream:
    """The inputs that a model meets by its own actions, or by random ones where it has none."""
    at_random, actor, notes = random_policy(model, env), None, []
    if not model.acts:
        notes.append(f"{model.name} is no policy, so the environment was played at random.")
    else:
        backend = "eager" if model.declared_graph is None else "auto"
        try:
            actor = Actor(model, backend=backend, deterministic=deterministic, seed=seed)
        except RlzooError as error:
            notes.append(f"The environment was played at random, since {error}")

    def act(obs: Any, **others: Any) -> Any:
        try:
            return (actor or at_random)(obs, **others)
        except NonFiniteError:
            if _NOT_FINITE not in notes:
                notes.append(_NOT_FINITE)
            return at_random(obs, **others)

    return ObservationStream(steps, played_stream(model, env, act, steps, seed).chunks, notes)


def played_rows(model: Model, env: Any, seed: int = 0) -> Tensors:
    """[steps, ...] inputs for an export, from sampled actions. `env` may also be an id."""
    if isinstance(env, str):
        with make_env(env) as made:
            return played_rows(model, made, seed)
    env = playable(model, env)
    actor = Actor(model, backend="eager", seed=seed)
    return played_stream(model, env, actor, _EXPORT_STEPS, seed).rows()


def playable(model: Model, env: Any) -> Env:
    """An environment that was passed in Python. Raises if the model cannot play it as it is."""
    adapted = adapted_env(model, env)
    if not suits(model, adapted):
        raise RlzooError(
            f"{model.name} cannot play this environment, which observes "
            f"{shorten(describe(adapted.observation_space))} and acts in "
            f"{shorten(describe(adapted.action_space))}. Wrap it as in training."
        )
    require_fitting_env(model, adapted)
    return adapted


def adapted_env(model: Model, env: Any) -> Env:
    """As a Gymnasium environment, with images turned for a model that takes either layout."""
    if has_agents(env):
        return TeamEnv(env)
    if not isinstance(env, gymnasium.Env):
        raise RlzooError(
            f"env must be one Gymnasium environment or its id, not {type(env).__name__}."
        )
    space = env.observation_space
    leaves = {leaf.path: leaf for leaf in leaves_of(space)}
    turned = {}
    for path, leaf in leaves.items():
        port = model.input_ports.get(leaf.key("obs"))
        is_other = port is not None and leaf.continuous and leaf.shape != port.shape
        if is_other and port and port.arranged(torch.empty(leaf.shape)).shape == port.shape:
            turned[path] = port
    if not turned:
        return env

    def turn(value: Any, path: KeyPath) -> Any:
        return turned[path].arranged(torch.tensor(value)).numpy() if path in turned else value

    def turn_space(own: Any, path: KeyPath) -> Any:
        if path not in turned:
            return own
        return spaces.Box(turn(own.low, path), turn(own.high, path), dtype=own.dtype)

    return gymnasium.wrappers.TransformObservation(
        env,
        lambda obs: assemble(space, lambda path: turn(leaves[path].pick(obs), path)),
        marked(space, turn_space),
    )


def _inputs(
    model: Model, env: Env, policy: BatchPolicy, seed: int | None
) -> Iterator[dict[str, Any]]:
    """Endless steps, each with `reset` and with all of the model's inputs that play can give."""
    has_critic_inputs = gives_all(model, env)
    ports = [
        port
        for port in model.input_ports.values()
        if port.role != "obs" or port.acting or has_critic_inputs
    ]
    pickers: dict[str, Callable[[Any], Any]] = {
        port.name: leaf_picker(env, port.leaf) if port.role == "obs" else port.leaf.pick
        for port in ports
        if port.leaf
    }

    def as_input(port: Port, value: Any) -> np.ndarray:
        with failing_as(f"take the environment's {port.name} as {port.shape}"):
            if port.leaf is None:
                return np.array(value, np.float32)
            return np.array(pickers[port.name](value), port.leaf.dtype).reshape(port.shape)

    def by_input(**by_role: Any) -> dict[str, Any]:
        return {p.name: as_input(p, by_role[p.role]) for p in ports if p.role in by_role}

    before: dict[str, Any] = {}

    def act(obs: Any, **others: Any) -> Any:
        episode = rollout.batch[0]
        starts = episode.length == 0
        action = env.action_space.sample() if starts else episode.action
        before.update(by_input(obs=episode.obs, prev_action=action, prev_reward=episode.reward))
        before.update(by_input(target_return=model.target_return), reset=starts)
        return policy(obs, **others)

    if seed is not None:
        env.action_space.seed(seed)
    rollout = Rollout(model, act, one_after_another(env, seed))
    for step in rollout:
        inputs = before | by_input(action=step.playing[0].action, next_obs=step.playing[0].obs)
        if MASK in step.inputs:
            inputs[MASK] = step.inputs[MASK][0]
        yield inputs
