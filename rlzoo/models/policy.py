"""A policy: encoder, core and heads, which share only a feature width."""

import copy
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError
from rlzoo.nn.context import BuildContext
from rlzoo.nn.cores.core import Core
from rlzoo.nn.cores.feedback import Feedback
from rlzoo.nn.heads.critics import CriticHead
from rlzoo.nn.heads.gaussian import Head
from rlzoo.torch_tools.tensors import Inputs, Tensors, cast, float_reference

CRITIC_STATE = "critic."


@dataclass(frozen=True)
class Trunk:
    """The parts between the observation and a head. A critic lacks those that it shares."""

    width: int
    encoder: nn.Module | None = None
    feedback: Feedback | None = None
    core: Core | None = None
    neck: nn.Module | None = None


class _Tower:
    """A trunk's parts as attributes of the module that mixes this in."""

    def attach(self, trunk: Trunk, prefix: str) -> None:
        self.encoder = trunk.encoder
        self.feedback = trunk.feedback
        self.core = trunk.core
        self.neck = trunk.neck
        shapes = trunk.core.shapes if trunk.core else {}
        self.names = {name: prefix + name for name in shapes}
        self.shapes = {prefix + name: shape for name, shape in shapes.items()}

    def after_encoder(
        self, x: Tensor, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        after: Tensors = {}
        if self.feedback is not None:
            x = self.feedback(x, inputs, reset)
        if self.names and self.core is not None:
            own = {name: cast(state[key], x.dtype) for name, key in self.names.items()}
            x, own = self.core(x, own, reset)
            after = {key: own[name] for name, key in self.names.items()}
        return x if self.neck is None else self.neck(x), after


class Critic(nn.Module, _Tower):
    """Without a trunk, it reads the actor's features; without an encoder, the actor's encoding."""

    def __init__(self, trunk: Trunk | None, head: CriticHead) -> None:
        super().__init__()
        self.shared = trunk is None
        self.attach(trunk or Trunk(0), CRITIC_STATE)
        self.head = head

    def forward(
        self, encoded: Tensor, features: Tensor, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        runs = self.head.can_run(inputs)
        after: Tensors = {}
        if not self.shared and (runs or self.names):
            encoded = encoded if self.encoder is None else self.encoder(inputs)
            features, after = self.after_encoder(encoded, inputs, state, reset)
        return self.head(features, inputs) if runs else {}, after


class Policy(Model, _Tower):
    """Its parts take any leading axes, so one body serves sequences and single steps."""

    reads_mask_leaves = False

    def __init__(
        self, context: BuildContext, trunk: Trunk, head: Head | None, critic: Critic | None
    ) -> None:
        super().__init__(context.obs_space, context.act_space)
        self.attach(trunk, "")
        self.head = head
        self.acts = head is not None
        if head is not None:
            self.layout, self.exploration = head.layout, head.exploration
        self._set_critic(critic)

    def initial_state(self, batch: int) -> Tensors:
        if batch < 1:
            raise RlzooError(f"batch must be at least 1, not {batch}.")
        like = float_reference(self)
        return {name: like.new_zeros(batch, *shape) for name, shape in self.state_shapes().items()}

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.shapes | (self.critic.shapes if self.critic else {})

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.head.noise_shapes() if self.head else {}

    def forward(
        self, inputs: Inputs, state: Inputs | None = None, reset: Tensor | None = None
    ) -> tuple[Tensors, Tensors]:
        return self.one_step(*self.validated(inputs, state, reset), reset)

    def one_step(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        inputs = self.channels_first(inputs)
        encoded = self.encoder(inputs)  # type: ignore[misc]
        features, after = self.after_encoder(encoded, inputs, state, reset)
        outputs = {"features": features}
        if (head := self.head) is not None:
            outputs |= head(features, self.action_mask(inputs), inputs)
        if (critic := self.critic) is not None:
            estimates, critic_after = critic(encoded, features, inputs, state, reset)
            outputs |= estimates
            after |= critic_after
        return outputs, after

    def for_inference(self) -> Self:
        lean = copy.copy(self)
        lean._modules = dict(self._modules)
        lean._set_critic(None)
        lean.recipe = self.recipe and replace(self.recipe, inference_only=True)
        return lean

    def _set_critic(self, critic: Critic | None) -> None:
        self.critic = critic
        self.reads = (self.feedback.reads if self.feedback else ()) + (
            critic.head.reads if critic else ()
        )

    def _optional(self, name: str, inputs: Inputs) -> bool:
        is_action = name.partition(".")[0] == "action"
        if is_action and not any(key.partition(".")[0] == "action" for key in inputs):
            return True
        return super()._optional(name, inputs)
