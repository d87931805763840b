"""A policy: encoder -> core -> neck -> head, and a critic. Parts share only a feature width."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, Self

from torch import Tensor, nn

from rlzoo.catalog.options.cores import CoreOptions
from rlzoo.catalog.options.declaration import Options
from rlzoo.catalog.options.families import PolicyOptions
from rlzoo.catalog.options.heads import CriticOptions, HeadOptions, QOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.ports import Port, Ports, by_name, output, with_role
from rlzoo.contract.returns import Bins, Quantiles
from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.models.tower import Tower
from rlzoo.models.two_sided import TwoSided
from rlzoo.nn.context import BuildContext, build_part
from rlzoo.nn.layers.renorm import BATCH_STATISTICS, renormalises
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import MASK
from rlzoo.torch_tools.tensors import Inputs, Tensors


class Policy(TwoSided, Tower):
    optional_reads = ("action",)
    reads_mask_leaves = False
    #: Whether the policy's gradients stop at what it shares with the critic.
    detaches = False

    def __init__(self, encoder: Options, settings: Settings, context: BuildContext) -> None:
        super().__init__(context.obs_space, context.act_space)
        self.encoder: Any = build_part(encoder, context)
        self.build_tower(self.encoder, settings.group("core", CoreOptions), settings, context)
        self.head = build_part(settings.groups["head"], context, self.width)
        has_critic = settings.kinds["critic"] != "none" and not context.inference_only
        self.critic = Critic(self, settings, context) if has_critic else None

        head = settings.groups["head"]
        if self.critic and self.critic.encoder is None and isinstance(head, HeadOptions):
            self.detaches = head.detach
        self.acts = self.head is not None
        if self.acts:
            self.layout, self.exploration = self.head.layout, self.head.exploration
        self.reads = self.feedback_reads + (self.critic.head.reads if self.critic else ())
        self._bind_masks(settings.group("", PolicyOptions))
        self.critic_inputs = self.critic.own_inputs if self.critic else ()
        read = {leaf.key("obs") for leaf in (*context.read, *self.mask_leaves)}
        self.actor_inputs = tuple(leaf.key("obs") for leaf in context.read)
        self._leave_out({f.key("obs") for f in self.obs_leaves} - read - {*self.critic_inputs})
        if renormalises(self):
            context.note(BATCH_STATISTICS.format("batch renormalisation"))

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        return self._compute(inputs, state, reset, self.head, self.critic)

    def compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        head, critic, tower = self._parts_for(only)
        results, after = self._compute(inputs, state, reset, head, critic, tower)
        return results, self.carried(after, state, reset)

    def _compute(
        self,
        inputs: Inputs,
        state: Inputs,
        reset: Tensor | None,
        head: Any,
        critic: "Critic | None",
        tower: bool = True,
    ) -> tuple[Tensors, Tensors]:
        encoded = features = None
        results: Tensors = {}
        after: Tensors = {}
        if tower or (critic is not None and critic.encoder is None):
            encoded = self.encoder(inputs)
        if tower and encoded is not None:
            parted = self.detaches and self.critic is not None and not self.critic.shared
            own = encoded.detach() if parted else encoded
            features, after = self.after_encoder(own, inputs, state, reset)
            results["features"] = features
            if head is not None:
                own = features.detach() if self.detaches and not parted else features
                results |= head(own, self.action_mask(inputs), inputs)
        if critic is not None:
            shared = features if critic.shared else encoded
            if self.detaches and shared is not None and critic.head.judges_policy(inputs):
                shared = shared.detach()
            estimates, critic_after = critic(shared, inputs, state, reset)
            results |= estimates
            after |= critic_after
        return results, after

    def _parts_for(self, only: Collection[str]) -> "tuple[Any, Critic | None, bool]":
        """The head and the critic if they are needed, and whether the actor's tower is."""
        head, critic = self.head, self.critic
        acts = head is not None and any(port.name in only for port in head.outputs)
        if critic is not None and not any(port.name in only for port in critic.head.outputs):
            critic = None
        tower = acts or "features" in only or (critic is not None and critic.shared)
        return head if acts else None, critic, tower

    def inputs_for(self, only: Collection[str]) -> Collection[str]:
        _, critic, tower = self._parts_for(only)
        names = [*self.actor_inputs] if tower else []
        roles = self.feedback_reads if tower else ()
        if critic is not None:
            names += critic.leaf_inputs
            roles += critic.head.reads + (() if critic.shared else critic.feedback_reads)
        return names + [port.name for port in with_role(self.input_ports, *roles)]

    def declare_groups(self) -> Mapping[str, str]:
        if self.critic is None or self.critic.encoder is not None:
            return {"": "actor", "critic": "critic"}
        tower = "shared" if self.critic.shared else "actor"
        return {"": tower, "encoder": "shared", "head": "actor", "critic": "critic"}

    @property
    def bins(self) -> Bins | None:
        """What makes the targets of a critic over bins, or of a C51 head."""
        return self._of_estimator("bins")  # type: ignore[no-any-return]

    @property
    def quantiles(self) -> Quantiles | None:
        """What makes the targets of a critic, or a head, with fixed quantiles."""
        return self._of_estimator("quantiles")  # type: ignore[no-any-return]

    def _of_estimator(self, name: str) -> Any:
        heads = (self.critic and self.critic.head, self.head)
        return next(filter(None, (getattr(head, name, None) for head in heads)), None)

    def for_inference(self) -> Self:
        lean = self._without("critic")
        lean.reads, lean.critic_inputs = self.feedback_reads, ()
        lean._leave_out(set(self.critic_inputs))
        return lean

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.head.noise_shapes() if self.head else {}

    @cached_property
    def state_ports(self) -> Ports:
        critics = self.critic.memory_ports(acting=False) if self.critic else []
        return by_name([*self.memory_ports(acting=True), *critics])

    def declare_outputs(self) -> list[Port]:
        heads = (self.head, self.critic and self.critic.head)
        features = output("features", self.width, acting=not self.acts)
        return [features, *(port for head in heads if head for port in head.outputs)]

    def _bind_masks(self, options: PolicyOptions) -> None:
        self.mask_leaves = [f for f in self.obs_leaves if f.is_mask and not options.reads_masks()]
        self.always_masks = options.mask == "input" or bool(self.mask_leaves)
        entries = sum(leaf.size for leaf in self.mask_leaves)
        if self.always_masks and self.acts and not self.layout.logits:
            raise UnfitSpaceError(
                "a mask needs discrete actions, but the action is "
                f"{shorten(describe(self.act_space))}.\n"
                f"Set mask=false to feed {MASK} to the encoder instead."
            )
        if entries and self.acts and entries != self.layout.logits:
            raise RlzooError(
                f"the observation's {MASK} has {entries} entries, but the action "
                f"{shorten(describe(self.act_space), 40)} needs {self.layout.logits}.\n"
                "Give the matching --act, or set mask=false to feed it to the encoder instead."
            )


class Critic(nn.Module, Tower):
    """It reads the actor's features, or has a tower of its own, with or without an encoder."""

    state_prefix = "critic."

    def __init__(self, actor: Policy, settings: Settings, context: BuildContext) -> None:
        super().__init__()
        options = settings.group("critic", CriticOptions)
        if isinstance(settings.groups["head"], QOptions) and settings.kinds["critic"] == "q":
            raise RlzooError(
                "a Q head and a Q(s, a) critic would both give `q`. Set critic.kind=none."
            )
        policy = settings.group("", PolicyOptions)
        self.shared = policy.shared is True
        actors, context = context.read, context.reading(policy.critic_reads, "critic")
        self.leaf_inputs = tuple(leaf.key("obs") for leaf in context.read)
        self.own_inputs = tuple(leaf.key("obs") for leaf in context.read if leaf not in actors)
        own: Any = settings.groups["encoder"]
        self.encoder = build_part(own.for_critic(), context) if policy.shared is False else None
        if not self.shared:
            core = options.core_options(settings.group("core", CoreOptions))
            self.build_tower(self.encoder or actor.encoder, core, settings, context, options.memory)
        self.head = build_part(options, context, actor.width if self.shared else self.width)

    def forward(
        self, features: Any, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        """`features` are the last that it shares with the actor, if it shares any."""
        runs = self.head.can_run(inputs) and all(name in inputs for name in self.own_inputs)
        after: Tensors = {}
        # Its memory advances also on the steps for which no estimate can be made.
        if not self.shared and (runs or self.state_keys):
            encoded = features if self.encoder is None else self.encoder(inputs)
            features, after = self.after_encoder(encoded, inputs, state, reset)
        return self.head(features, inputs) if runs else {}, after
