"""The options of each kind of head and of critic."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from rlzoo.catalog.options.cores import CORES, CoreOptions
from rlzoo.catalog.options.declaration import Need, Options, Scope, option
from rlzoo.catalog.options.stacks import OutputOptions
from rlzoo.catalog.options.types import (
    Activation,
    Count,
    Depth,
    KindOrAuto,
    Maybe,
    Positive,
    Real,
    Width,
    Widths,
    Word,
)

_BOX = Need("a Box action", lambda o, s: s.box_action)
_BOUNDED = Need("a Box action with bounds", lambda o, s: s.bounded_action)
_SDE = Need("head.log_std=sde", lambda o, s: s.box_action and o.log_std in ("sde", "sde-shared"))


class HeadOptions(OutputOptions):
    # The kind of critic that goes with this head unless critic.kind is set.
    critic: ClassVar[str] = "value"

    detach: bool = option(
        False,
        "Keep the policy's loss from training what the actor shares with the critic.",
        needs=Need(
            "a critic that shares the encoder", lambda o, s: s.critic and not s.critic_encoder
        ),
        changes="training",
    )


class MeanOptions(HeadOptions):
    mean_activation: Activation = option("none", "Activation of the means.", needs=_BOX)
    mean_scale: Positive = option(1.0, "Factor on the means, after that activation.", needs=_BOX)


class GaussianOptions(MeanOptions):
    log_std: Word[Literal["state", "free", "sde", "sde-shared"]] = option(
        "state",
        "Log-std from the features, a free vector, or gSDE's matrix (sde-shared: one column).",
        needs=_BOX,
    )
    std_form: Word[Literal["log", "plain", "softplus"]] = option(
        "log",
        "What is learned: the log-std, the std itself, or what softplus turns into the std.",
        needs=Need(
            "head.log_std=state or free",
            lambda o, s: s.box_action and o.log_std in ("state", "free"),
        ),
    )
    log_std_init: Real = option(
        0.0,
        "Starting log-std.",
        needs=Need("head.log_std=free or sde", lambda o, s: s.box_action and o.log_std != "state"),
        changes="training",
    )
    log_std_gain: Positive = option(
        1.0,
        "Scales the starting weights of the log-std outputs.",
        needs=Need(
            "head.log_std=state, and a last layer that is not SimbaV2's",
            lambda o, s: (
                s.box_action and o.log_std == "state" and o.is_built() and not o.is_on_sphere()
            ),
        ),
        changes="training",
    )
    log_std_min: Maybe[Real] = option(-20.0, "Lower bound of the log-std.", needs=_BOX)
    log_std_max: Maybe[Real] = option(20.0, "Upper bound of the log-std.", needs=_BOX)
    log_std_bound: Word[Literal["clamp", "tanh"]] = option(
        "clamp", "How the log-std is kept within its bounds.", needs=_BOX
    )
    std_floor: Maybe[Positive] = option(None, "Added to the std, after those bounds.", needs=_BOX)
    expln: bool = option(False, "Let gSDE's std grow logarithmically above 1.", needs=_SDE)
    sde_hiddens: Maybe[Widths] = option(
        None,
        "Dense layers of gSDE's own, on the head's input. Auto: it reads what the mean does.",
        needs=_SDE,
    )
    mean_clip: Maybe[Positive] = option(None, "Clip the mean to this size.", needs=_BOX)
    mean_bound: Word[Literal["clamp", "tanh"]] = option(
        "clamp",
        "How it is clipped; tanh: size * tanh(mean / size).",
        needs=Need("head.mean_clip", lambda o, s: s.box_action and o.mean_clip),
    )

    def has_sde_input(self) -> bool:
        return self.log_std in ("sde", "sde-shared") and self.sde_hiddens is not None

    def uses_activation(self, scope: Scope) -> bool:
        in_sde = scope.box_action and self.has_sde_input() and bool(self.sde_hiddens)
        return in_sde or super().uses_activation(scope)


class StochasticOptions(GaussianOptions):
    """Logits for discrete actions and a Gaussian for continuous ones."""

    temperature: float = option(
        1.0,
        "Divides the logits.",
        needs=Need("a discrete action", lambda o, s: s.discrete_action),
        ge=1e-6,
        le=1e6,
    )
    rescale: bool = option(
        False, "Read the Gaussian in -1..1 units and map it to the bounds.", needs=_BOUNDED
    )
    binary_pairs: bool = option(
        False,
        "Two logits (off, on) for each binary action.",
        needs=Need("a MultiBinary action", lambda o, s: s.binary_action),
    )
    final_linear: bool = option(
        True, "If false, the encoder's last layer is resized to be the head's output."
    )

    def is_built(self) -> bool:
        return self.final_linear


class SquashedOptions(GaussianOptions):
    """A Gaussian squashed by tanh into the action's bounds, as in SAC."""

    critic = "q"

    log_std_max: Maybe[Real] = option(2.0, "Upper bound of the log-std.")


class BetaOptions(HeadOptions):
    """A Beta distribution over the action's bounds, which acts by its mean."""


class DeterministicOptions(MeanOptions):
    """One action through tanh, as in TD3."""

    critic = "q"

    mean_activation: Activation = option("tanh", "Activation of the means.")
    rescale: bool = option(True, "Map -1..1 to the bounds. If false, the mean is the action.")
    noise: float = option(
        0.1, "Std of the exploration noise, in the mean's units.", ge=0, le=1e6, changes="training"
    )

    @classmethod
    def inherits(cls, key: str) -> bool:
        # How a Gaussian is bounded says nothing about this head.
        return key in HeadOptions.model_fields


class QOptions(HeadOptions):
    """One Q-value for each action."""

    critic = "none"

    epsilon: Maybe[Annotated[float, Field(ge=0, le=1)]] = option(
        None,
        "Chance of a random action when exploring. Auto: 0.05, or 0 with noisy layers.",
        changes="training",
    )
    dueling: bool = option(False, "Separate value and advantage streams.")
    advantage_bias: bool = option(
        True,
        "Whether the advantages have a bias.",
        needs=Need("head.dueling", lambda o, s: o.dueling),
    )
    noisy: bool = option(False, "Dense layers with learned, factorised noise.")
    noisy_std: Positive = option(
        0.5,
        "Starting scale of that noise.",
        needs=Need("head.noisy", lambda o, s: o.noisy),
        changes="training",
    )


class CategoricalOptions(QOptions):
    """A distribution over fixed returns for each action, as in C51."""

    atoms: int = option(51, "Points of the support.", ge=2, le=100_000)
    v_min: Real = option(-10.0, "Lowest return.")
    v_max: Real = option(10.0, "Highest return.")


class QuantileOptions(QOptions):
    """Fixed quantiles of the return for each action, as in QR-DQN."""

    quantiles: Count = option(200, "Quantiles for each action.")


class ImplicitOptions(QOptions):
    """Quantiles at any fraction, as in IQN."""

    cosines: Count = option(64, "Size of the fractions' cosine basis.")
    quantiles: Count = option(32, "Fractions when acting and in eval mode.")
    train_quantiles: Count = option(8, "Fractions sampled in train mode.", changes="training")


class AbsentOptions(Options):
    """Left out."""

    critic: ClassVar[str] = "value"


HEADS: dict[str, type[HeadOptions | AbsentOptions]] = {
    "stochastic": StochasticOptions,
    "squashed": SquashedOptions,
    "beta": BetaOptions,
    "deterministic": DeterministicOptions,
    "q": QOptions,
    "c51": CategoricalOptions,
    "quantile": QuantileOptions,
    "iqn": ImplicitOptions,
    "none": AbsentOptions,
}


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
        None, "Width of its hidden state. Auto: core.size.", needs=_OWN_CORE, changes="tensors"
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


class ActionValueOptions(CriticOptions):
    """Independent estimates of Q(s, a)."""

    count: Depth = option(2, "Number of critics.")


CRITICS: dict[str, type[Options]] = {
    "value": ValueOptions,
    "q": ActionValueOptions,
    "none": AbsentOptions,
}
