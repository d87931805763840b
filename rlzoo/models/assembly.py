"""A policy from its options."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from gymnasium import spaces

from rlzoo.catalog.options.cores import CoreOptions, MemoryOptions
from rlzoo.catalog.options.declaration import StackOptions
from rlzoo.catalog.options.factories import PolicyOptions
from rlzoo.catalog.options.heads import CriticOptions, QOptions, StochasticOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.catalog.references import builtin
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.models.policy import Critic, Policy, Trunk
from rlzoo.nn.context import BuildContext
from rlzoo.nn.cores.feedback import Feedback
from rlzoo.nn.encoders.inputs import named_leaves
from rlzoo.nn.heads.gaussian import output_widths, stochastic_layout
from rlzoo.nn.layers.dense import Stack, StackMaker, unless_empty
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import holds_pixels
from rlzoo.spaces.leaves import MASK, Leaf, leaves_of


def build_policy(settings: Settings, context: BuildContext) -> Policy:
    options = settings.group("", PolicyOptions)
    masks = options.mask is True
    context = with_encoder_leaves(context, masks)
    transposable = _transposable(context, options)
    context = replace(
        context, leaves=tuple(transposable.get(leaf, leaf) for leaf in context.leaves)
    )

    encoder = build_part(
        settings, "encoder", context=replace(context, final_width=_final_width(settings, context))
    )
    trunk = _trunk(encoder, encoder.width, settings, context)
    head = build_part(settings, "head", trunk.width, context=context)
    # Left out, the critic is still built without memory, so that its options are checked the same.
    with torch.device("meta") if context.inference_only else nullcontext():
        critic = _critic(trunk, encoder.width, settings, context)
    policy = Policy(context, trunk, head, None if context.inference_only else critic)

    policy.transposable = {leaf.key("obs"): leaf.shape for leaf in transposable.values()}
    policy.mask_leaves = [leaf for leaf in policy.obs_leaves if masks and leaf.is_mask]
    policy.always_masks = options.mask == "input" or bool(policy.mask_leaves)
    _check_masks(policy, context)
    return policy


def build_part(settings: Settings, name: str, *features: int, context: BuildContext | None) -> Any:
    """The part that a group of options describes; None where its kind is `none`."""
    options = settings.groups[name]
    if not options.builder:
        return None
    return builtin(options.builder)(*features, options, *([context] if context else []))


def with_encoder_leaves(context: BuildContext, masks: bool) -> BuildContext:
    """The context with the leaves that feed the encoder, noting those that are left out."""
    leaves = []
    for leaf in leaves_of(context.obs_space):
        if not leaf.readable:
            context.note(
                f"{leaf.key('obs')} is left out, since no network can read "
                f"{shorten(describe(leaf.space), 40)}."
            )
        elif masks and leaf.is_mask:
            context.note(f"{leaf.key('obs')} masks the actions and does not feed the encoder.")
        else:
            leaves.append(leaf)
    if not leaves:
        raise RlzooError(
            f"the observation {shorten(describe(context.obs_space))} leaves the encoder nothing to "
            "read. It needs a Box, Discrete, MultiDiscrete or MultiBinary besides any mask."
        )
    return replace(context, leaves=tuple(leaves))


def _trunk(
    encoder: Any, width: int, settings: Settings, context: BuildContext, memory: bool = True
) -> Trunk:
    options = settings.group("core", CoreOptions)
    feedback = Feedback(width, options, context)
    maker = StackMaker(settings.group("neck", StackOptions))
    core, stand_in = None, []
    width = feedback.width
    if isinstance(options, MemoryOptions):
        if memory:
            core = build_part(settings, "core", width, context=None)
        else:
            stand_in = [torch.nn.Linear(width, options.size)]
        width = options.size
    neck = maker.stack(width)
    neck = Stack.of([*stand_in, *neck], neck.width)
    return Trunk(
        neck.width, encoder, feedback if feedback.reads else None, core, unless_empty(neck)
    )


def _critic(actor: Trunk, encoded: int, settings: Settings, context: BuildContext) -> Critic | None:
    options = settings.groups["critic"]
    if not isinstance(options, CriticOptions):
        return None
    if isinstance(settings.groups["head"], QOptions) and settings.kinds["critic"] == "q":
        raise RlzooError("a Q head and a Q(s, a) critic would both give `q`. Set critic.kind=none.")
    shared = settings.group("", PolicyOptions).shared
    trunk = None
    if shared is not True:
        encoder = None
        if shared is False:
            encoder = build_part(settings, "encoder", context=replace(context, for_critic=True))
            encoded = encoder.width
        trunk = _trunk(encoder, encoded, settings, context, actor.core is None or options.memory)
    return Critic(trunk, build_part(settings, "critic", (trunk or actor).width, context=context))


def _final_width(settings: Settings, context: BuildContext) -> int | None:
    head = settings.groups["head"]
    if isinstance(head, StochasticOptions) and not head.final_linear:
        return sum(output_widths(stochastic_layout(head, context), head))
    return None


def _transposable(context: BuildContext, options: PolicyOptions) -> dict[Leaf, Leaf]:
    """For either_layout: each image, and the same with its smallest axis (the channels) first."""
    images = [leaf for leaf in context.leaves if holds_pixels(leaf) and len(leaf.shape) == 3]
    found = {}
    for leaf in named_leaves("either_layout", options.either_layout or [], images):
        first, middle, last = leaf.shape
        shape = leaf.shape if first == min(leaf.shape) else (last, first, middle)
        found[leaf] = Leaf(leaf.path, spaces.Box(0, 255, shape, leaf.dtype.type))
        context.note(f"{leaf.key('obs')} may come channels first or last; it is read as {shape}.")
    return found


def _check_masks(policy: Policy, context: BuildContext) -> None:
    entries = sum(leaf.size for leaf in policy.mask_leaves)
    if policy.always_masks and policy.acts and not policy.layout.logits:
        raise UnfitSpaceError(
            "a mask needs discrete actions, but the action is "
            f"{shorten(describe(context.act_space))}."
            f"\nSet mask=false to feed {MASK} to the encoder instead."
        )
    if entries and policy.acts and entries != policy.layout.logits:
        raise RlzooError(
            f"the observation's {MASK} has {entries} entries, but the action "
            f"{shorten(describe(context.act_space), 40)} needs {policy.layout.logits}.\n"
            "Give the matching --act, or set mask=false to feed it to the encoder instead."
        )
