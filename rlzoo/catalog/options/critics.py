"""The options of each kind of critic."""

from typing import Annotated, Literal

from pydantic import Field

from rlzoo.catalog.options.cores import CORES, CoreOptions
from rlzoo.catalog.options.declaration import Need, Options, option
from rlzoo.catalog.options.heads import AbsentOptions
from rlzoo.catalog.options.scope import Scope
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.catalog.options.types import Count, Depth, KindOrAuto, Maybe, Positive, Real, Width, Word

_OWN_CORE = Need("a core and a tower of the critic's own", lambda o, s: o.has_core(s))
_BINS = Need("critic.bins", lambda o, s: o.bins)


class CriticOptions(OutputOptions):
    memory: bool = option(
        True,
        "If false, the critic's own tower has a dense layer in place of the core.",
        needs=_OWN_CORE,
    )
    core: KindOrAuto[Literal["auto", "none", "lstm", "gru"]] = option(
        "auto",
        "The kind of core in the critic's own tower. Auto: core.kind.",
        needs=Need("a tower of the critic's own", lambda o, s: s.critic_tower),
        changes="tensors",
    )
    core_size: Maybe[Width] = option(
        None, "Width of its state. Auto: core.size.", needs=_OWN_CORE, changes="tensors"
    )
    core_layers: Maybe[Depth] = option(
        None, "Its stacked layers. Auto: core.layers.", needs=_OWN_CORE, changes="tensors"
    )
    quantiles: Count = option(1, "Quantiles that each critic predicts.")
    bins: Maybe[Annotated[int, Field(ge=2, le=100_000)]] = option(
        None, "Predict a distribution over this many returns."
    )
    v_min: Real = option(-10.0, "The lowest bin, on the bins' scale.", needs=_BINS)
    v_max: Real = option(10.0, "The highest bin, on the bins' scale.", needs=_BINS)
    bin_scale: Word[Literal["linear", "symlog", "sqrt"]] = option(
        "linear", "The scale on which the bins are even; sqrt is MuZero's.", needs=_BINS
    )
    targets: Word[Literal["two-hot", "hl-gauss"]] = option(
        "two-hot", "How model.bins spreads a return over the bins.", needs=_BINS, changes="training"
    )
    sigma: Positive = option(
        0.75,
        "HL-Gauss's standard deviation, in bin widths.",
        needs=Need("critic.targets=hl-gauss", lambda o, s: o.bins and o.targets == "hl-gauss"),
        changes="training",
    )

    def has_core(self, scope: Scope) -> bool:
        return scope.critic_tower and (scope.core if self.core == "auto" else self.core != "none")

    def core_options(self, actors: CoreOptions) -> CoreOptions:
        """The options of the critic's core: the actor's, but for what is set here."""
        kind = type(actors) if self.core == "auto" else CORES[self.core]
        own = {"size": self.core_size, "layers": self.core_layers}
        given = dict(actors) | {key: x for key, x in own.items() if x is not None}
        core = kind(**{key: x for key, x in given.items() if key in kind.model_fields})
        assert isinstance(core, CoreOptions)
        return core


class ValueOptions(CriticOptions):
    """The state value V(s)."""

    builder = "rlzoo.nn.heads.critics:ValueHead"


class ActionValueOptions(CriticOptions):
    """Independent estimates of Q(s, a)."""

    builder = "rlzoo.nn.heads.critics:ActionValueHead"

    count: Depth = option(2, "Number of critics.")


CRITICS: dict[str, type[Options]] = {
    "value": ValueOptions,
    "q": ActionValueOptions,
    "none": AbsentOptions,
}
