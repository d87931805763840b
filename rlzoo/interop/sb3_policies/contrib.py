"""The policies of sb3-contrib's MaskablePPO and RecurrentPPO, which insist on their own bases."""

import math
from typing import Any, NamedTuple

import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor

from rlzoo.contract.ports import with_role
from rlzoo.interop.sb3_policies.base import observation_inputs
from rlzoo.interop.sb3_policies.on_policy import Distribution, OnPolicy
from rlzoo.torch_tools.tensors import Inputs, Tensors

#: What sb3-contrib takes for an LSTM's h and c: [1, sequences, size] each.
LSTMPair = tuple[Tensor, ...]


class MaskablePolicy(OnPolicy, MaskableActorCriticPolicy):  # type: ignore[misc]
    """The masks become the model's input `action_mask`."""


class LSTMShape(NamedTuple):
    """All that RecurrentPPO reads of a policy's LSTM, to size its buffers."""

    num_layers: int
    hidden_size: int


class RecurrentPolicy(OnPolicy, RecurrentActorCriticPolicy):
    """RecurrentPPO has room for an LSTM's h and c only, so any hidden state is packed into those.

    The actor's pair and the critic's each hold all of it, with any previous action.
    """

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        self.reads_action = bool(with_role(self.model.input_ports, "prev_action"))
        self.carried = [
            *self.model.state_ports.values(),
            *with_role(self.model.input_ports, "prev_action"),
        ]
        self.widths = [math.prod(port.shape) for port in self.carried]
        size = sum(self.widths) // 2 + 1
        self.lstm_actor = LSTMShape(1, size)  # type: ignore[assignment]
        self.lstm_hidden_state_shape = (1, 1, size)

    def pack(self, state: Inputs, actions: Tensor) -> LSTMPair:
        entries = {**state, "prev_action": self.taken(actions)}
        parts = [entries[port.name].reshape(len(actions), -1).float() for port in self.carried]
        spare = 2 * self.lstm_actor.hidden_size - sum(self.widths)
        packed = torch.cat([*parts, torch.zeros(len(actions), spare, device=actions.device)], 1)
        return packed.unsqueeze(0).chunk(2, -1)

    def unpack(self, pair: LSTMPair) -> Tensors:
        parts = torch.cat(pair, -1)[0, :, : sum(self.widths)].split(self.widths, 1)
        return {
            port.name: part.reshape(-1, *port.shape).to(port.dtype)
            for port, part in zip(self.carried, parts if self.carried else (), strict=True)
        }

    def taken(self, actions: Tensor) -> Tensor:
        """The actions as the environment got them: SB3 clips a sample to the Box."""
        layout = self.model.layout
        actions = actions.reshape(-1, *layout.leaves[0].shape)
        return layout.boxes[0].fit(actions) if layout.boxes else actions

    def unroll(
        self,
        obs: PyTorchObs,
        pair: LSTMPair,
        episode_starts: Tensor,
        names: list[str],
        actions: Tensor | None = None,
    ) -> tuple[Tensors, Tensors, Tensors]:
        """The inputs, outputs and next hidden state of padded sequences that start from `pair`."""
        sequences = pair[0].shape[1]
        inputs, state = observation_inputs(self.model, obs, sequences), self.unpack(pair)
        if self.reads_action:
            previous = state.pop("prev_action").unsqueeze(1)
            if actions is not None:
                later = self.taken(actions).unflatten(0, (sequences, -1))[:, :-1]
                previous = torch.cat([previous, later.to(previous.dtype)], 1)
            inputs["prev_action"] = previous
        reset = episode_starts.reshape(sequences, -1).bool()
        return inputs, *self.run(inputs, names, state, reset)

    def forward(  # type: ignore[override]
        self,
        obs: PyTorchObs,
        lstm_states: RNNStates,
        episode_starts: Tensor,
        deterministic: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor, RNNStates]:
        names = [*self.acting, "value"]
        inputs, outputs, state = self.unroll(obs, lstm_states.pi, episode_starts, names)
        actions, values, log_probs = self.act(inputs, outputs, deterministic)
        pair = self.pack(state, actions)
        return actions, values, log_probs, RNNStates(pair, pair)

    def evaluate_actions(  # type: ignore[override]
        self, obs: PyTorchObs, actions: Tensor, lstm_states: RNNStates, episode_starts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        names = [*self.acting, "value"]
        _, outputs, _ = self.unroll(obs, lstm_states.pi, episode_starts, names, actions)
        return self.judge(outputs, actions)

    def predict_values(  # type: ignore[override]
        self, obs: PyTorchObs, lstm_states: LSTMPair, episode_starts: Tensor
    ) -> Tensor:
        return self.unroll(obs, lstm_states, episode_starts, ["value"])[1]["value"].unsqueeze(1)

    def get_distribution(  # type: ignore[override]
        self, obs: PyTorchObs, lstm_states: LSTMPair, episode_starts: Tensor
    ) -> tuple[Any, LSTMPair]:
        """The next hidden state takes the mode as its previous action."""
        _, outputs, state = self.unroll(obs, lstm_states, episode_starts, self.acting)
        distribution = Distribution(self.model.layout, outputs)
        return distribution, self.pack(state, distribution.mode())

    def _predict(  # type: ignore[override]
        self,
        observation: PyTorchObs,
        lstm_states: LSTMPair,
        episode_starts: Tensor,
        deterministic: bool = False,
    ) -> tuple[Tensor, LSTMPair]:
        _, outputs, state = self.unroll(observation, lstm_states, episode_starts, self.acting)
        actions = Distribution(self.model.layout, outputs).get_actions(deterministic)
        return actions, self.pack(state, actions)
