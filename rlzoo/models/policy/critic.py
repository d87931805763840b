"""A policy's critic, and how much of the actor it shares."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from rlzoo.contract.actions import ActionFeatures
from rlzoo.nn.cores.tower import Tower, TowerParts
from rlzoo.nn.encoders.encoder import ObservationEncoder
from rlzoo.nn.heads.critics import CriticHead
from rlzoo.torch_tools.tensors import Inputs, Tensors


class Critic(Tower):
    """Estimates the return, in a call that has all the inputs that it `reads`.

    shared = true       its head reads the actor's features
    shared = "encoder"  it has its own core and neck after the actor's encoder
    shared = false      it has its own encoder too
    """

    def __init__(
        self,
        shared: Literal[True, False, "encoder"],
        encoder: ObservationEncoder | None,
        tower: TowerParts,
        head: CriticHead,
        observation: Sequence[str],
        action: ActionFeatures | None,
    ) -> None:
        super().__init__(encoder, tower)
        self.shared, self.head, self.action = shared, head, action
        self.reads = [*observation, *tower.wiring.inputs, *(action.inputs if action else ())]

    def forward(
        self,
        encoded: Tensor | None,
        features: Tensor | None,
        inputs: Inputs,
        state: Inputs,
        reset: Tensor | None,
    ) -> tuple[Tensors, Tensors]:
        can_estimate = all(name in inputs for name in self.reads)
        next_state: Tensors = {}
        # Its hidden state advances also on the steps for which it makes no estimate.
        if self.shared is not True and (can_estimate or self.core is not None):
            features, next_state = self.features(encoded, inputs, state, reset)
        if features is None or not can_estimate:
            return {}, next_state
        action = None if self.action is None else self.action(inputs, features.dtype)
        return self.head(features, action), next_state

    if TYPE_CHECKING:
        __call__ = forward
