"""Which leaves of the observation a policy's actor reads, and which its critic."""

from collections.abc import Sequence
from dataclasses import replace

from rlzoo.catalog.options.declaration import ObservationKey, under
from rlzoo.catalog.options.families import PolicyOptions
from rlzoo.catalog.options.settings import OptionError, OptionLayer, Settings
from rlzoo.nn.context import BuildContext


def with_sides(
    settings: Settings, context: BuildContext, layers: Sequence[OptionLayer]
) -> tuple[Settings, BuildContext]:
    """Settings that list each side's leaves, and a context without those that neither reads.

    Sides that read different leaves cannot share an encoder. They get one each, unless one of the
    `layers` states `shared`; then a critic that names no leaves reads the actor's.
    """
    options, inputs = settings.groups[""], context.inputs
    if not isinstance(options, PolicyOptions):
        return settings, context
    actor = _listed("actor_reads", options.actor_reads, inputs)
    critic = _listed("critic_reads", options.critic_reads, inputs)
    every = [found.name for found in inputs]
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
        context.note("The critic reads other leaves than the actor, so it has its own tower.")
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
        raise OptionError(f"{key} names no leaf. Name one, or leave it on auto for all.", key)
    return list(dict.fromkeys(leaf for name in names for leaf in under(name, inputs, key)))


def _narrowed(context: BuildContext, actor: list[str], critic: list[str]) -> BuildContext:
    for leaf, found in context.leaves.items():
        if found.name not in actor:
            context.note(
                f"Only the critic reads {leaf.key('obs')}, so acting does not need it."
                if found.name in critic
                else f"Nothing reads {leaf.key('obs')} (actor_reads)."
            )
    read = {*actor, *critic}
    return replace(context, leaves={k: v for k, v in context.leaves.items() if v.name in read})
