"""What lies between an encoder and a head: a recurrent core, its extra inputs, and a neck."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from rlzoo.contract.actions import ActionFeatures
from rlzoo.contract.ports import Port
from rlzoo.nn.cores.core import Core
from rlzoo.nn.encoders.encoder import ObservationEncoder
from rlzoo.nn.layers.dense import Stack
from rlzoo.torch_tools.tensors import Inputs, Tensors, cast, cleared, join


class Feedback(nn.Module):
    """[..., features] -> [..., features + previous reward + previous action]"""

    def __init__(self, reward: bool, clip: float | None, action: ActionFeatures | None) -> None:
        super().__init__()
        self.reward, self.clip, self.action = reward, clip, action
        appended = {"prev_reward": reward, "prev_action": action is not None}
        self.reads = tuple(role for role, is_read in appended.items() if is_read)

    def forward(self, x: Tensor, inputs: Inputs, reset: Tensor | None) -> Tensor:
        parts = [x]
        if self.reward:
            reward = cleared(inputs["prev_reward"], reset).to(x.dtype).unsqueeze(-1)
            parts.append(reward if self.clip is None else reward.clamp(-self.clip, self.clip))
        if self.action is not None:
            parts.append(self.action(inputs, x.dtype, reset))
        return join(parts)


@dataclass(frozen=True)
class TowerWiring:
    """How a tower is connected to the rest of its model."""

    #: The width of the features that the tower ends in.
    width: int
    #: The inputs that its feedback reads.
    inputs: Sequence[str] = ()
    #: The model's port for each entry of the core's hidden state.
    state: Mapping[str, Port] = field(default_factory=dict)
    #: If the encoder appends its own input to its features: the width of those features.
    encoded_width: int | None = None
    #: Whether that appended input goes into the core, and whether around it.
    into_core: bool = False
    around_core: bool = False
    #: The number of agents that each have a hidden state of their own, in a team.
    agents: int | None = None


class TowerParts(NamedTuple):
    """State dicts name these as direct children of their owner, as in `core.cells.0`."""

    feedback: Feedback | None
    core: Core | None
    core_norm: nn.LayerNorm | None
    neck: Stack | None
    wiring: TowerWiring


class HasCore(Protocol):
    feedback: Feedback | None
    core: Core | None
    core_norm: nn.LayerNorm | None
    wiring: TowerWiring


def run_core(
    owner: HasCore, x: Tensor, inputs: Inputs, state: Inputs, reset: Tensor | None
) -> tuple[Tensor, Tensors]:
    """The core's output for the encoded `x`, and its next hidden state. With no core, `x` stays."""
    wiring, bypass = owner.wiring, None
    if (width := wiring.encoded_width) is not None:
        bypass = x[..., width:] if wiring.around_core else None
        x = x if wiring.into_core else x[..., :width]
    if owner.feedback is not None:
        x = owner.feedback(x, inputs, reset)
    if (core := owner.core) is None:
        return x, {}
    own = {name: cast(state[port.name], x.dtype) for name, port in wiring.state.items()}
    if wiring.agents is None:
        x, own = core(x, own, reset)
    else:
        x, own = _for_each_agent(core, wiring.agents, x, own, reset)
    if owner.core_norm is not None:
        x = owner.core_norm(x)
    if bypass is not None:
        x = join([x, bypass])
    return x, {port.name: own[name] for name, port in wiring.state.items()}


def _for_each_agent(
    core: Core, agents: int, x: Tensor, state: Inputs, reset: Tensor | None
) -> tuple[Tensor, Tensors]:
    """To the core, each agent is one more batch element."""
    if reset is not None:
        reset = reset.unsqueeze(1).expand(-1, agents, *reset.shape[1:]).flatten(0, 1)
    has_time = x.dim() == 4
    x = (x.transpose(1, 2) if has_time else x).flatten(0, 1)
    x, state = core(x, {name: entry.flatten(0, 1) for name, entry in state.items()}, reset)
    x = x.unflatten(0, (-1, agents))
    next_state = {name: entry.unflatten(0, (-1, agents)) for name, entry in state.items()}
    return x.transpose(1, 2) if has_time else x, next_state


class Tower(nn.Module):
    """An encoder, a core and a neck, any of which may be absent."""

    def __init__(self, encoder: ObservationEncoder | None, parts: TowerParts) -> None:
        super().__init__()
        self.encoder = encoder
        self.feedback, self.core, self.core_norm, self.neck, self.wiring = parts

    def features(
        self, encoded: Tensor | None, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        """The features and the next hidden state. A tower without an encoder reads `encoded`."""
        if self.encoder is not None:
            encoded = self.encoder(inputs)
        assert encoded is not None
        hidden, next_state = run_core(self, encoded, inputs, state, reset)
        return hidden if self.neck is None else self.neck(hidden), next_state
