"""The policies of SB3 and sb3-contrib as options and weights: a function for each algorithm."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium.spaces import Box
from torch import Tensor

from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.pickled_values import as_setting, as_space
from rlzoo.checkpoints.containers.pickles import as_dict
from rlzoo.checkpoints.counting import count_saved
from rlzoo.checkpoints.frameworks.sb3.extractors import SavedPolicy
from rlzoo.checkpoints.frameworks.sb3.translator import Translator
from rlzoo.checkpoints.translation import Translation, stacked_layers, widths
from rlzoo.errors import RebuildError, shorten
from rlzoo.questions import Question
from rlzoo.torch_tools.tensors import Tensors
from rlzoo.vocabulary import TARGET, says

#: The buffers of CrossQ's batch renormalisation, and what rlzoo calls them.
RENORM_BUFFERS = {"ra_mean": "mean", "ra_var": "var", "steps": "count"}
# Settings that are read, that show in the tensors' shapes, or that only training uses.
_KNOWN = {
    *("net_arch", "activation_fn", "ortho_init", "normalize_images", "optimizer_class"),
    *("optimizer_kwargs", "features_extractor_class", "features_extractor_kwargs"),
    *("share_features_extractor", "use_sde", "log_std_init", "full_std", "use_expln"),
    *("squash_output", "clip_mean", "n_critics", "n_quantiles", "lstm_hidden_size"),
    *("n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs", "sde_net_arch"),
    *("device", "with_bias", "batch_norm", "batch_norm_momentum", "batch_norm_eps"),
    *("renorm_warmup_steps", "lr_schedule", "features_dim", "observation_space", "action_space"),
}
# Those of CrossQ, and of a zoo encoder.
_BUFFERS = (
    *(f".{name}" for name in RENORM_BUFFERS),
    *(f".standardize.{name}" for name in ("mean", "var", "count")),
)


def actor_critic(t: Translator) -> None:
    take = t.unclaimed.take
    named = t.unclaimed.has("pi_features_extractor")
    shared = t.encoders("pi_" * named + "features_extractor", "vf_features_extractor")
    take("features_extractor")
    recurrent = t.unclaimed.has("lstm_actor")
    critic_tower = recurrent and _lstms(t, shared)
    trunk, policy, value = (take(f"mlp_extractor.{n}_net") for n in ("shared", "policy", "value"))
    # Such a gSDE reads what comes before the trunk, so the trunk must be part of the head.
    if in_head := bool(trunk) and t.has_sde_input():
        trunk, policy = [], trunk + policy
    for group, hidden in (("neck", trunk), ("head", policy), ("critic", value)):
        t.dense(group, hidden, "tanh")
    head, critic = policy + take("action_net"), value + take("value_net")
    if trunk:
        t.parts["neck"] = trunk if recurrent else t.after_encoder(trunk)
    elif not recurrent:
        head, critic = t.after_encoder(head), t.after_encoder(critic)
    for log_std in take("log_std"):
        t.options |= {"head.log_std": "free", "head.log_std_min": None, "head.log_std_max": None}
        reads_encoder = not (policy or trunk or recurrent)
        head += t.exploration(log_std, "", reads_encoder) if log_std.dim() == 2 else [log_std]
        if t.saved.setting("squash_output", False):
            t.options |= {"head.kind": "squashed", "critic.kind": "value"}
    t.parts |= {"head": head, "critic.head": critic}
    if trunk and critic_tower:
        t.leave_out_critic("it runs the actor's shared_net after a memory of its own")
    elif in_head:
        t.leave_out_critic("it runs the actor's shared_net, which the actor's gSDE goes around")


def maskable(t: Translator) -> None:
    actor_critic(t)
    t.options |= {"mask": "input", "head.binary_pairs": True}


def _lstms(t: Translator, shared_encoder: bool) -> bool:
    """Whether the critic has an LSTM of its own, or a layer in its place."""
    for key, value in as_dict(t.saved.arguments.get("lstm_kwargs") or {}).items():
        if key not in ("bias", "dropout") and as_setting(value):
            raise RebuildError(f"its LSTM has the setting {shorten(key)}, which rlzoo lacks")
    actor = t.unclaimed.take("lstm_actor")
    t.parts["core"] = t.after_encoder(actor)
    t.options |= {
        "core.kind": "lstm",
        "core.size": actor[1].shape[1],
        "core.layers": len(widths(actor)) // 2,
        "core.bias": len(widths(actor)) < len(actor),
    }
    if own := t.unclaimed.take("lstm_critic"):
        t.parts["critic.core"] = t.after_encoder(own)
    elif own := t.unclaimed.take("critic"):
        t.parts["critic.neck"] = t.after_encoder(own)
        t.options["critic.memory"] = False
    if own and shared_encoder:
        t.options["shared"] = "encoder"
    return bool(own)


def ars(t: Translator, linear: bool = False) -> None:
    """One network, which gives the action itself or a score for each choice, and never explores."""
    t.encoders("features_extractor")
    biased = any(name.endswith(".bias") for name in t.unclaimed.left)
    layers = t.unclaimed.take("action_net")
    t.dense("head", layers[: -1 - biased], "relu")
    t.parts["head"] = layers
    t.options |= {"head.bias": biased, "head.output_bias": biased, "critic.kind": "none"}
    if not isinstance(t.act_space, Box):
        t.options |= {"head.kind": "q", "head.epsilon": 0.0}
        return
    squashed = bool(t.saved.setting("squash_output", not linear))
    # Before 1.7, the setting only decided whether the tanh was mapped onto the bounds.
    tanh = squashed or (not linear and t.saved.version < (1, 7))
    t.options |= {
        "head.kind": "deterministic",
        "head.mean_activation": "tanh" if tanh else "none",
        "head.rescale": squashed,
        "head.noise": 0.0,
    }
    if not t.saved.algorithm and linear and biased:
        # Either class may have written it, and their defaults differ.
        about = "whether it squashes, as ARSPolicy(net_arch=[]) does and ARSLinearPolicy does not"
        t.questions += [
            Question(about, "head.mean_activation", ("tanh", "none")),
            Question("whether -1..1 stands for the bounds", "head.rescale", (True, False)),
        ]
    elif not t.saved.algorithm:
        other = "none" if squashed else "tanh"
        t.notes.append(
            f"The file does not record squash_output, which is taken as {squashed}, the default. "
            f"Otherwise: --set head.mean_activation={other} --set head.rescale={not squashed}"
        )


def q_network(t: Translator, name: str) -> None:
    t.encoders(f"{name}.features_extractor")
    layers = t.unclaimed.take(f"{name}.{name}")
    t.dense("head", layers[:-2], "relu")
    t.parts["head"] = t.after_encoder(layers)
    epsilon = t.saved.algorithm.get("exploration_rate", 0.05)
    t.options |= {"head.kind": "q", "head.epsilon": epsilon}
    if name == "quantile_net":
        t.options |= {"head.kind": "quantile", "head.quantiles": len(layers[-1]) // t.actions}


def sac(t: Translator) -> None:
    _action_critics(t)
    hidden = _layers(t, "actor.latent_pi", "head", "head.hidden")
    mean, log_std = t.unclaimed.take("actor.mu"), t.unclaimed.take("actor.log_std")
    t.dense("head", hidden, "relu")
    t.options |= {"head.kind": "squashed", "head.log_std_min": -20, "head.log_std_max": 2}
    explores = []
    if len(log_std) == 1:
        explores = t.exploration(log_std[0], "actor.", not hidden)
        clip = t.saved.setting("clip_mean", 2.0)
        t.options["head.mean_clip"] = clip if clip > 0 else None
    else:
        mean = stacked_layers(mean, log_std)
    t.parts["head"] = [*hidden, *(mean if hidden else t.after_encoder(mean)), *explores]


def td3(t: Translator) -> None:
    _action_critics(t)
    layers = t.unclaimed.take("actor.mu")
    t.dense("head", layers[:-2], "relu")
    t.options["head.kind"] = "deterministic"
    t.parts["head"] = t.after_encoder(layers)


def _action_critics(t: Translator) -> None:
    t.encoders("actor.features_extractor", "critic.features_extractor", usually_shared=False)
    critics: list[list[Tensor]] = []
    # The first releases counted from 1.
    name, first = ("critic.q{}_net", 1) if t.unclaimed.has("critic.q1_net") else ("critic.qf{}", 0)
    while t.unclaimed.has(theirs := name.format(first + len(critics))):
        critics.append(_layers(t, theirs, "critic", f"critic.head.critics.{len(critics)}"))
    if not critics:
        t.leave_out_critic()
        return
    t.dense("critic", critics[0][:-2], "relu")
    t.options |= {"critic.count": len(critics), "critic.quantiles": len(critics[0][-1])}
    t.parts["critic.head"] = [tensor for layers in critics for tensor in layers]
    if "critic.block" in t.options and not t.options["critic.hiddens"]:
        t.leave_out_critic("it has a batch renormalisation and no hidden layer")


def _layers(t: Translator, theirs: str, group: str, ours: str) -> list[Tensor]:
    """The parameters of layers that read the features. Running statistics are placed by name."""
    names = [name for name in t.unclaimed.left if name.startswith(f"{theirs}.")]
    tensors = dict(zip(names, t.after_encoder(t.unclaimed.take(theirs)), strict=True))
    t.dense(group, [], "relu")
    # A dense layer and a norm, and between them an activation unless that is the identity.
    period = 2 if t.options[f"{group}.activation"] == "none" else 3
    for name in names:
        place, _, buffer = name.removeprefix(f"{theirs}.").partition(".")
        if buffer in RENORM_BUFFERS:
            own = f"{ours}.{int(place) // 3 * period}.{RENORM_BUFFERS[buffer]}"
            t.result.named[own] = tensors.pop(name)
            eps = t.saved.setting("batch_norm_eps", 1e-3)
            t.options |= {f"{group}.block": "renorm", f"{group}.norm_eps": eps}
    return list(tensors.values())


def listed(path: Path, source: str, tensors: Tensors, spaces: list[Any]) -> Checkpoint:
    """A checkpoint with its count, and its pickled observation and action spaces."""
    buffers = {name for name in tensors if name.endswith(_BUFFERS)}
    count = count_saved(tensors, targets=_targets(tensors), buffers=buffers)
    obs_space, act_space = map(as_space, spaces)
    return Checkpoint(path, source, tensors, *count, obs_space, act_space, library="sb3")


def translate(saved: SavedPolicy, checkpoint: Checkpoint, flags: LoadFlags) -> Translation:
    if unknown := set(saved.arguments) - _KNOWN:
        raise RebuildError(f"its policy has the unknown setting {shorten(min(map(str, unknown)))}")
    targets = _targets(saved.tensors)
    online = {n: x for n, x in saved.tensors.items() if n.partition(".")[0] not in targets}
    translator = Translator(replace(saved, tensors=online), checkpoint, flags)
    FAMILIES[saved.family](translator)
    translator.unclaimed.require_empty()
    return translator.result


def _targets(tensors: Tensors) -> list[str]:
    parts = dict.fromkeys(name.partition(".")[0] for name in tensors)
    return [part for part in parts if says(part, TARGET)]


FAMILIES: dict[str, Callable[[Translator], None]] = {
    "actor-critic": actor_critic,
    "maskable": maskable,
    "ars": ars,
    "ars-linear": partial(ars, linear=True),
    "dqn": partial(q_network, name="q_net"),
    "qr-dqn": partial(q_network, name="quantile_net"),
    "sac": sac,
    "td3": td3,
}
