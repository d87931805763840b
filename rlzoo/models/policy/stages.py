"""What training asks of a policy: only some outputs, stopped gradients and parameter groups."""

from collections.abc import Collection, Mapping
from typing import Literal, Protocol

from torch import Tensor

from rlzoo.contract.ports import output
from rlzoo.models.policy.critic import Critic
from rlzoo.models.zoo_model import Stage, TrainingStage
from rlzoo.nn.cores.tower import HasCore, run_core
from rlzoo.nn.encoders.encoder import ObservationEncoder
from rlzoo.nn.heads.head import Head
from rlzoo.nn.layers.dense import Stack
from rlzoo.torch_tools.tensors import Inputs, Tensors


class PolicyParts(HasCore, Protocol):
    """What the functions here need of a `Policy`, whose methods they are."""

    observation: list[str]
    encoder: ObservationEncoder
    neck: Stack | None
    head: Head | None
    critic: Critic | None

    def action_mask(self, inputs: Inputs) -> Tensor | None: ...


def declare_stages(self: PolicyParts) -> dict[str, Stage]:
    wiring, head, critic = self.wiring, self.head, self.critic
    features = output("features", wiring.width, acting=head is None)
    table = {
        "encoder": Stage(reads=self.observation),
        "tower": Stage([features], ["encoder"], wiring.inputs, state=[*wiring.state.values()]),
    }
    if head is not None:
        table["head"] = Stage(head.outputs, ["tower"], noise=head.noise_shapes)
    if critic is not None:
        after = {True: ["tower"], "encoder": ["encoder"], False: []}[critic.shared]
        state = [*critic.wiring.state.values()]
        table["critic"] = TrainingStage(
            critic.head.outputs, after, critic.reads, state=state, parts=["critic"]
        )
    return table


def declare_groups(self: PolicyParts) -> Mapping[str, str]:
    if self.critic is None or self.critic.shared is False:
        return {"": "actor", "critic": "critic"}
    tower = "shared" if self.critic.shared is True else "actor"
    return {"": tower, "encoder": "shared", "head": "actor", "critic": "critic"}


def compute_stages(
    self: PolicyParts,
    stages: Collection[str],
    inputs: Inputs,
    state: Inputs,
    reset: Tensor | None,
    detach: Literal["encoded", "features"] | None = None,
) -> tuple[Tensors, Tensors]:
    """`Policy.compute` for these stages. The policy's loss trains nothing before `detach`."""
    outputs: Tensors = {}
    next_state: Tensors = {}
    encoded = self.encoder(inputs) if "encoder" in stages else None
    features = None
    if encoded is not None and "tower" in stages:
        x = encoded.detach() if detach == "encoded" else encoded
        hidden, next_state = run_core(self, x, inputs, state, reset)
        outputs["features"] = features = hidden if self.neck is None else self.neck(hidden)
        if self.head is not None and "head" in stages:
            x = features.detach() if detach == "features" else features
            outputs |= self.head(x, self.action_mask(inputs), inputs)
    if self.critic is not None and "critic" in stages:
        if detach and _is_policy_loss(self.critic, inputs):
            encoded, features = (None if x is None else x.detach() for x in (encoded, features))
        estimates, critic_state = self.critic(encoded, features, inputs, state, reset)
        outputs, next_state = outputs | estimates, next_state | critic_state
    return outputs, next_state


def _is_policy_loss(critic: Critic, inputs: Inputs) -> bool:
    """Whether Q(s, a) is given an action with gradients, as in the actor's update."""
    names = () if critic.action is None else critic.action.inputs
    return any(name in inputs and inputs[name].requires_grad for name in names)
