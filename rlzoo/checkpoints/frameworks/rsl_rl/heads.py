"""What the last layer of an rsl_rl actor gives."""

import math
import re
from typing import Any

import numpy as np
from gymnasium import Space

from rlzoo.checkpoints.frameworks.configs import Config
from rlzoo.checkpoints.frameworks.layers import Layer
from rlzoo.checkpoints.frameworks.network import RAW_MEAN, Network, Side, log_std_limits
from rlzoo.checkpoints.frameworks.weights import Weights
from rlzoo.checkpoints.questions import Told
from rlzoo.errors import Obstacle, choose, shorten
from rlzoo.spaces.leaves import size_of

WHOLE = "model_state_dict."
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


def acting(
    weights: Weights,
    own: str,
    actor: list[Layer],
    settings: Config,
    told: Told,
    *,
    intact: bool,
    clip: float | None,
) -> Network:
    """`intact` says that the file is as rsl_rl 3 wrote it, so that no std was taken out.

    `clip` is the size to which the environment's wrapper clips the actions.
    """
    outputs = Side.of(actor).last.outputs
    for name, form in _STDS.items():
        if weights.has(own + name):
            std, options = weights.tensor(own + name), _gaussian(form, settings)
            return Network(actor, told.clipped_box(outputs, clip), std=std, options=options)
    if weights.has(own + RANGE[0]):
        scale, offset = (weights.tensor(own + name).expand(outputs // 2) for name in RANGE)
        space = told.saved_box(offset - scale, offset + scale)
        return _squashed(actor, _unclipped(space, clip), settings)
    kind = _head_kind(intact, outputs, settings, told)
    if kind == "deterministic":
        return Network(actor, told.clipped_box(outputs, clip), options=RAW_MEAN)
    if kind == "stochastic":
        form = settings.get("noise_std_type") or settings.get("distribution_cfg.std_type")
        if form is None:
            told.assume(
                "head.std_form",
                "The second half of its outputs is read as stds, which only sampling uses. For "
                "log-stds, --set head.std_form=log.",
            )
        options = _gaussian("log" if form == "log" else "plain", settings)
        return Network(actor, told.clipped_box(outputs // 2, clip), options=options)
    if settings.get("distribution_cfg"):
        low, high = settings.get("distribution_cfg.action_range", (-1, 1))
        space = told.saved_box(*(np.broadcast_to(x, outputs // 2) for x in (low, high)))
    else:
        space = told.box(outputs // 2, needs_bounds=True)
    if kind == "beta":
        return Network(actor, _unclipped(space, clip), options={"head.kind": "beta"})
    return _squashed(actor, _unclipped(space, clip), settings)


def _unclipped(space: Any, clip: float | None) -> Any:
    """A head that maps onto its bounds cannot also clip inside them."""
    if clip is not None and max(-space.low.min(), space.high.max()) > clip:
        raise Obstacle(
            f"its config clips the actions to {clip:g}, inside its head's own range. To clip them "
            "yourself, --set config.clip_actions=none"
        )
    return space


def _gaussian(form: str, settings: Config) -> dict[str, Any]:
    stated = settings.get("distribution_cfg.std_range")
    return {"head.std_form": form} | (_std_range(*stated) if stated else {})


def _std_range(low: Any, high: Any) -> dict[str, Any]:
    return log_std_limits(math.log(max(float(low), 1e-6)), math.log(float(high)))


def _squashed(actor: list[Layer], space: Space[Any], settings: Config) -> Network:
    limits = _std_range(*settings.get("distribution_cfg.std_range", (math.exp(-5), math.exp(2))))
    options = {"head.kind": "squashed", "head.log_std_bound": "tanh"}
    return Network(actor, space, options=options | limits)


def _head_kind(intact: bool, outputs: int, settings: Config, told: Told) -> str:
    """For an actor without a std of its own, whose last layer is then usually doubled."""
    named = settings.get("distribution_cfg.class_name")
    found = _HEADS.get(re.split("[.:]", str(named))[-1])
    if named and not found:
        raise Obstacle(f"its distribution is {shorten(named)}, which does not fit its tensors")
    if settings.get("state_dependent_std"):
        found = "stochastic"
    elif not found and (outputs % 2 or (told.act is not None and size_of(told.act) == outputs)):
        found = "deterministic"
    elif not found and intact:
        # In version 3, there was no other reason for a second half.
        found = "stochastic"
        told.assume(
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
    return choose("head.kind", str(told.setting("head.kind", about, *kinds, found=found)), kinds)
