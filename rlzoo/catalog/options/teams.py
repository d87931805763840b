"""The options of networks for several agents."""

from typing import ClassVar

from rlzoo.catalog.options.declaration import ModelOptions, Options, option
from rlzoo.catalog.options.types import Maybe, Width


class AgentOptions(ModelOptions):
    #: What training adds to the agents' network reads the state, and so shares nothing with it.
    shared: ClassVar[bool] = False

    last_action: bool = option(False, "Append an agent's previous action to its observation.")
    agent_index: bool = option(False, "Append its one-hot index, so that agents can differ.")
    input_norm: bool = option(False, "Layer norm before an encoder's dense layers.")


class SumOptions(Options):
    """The team's value is the sum of the agents', as in VDN."""

    builder = "rlzoo.models.teams.qmix:Sum"
    reads_state: ClassVar[bool] = False


class MonotonicOptions(SumOptions):
    """A network whose positive weights come from the state, as in QMIX."""

    builder = "rlzoo.models.teams.qmix:Monotonic"
    reads_state = True

    size: Width = option(32, "Width of the mixing layer.", changes="tensors")
    hyper_size: Maybe[Width] = option(
        64,
        "Hidden width of the networks that give its weights; none: one layer.",
        changes="tensors",
    )


MIXERS: dict[str, type[Options]] = {"sum": SumOptions, "monotonic": MonotonicOptions}
