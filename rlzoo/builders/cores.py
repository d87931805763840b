"""A tower from its options: the core of `core.kind`, what feeds it, and the neck after it."""

from torch import nn

from rlzoo.builders.context import BuildContext
from rlzoo.builders.layers import stack
from rlzoo.catalog.options.cores import (
    CoreOptions,
    GRUOptions,
    GTrXLOptions,
    LSTMOptions,
    MinGRUOptions,
    RecurrentOptions,
)
from rlzoo.catalog.options.settings import Settings
from rlzoo.catalog.options.stacks import StackOptions
from rlzoo.contract.actions import ActionFeatures, ActionLayout
from rlzoo.contract.ports import Port
from rlzoo.errors import RlzooError
from rlzoo.nn.cores.core import Core
from rlzoo.nn.cores.gtrxl import GTrXLCore
from rlzoo.nn.cores.mingru import MinGRUCore
from rlzoo.nn.cores.recurrent import GRUCore, LSTMCore
from rlzoo.nn.cores.tower import Feedback, TowerParts, TowerWiring
from rlzoo.nn.encoders.encoder import Encoder, ObservationEncoder
from rlzoo.nn.layers.dense import Stack, unless_empty


def build_core(features: int, options: RecurrentOptions) -> Core:
    sizes = features, options.size, options.layers
    match options:
        case GRUOptions():
            core = (LSTMCore if isinstance(options, LSTMOptions) else GRUCore)(
                *sizes,
                bias=options.bias,
                init=options.init,
                recurrent_init=options.recurrent_init,
                bias_init=options.bias_init,
            )
            if isinstance(core, LSTMCore) and isinstance(options, LSTMOptions):
                core.add_forget_bias(options.forget_bias)
            return core
        case MinGRUOptions():
            return MinGRUCore(
                *sizes, expansion=options.expansion, span=options.span, init=options.init
            )
        case GTrXLOptions():
            return GTrXLCore(
                *sizes,
                heads=options.heads,
                head_size=options.head_size,
                memory=options.memory,
                feedforward=options.feedforward,
                gate_bias=options.gate_bias,
                init=options.init,
            )
    raise TypeError(f"no core takes {type(options).__name__}")


def build_tower(
    encoder: ObservationEncoder,
    options: CoreOptions,
    settings: Settings,
    context: BuildContext,
    *,
    for_critic: bool = False,
    recurrent: bool = True,
    agents: int | None = None,
) -> TowerParts:
    """What follows `encoder`. Unless `recurrent`, a linear layer takes the place of the core."""
    into_core, around_core = _concatenates(options)
    encoded_width, appended = None, 0
    # An encoder that the critic shares appends its input if the actor's core asks for that.
    if any(_concatenates(settings.group("core", CoreOptions))):
        if not isinstance(encoder, Encoder):
            raise RlzooError("core.concat_input and core.concat_output need a built-in encoder.")
        encoder.appends_joined = True
        encoded_width, appended = encoder.width, encoder.joined_width
    feedback, feedback_inputs, feedback_width = _feedback(options, context)
    width = encoder.width + (appended if into_core else 0) + feedback_width

    core, norm, stand_in, state = None, None, [], {}
    if isinstance(options, RecurrentOptions) and recurrent:
        core = build_core(width, options)
        norm = nn.LayerNorm(core.width) if options.norm else None
        width = core.width + (appended if around_core else 0)
        prefix, axes = "critic." if for_critic else "", () if agents is None else (agents,)
        for name, shape in core.shapes.items():
            state[name] = Port(prefix + name, "state", (*axes, *shape), acting=not for_critic)
    elif isinstance(options, RecurrentOptions):
        stand_in, width = [nn.Linear(width, options.size)], options.size
    neck = stack(width, settings.group("neck", StackOptions))
    wiring = TowerWiring(
        neck.width, feedback_inputs, state, encoded_width, into_core, around_core, agents
    )
    layers = unless_empty(Stack([*stand_in, *neck], neck.width))
    return TowerParts(feedback, core, norm, layers, wiring)


def _concatenates(options: CoreOptions) -> tuple[bool, bool]:
    if isinstance(options, RecurrentOptions):
        return options.concat_input, options.concat_output
    return False, False


def _feedback(
    options: CoreOptions, context: BuildContext
) -> tuple[Feedback | None, list[str], int]:
    """The layer, the inputs that it reads, and the width that it adds."""
    inputs, width = (["prev_reward"], 1) if options.prev_reward else ([], 0)
    action = None
    if options.prev_action:
        action = ActionFeatures(ActionLayout(context.act_space), "prev_action")
        inputs, width = [*inputs, *action.inputs], width + action.width
    layer = Feedback(options.prev_reward, options.reward_clip, action) if inputs else None
    return layer, inputs, width
