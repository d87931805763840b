"""The built-in factories, and the groups of options that each takes.

rlzoo/models/families.py has the network of each.
"""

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

    groups: Mapping[str, Part | type[Options]]
    #: Whether the observation is a team's, with an axis of agents.
    for_teams: bool = False


_ENCODER = Part(
    "What reads the observation; or file.py:factory for your own.",
    ENCODERS,
    lambda _: "dense",
    CustomEncoderOptions,
)
_CORE = Part("The recurrent part, which has a hidden state.", CORES, lambda _: "none")
_AGENTS: dict[str, Part | type[Options]] = {
    "": families.AgentOptions,
    "encoder": Part("What reads an agent's observation.", ENCODERS, lambda _: "dense"),
    "core": _CORE,
    "neck": StackOptions,
}

FACTORIES = {
    "policy": Factory(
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
                lambda kinds: HEADS[kinds["head"]].critic,
            ),
        },
    ),
    "bbf": Factory(
        {"": families.BBFOptions, "encoder": LatentMapOptions, "head": CategoricalOptions},
    ),
    "qmix": Factory(
        {
            **_AGENTS,
            "head": QOptions,
            "mixer": Part("What makes the team's value.", families.MIXERS, lambda _: "monotonic"),
        },
        for_teams=True,
    ),
    "mappo": Factory(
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
        for_teams=True,
    ),
    "dreamerv3": Factory(
        {"": families.DreamerOptions, "encoder": families.DreamerEncoderOptions},
    ),
    "tdmpc2": Factory({"": families.TDMPC2Options, "encoder": _ENCODER}),
    "act": Factory(
        {
            "": ModelOptions,
            "encoder": _ENCODER,
            "chunk": families.EnsembledChunkOptions,
            "transformer": families.TransformerOptions,
            "style": families.StyleOptions,
        },
    ),
    "diffusion-policy": Factory(
        {
            "": ModelOptions,
            "encoder": _ENCODER,
            "chunk": families.WindowedChunkOptions,
            "unet": families.UNetOptions,
            "diffusion": families.DiffusionOptions,
        },
    ),
    "fql": Factory(
        {
            "": ModelOptions,
            "encoder": _ENCODER,
            "actor": OutputOptions,
            "flow": families.FlowOptions,
            "critic": ActionValueOptions,
        },
    ),
    "icm": Factory(
        {
            "": families.ICMOptions,
            "encoder": _ENCODER,
            "inverse": OutputOptions,
            "forward": OutputOptions,
        },
    ),
    "rnd": Factory(
        {
            "": families.RNDOptions,
            "encoder": _ENCODER,
            "predictor": OutputOptions,
            "target": OutputOptions,
        },
    ),
    "decision-transformer": Factory(
        {"": families.DecisionTransformerOptions, "encoder": _ENCODER},
    ),
    "alphazero": Factory(
        {"": families.AlphaZeroOptions, "encoder": families.PlaneOptions},
    ),
    "muzero": Factory({"": families.MuZeroOptions, "encoder": families.PlaneOptions}),
    "efficientzero": Factory(
        {"": families.EfficientZeroOptions, "encoder": families.PlaneOptions},
    ),
}
