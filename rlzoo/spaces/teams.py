"""The spaces of a team: what its agents observe, as arrays with a row for each."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf, leaves_of
from rlzoo.spaces.ragged import repeated

AGENTS, STATE = "agents", "state"


def mapped(space: Space[Any], change: Callable[..., Space[Any]], *others: Any) -> Space[Any]:
    """Apply `change` to each leaf of `space`, together with the same leaf of the `others`."""
    if isinstance(space, spaces.Dict):
        keyed = space.spaces.items()
        return spaces.Dict({k: mapped(s, change, *(o[k] for o in others)) for k, s in keyed})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(mapped(s, change, *(o[i] for o in others)) for i, s in enumerate(space))
    return change(space, *others)


def stacked_observations(by_agent: Mapping[Any, Space[Any]]) -> Space[Any]:
    """One space with a row for each agent. They may differ only in the bounds of a Box."""
    _require_alike(by_agent, "observation", lambda space: list(map(_form, leaves_of(space))))
    first, *others = by_agent.values()
    return mapped(first, _stacked, *others)


def shared_action(by_agent: Mapping[Any, Space[Any]]) -> Space[Any]:
    _require_alike(by_agent, "action", lambda space: space)
    return next(iter(by_agent.values()))


def _require_alike(
    by_agent: Mapping[Any, Space[Any]], kind: str, form: Callable[[Space[Any]], object]
) -> None:
    (first, usual), *others = by_agent.items()
    if not all(leaf.readable for leaf in leaves_of(usual)):
        raise RlzooError(
            f"the {kind} of {shorten(first, 40)} is {shorten(describe(usual))}, but an agent's "
            "must be made of Box, Discrete, MultiDiscrete and MultiBinary."
        )
    for agent, space in others:
        if form(space) != form(usual):
            raise RlzooError(
                f"the agents share one network, so they need the same {kind} space, but "
                f"{shorten(first, 40)} has {shorten(describe(usual))} and {shorten(agent, 40)} has "
                f"{shorten(describe(space))}.\nPad them to one size with a wrapper, such as "
                f"--wrap supersuit:{_PADDING[kind]}."
            )


_PADDING = {"observation": "pad_observations_v0", "action": "pad_action_space_v0"}


def _form(leaf: Leaf) -> tuple[object, ...]:
    return leaf.path, (leaf.shape, leaf.dtype) if leaf.continuous else leaf.space


def _stacked(*rows: Any) -> Space[Any]:
    if not isinstance(rows[0], spaces.Box):
        return repeated(rows[0], len(rows))
    low, high = np.stack([row.low for row in rows]), np.stack([row.high for row in rows])
    return spaces.Box(low, high, low.shape, low.dtype.type)
