"""MAPPO: one actor for all agents, and a critic that reads the state."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from rlzoo.catalog.options.cores import CoreOptions
from rlzoo.catalog.options.encoders import EncoderOptions
from rlzoo.catalog.options.families import AgentOptions
from rlzoo.catalog.options.heads import ValueOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.ports import Port
from rlzoo.contract.returns import Bins, Quantiles
from rlzoo.models.teams.agents import Team, state_encoder
from rlzoo.models.tower import Tower
from rlzoo.nn.context import BuildContext, build_part
from rlzoo.torch_tools.tensors import Inputs, Tensors


class MAPPO(Team):
    """The policy is [..., agents, actions], and `value`, [...], the team's (Yu et al., 2022)."""

    judge = "critic"

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(settings, context)
        self.critic = CentralCritic(settings, context) if self.critic_inputs else None

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        return self._compute(inputs, state, reset, True, self.has_state_in(inputs))

    def compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        return self._compute(inputs, state, reset, *self._sides_for(only))

    def _compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None, acts: bool, judges: bool
    ) -> tuple[Tensors, Tensors]:
        outputs: Tensors = {}
        after: Tensors = {}
        if acts:
            features, after = self.agent(inputs, state, reset)
            outputs = {"features": features} | self.head(features, self.action_mask(inputs), inputs)
        if judges and self.critic is not None:
            estimates, memory = self.critic(inputs, state, reset)
            outputs, after = outputs | estimates, after | memory
        return outputs, self.carried(after, state, reset)

    def _sides_for(self, only: Collection[str]) -> tuple[bool, bool]:
        """Whether these outputs need the actor, and whether the critic."""
        estimates = [port.name for port in self._estimates()]
        return any(n not in estimates for n in only), any(n in estimates for n in only)

    def _estimates(self) -> list[Port]:
        return [] if self.critic is None else self.critic.head.outputs

    def inputs_for(self, only: Collection[str]) -> Collection[str]:
        acts, judges = self._sides_for(only)
        return [*self.acting_inputs() * acts, *self.critic_inputs * judges]

    def declare_outputs(self) -> list[Port]:
        return super().declare_outputs() + self._estimates()

    @property
    def bins(self) -> Bins | None:
        return None if self.critic is None else self.critic.head.bins

    @property
    def quantiles(self) -> Quantiles | None:
        return None if self.critic is None else self.critic.head.quantiles


class CentralCritic(nn.Module, Tower):
    """The state -> estimates of the team's return, through a tower like the actor's."""

    state_prefix = "critic."

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__()
        options = settings.group("critic", ValueOptions)
        encoder = settings.group("encoder", EncoderOptions).for_critic()
        normed = settings.group("", AgentOptions).input_norm
        self.encoder = state_encoder(encoder, context, normed=normed)
        core = options.core_options(settings.group("core", CoreOptions))
        core = core.model_copy(update={"prev_action": False, "prev_reward": False})
        self.build_tower(self.encoder, core, settings, context, options.memory)
        self.head: Any = build_part(options, context, self.width)

    def forward(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        features, after = self.after_encoder(self.encoder(inputs), inputs, state, reset)
        return self.head(features, inputs), after
