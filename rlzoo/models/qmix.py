"""VDN and QMIX: each agent's Q-values, and a mixer that makes the team's value of them."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.builders.context import BuildContext
from rlzoo.builders.layers import mlp
from rlzoo.catalog.options.encoders import EncoderOptions
from rlzoo.catalog.options.families import MonotonicOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.contract import validation
from rlzoo.contract.actions import ActionFeatures
from rlzoo.contract.ports import Port, output
from rlzoo.models.agents import Team, state_encoder
from rlzoo.models.zoo_model import Stage, TrainingStage
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, cast


class ValueFactorisation(Team):
    """q = head(agent(obs)), as [..., agents, actions], and team_q = mix(q[action], state)."""

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(settings, context)
        self.action = ActionFeatures(self.layout, "action")
        self.mixer: Sum | Monotonic | None = None
        if context.inference_only:
            return
        if isinstance(options := settings.groups["mixer"], MonotonicOptions):
            encoder = settings.group("encoder", EncoderOptions)
            bare = encoder.model_copy(update={"hiddens": [], "output_size": None})
            state = state_encoder(bare, context, dense=True)
            self.mixer = Monotonic(self.agent.count, state, options)
        else:
            self.mixer = Sum()

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        features, next_state = self.agent(inputs, state, reset)
        outputs = {"features": features}
        if "head" in stages:
            q = self.head(features, None, inputs)["q"]
            outputs["q"] = self.layout.masked(q, self.action_mask(inputs))
            if "mix" in stages and self.mixer is not None:
                # From before the mask, so that the padding of a replayed episode stays moderate.
                chosen = (q * self.action(inputs, q.dtype)).sum(-1)
                outputs["team_q"] = self.mixer(chosen, inputs)
        return outputs, next_state

    def declare_stages(self) -> dict[str, Stage]:
        team_q, reads = output("team_q", acting=False), [*self.global_state, *self.action.inputs]
        mix = TrainingStage([team_q], ["head"], reads, parts=["mixer"])
        return super().declare_stages() | {"mix": mix}

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "actor", "mixer": "critic"}

    def mix(self, values: Tensor, inputs: Inputs) -> Tensor:
        """Any [B, T, agents] values -> the team's, [B, T]. `inputs` has the global state."""
        mixer = self.present(self.mixer, "mixer")
        ports = {name: self.input_ports[name] for name in self.global_state}
        ports["values"] = Port("values", "obs", self.layout.agents)
        given = {**validation.require_dict(inputs), "values": values}
        given = {name: x for name, x in given.items() if name in ports}
        checked, _ = validation.checked_part(ports, ports, given, None)
        team_q: Tensor = mixer(values, checked)
        return team_q


class Sum(nn.Module):
    """VDN's team value, the sum of the agents' (Sunehag et al., 2018): [..., agents] -> [...]"""

    def forward(self, q: Tensor, inputs: Inputs) -> Tensor:
        return q.sum(-1)


class Monotonic(nn.Module):
    """A team value that never falls when an agent's value rises (Rashid et al., 2018).

    [..., agents], the global state -> [...]
    """

    def __init__(self, agents: int, encoder: Encoder, options: MonotonicOptions) -> None:
        super().__init__()
        self.state = encoder
        state, size = self.state.width, options.size
        hyper = OutputOptions(hiddens=[options.hyper_size] if options.hyper_size else [])
        self.weights = mlp(state, agents * size, hyper)
        self.bias = nn.Linear(state, size)
        self.out_weights = mlp(state, size, hyper)
        self.out_bias = mlp(state, 1, OutputOptions(hiddens=[size]))

    def forward(self, q: Tensor, inputs: Inputs) -> Tensor:
        state = self.state(inputs)
        # Absolute weights are what keeps the team value monotonic.
        weights = torch.unflatten(self.weights(state).abs(), -1, (q.shape[-1], -1))
        hidden = cast(q, state.dtype).unsqueeze(-2) @ weights
        hidden = functional.elu(hidden + self.bias(state).unsqueeze(-2))
        team = (hidden @ self.out_weights(state).abs().unsqueeze(-1)).squeeze(-1)
        return at_least_float32(team + self.out_bias(state)).squeeze(-1)
