"""A team's observation as one of its agents sees it."""

from dataclasses import replace
from typing import Any

from gymnasium import Space, spaces

from rlzoo.catalog.options.settings import Settings
from rlzoo.errors import UnfitSpaceError, shorten
from rlzoo.nn.context import BuildContext
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import MASK, leaves_of
from rlzoo.spaces.ragged import single
from rlzoo.spaces.teams import AGENTS, STATE, mapped

_FORM = f"Dict({AGENTS}=3x30, {STATE}=48), for 3 agents of 30 features and a state of 48"


def one_agents_view(settings: Settings, context: BuildContext) -> BuildContext:
    """The encoders' context: `agents` without its first axis, and the state if a part reads it."""
    whole, name = context.obs_space, context.name
    agents = count_agents(whole, name)
    assert isinstance(whole, spaces.Dict)
    parts = {AGENTS: mapped(whole[AGENTS], single)}
    context.note(
        f"obs.{AGENTS} has a row for each of {agents:,} agents, which share one network. The "
        "action space is one agent's."
    )
    mixes = getattr(settings.groups.get("mixer"), "reads_state", False)
    if mixes or settings.kinds.get("critic", "none") != "none":
        if STATE not in whole.spaces:
            raise UnfitSpaceError(
                f"{name} needs a {STATE} to train on, as in {_FORM}, but the observation is "
                f"{shorten(describe(whole))}."
            )
        parts[STATE] = whole[STATE]
        context.note(f"Only training reads obs.{STATE}, so acting does not need it.")
    elif STATE in whole.spaces:
        context.note(f"Nothing reads obs.{STATE}.")
    return replace(context, obs_space=spaces.Dict(parts), team_space=whole)


def count_agents(space: Space[Any], name: str) -> int:
    """Refuses all but a Dict of arrays under `agents`, `state` and `action_mask`."""
    keys = set(space.spaces) if isinstance(space, spaces.Dict) else set()
    leaves = leaves_of(space)
    rows = {leaf.shape[:1] for leaf in leaves if leaf.path[:1] in ((AGENTS,), (MASK,))}
    if AGENTS not in keys:
        fault = f"no {AGENTS}"
    elif others := keys - {AGENTS, STATE, MASK}:
        fault = f"a {shorten(min(map(repr, others)), 40)} that belongs in neither"
    elif not all(leaf.readable for leaf in leaves):
        fault = "a leaf that is no array"
    elif not keys - {MASK} <= {leaf.path[0] for leaf in leaves if not leaf.is_mask}:
        fault = "a part with nothing to read"
    elif len(rows) != 1 or () in rows:
        fault = f"no first axis that all of {AGENTS} and {MASK} share"
    else:
        return rows.pop()[0]
    raise UnfitSpaceError(
        f"{name} needs an observation such as {_FORM}, but {shorten(describe(space))} has {fault}."
    )
