"""The heads and the CNN encoders of rsl_rl's models."""

import math
import re
from dataclasses import astuple, replace
from typing import Any

import numpy as np
from gymnasium import Space

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.frameworks.configs import RunConfig
from rlzoo.checkpoints.policy.layer_reader import NO_ORDER, LayerReader
from rlzoo.checkpoints.policy.layers import Conv, PerKey, SavedLayer
from rlzoo.checkpoints.policy.network import RAW_MEAN, Network, SavedTower, log_std_limits
from rlzoo.checkpoints.policy.steps import Activation, MaxPool, as_layers, step_of
from rlzoo.errors import RebuildError, choose, shorten
from rlzoo.questions import Question, SamplingNote
from rlzoo.spaces.leaves import leaves_of, size_of
from rlzoo.vocabulary import last_part

BOTH_SIDES = "model_state_dict."
_STDS = {
    "std": "plain",
    "log_std": "log",
    "distribution.std_param": "plain",
    "distribution.log_std_param": "log",
}
RANGE = ("distribution.range_scale", "distribution.range_offset")
_HEADS = {
    "HeteroscedasticGaussianDistribution": "stochastic",
    "SquashedGaussianDistribution": "squashed",
    "BetaDistribution": "beta",
}
SPELLINGS = {"lrelu": "leakyrelu", "crelu": "celu"}

_PLAIN = {"dilation": (1,), "padding": ("none", "zeros")}
_GLOBAL_POOLS = {"none": "chw", "avg": "mean", "max": "max"}
_POOL = MaxPool(3, 2, 1)


def with_head(
    weights: LayerReader,
    own: str,
    actor: list[SavedLayer],
    settings: RunConfig,
    answers: Answers,
    *,
    intact: bool,
    clip: float | None,
) -> Network:
    """The actor with the head that its tensors and settings show.

    `intact` says that the file is as rsl_rl 3 wrote it, so that no std was taken out.
    `clip` is the size to which the environment's wrapper clips the actions.
    """
    outputs = SavedTower.of(actor).last.outputs
    for name, form in _STDS.items():
        if weights.has(own + name):
            std, options = weights.tensor(own + name), _gaussian(form, settings)
            return Network(actor, answers.clipped_box(outputs, clip), std=std, options=options)
    if weights.has(own + RANGE[0]):
        scale, offset = (weights.tensor(own + name).expand(outputs // 2) for name in RANGE)
        space = answers.saved_box(offset - scale, offset + scale)
        return _squashed(actor, _unclipped(space, clip), settings)
    kind = _head_kind(intact, outputs, settings, answers)
    if kind == "deterministic":
        return Network(actor, answers.clipped_box(outputs, clip), options=RAW_MEAN)
    if kind == "stochastic":
        form = settings.get("noise_std_type") or settings.get("distribution_cfg.std_type")
        if form is None:
            answers.assume(
                "head.std_form",
                SamplingNote(
                    "The second half of its outputs is read as stds, which only sampling uses. For "
                    "log-stds, --set head.std_form=log."
                ),
            )
        options = _gaussian("log" if form == "log" else "plain", settings)
        return Network(actor, answers.clipped_box(outputs // 2, clip), options=options)
    if settings.get("distribution_cfg"):
        low, high = settings.get("distribution_cfg.action_range", (-1, 1))
        space = answers.saved_box(*(np.broadcast_to(x, outputs // 2) for x in (low, high)))
    else:
        space = answers.box(outputs // 2, needs_bounds=True)
    if kind == "beta":
        return Network(actor, _unclipped(space, clip), options={"head.kind": "beta"})
    return _squashed(actor, _unclipped(space, clip), settings)


def _unclipped(space: Any, clip: float | None) -> Any:
    """A head that maps onto its bounds cannot also clip inside them."""
    if clip is not None and max(-space.low.min(), space.high.max()) > clip:
        raise RebuildError(
            f"its config clips the actions to {clip:g}, inside its head's own range. To clip them "
            "yourself, --set config.clip_actions=none"
        )
    return space


def _gaussian(form: str, settings: RunConfig) -> dict[str, Any]:
    stated = settings.get("distribution_cfg.std_range")
    return {"head.std_form": form} | (_std_range(*stated) if stated else {})


def _std_range(low: Any, high: Any) -> dict[str, Any]:
    return log_std_limits(math.log(max(float(low), 1e-6)), math.log(float(high)))


def _squashed(actor: list[SavedLayer], space: Space[Any], settings: RunConfig) -> Network:
    limits = _std_range(*settings.get("distribution_cfg.std_range", (math.exp(-5), math.exp(2))))
    options = {"head.kind": "squashed", "head.log_std_bound": "tanh"}
    return Network(actor, space, options=options | limits)


def _head_kind(intact: bool, outputs: int, settings: RunConfig, answers: Answers) -> str:
    """For an actor without a std of its own, whose last layer is then usually doubled."""
    named = settings.get("distribution_cfg.class_name")
    found = _HEADS.get(re.split("[.:]", str(named))[-1])
    if named and not found:
        raise RebuildError(f"its distribution is {shorten(named)}, which does not fit its tensors")
    if settings.get("state_dependent_std"):
        found = "stochastic"
    elif not found and (
        outputs % 2 or (answers.act is not None and size_of(answers.act) == outputs)
    ):
        found = "deterministic"
    elif not found and intact:
        # In version 3, there was no other reason for a second half.
        found = "stochastic"
        answers.assume(
            "head.kind",
            f"It has no std, so its {outputs} outputs are read as means and then stds. If all are "
            "actions, --set head.kind=deterministic.",
        )
    elif not found and settings.get("hidden_dims") and not settings.get("stochastic"):
        found = "deterministic"
    about = (
        f"whether its {outputs} outputs are means and stds, the same before a tanh, a Beta "
        "distribution's parameters, or all actions"
    )
    kinds = (*_HEADS.values(), "deterministic")
    return choose("head.kind", str(answers.setting("head.kind", about, *kinds, found=found)), kinds)


def with_images(
    weights: LayerReader,
    prefix: str,
    vector: list[SavedLayer],
    groups: list[str],
    config: RunConfig,
    answers: Answers,
    keeps_order: bool,
) -> tuple[PerKey, dict[str, Any]]:
    """The streams, and the encoder's options. `config` is the model's `cnn_cfg`."""
    start = f"{prefix}."
    names = [
        name.removeprefix(start).split(".")[0] for name in weights.left if name.startswith(start)
    ]
    given = (
        {} if answers.obs is None else {leaf.name: leaf.shape for leaf in leaves_of(answers.obs)}
    )
    streams: dict[str, Any] = {}
    others = [name for name in groups or given or ["policy"] if name not in names]
    if others or vector:
        streams[others[0] if len(others) == 1 else "policy"] = vector
    pools = set()
    images = list(dict.fromkeys(names))
    if not keeps_order and len(images) > 1:
        # Its model makes and joins them in the order of its observation groups.
        if not set(images) <= set(groups):
            raise RebuildError(NO_ORDER)
        images.sort(key=groups.index)
    for name in images:
        own = replace(config, data=config.data.get(name, config.data)) if config else config
        streams[name] = _convs(weights, start + name, own, given.get(name))
        pools.add(_GLOBAL_POOLS[own.get("global_pool", "none")])
    if len(pools) > 1:
        raise RebuildError("its images are pooled in different ways")
    return PerKey(streams), {"encoder.flatten": pools.pop()} if config else {}


def flattening(actor: SavedTower, answers: Answers) -> str:
    """Without a config, only the observation's size shows that the last maps were pooled."""
    streams = actor.streams.items()
    channels = sum(len(stream.convs[-1].weight) for _, stream in streams if stream.convs)
    sizes = {leaf.name: leaf.size for leaf in leaves_of(answers.obs)} if answers.obs else {}
    vectors = sum(sizes.get(key, 0) for key, stream in streams if not stream.convs)
    found = None if actor.inputs == channels + vectors else "chw"
    about = "the global_pool of its convs, which is avg (mean) or max"
    flatten = str(answers.setting("encoder.flatten", about, "mean", "max", found=found))
    *pools, _ = (list(conv.pool) for conv in next(s.convs for _, s in streams if s.convs))
    # A global max is the same either way.
    if "encoder.pools" not in answers.options and flatten != "max" and (any(pools) or not found):
        either = ([*pools, list(astuple(_POOL))], [*pools, []])
        answers.ask(Question("whether a max_pool follows its last conv", "encoder.pools", either))
    return flatten


def _convs(
    weights: LayerReader, prefix: str, config: RunConfig, shape: tuple[int, ...] | None
) -> list[SavedLayer]:
    """Each conv has a norm or none, its activation, and a max pooling or none."""
    names = {name.rpartition(".")[0] for name in weights.left if name.startswith(f"{prefix}.")}
    places = sorted(int(last_part(name)) for name in names)
    own = {n: step_of(f"{prefix}.{n}", weights.module(f"{prefix}.{n}")) for n in places}
    starts = [place for place, step in own.items() if isinstance(step, Conv)]

    def setting(key: str, number: int, usual: Any) -> Any:
        value = config.get(key, usual)
        return value[number] if isinstance(value, list) else value

    activation = config.activation(config.get("activation", "elu"), SPELLINGS) if config else None
    sides, layers = list((shape or ())[1:]), list[SavedLayer]()
    for number, start in enumerate(starts):
        for key, allowed in _PLAIN.items():
            if (value := setting(key, number, allowed[0])) not in allowed:
                raise RebuildError(f"its convs have {key}={shorten(value)}, which rlzoo lacks")
        norm = [own.pop(start + 1)] if start + 1 in own else []
        # The positions show a pooling, unless it follows the last conv.
        has_room = start + len(norm) + 3 in starts
        pool = [_POOL] if setting("max_pool", number, has_room) else []
        [conv] = as_layers([own.pop(start), *norm, Activation(activation), *pool])
        assert isinstance(conv, Conv)
        if config:
            kernel, stride, padding = conv.weight.shape[-1], setting("stride", number, 1), 0
            if config.get("padding") == "zeros":
                # Enough to make the map `stride` times smaller, rounded down.
                pads = {math.ceil((kernel - stride - side % stride) / 2) for side in sides or [0]}
                if len(pads) > 1:
                    raise RebuildError("its convs pad rows and columns differently")
                padding = pads.pop()
            sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
            sides = [math.ceil(side / 2) for side in sides] if pool else sides
            conv = replace(conv, stride=stride, padding=padding)
        layers.append(conv)
    if own:
        raise RebuildError("its CNN holds more than convs and their norms")
    return layers
