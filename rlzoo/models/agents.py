"""The network that all agents of a team share, and the base class of QMIX and MAPPO."""

from dataclasses import replace

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.cores import build_tower
from rlzoo.builders.encoders import built_in_encoder
from rlzoo.builders.heads import build_head
from rlzoo.builders.sides import count_agents
from rlzoo.catalog.options.cores import CoreOptions
from rlzoo.catalog.options.declaration import ObservationKey, under
from rlzoo.catalog.options.encoders import DenseOptions, EncoderOptions
from rlzoo.catalog.options.families import AgentOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.ports import output
from rlzoo.errors import RlzooError
from rlzoo.models.zoo_model import Stage, ZooModel
from rlzoo.nn.cores.tower import Tower
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.nn.layers.dense import Stack
from rlzoo.spaces.leaves import MASK, Leaf, leaves_of
from rlzoo.spaces.teams import AGENTS, STATE
from rlzoo.torch_tools.tensors import Inputs, Tensors, float_reference

_LAST_ACTION, _INDEX = "last_action", "agent_index"


class Agents(Tower):
    """[..., agents, *own observation] -> [..., agents, width]. Each has its own hidden state."""

    def __init__(self, count: int, settings: Settings, context: BuildContext) -> None:
        options = settings.group("", AgentOptions)
        action = ActionFeatures(ActionLayout(context.act_space), "prev_action")
        appended = []
        if options.last_action:
            appended.append(_flags(_LAST_ACTION, action.width))
        if options.agent_index:
            appended.append(_flags(_INDEX, count))
        side = [*under(AGENTS, context.inputs), *(key.name for _, key in appended)]
        own = replace(context, leaves={**context.leaves, **dict(appended)}).reading(side, "agents")
        encoder = _encoder(settings.group("encoder", EncoderOptions), own, options.input_norm)
        core = settings.group("core", CoreOptions)
        super().__init__(encoder, build_tower(encoder, core, settings, context, agents=count))

        leaves = leaves_of(context.obs_space)
        observed = [leaf for leaf in leaves if leaf.path[0] == AGENTS and not leaf.is_mask]
        #: An input that shows the leading axes, and how many axes follow those.
        self.first, self.own_axes = observed[0].key("obs"), len(observed[0].shape)
        self.count, self.indexed = count, options.agent_index
        self.action = action if options.last_action else None
        self.reads = [leaf.key("obs") for leaf in observed]
        self.reads += [*(self.action.inputs if self.action else ()), *self.wiring.inputs]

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
        return self.features(None, given, state, reset)


class Team(ZooModel):
    """Agents that act on their own observations. A subclass adds what training needs.

    Whatever belongs to one agent has an axis of agents after [B, T].
    """

    updates_batch_norms = True

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context)
        count = count_agents(self.obs_space, context.name)
        self.agent = Agents(count, settings, context)
        self.head = build_head(self.agent.wiring.width, settings.groups["head"], context)
        self.use_head(self.head)
        self.bind_agents(count)
        masks = [leaf for leaf in self.obs_leaves if leaf.is_mask]
        if masks != self.mask_leaves:
            raise RlzooError(
                f"the observation's {MASK} must be {count}x{self.layout.logits}: a flag for each "
                "agent and each of its discrete actions. Give the matching --act."
            )
        #: The inputs of the global state, if the family reads it.
        self.global_state = [leaf.key("obs") for leaf in context.read if leaf.path[0] == STATE]

    def declare_stages(self) -> dict[str, Stage]:
        agents, wiring = self.layout.agents, self.agent.wiring
        features = output("features", *agents, wiring.width, acting=False)
        outputs = [replace(port, shape=(*agents, *port.shape)) for port in self.head.outputs]
        noise = {name: (*agents, *shape) for name, shape in self.head.noise_shapes.items()}
        return {
            "agents": Stage([features], reads=self.agent.reads, state=[*wiring.state.values()]),
            "head": Stage(outputs, after=["agents"], noise=noise),
        }

    def _observe(self, inputs: Inputs) -> None:
        # What is appended to the observation has no statistics.
        blank = torch.empty(0)
        super()._observe({**inputs, f"obs.{_LAST_ACTION}": blank, f"obs.{_INDEX}": blank})


def state_encoder(
    options: EncoderOptions, context: BuildContext, *, normed: bool = False, dense: bool = False
) -> Encoder:
    """The global state's encoder: of the agents' kind if the state has an image, else dense."""
    names = under(STATE, context.inputs)
    if dense or not any(key.name in names for key in options.images_among(context.inputs)):
        known = DenseOptions.model_fields
        options = DenseOptions.model_construct(**{k: x for k, x in options if k in known})
    return _encoder(options, context.reading(names, "state"), normed)


def _encoder(options: EncoderOptions, context: BuildContext, normed: bool) -> Encoder:
    """With `normed`, a layer norm comes before its dense layers."""
    encoder = built_in_encoder(options, context)
    if normed:
        layers: list[nn.Module] = [nn.LayerNorm(encoder.joined_width)]
        if isinstance(encoder.dense, Stack):
            layers += encoder.dense
        elif encoder.dense is not None:
            layers.append(encoder.dense)
        encoder.dense = Stack(layers, encoder.width)
    return encoder


def _flags(name: str, width: int) -> tuple[Leaf, ObservationKey]:
    """An input that no option of the encoder scales or takes for a signal."""
    key = ObservationKey(
        name,
        1,
        box=False,
        discrete=True,
        could_be_image=False,
        looks_like_image=False,
        pixels=False,
    )
    return Leaf((name,), spaces.MultiBinary(width)), key
