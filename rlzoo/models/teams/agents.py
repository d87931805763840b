"""The network that all agents share, and what the models of a team have in common."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlzoo.catalog.options.cores import CoreOptions
from rlzoo.catalog.options.declaration import ObservationKey, under
from rlzoo.catalog.options.encoders import DenseOptions, EncoderOptions
from rlzoo.catalog.options.families import AgentOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.ports import FEEDBACK, Port, Ports, Role, by_name, output, with_role
from rlzoo.errors import RlzooError
from rlzoo.models.teams.observation import count_agents
from rlzoo.models.tower import Tower
from rlzoo.models.two_sided import TwoSided
from rlzoo.nn.context import BuildContext, build_part
from rlzoo.nn.layers.dense import Stack
from rlzoo.spaces.leaves import MASK, Leaf, leaves_of
from rlzoo.spaces.teams import AGENTS, STATE
from rlzoo.torch_tools.tensors import Inputs, Tensors, float_reference

_LAST_ACTION, _INDEX = "last_action", "agent_index"


class Agents(nn.Module, Tower):
    """[..., agents, *own observation] -> [..., agents, width], each with a memory of its own."""

    def __init__(self, count: int, settings: Settings, context: BuildContext) -> None:
        super().__init__()
        options = settings.group("", AgentOptions)
        leaves = leaves_of(context.obs_space)
        first = next(leaf for leaf in leaves if leaf.path[0] == AGENTS and not leaf.is_mask)
        #: An input that shows the leading axes, and how many axes follow those.
        self.first, self.own_axes = first.key("obs"), len(first.shape)
        self.count, self.indexed = count, options.agent_index
        action = ActionFeatures(ActionLayout(context.act_space), "prev_action")
        self.action = action if options.last_action else None
        appended = {_LAST_ACTION: action.width * options.last_action, _INDEX: count * self.indexed}
        added = dict(_flags(name, width) for name, width in appended.items() if width)
        side = [*under(AGENTS, context.inputs), *(found.name for found in added.values())]
        own = replace(context, leaves={**context.leaves, **added}).reading(side, "agents")
        encoder = settings.group("encoder", EncoderOptions)
        self.encoder = side_encoder(encoder, own, options.input_norm)
        self.build_tower(self.encoder, settings.group("core", CoreOptions), settings, context)
        last: tuple[Role, ...] = ("prev_action",) if options.last_action else ()
        self.reads = tuple(dict.fromkeys(last + self.feedback_reads))

    def forward(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        like, given = float_reference(self), dict(inputs)
        x = inputs[self.first]
        leading = x.shape[: x.dim() - self.own_axes]
        if self.action is not None:
            given[f"obs.{_LAST_ACTION}"] = self.action(inputs, like.dtype, reset)
        if self.indexed:
            places = torch.arange(self.count, device=x.device)
            given[f"obs.{_INDEX}"] = (places[:, None] == places).expand(*leading, -1)
        if "prev_reward" in self.reads:
            given["prev_reward"] = inputs["prev_reward"].unsqueeze(-1).expand(leading)
        return self.after_encoder(self.encoder(given), given, state, reset)

    def remember(self, x: Tensor, state: Inputs, reset: Tensor | None) -> tuple[Tensor, Tensors]:
        """To the core, each agent is one more row of the batch."""
        rows = (-1, self.count)
        if reset is not None:
            reset = reset.unsqueeze(1).expand(*rows, *reset.shape[1:]).flatten(0, 1)
        timed = x.dim() == 4
        x = (x.transpose(1, 2) if timed else x).flatten(0, 1)
        x, after = self.core(x, {name: s.flatten(0, 1) for name, s in state.items()}, reset)
        x = x.unflatten(0, rows)
        return x.transpose(1, 2) if timed else x, {
            n: s.unflatten(0, rows) for n, s in after.items()
        }

    def memory_ports(self, acting: bool) -> list[Port]:
        return [replace(p, shape=(self.count, *p.shape)) for p in super().memory_ports(acting)]


class Team(TwoSided):
    """Agents that act on their own observations. A subclass adds what judges them from the state.

    Whatever belongs to one agent has an axis of agents after [B, T].
    """

    reads_mask_leaves = False
    #: The name of the submodule that only training needs.
    judge: str

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        assert context.team_space is not None
        super().__init__(context.team_space, context.act_space)
        count = count_agents(self.obs_space, context.name)
        self.agent = Agents(count, settings, context)
        self.head = build_part(settings.groups["head"], context, self.agent.width)
        self.layout, self.exploration = self.head.layout, self.head.exploration
        self.bind_agents(count)
        masks = [leaf for leaf in self.obs_leaves if leaf.is_mask]
        if masks != self.mask_leaves:
            raise RlzooError(
                f"the observation's {MASK} must be {count}x{self.layout.logits}: a flag for each "
                "agent and each of its discrete choices. Give the matching --act."
            )
        self.reads = self.agent.reads
        self.actor_inputs = _inputs_under(AGENTS, self.obs_leaves)
        states = _inputs_under(STATE, self.obs_leaves)
        if under(STATE, context.inputs) and not context.inference_only:
            self.critic_inputs = states
        else:
            self._leave_out(states)

    def has_state_in(self, inputs: Inputs) -> bool:
        return all(name in inputs for name in self.critic_inputs)

    def acting_inputs(self) -> list[str]:
        return [*self.actor_inputs, *(port.name for port in with_role(self.input_ports, *FEEDBACK))]

    def declare_outputs(self) -> list[Port]:
        own = [output("features", self.agent.width, acting=False), *self.head.outputs]
        return [replace(port, shape=(*self.layout.agents, *port.shape)) for port in own]

    def declare_groups(self) -> Mapping[str, str]:
        return {"": "actor", self.judge: "critic"}

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        return {n: (*self.layout.agents, *shape) for n, shape in self.head.noise_shapes().items()}

    @cached_property
    def state_ports(self) -> Ports:
        judge = getattr(self, self.judge)
        others = judge.memory_ports(acting=False) if isinstance(judge, Tower) else []
        return by_name([*self.agent.memory_ports(acting=True), *others])

    def for_inference(self) -> Self:
        lean = self._without(self.judge)
        lean.reads, lean.critic_inputs = self.agent.reads, ()
        lean._leave_out(self.critic_inputs)
        return lean

    def _observe(self, rows: Inputs) -> None:
        # What is appended to the observation has no statistics.
        blank = torch.empty(0)
        super()._observe({**rows, f"obs.{_LAST_ACTION}": blank, f"obs.{_INDEX}": blank})


def side_encoder(options: EncoderOptions, context: BuildContext, normed: bool) -> Any:
    encoder = build_part(options, context)
    if normed:
        dense = encoder.dense
        layers = [] if dense is None else list(dense) if isinstance(dense, Stack) else [dense]
        encoder.dense = Stack.of([nn.LayerNorm(encoder.joined_width), *layers], encoder.width)
    return encoder


def state_encoder(
    options: EncoderOptions, context: BuildContext, *, normed: bool = False, dense: bool = False
) -> Any:
    """Of the agents' kind if the state has something for its convs; otherwise dense."""
    names = under(STATE, context.inputs)
    if dense or not any(found.name in names for found in options.images_among(context.inputs)):
        known = DenseOptions.model_fields
        options = DenseOptions.model_construct(**{k: x for k, x in options if k in known})
    return side_encoder(options, context.reading(names, "state"), normed)


def _flags(name: str, width: int) -> tuple[Leaf, ObservationKey]:
    """An input that no option of the encoder scales or takes for a signal."""
    found = ObservationKey(
        name,
        1,
        box=False,
        discrete=True,
        could_be_image=False,
        looks_like_image=False,
        pixels=False,
    )
    return Leaf((name,), spaces.MultiBinary(width)), found


def _inputs_under(key: str, leaves: list[Leaf]) -> tuple[str, ...]:
    return tuple(leaf.key("obs") for leaf in leaves if leaf.path[0] == key and not leaf.is_mask)
