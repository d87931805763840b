"""A PettingZoo parallel environment as one Gymnasium environment."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.leaves import MASK, Leaf, assemble, leaves_of
from rlzoo.spaces.ragged import repeated
from rlzoo.spaces.teams import AGENTS, STATE, mapped, shared_action, stacked_observations

# Where PettingZoo's environments put the rest of an observation that has a mask.
_BESIDE_MASK = ({MASK, "observation"}, {MASK, "obs"})


def has_agents(env: Any) -> bool:
    """Whether it has one of PettingZoo's interfaces, whose spaces are methods."""
    return callable(getattr(env, "observation_space", None)) and hasattr(env, "step")


def team_size(env: Any) -> tuple[int, ...]:
    """(N,) for an environment of N agents, and () for one of a single agent."""
    return (len(env.names),) if isinstance(env, TeamEnv) else ()


def one_action(env: Any) -> Space[Any]:
    """The action space that a model for this environment is built with."""
    space: Space[Any] = env.agent_action_space if isinstance(env, TeamEnv) else env.action_space
    return space


class TeamEnv(gymnasium.Env[Any, Any]):
    """Turns `env`, a PettingZoo parallel environment, into one Gymnasium environment.

    It observes Dict(agents, state), and takes an action with a row for each possible agent.
    An agent that is not in the game observes zeros, and its action is dropped. The reward is the
    sum of the agents', and the episode ends when none is left. `info` has a row for each agent in
    `active`, `rewards` and, where the environment gives masks, `action_mask`.

        env = rlzoo.TeamEnv(mpe2.simple_spread_v4.parallel_env())
        model = rlzoo.create_model("mappo", env.observation_space, env.agent_action_space)
    """

    def __init__(self, env: Any) -> None:
        if hasattr(env, "agent_iter"):
            raise RlzooError(
                "its agents take turns (PettingZoo's AEC interface), and rlzoo plays agents that "
                "act at once. Name its parallel_env, or convert it with aec_to_parallel."
            )
        if not has_agents(env) or not len(getattr(env, "possible_agents", ())):
            raise RlzooError(
                "expected a PettingZoo parallel environment that lists its possible_agents, not "
                f"{type(env).__name__}."
            )
        self.env, self.names = env, list(env.possible_agents)
        observed = {name: env.observation_space(name) for name in self.names}
        self.agent_action_space = shared_action({n: env.action_space(n) for n in self.names})
        self.action_space = mapped(self.agent_action_space, partial(repeated, count=len(observed)))
        rows = stacked_observations(observed)
        #: The key of an agent's observation that holds all but the mask, if one does.
        self._inner = None
        if isinstance(rows, spaces.Dict) and MASK in rows.spaces:
            rest = {key: space for key, space in rows.spaces.items() if key != MASK}
            self._inner = min(rest) if set(rows.spaces) in _BESIDE_MASK else None
            rows = spaces.Dict(rest) if self._inner is None else rest[self._inner]
        self._rows, self._leaves = rows, leaves_of(rows)
        self._actions = leaves_of(self.agent_action_space)
        own = self._state_space()
        #: Whether the state is the environment's own, and not the agents' observations once more.
        self.has_state = own is not None
        self.observation_space = spaces.Dict(
            {AGENTS: rows, STATE: mapped(rows, _joined) if own is None else own}
        )
        self._state: Any = None
        self.metadata = getattr(env, "metadata", self.metadata)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        given = {} if options is None else {"options": options}
        observed, infos = self.env.reset(seed=seed, **given)
        self._active = set(self.env.agents)
        return self._observation(observed), self._info(observed, infos, {})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = {
            name: self._action_of(row, action)
            for row, name in enumerate(self.names)
            if name in self._active
        }
        observed, rewards, terminated, truncated, infos = self.env.step(actions)
        # Some environments list an agent for one more step after its end.
        self._active = {n for n in self.env.agents if not (terminated.get(n) or truncated.get(n))}
        over = not self._active
        timed_out = over and any(truncated.values())
        info = self._info(observed, infos, rewards)
        reward = float(info["rewards"].sum())
        return self._observation(observed), reward, over and not timed_out, timed_out, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _state_space(self) -> Space[Any] | None:
        if not hasattr(self.env, "state"):
            return None
        self.env.reset()
        try:
            state = self.env.state()
        except NotImplementedError:
            return None
        if isinstance(space := getattr(self.env, "state_space", None), Space):
            return space
        if state is None:
            return None
        if (array := np.asarray(state)).dtype.kind not in "biuf":
            raise RlzooError("its state() is no array of numbers. Give it a state_space.")
        return spaces.Box(-np.inf, np.inf, array.shape)

    def _action_of(self, row: int, action: Any) -> Any:
        own = {}
        for leaf in self._actions:
            rows = np.asarray(leaf.pick(action))
            if rows.shape != (shape := (len(self.names), *leaf.shape)):
                raise RlzooError(
                    f"{leaf.key('action')} has shape {rows.shape}, but a row for each agent makes "
                    f"{shape}."
                )
            own[leaf.path] = rows[row]
        return assemble(self.agent_action_space, own.__getitem__)

    def _observation(self, observed: Mapping[Any, Any]) -> dict[str, Any]:
        arrays = {leaf.path: self._stacked(leaf, observed) for leaf in self._leaves}
        if not self.has_state:
            self._state = assemble(self._rows, lambda path: arrays[path].flatten())
        elif self._active:
            self._state = self._own_state()
        else:
            # Not every environment has a state once its last agent has left.
            with suppress(LookupError, ValueError, AssertionError):
                self._state = self._own_state()
        return {AGENTS: assemble(self._rows, arrays.__getitem__), STATE: self._state}

    def _own_state(self) -> Any:
        assert isinstance(self.observation_space, spaces.Dict)
        space, state = self.observation_space[STATE], self.env.state()
        arrays = {leaf.path: np.array(leaf.pick(state), leaf.dtype) for leaf in leaves_of(space)}
        return assemble(space, arrays.__getitem__)

    def _stacked(self, leaf: Leaf, observed: Mapping[Any, Any]) -> np.ndarray:
        blank = leaf.bounds[0] if leaf.categorical else np.clip(0, *leaf.bounds)
        rows = np.array(blank, leaf.dtype)
        for row, name in enumerate(self.names):
            if (own := observed.get(name)) is not None:
                value = np.asarray(leaf.pick(own if self._inner is None else own[self._inner]))
                if value.shape != leaf.shape[1:]:
                    raise RlzooError(
                        f"{shorten(name, 40)} observes an array of shape {value.shape}, but its "
                        f"space has {leaf.shape[1:]}."
                    )
                rows[row] = value
        return rows

    def _info(
        self, observed: Mapping[Any, Any], infos: Mapping[Any, Any], rewards: Mapping[Any, Any]
    ) -> dict[str, Any]:
        info = {
            "active": np.array([name in self._active for name in self.names]),
            "rewards": np.array([rewards.get(name, 0) for name in self.names], float),
        }
        masks = {
            row: _flags(source[MASK])
            for row, name in enumerate(self.names)
            for source in (infos.get(name), observed.get(name))
            if name in self._active and isinstance(source, Mapping) and source.get(MASK) is not None
        }
        if masks:
            free = np.ones_like(next(iter(masks.values())))
            info[MASK] = np.stack([masks.get(row, free) for row in range(len(self.names))])
        return info


def _flags(mask: Any) -> np.ndarray:
    """Gymnasium's mask of a MultiDiscrete action is a tuple, with an array for each entry."""
    parts = mask if isinstance(mask, tuple) else [mask]
    return np.concatenate([np.ravel(part) for part in parts]).astype(bool)


def _joined(rows: Space[Any]) -> Space[Any]:
    kind: Any = np.dtype(rows.dtype).type
    if isinstance(rows, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(rows.nvec.ravel(), kind, start=rows.start.ravel())
    low, high = (bound.ravel() for bound in Leaf((), rows).bounds)
    return spaces.Box(low, high, low.shape, kind)
