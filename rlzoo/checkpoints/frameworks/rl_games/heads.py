"""What rl_games' players make of a network's last layer."""

from dataclasses import replace
from typing import Any

from gymnasium import Space, spaces
from torch import nn

from rlzoo.checkpoints.answers import Answers, has_other_bounds, is_bounded
from rlzoo.checkpoints.frameworks.configs import RunConfig, option_key
from rlzoo.checkpoints.policy.layer_reader import LayerReader
from rlzoo.checkpoints.policy.layers import Dense, SavedLayer, stacked
from rlzoo.checkpoints.policy.network import Network, SavedTower, log_std_limits
from rlzoo.errors import RebuildError, choose
from rlzoo.nn.layers.by_name import activation_layers

_SMALLEST_STD = 1e-3


def params_of(config: RunConfig) -> RunConfig:
    """Isaac Gym's config.yaml has rl_games' own under `train`."""
    return config.part("train.params" if config.get("train.params") else "params")


def last_layer(weights: LayerReader, config: RunConfig, answers: Answers) -> Network:
    """An actor_critic network of nothing but its last layer."""
    if logits := [layer for layer in weights.layers("logits") if isinstance(layer, Dense)]:
        return Network([stacked(*logits)], answers.discrete(*(layer.outputs for layer in logits)))
    mean, params = weights.dense("mu"), params_of(config)
    settings, key = params.part("network.space.continuous"), "head.mean_activation"
    options = {key: params.activation(settings.get("mu_activation", "none", unless=key))}
    if not params:
        answers.assume(
            key,
            "Its means are taken to have no activation, as in all of rl_games' own configs. "
            "For a mu_activation, --set head.mean_activation=tanh.",
        )
    model = params.get("model.name", "continuous_a2c_logstd")
    if model == "continuous_a2c_tanh" and _squashes(answers):
        space, formula = _bounded_box(mean.outputs, config, answers), {"head.kind": "squashed"}
    else:
        space, formula = _clamping(mean.outputs, config, answers)
    spread, shift = _spread(model, settings)
    inner = params.activation(settings.get("sigma_activation", "none")) or "none"
    if "sigma" in weights.left:
        std = nn.Sequential(*activation_layers(inner))(weights.tensor("sigma").clone()) + shift
        return Network([mean], space, std=std, options=options | formula | spread)
    sigma = weights.dense("sigma")
    if inner == "softplus" and model == "continuous_a2c":
        spread = {"head.std_form": "softplus"}
    elif inner != "none":
        flag = f"--set {option_key((*settings.place, 'sigma_activation'))}=none"
        raise RebuildError(f"its stds pass through {inner}. To act by the mean alone, {flag}")
    if shift:
        sigma = replace(sigma, bias=sigma.tensors[1] + shift)
    return Network([stacked(mean, sigma)], space, options=options | formula | spread)


def _squashes(answers: Answers) -> bool:
    about = "whether to take the tanh of its mean, as training did, or clamp it, as its player does"
    kinds = ("squashed", "stochastic")
    return (
        choose("head.kind", str(answers.setting("head.kind", about, *kinds)), kinds) == "squashed"
    )


def _spread(model: str, settings: RunConfig) -> tuple[dict[str, Any], float]:
    """The options that give its std, and what must first be added to the learned values."""
    if model == "continuous_a2c":
        return {"head.std_form": "plain"}, 0
    if model == "continuous_a2c_tanh":
        return {"head.std_form": "softplus", "head.std_floor": _SMALLEST_STD}, 0
    form, floor = settings.get("sigma_parametrization"), float(settings.get("min_sigma", 0))
    if form in ("linear", "scalar"):
        floor = max(floor, _SMALLEST_STD)
        return {"head.std_form": "softplus", "head.std_floor": floor}, -floor
    options: dict[str, Any] = {"head.std_floor": floor if floor > 0 else None}
    if form == "softplus":
        return options | {"head.std_form": "softplus"}, 0
    bounds = settings.get("logstd_bounds")
    return options | (log_std_limits(*map(float, bounds)) if bounds else {}), 0


def _environments_bounds(config: RunConfig) -> tuple[float | None, float | None]:
    """The bound of the Box that Isaac Gym or Isaac Lab shows a player, and the one it clips to."""
    if config.get("task.env") and config.get("train.params"):
        return 1.0, config.limit("task.env.clipActions")
    limit = params_of(config).limit("env.clip_actions")
    return limit, limit


def _bounded_box(size: int, config: RunConfig, answers: Answers) -> Space[Any]:
    """For a head that maps -1..1 onto the bounds."""
    shown, _ = _environments_bounds(config)
    space = answers.box(size, needs_bounds=shown is None)
    return space if is_bounded(space) or shown is None else spaces.Box(-shown, shown, space.shape)


def _clamping(size: int, config: RunConfig, answers: Answers) -> tuple[Space[Any], dict[str, Any]]:
    """Unless clip_actions is off, the mean is clamped to -1..1 and mapped onto the bounds."""
    shown, clip = _environments_bounds(config)
    clamps = params_of(config).get("config.clip_actions", True, unless="head.rescale")
    # Inside Isaac Gym's -1..1, the mapping changes nothing and only the narrower clip is left.
    is_narrower = shown is not None and clip is not None and clip < shown
    if not answers.options.pop("head.rescale", clamps) or is_narrower:
        return answers.clipped_box(size, clip), {"head.rescale": False}
    space = _bounded_box(size, config, answers)
    if not is_bounded(space):
        answers.notes.append("Its action has no bounds, so it is the raw mean.")
    return space, {"head.rescale": is_bounded(space)}


def soft_actor_critic(
    weights: LayerReader,
    start: list[SavedLayer],
    config: RunConfig,
    answers: Answers,
    *,
    is_recent: bool,
) -> Network:
    """`is_recent` says that the file is from after version 1.6.5."""
    actor = start + weights.layers("actor.trunk", norms=True)
    names = filter(weights.has, ("critic.Q1", "critic.Q2"))
    critics = [start + weights.layers(name, norms=True) for name in names]
    if weights.has("actor"):
        raise RebuildError("its actor has more than dense layers")
    low, high = map(float, params_of(config).get("network.log_std_bounds", (-5, 2)))
    options: dict[str, Any] = {"head.kind": "squashed", "critic.kind": "q"}
    options |= {"head.log_std_bound": "tanh", "head.log_std_min": low, "head.log_std_max": high}
    space = _bounded_box(SavedTower.of(actor).last.outputs // 2, config, answers)
    assert isinstance(space, spaces.Box)
    about = (
        "whether its -1..1 is mapped onto the bounds, as in training from rl_games 1.6.5, or "
        "only clipped to them, as before that and in the player of 1.6.5"
    )
    found = True if is_recent or not has_other_bounds(space) else None
    if not answers.setting("head.rescale", about, True, False, found=found) or not is_bounded(
        space
    ):
        space = spaces.Box(space.low.clip(-1, 1), space.high.clip(-1, 1))
        if has_other_bounds(space):
            options |= {"head.kind": "stochastic", "head.mean_activation": "tanh"}
    return Network(actor, space, critics, raw_actions=True, options=options)
