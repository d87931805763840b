"""The policy of PPO and A2C."""

from collections import deque
from typing import Any

import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor

from rlzoo.contract.action_distribution import ActionDistribution
from rlzoo.contract.ports import acting_names
from rlzoo.interop.sb3_policies.base import ModelPolicy, observation_inputs
from rlzoo.torch_tools.tensors import Inputs, Tensors


class Distribution(ActionDistribution):
    """The model's own distribution, on SB3's flat batch of actions."""

    def get_actions(self, deterministic: bool = False) -> Tensor:
        actions: Tensor = self.mode() if deterministic else self.sample()
        return actions

    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob(action.reshape(-1, *self.layout.leaves[0].shape))


class OnPolicy(ModelPolicy, ActorCriticPolicy):
    """Running statistics take in a rollout after the first optimiser step on it.

    That step therefore sees the policy that acted, and the later ones the statistics that stay.
    """

    def _build(self, lr_schedule: Schedule) -> None:
        if self.optimizer_class is torch.optim.Adam and not self.optimizer_kwargs:
            # As for SB3's own on-policy networks.
            self.optimizer_kwargs = {"eps": 1e-5}
        self.optimizer = self.make_optimizer(self.model.parameters(), lr_schedule)
        self.rollout: deque[Tensors] = deque(maxlen=self.rollout_steps)
        self.acting = acting_names(self.model.output_ports)

    def unseen_inputs(self) -> Tensors | None:
        steps = list(self.rollout)
        self.rollout.clear()
        return {n: torch.cat([step[n] for step in steps]) for n in steps[0]} if steps else None

    def run(
        self,
        inputs: Inputs,
        names: list[str],
        state: Inputs | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Tensors, Tensors]:
        """These outputs, with batch and time joined as SB3 has them, and the next hidden state."""
        outputs, next_state = self.model(inputs, state, reset, only=names)
        return {name: value.flatten(0, 1) for name, value in outputs.items()}, next_state

    def act(
        self, inputs: Inputs, outputs: Inputs, deterministic: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The actions, values and log-probabilities of one step of a rollout."""
        if self.has_statistics:
            self.rollout.append({name: value.detach().clone() for name, value in inputs.items()})
        distribution = Distribution(self.model.layout, outputs)
        actions = distribution.get_actions(deterministic)
        return actions, outputs["value"].unsqueeze(1), distribution.log_prob(actions)

    def judge(self, outputs: Inputs, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The values, log-probabilities and entropies of a minibatch."""
        distribution = Distribution(self.model.layout, outputs)
        return outputs["value"].unsqueeze(1), distribution.log_prob(actions), distribution.entropy()

    def inputs_of(self, obs: PyTorchObs, action_masks: Any) -> Tensors:
        inputs = observation_inputs(self.model, obs)
        if action_masks is not None:
            mask = torch.as_tensor(action_masks, dtype=torch.bool, device=self.device)
            inputs["action_mask"] = mask.reshape(-1, 1, self.model.layout.logits)
        return inputs

    # What SB3 calls. Only MaskablePPO passes masks.

    def forward(
        self, obs: PyTorchObs, deterministic: bool = False, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self.inputs_of(obs, action_masks)
        return self.act(inputs, self.run(inputs, [*self.acting, "value"])[0], deterministic)

    def evaluate_actions(
        self, obs: PyTorchObs, actions: Tensor, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        outputs, _ = self.run(self.inputs_of(obs, action_masks), [*self.acting, "value"])
        return self.judge(outputs, actions)

    def get_distribution(self, obs: PyTorchObs, action_masks: Any = None) -> Any:
        outputs, _ = self.run(self.inputs_of(obs, action_masks), self.acting)
        return Distribution(self.model.layout, outputs)

    def predict_values(self, obs: PyTorchObs) -> Tensor:
        return self.run(observation_inputs(self.model, obs), ["value"])[0]["value"].unsqueeze(1)

    def _predict(
        self, observation: PyTorchObs, deterministic: bool = False, action_masks: Any = None
    ) -> Tensor:
        distribution: Distribution = self.get_distribution(observation, action_masks)
        return distribution.get_actions(deterministic)
