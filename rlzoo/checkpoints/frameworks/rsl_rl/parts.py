"""The heads and the CNN encoders of rsl_rl's models."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space

from rlzoo.checkpoints.answers import Answers
from rlzoo.checkpoints.frameworks.configs import RunConfig
from rlzoo.checkpoints.policy.layer_reader import NO_ORDER, LayerReader
from rlzoo.checkpoints.policy.layers import Conv, PerKey, SavedLayer
from rlzoo.checkpoints.policy.network import RAW_MEAN, Network, SavedTower, log_std_limits
from rlzoo.errors import RebuildError, choose, shorten
from rlzoo.spaces.leaves import leaves_of, size_of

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

_PLAIN = {"dilation": (1,), "max_pool": (False,), "padding": ("none", "zeros")}
_PLAIN |= {"global_pool": ("none", "avg")}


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
                "The second half of its outputs is read as stds, which only sampling uses. For "
                "log-stds, --set head.std_form=log.",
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
        streams[name] = _convs(weights.layers(start + name), own, given.get(name))
        pools.add(own.get("global_pool"))
    if "avg" in pools and len(pools) > 1:
        raise RebuildError("its images are pooled in different ways")
    return PerKey(streams), {"encoder.flatten": "mean" if "avg" in pools else "chw"}


def _convs(
    layers: list[SavedLayer], config: RunConfig, shape: tuple[int, ...] | None
) -> list[SavedLayer]:
    if not config:
        return layers

    def setting(key: str, number: int, usual: Any) -> Any:
        value = config.get(key, usual)
        return value[number] if isinstance(value, list) else value

    activation = config.activation(config.get("activation", "elu"), SPELLINGS)
    sides, known = list((shape or ())[1:]), list[SavedLayer]()
    for number, conv in enumerate(layers):
        for key, allowed in _PLAIN.items():
            if (value := setting(key, number, allowed[0])) not in allowed:
                raise RebuildError(f"its convs have {key}={shorten(value)}, which rlzoo lacks")
        if not isinstance(conv, Conv):
            raise RebuildError("its CNN holds more than convs")
        kernel, stride, padding = conv.weight.shape[-1], setting("stride", number, 1), 0
        if config.get("padding") == "zeros":
            # Enough to make the map `stride` times smaller, rounded down.
            pads = {math.ceil((kernel - stride - side % stride) / 2) for side in sides or [0]}
            if len(pads) > 1:
                raise RebuildError("its convs pad rows and columns differently")
            padding = pads.pop()
        sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        known.append(replace(conv, stride=stride, padding=padding, activation=activation))
    return known
