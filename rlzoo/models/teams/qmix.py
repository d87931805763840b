"""VDN and QMIX: each agent's Q-values, and a mixer that makes the team's value of them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlzoo.catalog.options.encoders import EncoderOptions
from rlzoo.catalog.options.families import MonotonicOptions, SumOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.catalog.references import builtin
from rlzoo.contract import validation
from rlzoo.contract.actions import ActionFeatures
from rlzoo.contract.ports import Port, output, with_role
from rlzoo.errors import RlzooError
from rlzoo.models.teams.agents import Team, state_encoder
from rlzoo.nn.context import BuildContext
from rlzoo.nn.layers.dense import mlp
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, cast


class ValueFactorisation(Team):
    """`q` is [..., agents, actions]. Given each agent's `action`, `team_q` is their joint value."""

    judge = "mixer"
    optional_reads = ("action",)

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(settings, context)
        self.taken = ActionFeatures(self.layout, "action")
        self.mixer: Any = None
        if not context.inference_only:
            options = settings.group("mixer", SumOptions)
            self.mixer = builtin(options.builder)(self.agent.count, settings, context)
            self.reads += ("action",)

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        mixes = self.mixer is not None and self.taken.given(inputs) and self.has_state_in(inputs)
        return self.compute_only(["q", "team_q"] if mixes else ["q"], inputs, state, reset)

    def compute_only(
        self, only: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        features, after = self.agent(inputs, state, reset)
        outputs = {"features": features}
        if "q" in only or "team_q" in only:
            q = self.head(features, None, inputs)["q"]
            outputs["q"] = self.layout.masked(q, self.action_mask(inputs))
            if "team_q" in only:
                # From before the mask, so that the padding of a replayed episode stays moderate.
                outputs["team_q"] = self.mixer((q * self.taken(inputs, q.dtype)).sum(-1), inputs)
        return outputs, after

    def mix(self, values: Tensor, inputs: Inputs) -> Tensor:
        """[B, T, agents] values of any choice -> the team's, [B, T]. `inputs` has the state."""
        if self.mixer is None:
            raise RlzooError(f"{self.name} was built for inference only, so it has no mixer.")
        ports = {name: self.input_ports[name] for name in self.critic_inputs}
        ports["values"] = Port("values", "obs", self.layout.agents)
        given = {**validation.require_dict(inputs), "values": values}
        given = {name: x for name, x in given.items() if name in ports}
        checked, _ = validation.checked_part(ports, ports, given, None)
        return self.mixer(values, checked)  # type: ignore[no-any-return]

    def inputs_for(self, only: Collection[str]) -> Collection[str]:
        if "team_q" not in only:
            return self.acting_inputs()
        actions = (port.name for port in with_role(self.input_ports, "action"))
        return [*self.acting_inputs(), *self.critic_inputs, *actions]

    def declare_outputs(self) -> list[Port]:
        return super().declare_outputs() + [output("team_q", acting=False)] * bool(self.mixer)


class Sum(nn.Module):
    """[..., agents] -> [...] (Sunehag et al., 2018)"""

    def __init__(self, agents: int, settings: Settings, context: BuildContext) -> None:
        super().__init__()

    def forward(self, q: Tensor, inputs: Inputs) -> Tensor:
        return q.sum(-1)


class Monotonic(nn.Module):
    """A team value that never falls when an agent's value rises (Rashid et al., 2018).

    [..., agents], the state -> [...]
    """

    def __init__(self, agents: int, settings: Settings, context: BuildContext) -> None:
        super().__init__()
        options = settings.group("mixer", MonotonicOptions)
        encoder = settings.group("encoder", EncoderOptions)
        bare = encoder.model_copy(update={"hiddens": [], "output_size": None})
        self.state = state_encoder(bare, context, dense=True)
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
