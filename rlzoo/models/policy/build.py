"""A Policy from its options, with the variants that a few of them ask for."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from gymnasium import spaces
from torch import Tensor

from rlzoo.builders.context import BuildContext
from rlzoo.builders.convs import filters_for
from rlzoo.builders.cores import build_tower
from rlzoo.builders.encoders import build_encoder
from rlzoo.builders.heads import (
    build_action_value_head,
    build_head,
    build_value_head,
    output_widths,
    stochastic_layout,
)
from rlzoo.catalog.options.cores import CoreOptions
from rlzoo.catalog.options.declaration import Options, named
from rlzoo.catalog.options.encoders import ConvOptions, EncoderOptions
from rlzoo.catalog.options.families import PolicyOptions
from rlzoo.catalog.options.heads import (
    ActionValueOptions,
    CriticOptions,
    HeadOptions,
    QOptions,
    StochasticOptions,
)
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.ports import Port, Ports, by_name
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.models.policy.critic import Critic
from rlzoo.models.policy.network import Policy
from rlzoo.nn.cores.tower import TowerParts, TowerWiring
from rlzoo.nn.encoders.encoder import ObservationEncoder
from rlzoo.nn.heads.critics import CriticHead
from rlzoo.spaces.describe import describe
from rlzoo.spaces.images import layout_of
from rlzoo.spaces.leaves import MASK, Leaf, leaves_of
from rlzoo.torch_tools.tensors import Inputs, Tensors


def build_policy(settings: Settings, context: BuildContext) -> Policy:
    options = settings.group("", PolicyOptions)
    if options.either_layout:
        context = _read_channels_first(options.either_layout, context)
    context = context.reading(options.actor_reads, "actor")

    encoder_options, head_options = settings.groups["encoder"], settings.groups["head"]
    if isinstance(head_options, StochasticOptions) and not head_options.final_linear:
        encoder_options = _ending_in_outputs(encoder_options, head_options, context)
    encoder = build_encoder(encoder_options, context)
    tower = build_tower(encoder, settings.group("core", CoreOptions), settings, context)
    head = critic = None
    if settings.kinds["head"] != "none":
        head = build_head(tower.wiring.width, head_options, context)
    if settings.kinds["critic"] != "none" and not context.inference_only:
        critic = _build_critic(encoder, tower.wiring.width, settings, context)

    detaches = isinstance(head_options, HeadOptions) and head_options.detach
    if options.either_layout or detaches:
        variant = PolicyVariant(context, encoder, tower, head, critic)
        variant.take_either_layout(options.either_layout or [], context)
        if detaches and critic is not None and critic.shared is not False:
            variant.detach = "features" if critic.shared is True else "encoded"
        policy: Policy = variant
    else:
        policy = Policy(context, encoder, tower, head, critic)
    policy.acts = head is not None
    if head is not None:
        policy.use_head(head)
    if critic is not None:
        policy.use_critic(critic.head)
    _bind_masks(policy, options)
    return policy


def _build_critic(
    actor_encoder: ObservationEncoder, features: int, settings: Settings, context: BuildContext
) -> Critic:
    policy, options = settings.group("", PolicyOptions), settings.group("critic", CriticOptions)
    if isinstance(settings.groups["head"], QOptions) and isinstance(options, ActionValueOptions):
        raise RlzooError("a Q head and a Q(s, a) critic would both give `q`. Set critic.kind=none.")
    context = context.reading(policy.critic_reads, "critic")
    encoder, tower = None, TowerParts(None, None, None, None, TowerWiring(features))
    if policy.shared is False:
        actors = settings.groups["encoder"]
        own = actors.for_critic() if isinstance(actors, EncoderOptions) else actors
        encoder = build_encoder(own, context)
    if policy.shared is not True:
        core = options.core_options(settings.group("core", CoreOptions))
        before = actor_encoder if encoder is None else encoder
        tower = build_tower(
            before, core, settings, context, for_critic=True, recurrent=options.memory
        )
    head: CriticHead
    if isinstance(options, ActionValueOptions):
        action = ActionFeatures(ActionLayout(context.act_space), "action")
        head = build_action_value_head(tower.wiring.width, action, options)
    else:
        action, head = None, build_value_head(tower.wiring.width, options)
    return Critic(policy.shared, encoder, tower, head, context.read_inputs, action)


def _bind_masks(policy: Policy, options: PolicyOptions) -> None:
    masks = [leaf for leaf in policy.obs_leaves if leaf.is_mask]
    if options.reads_masks():
        read = [*policy.observation, *(policy.critic.reads if policy.critic else ())]
        policy.leave_out([leaf.key("obs") for leaf in masks if leaf.key("obs") not in read])
        masks = []
    policy.mask_leaves, policy.always_masks = masks, options.mask == "input" or bool(masks)
    entries, logits = sum(leaf.size for leaf in masks), policy.layout.logits
    if policy.always_masks and policy.acts and not logits:
        raise UnfitSpaceError(
            "a mask needs discrete actions, but the action is "
            f"{shorten(describe(policy.act_space))}.\n"
            f"Set mask=false to feed {MASK} to the encoder instead."
        )
    if entries and policy.acts and entries != logits:
        raise RlzooError(
            f"the observation's {MASK} has {entries} entries, but the action "
            f"{shorten(describe(policy.act_space), 40)} needs {logits}.\n"
            "Give the matching --act, or set mask=false to feed it to the encoder instead."
        )


def _ending_in_outputs(encoder: Options, head: StochasticOptions, context: BuildContext) -> Options:
    """RLlib's `no_final_linear`: the encoder's last layer is resized to be the head's output.

    If the encoder has no such layer, building the head raises the error.
    """
    if not isinstance(encoder, EncoderOptions):
        return encoder
    width = sum(output_widths(stochastic_layout(head, context), head))
    if encoder.output_size is not None:
        return encoder.model_copy(update={"output_size": width})
    if encoder.hiddens:
        return encoder.model_copy(update={"hiddens": [*encoder.hiddens[:-1], width]})
    leaf, *others = context.read
    one_image = not others and context.leaves[leaf] in encoder.images_among(context.inputs)
    if type(encoder) is not ConvOptions or encoder.image_hiddens or not one_image:
        return encoder
    layout = layout_of(leaf.shape, encoder.layout)
    *first, last = filters_for(leaf, (layout.height, layout.width), encoder, context)
    rows = [conv.row() for conv in (*first, replace(last, channels=width))]
    return encoder.model_copy(update={"filters": rows, "width": 1.0})


def _read_channels_first(names: list[str], context: BuildContext) -> BuildContext:
    """The context in which the encoder sees these images as the policy hands them to it."""
    candidates = [key for key in context.inputs if key.pixels and key.axes == 3]
    images, leaves = named("either_layout", names, candidates), {}
    for leaf, key in context.leaves.items():
        if key in images:
            first, middle, last = leaf.shape
            shape = leaf.shape if first == min(leaf.shape) else (last, first, middle)
            leaf = Leaf(leaf.path, spaces.Box(0, 255, shape, leaf.dtype.type))
            context.note(
                f"{leaf.key('obs')} may come channels first or last; it is read as {shape}."
            )
        leaves[leaf] = key
    return replace(context, leaves=leaves)


@dataclass(frozen=True)
class EitherLayoutPort(Port):
    """An image that may come channels-first or -last, as SB3's `predict` allows."""

    def arranged(self, value: Tensor) -> Tensor:
        if value.dim() < 3:
            return value
        turned = (value.movedim(-1, -3), value.movedim(-3, -1))
        return next((other for other in turned if other.shape[-3:] == self.shape), value)


class PolicyVariant(Policy):
    """A policy with `head.detach`, or with images that `either_layout` names."""

    detach: Literal["encoded", "features"] | None = None

    def take_either_layout(self, names: list[str], context: BuildContext) -> None:
        """The encoder reads these images with their smallest axis first."""
        keys = context.leaves.items()
        self.images = {leaf.key("obs"): leaf.shape for leaf, key in keys if key.name in names}
        given = {leaf.key("obs"): leaf.shape for leaf in leaves_of(self.obs_space)}
        self.channels_last = [name for name, shape in self.images.items() if shape != given[name]]

    @cached_property
    def input_ports(self) -> Ports:
        return by_name(
            EitherLayoutPort(**vars(port)) if name in self.images else port
            for name, port in super().input_ports.items()
        )

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        return self.compute_stages(self.stages, inputs, state, reset)

    def compute_stages(  # type: ignore[override]
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        inputs = self._channels_first(inputs)
        return super().compute_stages(stages, inputs, state, reset, self.detach)

    def _observe(self, inputs: Inputs) -> None:
        super()._observe(self._channels_first(inputs))

    def _channels_first(self, inputs: Inputs) -> Inputs:
        given = (name for name in self.channels_last if name in inputs)
        return {**inputs, **{name: inputs[name].movedim(-1, -3) for name in given}}
