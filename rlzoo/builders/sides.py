"""Which observation keys the actor reads and which the critic, also in a team of agents."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gymnasium import Space, spaces

from rlzoo.builders.context import BuildContext
from rlzoo.catalog.options.declaration import ObservationKey, under
from rlzoo.catalog.options.families import PolicyOptions
from rlzoo.catalog.options.settings import OptionError, OptionLayer, Settings
from rlzoo.errors import UnfitSpaceError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import MASK, leaves_of
from rlzoo.spaces.ragged import single
from rlzoo.spaces.teams import AGENTS, STATE, mapped

_FORM = f"Dict({AGENTS}=3x30, {STATE}=48), for 3 agents of 30 features and a state of 48"


def with_sides(
    settings: Settings, context: BuildContext, layers: Sequence[OptionLayer]
) -> tuple[Settings, BuildContext]:
    """Settings that list the actor's and the critic's keys, and a context with only those keys.

    If the two read different keys they cannot share an encoder. They get one each, unless one of
    the `layers` states `shared`; then a critic that names no keys reads the actor's.
    """
    options, inputs = settings.groups[""], context.inputs
    if not isinstance(options, PolicyOptions):
        return settings, context
    actor = _listed("actor_reads", options.actor_reads, inputs)
    critic = _listed("critic_reads", options.critic_reads, inputs)
    every = [each.name for each in inputs]
    if options.reads_by_name and (under("policy", inputs) or under("critic", inputs)):
        privileged = under("critic", inputs)
        actor = actor or under("policy", inputs) or [n for n in every if n not in privileged]
        actor = actor or every
        critic = critic or privileged or actor
    if actor is None and critic is None:
        return settings, context

    actor, shared = actor or every, options.shared
    sharing_stated = any("shared" in layer for layer in layers)
    if settings.kinds["critic"] == "none":
        critic = None
    elif shared is False or not sharing_stated:
        critic = critic or every
    elif options.critic_reads is None:
        critic = actor
    if critic and shared is not False and critic != actor:
        if sharing_stated:
            raise OptionError(
                f"the actor reads {', '.join(actor)} and the critic {', '.join(critic)}, so they "
                "cannot share an encoder. Set shared=false.",
                "shared",
            )
        shared = False
        context.note("The critic reads other keys than the actor, so it has its own tower.")
    sides = {"actor_reads": actor, "critic_reads": critic, "shared": shared}
    if options.either_layout:
        unread = set(every) - {*actor, *(critic or ())}
        sides["either_layout"] = [name for name in options.either_layout if name not in unread]
    groups = {**settings.groups, "": options.model_copy(update=sides)}
    return replace(settings, groups=groups), _narrowed(context, actor, critic or [])


def _listed(
    key: str, names: list[str] | None, inputs: Sequence[ObservationKey]
) -> list[str] | None:
    if names is None:
        return None
    if not names:
        raise OptionError(f"{key} names no key. Name one, or leave it on auto for all.", key)
    return list(dict.fromkeys(leaf for name in names for leaf in under(name, inputs, key)))


def _narrowed(context: BuildContext, actor: list[str], critic: list[str]) -> BuildContext:
    for leaf, each in context.leaves.items():
        if each.name not in actor:
            context.note(
                f"Only the critic reads {leaf.key('obs')}, so acting does not need it."
                if each.name in critic
                else f"Nothing reads {leaf.key('obs')} (actor_reads)."
            )
    read = {*actor, *critic}
    return replace(context, leaves={k: v for k, v in context.leaves.items() if v.name in read})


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
    mixes = settings.kinds.get("mixer") == "monotonic"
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
    """Raises unless the space is a Dict of arrays under `agents`, `state` and `action_mask`."""
    keys = set(space.spaces) if isinstance(space, spaces.Dict) else set()
    leaves = leaves_of(space)
    lengths = {leaf.shape[:1] for leaf in leaves if leaf.path[:1] in ((AGENTS,), (MASK,))}
    if AGENTS not in keys:
        fault = f"no {AGENTS}"
    elif others := keys - {AGENTS, STATE, MASK}:
        fault = f"a {shorten(min(map(repr, others)), 40)} that belongs in neither"
    elif not all(leaf.readable for leaf in leaves):
        fault = "a key that is not an array"
    elif not keys - {MASK} <= {leaf.path[0] for leaf in leaves if not leaf.is_mask}:
        fault = "a part with nothing to read"
    elif len(lengths) != 1 or () in lengths:
        fault = f"no first axis that all of {AGENTS} and {MASK} share"
    else:
        return lengths.pop()[0]
    raise UnfitSpaceError(
        f"{name} needs an observation such as {_FORM}, but {shorten(describe(space))} has {fault}."
    )
