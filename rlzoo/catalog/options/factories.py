"""The built-in factories, and the groups of options that each takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rlzoo.catalog.options import families
from rlzoo.catalog.options.cores import CORES
from rlzoo.catalog.options.declaration import Change, ModelOptions, Options
from rlzoo.catalog.options.encoders import ENCODERS, CustomEncoderOptions, LatentMapOptions
from rlzoo.catalog.options.heads import (
    CRITICS,
    HEADS,
    ActionValueOptions,
    CategoricalOptions,
    QOptions,
)
from rlzoo.catalog.options.stacks import OutputOptions, StackOptions

Kinds = Mapping[str, str]


@dataclass(frozen=True)
class Part:
    """A group of options whose `kind` chooses the rest."""

    description: str
    kinds: Mapping[str, type[Options]]
    default: Callable[[Kinds], str]
    custom: type[Options] | None = None
    #: What another kind changes.
    changes: Change = "tensors"


@dataclass(frozen=True)
class Factory:
    """`groups` maps a key prefix to its options; "" holds the keys without a dot."""

    builder: str
    groups: Mapping[str, Part | type[Options]]
    #: What turns the build's context into the encoders', if they see only part of each leaf.
    view: str = ""


_ENCODER = Part(
    "What reads the observation; or file.py:factory for your own.",
    ENCODERS,
    lambda _: "dense",
    CustomEncoderOptions,
)
_CORE = Part("The memory.", CORES, lambda _: "none")
_ONE_AGENT = "rlzoo.models.teams.observation:one_agents_view"
_AGENTS: dict[str, Part | type[Options]] = {
    "": families.AgentOptions,
    "encoder": Part("What reads an agent's observation.", ENCODERS, lambda _: "dense"),
    "core": _CORE,
    "neck": StackOptions,
}

FACTORIES = {
    "policy": Factory(
        "rlzoo.models.variants:build_policy",
        {
            "": families.PolicyOptions,
            "encoder": _ENCODER,
            "core": _CORE,
            "neck": StackOptions,
            "head": Part(
                "What chooses the action.", HEADS, lambda _: "stochastic", changes="outputs"
            ),
            "critic": Part(
                "What estimates the return. It follows head.kind unless set.",
                CRITICS,
                lambda kinds: str(getattr(HEADS[kinds["head"]], "critic")),  # noqa: B009
            ),
        },
    ),
    "bbf": Factory(
        "rlzoo.models.bbf:BBF",
        {"": families.BBFOptions, "encoder": LatentMapOptions, "head": CategoricalOptions},
    ),
    "qmix": Factory(
        "rlzoo.models.teams.qmix:ValueFactorisation",
        {
            **_AGENTS,
            "head": QOptions,
            "mixer": Part("What makes the team's value.", families.MIXERS, lambda _: "monotonic"),
        },
        _ONE_AGENT,
    ),
    "mappo": Factory(
        "rlzoo.models.teams.mappo:MAPPO",
        {
            **_AGENTS,
            "head": Part(
                "What chooses an agent's action.",
                {kind: HEADS[kind] for kind in ("stochastic", "squashed", "beta")},
                lambda _: "stochastic",
                changes="outputs",
            ),
            "critic": Part(
                "What estimates the team's return from the state.",
                {kind: CRITICS[kind] for kind in ("value", "none")},
                lambda _: "value",
            ),
        },
        _ONE_AGENT,
    ),
    "dreamerv3": Factory(
        "rlzoo.models.dreamer:DreamerV3",
        {"": families.DreamerOptions, "encoder": families.DreamerEncoderOptions},
    ),
    "tdmpc2": Factory(
        "rlzoo.models.tdmpc2:TDMPC2", {"": families.TDMPC2Options, "encoder": _ENCODER}
    ),
    "act": Factory(
        "rlzoo.models.act:ACT",
        {
            "": ModelOptions,
            "encoder": _ENCODER,
            "chunk": families.ChunkOptions,
            "transformer": families.TransformerOptions,
            "style": families.StyleOptions,
        },
    ),
    "diffusion-policy": Factory(
        "rlzoo.models.diffusion:DiffusionPolicy",
        {
            "": ModelOptions,
            "encoder": _ENCODER,
            "chunk": families.WindowedChunkOptions,
            "unet": families.UNetOptions,
            "diffusion": families.DiffusionOptions,
        },
    ),
    "fql": Factory(
        "rlzoo.models.fql:FQL",
        {
            "": ModelOptions,
            "encoder": _ENCODER,
            "actor": OutputOptions,
            "flow": families.FlowOptions,
            "critic": ActionValueOptions,
        },
    ),
    "icm": Factory(
        "rlzoo.models.icm:ICM",
        {
            "": families.ICMOptions,
            "encoder": _ENCODER,
            "inverse": OutputOptions,
            "forward": OutputOptions,
        },
    ),
    "rnd": Factory(
        "rlzoo.models.rnd:RND",
        {
            "": families.RNDOptions,
            "encoder": _ENCODER,
            "predictor": OutputOptions,
            "target": OutputOptions,
        },
    ),
    "decision-transformer": Factory(
        "rlzoo.models.decision_transformer:DecisionTransformer",
        {"": families.DecisionTransformerOptions, "encoder": _ENCODER},
    ),
    "alphazero": Factory(
        "rlzoo.models.alphazero:AlphaZero",
        {"": families.AlphaZeroOptions, "encoder": families.PlaneOptions},
    ),
    "muzero": Factory(
        "rlzoo.models.muzero:MuZero", {"": families.MuZeroOptions, "encoder": families.PlaneOptions}
    ),
    "efficientzero": Factory(
        "rlzoo.models.efficientzero:EfficientZero",
        {"": families.EfficientZeroOptions, "encoder": families.PlaneOptions},
    ),
}
