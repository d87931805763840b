"""rsl_rl 1 to 6: a normaliser, an RNN and an MLP for each side. The action is the raw mean."""

import math
import re
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np
from gymnasium import Space

from rlzoo.checkpoints.counting import Count, count_saved
from rlzoo.checkpoints.frameworks.configs import Config, find_config
from rlzoo.checkpoints.frameworks.framework import Framework, Saved
from rlzoo.checkpoints.frameworks.layers import Dense, Layer, Normaliser, activated
from rlzoo.checkpoints.frameworks.network import RAW_MEAN, Network, Side
from rlzoo.checkpoints.frameworks.placement import optional_critic
from rlzoo.checkpoints.frameworks.weights import Weights
from rlzoo.checkpoints.questions import Told
from rlzoo.errors import Obstacle, choose, shorten
from rlzoo.spaces.leaves import size_of

_WHOLE = "model_state_dict."
_CONFIGS = ("params/agent.yaml", "agent.yaml", "../params/agent.yaml", "*.y*ml")
_SPELLINGS = {"lrelu": "leakyrelu", "crelu": "celu"}
_STDS = {
    "std": "plain",
    "log_std": "log",
    "distribution.std_param": "plain",
    "distribution.log_std_param": "log",
}
_RANGE = ("distribution.range_scale", "distribution.range_offset")
_HEADS = {
    "HeteroscedasticGaussianDistribution": "stochastic",
    "SquashedGaussianDistribution": "squashed",
    "BetaDistribution": "beta",
}
_CLASSES = ("ActorCritic", "StudentTeacher", "MLPModel", "RNNModel")
_AIDS = ("rnd_state_dict", "discriminator_state_dict", "log_alpha")


@dataclass(frozen=True)
class _Keys:
    """Where the parts of one side are. `own` is what the names of its other tensors start with."""

    role: str
    own: str
    mlp: str
    rnn: str
    normalisers: tuple[str, ...]

    @classmethod
    def of(cls, saved: Saved, role: str) -> "_Keys | None":
        if found := cls.inside(saved, role, f"{role}_state_dict."):
            return found
        # Up to version 3 one module holds both sides, and people save it alone too.
        own = _WHOLE if saved.has(_WHOLE[:-1]) else ""
        if f"{own}{role}.0.weight" not in saved.tensors:
            return None
        beside = ("critic_obs", "privileged_obs") if role == "critic" else ("obs",)
        normalisers = (f"{own}{role}_obs_normalizer", *(f"{b}_norm_state_dict" for b in beside))
        return cls(role, own, own + role, f"{own}memory_{role[0]}.rnn", normalisers)

    @classmethod
    def inside(cls, saved: Saved, role: str, own: str) -> "_Keys | None":
        keys = cls(role, own, f"{own}mlp", f"{own}rnn.rnn", (f"{own}obs_normalizer",))
        return keys if saved.has(keys.mlp) else None

    @property
    def apart(self) -> bool:
        return self.own == f"{self.role}_state_dict."


def _actor(saved: Saved) -> _Keys | None:
    return _Keys.of(saved, "actor") or _Keys.of(saved, "student")


def _recognises(saved: Saved) -> bool:
    if (actor := _actor(saved)) is None:
        return False
    # Many hand-written networks have an `actor` and a `critic` too.
    is_run = isinstance(saved.content, dict) and {"iter", "infos"} <= saved.content.keys()
    marks = [actor.own + "std", actor.rnn, *actor.normalisers]
    return actor.apart or is_run or saved.has(*marks)


def _count(saved: Saved) -> Count:
    constants = [n for n in saved.tensors if n.endswith(_RANGE) or not _is_in_network(n)]
    return count_saved(saved.tensors, buffers=constants, aids=_AIDS)


def _is_in_network(name: str) -> bool:
    return not name.startswith(("infos.", "max_abs_return", "return_normalizer_state_dict."))


def _network(saved: Saved, told: Told) -> Network:
    keys = _actor(saved)
    assert keys is not None
    own = {n: x for n, x in saved.tensors.items() if n.startswith((keys.own, *keys.normalisers))}
    weights = Weights(own)
    actor = _side(weights, keys)
    widths = [layer.outputs for layer in actor[:-1] if isinstance(layer, Dense)]
    config = find_config(saved.path, _CONFIGS, lambda c: _describes(c, keys, widths), told.notes)
    settings = _settings(config, keys.role)
    network = _acting(weights, keys, actor, settings, told)
    network.activation, network.usual_activation = _activation(saved, settings, told), "elu"
    # Whatever else the actor's module holds may take part in acting.
    for other in ("critic", "teacher"):
        weights.take(
            *(keys.own + n for n in (other, f"memory_{other[0]}", f"{other}_obs_normalizer"))
        )
    weights.require_empty()
    with optional_critic(told):
        _add_critics(network, saved, config)
    groups = config.part("runner") or config
    network.reads = groups.get(f"obs_groups.{keys.role}") or groups.get("obs_groups.policy", ())
    if keys.role == "student":
        told.notes.append("The model is the student. The teacher is only counted.")
    if (
        not str(name := settings.get("class_name", _CLASSES[0]))
        .removesuffix("Recurrent")
        .endswith(_CLASSES)
    ):
        network.warnings.append(
            f"{config.path} names the class {shorten(name)}, which is not rsl_rl's. If that "
            "computes more than its layers show, the actions are wrong."
        )
    if isinstance(limit := config.get("clip_actions"), int | float) and told.act is None:
        told.notes.append(
            f"Its environment clipped the actions to {limit:g}, and the model does not. "
            "--act gives bounds."
        )
    return network


def _side(weights: Weights, keys: _Keys) -> list[Layer]:
    layers: list[Layer] = []
    for prefix in filter(weights.has, keys.normalisers):
        mean, std = weights.tensor(f"{prefix}._mean"), weights.tensor(f"{prefix}._std")
        weights.take(f"{prefix}._var")
        seen = next(iter(weights.take(f"{prefix}.count")), None)
        layers.append(Normaliser(mean[0], std[0].square(), 0.01, "std", count=seen))
    return layers + weights.layers(keys.rnn, keys.mlp)


def _add_critics(network: Network, saved: Saved, config: Config) -> None:
    weights, one = Weights(saved.tensors), _Keys.of(saved, "critic")
    # SAC has a list of them.
    listed = (_Keys.inside(saved, "critic", f"critic_state_dict.{n}.") for n in count())
    sides = [one] if one else list(takewhile(bool, listed))
    critics = [_side(weights, keys) for keys in sides if keys]
    if weights.has("critic_state_dict"):
        raise Obstacle("it has more than a normaliser, a memory and dense layers")
    if saved.has("critic_state_dict"):
        own = config.activation(_settings(config, "critic").get("activation"), _SPELLINGS)
        critics = [activated(critic, own) for critic in critics]
    network.critics, network.raw_actions = critics, True
    network.options = network.options | {"critic.kind": "value" if one else "q"}


def _settings(config: Config, role: str) -> Config:
    """From version 4 each side has its own."""
    config = config.part("runner") if config.get("runner.algorithm") else config
    return config.part(role if config.get(role) else "policy")


def _describes(config: Config, keys: _Keys, widths: list[int]) -> bool:
    settings = _settings(config, keys.role)
    stated = settings.get("hidden_dims") or settings.get(f"{keys.role}_hidden_dims")
    if not isinstance(stated, list):
        return settings.get("activation") is not None
    # -1 stands for the width of the input.
    return len(stated) == len(widths) and all(
        a in (b, -1) for a, b in zip(stated, widths, strict=True)
    )


def _activation(saved: Saved, settings: Config, told: Told) -> str | None:
    name = settings.get("activation")
    signs = ("_state_dict.mlp.", "_normalizer.", "privileged_obs_norm", "log_std", "student.")
    if name == "crelu" and not any(sign in key for key in saved.tensors for sign in signs):
        if "encoder.activation" not in told.options:
            about = "what its config's crelu is, which was ReLU in rsl_rl 1 and is CELU from 2.2"
            told.setting("encoder.activation", about, "relu", "celu")
        return None
    return settings.activation(name, _SPELLINGS)


def _acting(
    weights: Weights, keys: _Keys, actor: list[Layer], settings: Config, told: Told
) -> Network:
    outputs = Side.of(actor).last.outputs
    for name, form in _STDS.items():
        if weights.has(keys.own + name):
            std = weights.tensor(keys.own + name)
            return Network(actor, told.box(outputs), std=std, options={"head.std_form": form})
    if weights.has(keys.own + _RANGE[0]):
        scale, offset = (weights.tensor(keys.own + name).expand(outputs // 2) for name in _RANGE)
        return _squashed(actor, told.saved_box(offset - scale, offset + scale), settings)
    kind = _head_kind(keys, outputs, settings, told)
    if kind == "deterministic":
        return Network(actor, told.box(outputs), options=RAW_MEAN)
    if kind == "stochastic":
        form = settings.get("noise_std_type") or settings.get("distribution_cfg.std_type")
        if form is None:
            told.assume(
                "head.std_form",
                "The second half of its outputs is read as stds, which only sampling uses. For "
                "log-stds, --set head.std_form=log.",
            )
        options = {"head.std_form": "log" if form == "log" else "plain"}
        return Network(actor, told.box(outputs // 2), options=options)
    if settings.get("distribution_cfg"):
        low, high = settings.get("distribution_cfg.action_range", (-1, 1))
        space = told.saved_box(*(np.broadcast_to(x, outputs // 2) for x in (low, high)))
    else:
        space = told.box(outputs // 2, needs_bounds=True)
    if kind == "beta":
        return Network(actor, space, options={"head.kind": "beta"})
    return _squashed(actor, space, settings)


def _squashed(actor: list[Layer], space: Space[Any], settings: Config) -> Network:
    low, high = settings.get("distribution_cfg.std_range", (math.exp(-5), math.exp(2)))
    options = {"head.kind": "squashed", "head.log_std_bound": "tanh"}
    limits = {"head.log_std_min": math.log(max(low, 1e-6)), "head.log_std_max": math.log(high)}
    return Network(actor, space, options=options | limits)


def _head_kind(keys: _Keys, outputs: int, settings: Config, told: Told) -> str:
    """For an actor without a std of its own, whose last layer is then usually doubled."""
    if outputs % 2 or (told.act is not None and size_of(told.act) == outputs):
        return "deterministic"
    named = settings.get("distribution_cfg.class_name")
    found = _HEADS.get(re.split("[.:]", str(named))[-1])
    if named and not found:
        raise Obstacle(f"its distribution is {shorten(named)}, which rlzoo does not know")
    # Up to version 3, there was no other reason for a second half.
    if settings.get("state_dependent_std") or not (keys.apart or found):
        found = "stochastic"
    elif settings.get("hidden_dims") and not named and not settings.get("stochastic"):
        found = "deterministic"
    about = (
        f"whether its {outputs} outputs are means and stds, the same before a tanh, a Beta "
        "distribution's parameters, or all actions"
    )
    kinds = (*_HEADS.values(), "deterministic")
    return choose("head.kind", str(told.setting("head.kind", about, *kinds, found=found)), kinds)


FRAMEWORK = Framework(
    "rsl_rl",
    _recognises,
    _count,
    _network,
    "Isaac Lab's params/agent.yaml is read if it lies in the checkpoint's folder.",
)
