"""Sample Factory 2: an encoder for each key, a core and a decoder, shared or one for each side."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gymnasium import Space, spaces
from torch import Tensor

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.containers.contents import Contents
from rlzoo.checkpoints.frameworks.configs import RunConfig, find_config
from rlzoo.checkpoints.frameworks.framework import state_dict_framework
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Conv, Dense, Normaliser, PerKey, SavedLayer
from rlzoo.checkpoints.policy.network import BY_CONFIG, NATURE, Network, with_strides
from rlzoo.checkpoints.translation import rows_by_role
from rlzoo.errors import RebuildError
from rlzoo.spaces.leaves import leaves_of

_HEAD = "action_parameterization.distribution_linear"
_FREE_STD = "action_parameterization.learned_stddev"
_STATISTICS = "obs_normalizer.running_mean_std.running_mean_std"
_CONFIGS = ("../config.json", "config.json", "../cfg.json")
_CONVS = (NATURE, ((32, 8, 4), (64, 4, 2), (128, 3, 2)), ((16, 8, 4), (32, 4, 2)))
_WIDTHS = {
    "encoder_mlp_layers": r"\.encoders\.[^.]+\.mlp_head",
    "encoder_conv_mlp_layers": r"\.encoders\.[^.]+\.(enc\.)?mlp_layers",
    "decoder_mlp_layers": r"decoder\.mlp",
}
_LOG_STD = math.log(1e4)


@dataclass(frozen=True, eq=False)
class _ImpalaStage(Conv):
    """One of IMPALA's: a conv, a max-pool and two residual blocks. The pool acts as its stride."""

    blocks: Sequence[Tensor] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [*super().tensors, *self.blocks]


def _network(contents: Contents, answers: Answers) -> Network:
    start = "model." if contents.has(f"model.{_HEAD}") else ""
    own = {n.removeprefix(start): x for n, x in contents.tensors.items() if n.startswith(start)}
    weights = LayerReader(own)
    places = ["../../config.json"] if contents.path.parent.name == "milestones" else _CONFIGS
    config = find_config(contents.path, places, lambda c: _describes(c, weights), answers)
    normalisers = {key: _normaliser(weights, key) for key in _keys(weights, _STATISTICS)}
    shared = not weights.has("actor_encoder") and not weights.has("actor_core")
    actor = _side(weights, "" if shared else "actor_", normalisers)
    critic = actor if shared else _side(weights, "critic_", normalisers)
    std = weights.tensor(_FREE_STD) if weights.has(_FREE_STD) else None
    head, space = _acting(weights.dense(_HEAD), std, config, answers)
    network = Network([*actor, head], space, [[*critic, weights.dense("critic_linear")]], std=std)
    weights.take("returns_normalizer")
    weights.require_empty()
    network.activation, network.usual_activation = config.hidden_activation("nonlinearity"), "elu"
    network.options = {"head.log_std_min": -_LOG_STD, "head.log_std_max": _LOG_STD}
    network.options |= _encoding(actor[0], config, answers)
    network.normalised = BY_CONFIG if config.get("normalize_input") is True else ""
    if std is not None:
        network.options |= _mean_bound(config, answers)
    return network


def _describes(config: RunConfig, weights: LayerReader) -> bool:
    has_core = weights.has("core") or weights.has("actor_core")
    if not config.get("nonlinearity") or config.get("use_rnn", has_core) != has_core:
        return False
    for key, pattern in _WIDTHS.items():
        stacks: dict[str, list[int]] = {}
        for name, tensor in weights.left.items():
            if found := re.fullmatch(rf"(.*{pattern})\.\d+\.weight", name):
                stacks.setdefault(found[1], []).append(len(tensor))
        if any(config.get(key, widths) != widths for widths in stacks.values()):
            return False
    return True


def _keys(weights: LayerReader, prefix: str) -> list[str]:
    found = (re.match(rf"{re.escape(prefix)}\.([^.]+)\.", name) for name in weights.left)
    return list(dict.fromkeys(match[1] for match in found if match))


def _normaliser(weights: LayerReader, key: str) -> Normaliser:
    names = ("running_mean", "running_var", "count")
    mean, var, count = (weights.tensor(f"{_STATISTICS}.{key}.{name}") for name in names)
    return Normaliser(mean, var, 1e-5, clip=5.0, count=count)


def _side(weights: LayerReader, side: str, normalisers: dict[str, Normaliser]) -> list[SavedLayer]:
    encoders = f"{side}encoder.encoders"
    streams: dict[str, Sequence[SavedLayer]] = {}
    for key in sorted({*_keys(weights, encoders), *normalisers}) or ["obs"]:
        own = f"{encoders}.{key}"
        convs = with_strides(weights.layers(f"{own}.enc.conv_head"), *_CONVS)
        dense = weights.layers(f"{own}.mlp_head", f"{own}.enc.mlp_layers", f"{own}.mlp_layers")
        first = [normalisers[key]] if key in normalisers else []
        streams[key] = [*first, *convs, *_stages(weights, f"{own}.conv_head"), *dense]
    if weights.has(f"{side}encoder"):
        raise RebuildError("its encoder is its project's own, and not one of Sample Factory's")
    # An observation that is no Dict is put under a key too.
    keyed = PerKey(streams if len(streams) > 1 else {"": streams.popitem()[1]})
    return [keyed, *weights.layers(f"{side}core.core", f"{side}decoder.mlp")]


def _stages(weights: LayerReader, prefix: str) -> list[SavedLayer]:
    stages: list[SavedLayer] = []
    while weights.has(f"{prefix}.{(at := 4 * len(stages))}"):
        weight, bias = weights.take(f"{prefix}.{at}")
        blocks = weights.take(*(f"{prefix}.{at + n}.res_block_core" for n in (2, 3)))
        stages.append(_ImpalaStage(weight, bias, stride=2, padding=1, blocks=blocks))
    return stages


def _encoding(keyed: SavedLayer, config: RunConfig, answers: Answers) -> dict[str, Any]:
    """Only the key `obs` is shifted and scaled."""
    assert isinstance(keyed, PerKey)
    options: dict[str, Any] = {}
    stages = [
        [x for x in layers if isinstance(x, _ImpalaStage)] for layers in keyed.streams.values()
    ]
    if any(stages):
        if len(stages) > 1:
            raise RebuildError("it joins a residual encoder with other keys of the observation")
        channels = [len(stage.weight) for stage in stages[0]]
        options = {
            "encoder.kind": "impala",
            "encoder.channels": channels,
            "encoder.stage_blocks": 2,
        }
    layers = keyed.streams.get("", keyed.streams.get("obs"))
    if layers is None:
        return options
    divisor = float(config.get("obs_scale", 1))
    scale = 1 / divisor if config else None
    if config or any(isinstance(layer, Conv) for layer in layers):
        scale = answers.setting("encoder.scale", "1 / obs_scale", 1 / 255, 1, found=scale)
    else:
        answers.assume(
            "encoder.scale",
            "Without its config.json, obs_scale is taken as 1. For another, --set encoder.scale "
            "to its inverse.",
        )
    if not config:
        answers.assume(
            "encoder.offset",
            "Without its config.json, obs_subtract_mean is taken as 0. For another, "
            "--set encoder.offset to -obs_subtract_mean / obs_scale.",
        )
    offset = -float(config.get("obs_subtract_mean", 0)) / divisor
    scaling = {"encoder.scale": 1.0 if scale is None else scale, "encoder.offset": offset}
    return options | scaling | ({} if "" in keyed.streams else {"encoder.scaled": ["obs"]})


def _acting(
    head: Dense, std: Tensor | None, config: RunConfig, answers: Answers
) -> tuple[Dense, Space[Any]]:
    outputs = head.outputs
    if std is not None:
        return head, answers.box(outputs)
    if isinstance(answers.act, spaces.Tuple) and any(f.continuous for f in leaves_of(answers.act)):
        if len(rows := rows_by_role(answers.act)) != outputs:
            raise answers.misfit("act", spaces.Discrete(outputs))
        bias = None if head.bias is None else head.bias[rows]
        return replace(head, weight=head.weight[rows], bias=bias), answers.act
    if outputs % 2 or config.get("adaptive_stddev") is False:
        return head, answers.discrete(outputs)
    return head, answers.discrete_or_box(outputs, outputs // 2)


def _mean_bound(config: RunConfig, answers: Answers) -> dict[str, Any]:
    if not config:
        answers.assume(
            "head.mean_clip",
            "Without its config.json, continuous_tanh_scale is taken as 0, its default. For "
            "another, --set head.mean_clip.",
        )
    size = float(config.get("continuous_tanh_scale", 0))
    return {"head.mean_bound": "tanh", "head.mean_clip": size if size > 0 else None}


FRAMEWORK = state_dict_framework(
    "Sample Factory",
    lambda contents: contents.has(_HEAD, f"model.{_HEAD}"),
    _network,
    hint="Its config.json is read if it lies one folder up, but it names no spaces.",
)
