"""`factory = "policy"`: encoder -> core -> neck -> head, and a critic."""

from torch import Tensor

from rlzoo.builders.context import BuildContext
from rlzoo.models.policy import stages as table
from rlzoo.models.policy.critic import Critic
from rlzoo.models.zoo_model import ZooModel
from rlzoo.nn.cores.tower import TowerParts, run_core
from rlzoo.nn.encoders.encoder import ObservationEncoder
from rlzoo.nn.heads.head import Head
from rlzoo.torch_tools.tensors import Inputs, Tensors


class Policy(ZooModel):
    """Each part is built from the options of its name, and is None if those leave it out.

    The core is the recurrent part, and the neck an MLP after it. Both are left out by default.
    The critic's head reads the actor's `features`, unless `shared` gives it a tower of its own.
    """

    updates_batch_norms = True

    def __init__(
        self,
        context: BuildContext,
        encoder: ObservationEncoder,
        tower: TowerParts,
        head: Head | None,
        critic: Critic | None,
    ) -> None:
        super().__init__(context)
        self.encoder = encoder
        self.feedback, self.core, self.core_norm, self.neck, self.wiring = tower
        self.head = head
        self.critic = critic

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        encoded = self.encoder(inputs)
        hidden, next_state = run_core(self, encoded, inputs, state, reset)
        features = hidden if self.neck is None else self.neck(hidden)
        outputs = {"features": features}
        if self.head is not None:
            outputs |= self.head(features, self.action_mask(inputs), inputs)
        if self.critic is not None:
            estimates, critic_state = self.critic(encoded, features, inputs, state, reset)
            outputs, next_state = outputs | estimates, next_state | critic_state
        return outputs, next_state

    # `only=`, `for_inference` and the parameter groups
    declare_stages = table.declare_stages
    declare_groups = table.declare_groups
    compute_stages = table.compute_stages
