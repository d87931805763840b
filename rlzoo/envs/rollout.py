"""A policy playing several environments at once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.contract.model import Model
from rlzoo.contract.ports import acting_leaves
from rlzoo.data.stream import is_recurrent
from rlzoo.envs.adapters import Env, failing_as
from rlzoo.envs.teams import one_action, team_size
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.spaces.leaves import MASK, Leaf, PaddedLeaf, assemble, forms_of, holds_just, leaves_of


class BatchPolicy(Protocol):
    """Takes a batch of observations and returns a batch of actions, as an Actor does."""

    def __call__(self, obs: Any, *, reset: Any, mask: Any, reward: Any) -> Any: ...


@dataclass(slots=True, eq=False)
class Episode:
    """An episode in progress. `action`, `reward`, `obs` and `info` are those of its latest step."""

    env: Env
    #: What the environment is reset with. None goes on with its generator.
    seed: int | None
    obs: Any = None
    info: dict[str, Any] = field(default_factory=dict)
    action: Any = None
    reward: float = 0.0
    total_reward: float = 0.0
    length: int = 0
    terminated: bool = False
    #: Whether a limit ended it. An episode that terminates on its last allowed step is not.
    truncated: bool = False

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    def start(self) -> None:
        with failing_as(f"reset the environment{self._with_seed()}"):
            self.obs, self.info = self.env.reset(seed=self.seed)

    def step(self, action: Any) -> bool:
        """Returns whether the episode has ended."""
        try:
            self.obs, reward, terminated, truncated, self.info = self.env.step(action)
            self.reward = float(reward)
        except (Exception, SystemExit):
            # Wording the action takes longer than many a step, so it waits for a failure.
            where = f"at step {self.length + 1:,} of an episode{self._with_seed()}"
            with failing_as(f"step the environment with the action {shorten(action)}, {where}"):
                raise
        self.action = action
        self.total_reward += self.reward
        self.length += 1
        if terminated or truncated:
            self.terminated, self.truncated = bool(terminated), not terminated
            return True
        return False

    def _with_seed(self) -> str:
        return "" if self.seed is None else f" with seed {self.seed}"


class BatchStep(NamedTuple):
    """One step of all environments."""

    #: What the policy saw, as [batch, ...] by input: observations, and any mask.
    inputs: dict[str, np.ndarray]
    #: The episodes that took the step, by their place in the batch. It changes at the next step.
    playing: dict[int, Episode]
    #: Those of them that it ended.
    ended: list[Episode]


class Rollout:
    """Iterating over it plays episodes, one step of all of them at a time.

    `next_episode(place)` gives the episode that takes a free place in the batch, or None to leave
    that place empty from then on. The policy always gets a full batch, in which empty places
    repeat another episode. An action mask in `info`, or from `action_masks()`, is obeyed.
    """

    def __init__(
        self,
        model: Model,
        policy: BatchPolicy,
        next_episode: Callable[[int], Episode | None],
        batch: int = 1,
        max_steps: int | None = None,
    ) -> None:
        self._model, self._policy, self._next_episode = model, policy, next_episode
        self._size, self._max_steps = batch, max_steps
        self._leaves = acting_leaves(model.input_ports)
        self._has_state = is_recurrent(model) or bool(model.chunk_length)
        # A trained policy that never masked must act as it was trained to. Teams always mask.
        masks = model.always_masks or not model.loaded or model.layout.agents
        self._masks = bool(masks and model.layout.logits)
        self._playing: dict[int, Episode] = {}
        #: The episode behind each element of the policy's batch.
        self.batch: list[Episode] = []

    def __iter__(self) -> Iterator[BatchStep]:
        self._fill(list(range(self._size)))
        if not self._playing:
            return
        pickers = [leaf_picker(self.batch[0].env, leaf) for leaf in self._leaves]
        while self._playing:
            inputs = {
                leaf.key("obs"): self._stacked(leaf, pick)
                for leaf, pick in zip(self._leaves, pickers, strict=True)
            }
            if self._masks and (mask := self._mask()) is not None:
                inputs[MASK] = mask
            actions, free = self._act(inputs), []
            for place, episode in self._playing.items():
                if episode.step(actions[place]):
                    free.append(place)
                elif episode.length == self._max_steps:
                    episode.truncated = True
                    free.append(place)
            yield BatchStep(inputs, self._playing, [self._playing[place] for place in free])
            if free:
                self._fill(free)

    def _fill(self, free: list[int]) -> None:
        for place in free:
            self._playing.pop(place, None)
            if (episode := self._next_episode(place)) is not None:
                episode.start()
                self._playing[place] = episode
        if self._playing:
            other = next(iter(self._playing.values()))
            self.batch = [self._playing.get(place, other) for place in range(self._size)]

    def _stacked(self, leaf: Leaf, pick: Callable[[Any], Any]) -> np.ndarray:
        """A copy, since an environment may write each observation over the last."""
        try:
            values = np.array([pick(episode.obs) for episode in self.batch])
            return values.reshape(self._size, *leaf.shape)
        except Exception:
            with failing_as(f"take the environment's {leaf.key('obs')} as {leaf.shape}"):
                raise

    def _mask(self) -> np.ndarray | None:
        masks = [_mask_of(episode, self._model) for episode in self.batch]
        if all(mask is None for mask in masks):
            return None
        everything = np.ones(self._model.layout.mask_shape, bool)
        return np.array([everything if mask is None else mask for mask in masks], bool)

    def _act(self, inputs: dict[str, np.ndarray]) -> Any:
        """The action for each element of the batch, nested as the action space is."""
        model, reset, reward = self._model, None, None
        if self._has_state:
            reset = np.array([episode.length == 0 for episode in self.batch])
            reward = np.array([episode.reward for episode in self.batch])
        by_path = {leaf.path: inputs[leaf.key("obs")] for leaf in self._leaves}
        obs = assemble(model.obs_space, by_path.get)
        actions = self._policy(obs, reset=reset, mask=inputs.get(MASK), reward=reward)
        if isinstance(actions, np.ndarray):
            return actions
        parts = {leaf.path: leaf.pick(actions) for leaf in model.layout.leaves}
        return {
            place: assemble(model.act_space, {p: x[place] for p, x in parts.items()}.__getitem__)
            for place in self._playing
        }


def one_after_another(env: Env, seed: int | None) -> Callable[[int], Episode]:
    """For a Rollout of one environment, in which only the first episode is seeded."""
    seeds = iter([seed])
    return lambda place: Episode(env, next(seeds, None))


def random_policy(model: Model, env: Env) -> BatchPolicy:
    """For a batch of one: uniform actions from `env.action_space`, among those that are legal."""
    layout = model.layout

    def act(obs: Any, *, reset: Any, mask: Any, reward: Any) -> Any:
        sample = env.action_space.sample()
        action = {leaf.path: np.asarray(leaf.pick(sample))[None] for leaf in layout.leaves}
        masks = {leaf.key("obs"): torch.tensor(leaf.pick(obs)) for leaf in model.mask_leaves}
        if mask is not None:
            masks[MASK] = torch.tensor(mask)
        if layout.logits and (legal := model.action_mask(masks)) is not None:
            logits = layout.masked(torch.zeros(legal.shape), legal)
            means = torch.zeros(1, *layout.agents, layout.means)
            dist = ActionDistribution(layout, {"logits": logits, "mean": means, "log_std": means})
            seed = int(env.action_space.np_random.integers(2**62))
            sample = dist.sample(torch.Generator().manual_seed(seed))
            action |= {f.path: f.pick(sample).numpy() for f in layout.leaves if not f.continuous}
        return assemble(model.act_space, action.__getitem__)

    return act


def suits(model: Model, env: Env) -> bool:
    """Whether the environment has the model's actions, and its observations or its actor's."""
    require_same_agents(model, env)
    observed = gives_all(model, env) or holds_just(
        env.observation_space, acting_leaves(model.input_ports)
    )
    return observed and forms_of(model.act_space) == forms_of(one_action(env))


def require_same_agents(model: Model, env: Env) -> None:
    """Raise for a model of one agent in an environment of several, and the other way round."""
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


def leaf_picker(env: Env, leaf: Leaf) -> Callable[[Any], Any]:
    """How to find a leaf in the environment's observation, which may be that leaf alone."""
    is_alone = not leaves_of(env.observation_space)[0].path and not isinstance(leaf, PaddedLeaf)
    return (lambda obs: obs) if is_alone else leaf.pick


def _mask_of(episode: Episode, model: Model) -> np.ndarray | None:
    mask, env, layout = episode.info.get(MASK), episode.env, model.layout
    if mask is None and model.always_masks and env.has_wrapper_attr("action_masks"):
        mask = env.get_wrapper_attr("action_masks")()
    if not isinstance(mask, list | np.ndarray):
        return None
    if np.size(mask) == math.prod(layout.mask_shape):
        return np.reshape(mask, layout.mask_shape)
    if layout.agents:
        raise RlzooError(
            f"an agent's {MASK} has {np.shape(mask)[-1]:,} flags, but its action has "
            f"{layout.logits:,} choices."
        )
    return None
