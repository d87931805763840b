"""MAPPO: one actor for all agents, and a critic that reads the global state."""

from collections.abc import Collection, Mapping

from torch import Tensor

from rlzoo.builders.context import BuildContext
from rlzoo.builders.cores import build_tower
from rlzoo.builders.heads import build_value_head
from rlzoo.catalog.options.cores import CoreOptions
from rlzoo.catalog.options.encoders import EncoderOptions
from rlzoo.catalog.options.families import AgentOptions
from rlzoo.catalog.options.heads import ValueOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.models.agents import Team, state_encoder
from rlzoo.models.zoo_model import Stage, TrainingStage
from rlzoo.nn.cores.tower import Tower
from rlzoo.torch_tools.tensors import Inputs, Tensors


class MAPPO(Team):
    """Multi-agent PPO (Yu et al., 2022).

    policy = head(agent(obs)), as [..., agents, actions]   value = critic(state), as [...]
    """

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(settings, context)
        self.critic: CentralCritic | None = None
        if self.global_state and not context.inference_only:
            self.critic = CentralCritic(settings, context)
            self.use_critic(self.critic.head)

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        outputs: Tensors = {}
        next_state: Tensors = {}
        if "agents" in stages:
            outputs["features"], next_state = self.agent(inputs, state, reset)
        if "head" in stages:
            outputs |= self.head(outputs["features"], self.action_mask(inputs), inputs)
        if "critic" in stages and self.critic is not None:
            estimates, critic_state = self.critic(inputs, state, reset)
            outputs, next_state = outputs | estimates, next_state | critic_state
        return outputs, next_state

    def declare_stages(self) -> dict[str, Stage]:
        table = super().declare_stages()
        if (critic := self.critic) is not None:
            state = [*critic.wiring.state.values()]
            table["critic"] = TrainingStage(
                critic.head.outputs, reads=self.global_state, state=state, parts=["critic"]
            )
        return table

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "actor", "critic": "critic"}


class CentralCritic(Tower):
    """The global state -> the team's value, through an encoder and a core like the actor's."""

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        options = settings.group("critic", ValueOptions)
        reading = settings.group("encoder", EncoderOptions).for_critic()
        encoder = state_encoder(
            reading, context, normed=settings.group("", AgentOptions).input_norm
        )
        core = options.core_options(settings.group("core", CoreOptions))
        core = core.model_copy(update={"prev_action": False, "prev_reward": False})
        tower = build_tower(
            encoder, core, settings, context, for_critic=True, recurrent=options.memory
        )
        super().__init__(encoder, tower)
        self.head = build_value_head(tower.wiring.width, options)

    def forward(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        features, next_state = self.features(None, inputs, state, reset)
        return self.head(features), next_state
