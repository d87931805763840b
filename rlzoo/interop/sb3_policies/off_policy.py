"""The policies of SAC, TD3, DQN and their relatives.

These algorithms hold an actor, a critic and target networks as separate modules. Here each is a
view of one zoo model, or of its one target copy.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from rlzoo.contract.model import Model
from rlzoo.contract.ports import acting_names
from rlzoo.interop.sb3_policies.base import ModelPolicy, observation_inputs
from rlzoo.nn.layers.statistics import BatchLayer
from rlzoo.torch_tools.copies import copied
from rlzoo.torch_tools.tensors import ILLEGAL, Inputs, Tensors


@contextmanager
def frozen(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """What is computed in the block passes no gradient to these parameters."""
    trained = [p.requires_grad_(False) for p in parameters if p.requires_grad]
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_()


class ModelSide(nn.Module):
    """A side of a model. Its `parameters` are only those that this side's loss trains."""

    optimizer: torch.optim.Optimizer
    model: Model

    def __init__(self, model: Model, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        # As a submodule, the model would bring all of its parameters along.
        vars(self)["model"] = model
        self.weights = nn.ParameterList(parameters)
        #: The last batch that it was trained on.
        self.batch: Tensors | None = None
        # SB3 copies buffers that are named like this into the target, whenever it updates that.
        for number, buffer in enumerate(model.buffers()):
            if buffer.is_floating_point():
                self.register_buffer(f"running_{number}", buffer)

    def run(self, inputs: Inputs, *names: str) -> Tensors:
        return {name: x[:, 0] for name, x in self.model(inputs, only=names)[0].items()}

    def set_training_mode(self, mode: bool) -> None:
        self.model.train(mode)

    def set_bn_training_mode(self, mode: bool) -> None:
        """For CrossQ, which sets the mode before each call."""
        for layer in self.model.modules():
            if isinstance(layer, BatchLayer):
                layer.train(mode)


class ActorSide(ModelSide):
    """Gives actions in -1..1 units. It leaves what it shares with the critic to the critic."""

    def __init__(self, model: Model, groups: dict[str, list[nn.Parameter]]) -> None:
        super().__init__(model, groups["actor"])
        self.shared = groups["shared"]
        self.acting = acting_names(model.output_ports)

    def distribution(self, obs: PyTorchObs) -> Any:
        # SAC steps the critic between this pass and its backward, which changes those weights.
        with frozen(self.shared):
            outputs = self.run(observation_inputs(self.model, obs), *self.acting)
        return self.model.distribution(outputs)

    def scaled(self, action: Tensor) -> Tensor:
        box = self.model.layout.boxes[0]
        return ((action.flatten(1) - box.centre.on(action)) / box.radius.on(action)).clamp(-1, 1)

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        distribution = self.distribution(obs)
        # TD3 explores by its own `action_noise`.
        samples = "log_std" in self.acting and not deterministic
        return self.scaled(distribution.sample() if samples else distribution.mode())

    def action_log_prob(self, obs: PyTorchObs) -> tuple[Tensor, Tensor]:
        action, log_prob = self.distribution(obs).sample_with_log_prob()
        # SAC's target entropy is meant for the density in -1..1 units.
        radius = self.model.layout.boxes[0].radius.on(log_prob)
        return self.scaled(action), log_prob + radius.log().sum()


class CriticSide(ModelSide):
    """Gives a [B, 1] tensor for each critic, or for TQC [B, critics, quantiles]."""

    def __init__(self, model: Model, groups: dict[str, list[nn.Parameter]]) -> None:
        self.own = groups["critic"] + groups["shared"]
        super().__init__(model, self.own)
        self.output = "q_quantiles" if "q_quantiles" in model.output_ports else "q"
        shape = torch.Size(model.output_ports[self.output].shape)
        self.n_critics, self.quantiles_total = shape[:1].numel(), shape.numel()

    def forward(self, obs: PyTorchObs, actions: Tensor) -> Any:
        box = self.model.layout.boxes[0]
        action = box.centre.on(actions) + box.radius.on(actions) * actions.flatten(1)
        inputs = observation_inputs(self.model, obs) | {"action": action.view(-1, 1, *box.shape)}
        is_actors_loss = actions.requires_grad
        if torch.is_grad_enabled() and not is_actors_loss:
            self.batch = inputs
        with frozen(self.own if is_actors_loss else []):
            estimates = self.run(inputs, self.output)[self.output]
        return estimates.reshape(len(actions), -1).split(1, 1) if self.output == "q" else estimates

    def q1_forward(self, obs: PyTorchObs, actions: Tensor) -> Tensor:
        first: Tensor = self(obs, actions)[0]
        return first


class QNetwork(ModelSide):
    """Gives [B, actions], or for QR-DQN [B, quantiles, actions]."""

    def forward(self, obs: PyTorchObs) -> Tensor:
        inputs = observation_inputs(self.model, obs)
        if torch.is_grad_enabled():
            self.batch = inputs
        if "q_quantiles" not in self.model.output_ports:
            return self.run(inputs, "q")["q"]
        outputs = self.run(inputs, "q", "q_quantiles")
        # QR-DQN picks the next action by these, so they must carry any mask.
        legal = outputs["q"].unsqueeze(1) > ILLEGAL / 2
        return torch.where(legal, outputs["q_quantiles"].transpose(1, 2), ILLEGAL)


class OffPolicy(ModelPolicy):
    """Running statistics take in each replayed batch, after the optimiser step on it.

    The views are made on first use, when SB3 has moved the policy to its device. They are no
    submodules, so an archive holds each tensor under one name.
    """

    target: Model

    def train(self, mode: bool = True) -> Any:
        self.training = mode
        self.model.train(mode)
        return self

    def make_target(self) -> None:
        self.target = copied(self.model, self.model.name).eval().requires_grad_(False)

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self._predict(obs, deterministic)


class ContinuousPolicy(OffPolicy):
    """For SAC, TQC, CrossQ, TD3 and DDPG."""

    scales_actions = True

    def _build(self, lr_schedule: Schedule) -> None:
        self.lr_schedule = lr_schedule
        if self.algorithm != "CrossQ":
            self.make_target()
        elif self.optimizer_class is torch.optim.Adam and not self.optimizer_kwargs:
            # As for sb3-contrib's own CrossQ network.
            self.optimizer_kwargs = {"betas": (0.5, 0.999)}

    @cached_property
    def actor(self) -> ActorSide:
        actor = ActorSide(self.model, self.model.parameter_groups())
        actor.optimizer = self.make_optimizer(actor.parameters(), self.lr_schedule)
        return actor

    @cached_property
    def critic(self) -> CriticSide:
        critic = CriticSide(self.model, self.model.parameter_groups())
        # These two step the critic while the actor's pass awaits its backward, so no weight of the
        # actor may be rescaled until the actor's own step, which follows at once.
        settles = self.algorithm not in ("SAC", "TQC")
        optimizer = self.make_optimizer(critic.parameters(), self.lr_schedule, settles=settles)
        critic.optimizer = optimizer
        return critic

    @cached_property
    def actor_target(self) -> ActorSide:
        return ActorSide(self.target, self.target.parameter_groups())

    @cached_property
    def critic_target(self) -> CriticSide:
        return CriticSide(self.target, self.target.parameter_groups())

    def unseen_inputs(self) -> Tensors | None:
        batch, self.critic.batch = self.critic.batch, None
        return batch

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        actions: Tensor = self.actor(observation, deterministic)
        return actions


class QPolicy(OffPolicy):
    """For DQN and QR-DQN. Noisy layers explore unless the action is to be deterministic."""

    def _build(self, lr_schedule: Schedule) -> None:
        self.make_target()
        self.optimizer = self.make_optimizer(self.model.parameters(), lr_schedule)

    @cached_property
    def q_net(self) -> QNetwork:
        return QNetwork(self.model, list(self.model.parameters()))

    @cached_property
    def q_net_target(self) -> QNetwork:
        return QNetwork(self.target, list(self.target.parameters()))

    @property
    def quantile_net(self) -> QNetwork:
        return self.q_net

    @property
    def quantile_net_target(self) -> QNetwork:
        return self.q_net_target

    @property
    def n_quantiles(self) -> int:
        return self.model.output_ports["q_quantiles"].shape[-1]

    def unseen_inputs(self) -> Tensors | None:
        batch, self.q_net.batch = self.q_net.batch, None
        return batch

    def forward(self, obs: PyTorchObs, deterministic: bool = True) -> Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> Tensor:
        inputs = observation_inputs(self.model, observation)
        if not deterministic:
            batch = len(next(iter(inputs.values())))
            for name, shape in self.model.noise_shapes().items():
                inputs[name] = torch.randn(batch, 1, *shape, device=self.device)
        return self.q_net.run(inputs, "q")["q"].argmax(1)
