"""The built-in factories, and the groups of options that each takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from rlzoo.catalog.options import generative
from rlzoo.catalog.options.bbf import LatentMapOptions
from rlzoo.catalog.options.cores import CORES
from rlzoo.catalog.options.critics import CRITICS, ActionValueOptions
from rlzoo.catalog.options.decision_transformer import DecisionTransformerOptions
from rlzoo.catalog.options.declaration import Change, ModelOptions, Need, Options, option
from rlzoo.catalog.options.encoder_kinds import ENCODERS
from rlzoo.catalog.options.encoders import CustomEncoderOptions
from rlzoo.catalog.options.heads import HEADS, CategoricalOptions, QOptions
from rlzoo.catalog.options.search import (
    AlphaZeroOptions,
    EfficientZeroOptions,
    MuZeroOptions,
    PlaneOptions,
)
from rlzoo.catalog.options.stacks import OutputOptions, StackOptions
from rlzoo.catalog.options.teams import MIXERS, AgentOptions
from rlzoo.catalog.options.types import Leaves, Maybe, Width
from rlzoo.catalog.options.world_models import DreamerEncoderOptions, DreamerOptions, TDMPC2Options

Kinds = Mapping[str, str]

_CRITIC = Need("a critic", lambda o, s: s.critic)


class PolicyOptions(ModelOptions):
    shared: Literal[True, False, "encoder"] = option(
        True,
        "Whether the critic reads the actor's tower, has its own, or shares only the encoder.",
        needs=_CRITIC,
        changes="tensors",
    )
    actor_reads: Maybe[Leaves[list[str]]] = option(
        None, "The leaves that the actor reads, joined in this order. Auto: all.", changes="leaves"
    )
    critic_reads: Maybe[Leaves[list[str]]] = option(
        None,
        "The leaves that the critic reads. Auto: all, or the actor's if shared is set.",
        needs=_CRITIC,
        changes="leaves",
    )
    reads_by_name: bool = option(
        False,
        "Where those are on auto, give a leaf called policy to the actor and one called critic "
        "to the critic.",
        changes="leaves",
    )
    mask: Literal[True, False, "input"] = option(
        True,
        "Whether a leaf called action_mask masks the actions; input: it does not, and exports "
        "always take a mask.",
        changes="tensors",
    )
    either_layout: Maybe[Leaves[list[str]]] = option(
        None,
        "Images that may come channels-first or -last and are read channels-first, as in SB3.",
        changes="leaves",
    )

    def reads_masks(self) -> bool:
        return self.mask is not True


class BBFOptions(ModelOptions):
    feature_size: Width = option(2048, "Width of the projection and of the predictor.")


class ICMOptions(ModelOptions):
    feature_size: Width = option(288, "Width of phi.")
    beta: float = option(
        0.2, "Weight of the forward loss; the inverse has 1 - beta.", ge=0, le=1, changes="training"
    )
    eta: float = option(1.0, "Factor on the intrinsic reward (not on the loss).", ge=0, le=1e30)
    detach_target: bool = option(
        False, "Keep the forward loss from training next_phi.", changes="training"
    )


class RNDOptions(ModelOptions):
    feature_size: Width = option(512, "Width of the target's output.")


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
    "": AgentOptions,
    "encoder": Part("What reads an agent's observation.", ENCODERS, lambda _: "dense"),
    "core": _CORE,
    "neck": StackOptions,
}

FACTORIES = {
    "policy": Factory(
        "rlzoo.models.variants:build_policy",
        {
            "": PolicyOptions,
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
        {"": BBFOptions, "encoder": LatentMapOptions, "head": CategoricalOptions},
    ),
    "qmix": Factory(
        "rlzoo.models.teams.qmix:ValueFactorisation",
        {
            **_AGENTS,
            "head": QOptions,
            "mixer": Part("What makes the team's value.", MIXERS, lambda _: "monotonic"),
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
        "rlzoo.models.dreamer:DreamerV3", {"": DreamerOptions, "encoder": DreamerEncoderOptions}
    ),
    "tdmpc2": Factory("rlzoo.models.tdmpc2:TDMPC2", {"": TDMPC2Options, "encoder": _ENCODER}),
    "act": Factory(
        "rlzoo.models.act:ACT",
        {
            "": ModelOptions,
            "encoder": _ENCODER,
            "chunk": generative.ChunkOptions,
            "transformer": generative.TransformerOptions,
            "style": generative.StyleOptions,
        },
    ),
    "diffusion-policy": Factory(
        "rlzoo.models.diffusion:DiffusionPolicy",
        {
            "": ModelOptions,
            "encoder": _ENCODER,
            "chunk": generative.WindowedChunkOptions,
            "unet": generative.UNetOptions,
            "diffusion": generative.DiffusionOptions,
        },
    ),
    "fql": Factory(
        "rlzoo.models.fql:FQL",
        {
            "": ModelOptions,
            "encoder": _ENCODER,
            "actor": OutputOptions,
            "flow": generative.FlowOptions,
            "critic": ActionValueOptions,
        },
    ),
    "icm": Factory(
        "rlzoo.models.icm:ICM",
        {"": ICMOptions, "encoder": _ENCODER, "inverse": OutputOptions, "forward": OutputOptions},
    ),
    "rnd": Factory(
        "rlzoo.models.rnd:RND",
        {"": RNDOptions, "encoder": _ENCODER, "predictor": OutputOptions, "target": OutputOptions},
    ),
    "decision-transformer": Factory(
        "rlzoo.models.decision_transformer:DecisionTransformer",
        {"": DecisionTransformerOptions, "encoder": _ENCODER},
    ),
    "alphazero": Factory(
        "rlzoo.models.alphazero:AlphaZero", {"": AlphaZeroOptions, "encoder": PlaneOptions}
    ),
    "muzero": Factory("rlzoo.models.muzero:MuZero", {"": MuZeroOptions, "encoder": PlaneOptions}),
    "efficientzero": Factory(
        "rlzoo.models.efficientzero:EfficientZero",
        {"": EfficientZeroOptions, "encoder": PlaneOptions},
    ),
}
