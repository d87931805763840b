"""Actions and rewards as inputs of a network."""

from torch import Tensor, nn

from rlzoo.catalog.options.cores import CoreOptions
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.ports import Role
from rlzoo.nn.context import BuildContext
from rlzoo.torch_tools.tensors import Inputs, cleared, join


class Feedback(nn.Module):
    """[..., features] -> [..., features + previous reward + previous action]"""

    def __init__(self, features: int, options: CoreOptions, context: BuildContext) -> None:
        super().__init__()
        self.reward = options.prev_reward
        self.clip = options.reward_clip
        self.action = (
            ActionFeatures(ActionLayout(context.act_space), "prev_action")
            if options.prev_action
            else None
        )
        wanted: dict[Role, bool] = {"prev_reward": self.reward, "prev_action": options.prev_action}
        self.reads = tuple(role for role, read in wanted.items() if read)
        self.width = features + self.reward + (self.action.width if self.action else 0)

    def forward(self, x: Tensor, inputs: Inputs, reset: Tensor | None) -> Tensor:
        parts = [x]
        if self.reward:
            reward = cleared(inputs["prev_reward"], reset).to(x.dtype).unsqueeze(-1)
            parts.append(reward if self.clip is None else reward.clamp(-self.clip, self.clip))
        if self.action is not None:
            parts.append(self.action(inputs, x.dtype, reset))
        return join(parts)
