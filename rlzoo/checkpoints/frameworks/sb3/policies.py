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
from rlzoo.checkpoints.counting import ParameterCount, count_saved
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


def actor_critic(translator: Translator) -> None:
    take = translator.unclaimed.take
    prefix = "pi_" if translator.unclaimed.has("pi_features_extractor") else ""
    shared = translator.encoders(f"{prefix}features_extractor", "vf_features_extractor")
    take("features_extractor")
    recurrent = translator.unclaimed.has("lstm_actor")
    critic_tower = recurrent and _lstms(translator, shared)
    trunk, policy, value = (take(f"mlp_extractor.{n}_net") for n in ("shared", "policy", "value"))
    # Such a gSDE reads what comes before the trunk, so the trunk must be part of the head.
    if in_head := bool(trunk) and translator.has_sde_input():
        trunk, policy = [], trunk + policy
    for group, hidden in (("neck", trunk), ("head", policy), ("critic", value)):
        translator.dense(group, hidden, "tanh")
    head, critic = policy + take("action_net"), value + take("value_net")
    if trunk:
        translator.parts["neck"] = trunk if recurrent else translator.after_encoder(trunk)
    elif not recurrent:
        head, critic = translator.after_encoder(head), translator.after_encoder(critic)
    for log_std in take("log_std"):
        translator.options |= {
            "head.log_std": "free",
            "head.log_std_min": None,
            "head.log_std_max": None,
        }
        reads_encoder = not (policy or trunk or recurrent)
        head += (
            translator.exploration(log_std, "", reads_encoder) if log_std.dim() == 2 else [log_std]
        )
        if translator.saved.setting("squash_output", False):
            translator.options |= {"head.kind": "squashed", "critic.kind": "value"}
    translator.parts |= {"head": head, "critic.head": critic}
    if trunk and critic_tower:
        translator.leave_out_critic("it runs the actor's shared_net after an LSTM of its own")
    elif in_head:
        translator.leave_out_critic(
            "it runs the actor's shared_net, which the actor's gSDE goes around"
        )


def maskable(translator: Translator) -> None:
    actor_critic(translator)
    translator.options |= {"mask": "input", "head.binary_pairs": True}


def _lstms(translator: Translator, shared_encoder: bool) -> bool:
    """Place the LSTMs. Returns True if the critic has its own, or a layer in its place."""
    for key, value in as_dict(translator.saved.arguments.get("lstm_kwargs") or {}).items():
        if key not in ("bias", "dropout") and as_setting(value):
            raise RebuildError(f"its LSTM has the setting {shorten(key)}, which rlzoo lacks")
    actor = translator.unclaimed.take("lstm_actor")
    translator.parts["core"] = translator.after_encoder(actor)
    translator.options |= {
        "core.kind": "lstm",
        "core.size": actor[1].shape[1],
        "core.layers": len(widths(actor)) // 2,
        "core.bias": len(widths(actor)) < len(actor),
    }
    if own := translator.unclaimed.take("lstm_critic"):
        translator.parts["critic.core"] = translator.after_encoder(own)
    elif own := translator.unclaimed.take("critic"):
        translator.parts["critic.neck"] = translator.after_encoder(own)
        translator.options["critic.memory"] = False
    if own and shared_encoder:
        translator.options["shared"] = "encoder"
    return bool(own)


def ars(translator: Translator, linear: bool = False) -> None:
    """One network, which gives the action itself or a score for each action, and never explores."""
    translator.encoders("features_extractor")
    biased = any(name.endswith(".bias") for name in translator.unclaimed.left)
    layers = translator.unclaimed.take("action_net")
    translator.dense("head", layers[:-2] if biased else layers[:-1], "relu")
    translator.parts["head"] = layers
    translator.options |= {"head.bias": biased, "head.output_bias": biased, "critic.kind": "none"}
    if not isinstance(translator.act_space, Box):
        translator.options |= {"head.kind": "q", "head.epsilon": 0.0}
        return
    squashed = bool(translator.saved.setting("squash_output", not linear))
    # Before 1.7, the setting only decided whether the tanh was mapped onto the bounds.
    tanh = squashed or (not linear and translator.saved.version < (1, 7))
    translator.options |= {
        "head.kind": "deterministic",
        "head.mean_activation": "tanh" if tanh else "none",
        "head.rescale": squashed,
        "head.noise": 0.0,
    }
    if not translator.saved.algorithm and linear and biased:
        # Either class may have written it, and their defaults differ.
        about = "whether it squashes, as ARSPolicy(net_arch=[]) does and ARSLinearPolicy does not"
        translator.questions += [
            Question(about, "head.mean_activation", ("tanh", "none")),
            Question("whether -1..1 stands for the bounds", "head.rescale", (True, False)),
        ]
    elif not translator.saved.algorithm:
        other = "none" if squashed else "tanh"
        translator.notes.append(
            f"The file does not record squash_output, which is taken as {squashed}, the default. "
            f"Otherwise: --set head.mean_activation={other} --set head.rescale={not squashed}"
        )


def q_network(translator: Translator, name: str) -> None:
    translator.encoders(f"{name}.features_extractor")
    layers = translator.unclaimed.take(f"{name}.{name}")
    translator.dense("head", layers[:-2], "relu")
    translator.parts["head"] = translator.after_encoder(layers)
    epsilon = translator.saved.algorithm.get("exploration_rate", 0.05)
    translator.options |= {"head.kind": "q", "head.epsilon": epsilon}
    if name == "quantile_net":
        translator.options |= {
            "head.kind": "quantile",
            "head.quantiles": len(layers[-1]) // translator.actions,
        }


def sac(translator: Translator) -> None:
    _action_critics(translator)
    hidden = _layers(translator, "actor.latent_pi", "head", "head.hidden")
    mean, log_std = (
        translator.unclaimed.take("actor.mu"),
        translator.unclaimed.take("actor.log_std"),
    )
    translator.dense("head", hidden, "relu")
    translator.options |= {"head.kind": "squashed", "head.log_std_min": -20, "head.log_std_max": 2}
    explores = []
    if len(log_std) == 1:
        explores = translator.exploration(log_std[0], "actor.", not hidden)
        clip = translator.saved.setting("clip_mean", 2.0)
        translator.options["head.mean_clip"] = clip if clip > 0 else None
    else:
        mean = stacked_layers(mean, log_std)
    translator.parts["head"] = [
        *hidden,
        *(mean if hidden else translator.after_encoder(mean)),
        *explores,
    ]


def td3(translator: Translator) -> None:
    _action_critics(translator)
    layers = translator.unclaimed.take("actor.mu")
    translator.dense("head", layers[:-2], "relu")
    translator.options["head.kind"] = "deterministic"
    translator.parts["head"] = translator.after_encoder(layers)


def _action_critics(translator: Translator) -> None:
    translator.encoders(
        "actor.features_extractor", "critic.features_extractor", usually_shared=False
    )
    critics: list[list[Tensor]] = []
    # The first releases counted from 1.
    name, first = (
        ("critic.q{}_net", 1) if translator.unclaimed.has("critic.q1_net") else ("critic.qf{}", 0)
    )
    while translator.unclaimed.has(theirs := name.format(first + len(critics))):
        critics.append(_layers(translator, theirs, "critic", f"critic.head.critics.{len(critics)}"))
    if not critics:
        translator.leave_out_critic()
        return
    translator.dense("critic", critics[0][:-2], "relu")
    translator.options |= {"critic.count": len(critics), "critic.quantiles": len(critics[0][-1])}
    translator.parts["critic.head"] = [tensor for layers in critics for tensor in layers]
    if "critic.block" in translator.options and not translator.options["critic.hiddens"]:
        translator.leave_out_critic("it has a batch renormalisation and no hidden layer")


def _layers(translator: Translator, theirs: str, group: str, ours: str) -> list[Tensor]:
    """The parameters of layers that read the features. Running statistics are placed by name."""
    names = [name for name in translator.unclaimed.left if name.startswith(f"{theirs}.")]
    tensors = dict(
        zip(names, translator.after_encoder(translator.unclaimed.take(theirs)), strict=True)
    )
    translator.dense(group, [], "relu")
    # A dense layer and a norm, and between them an activation unless that is the identity.
    period = 2 if translator.options[f"{group}.activation"] == "none" else 3
    for name in names:
        place, _, buffer = name.removeprefix(f"{theirs}.").partition(".")
        if buffer in RENORM_BUFFERS:
            own = f"{ours}.{int(place) // 3 * period}.{RENORM_BUFFERS[buffer]}"
            translator.result.named[own] = tensors.pop(name)
            eps = translator.saved.setting("batch_norm_eps", 1e-3)
            translator.options |= {f"{group}.block": "renorm", f"{group}.norm_eps": eps}
    return list(tensors.values())


def counted_checkpoint(path: Path, source: str, tensors: Tensors, spaces: list[Any]) -> Checkpoint:
    """A checkpoint with its count, and its pickled observation and action spaces."""
    obs_space, act_space = map(as_space, spaces)
    count = count_policy(tensors)
    return Checkpoint(path, source, tensors, *count, obs_space, act_space, library="sb3")


def count_policy(tensors: Tensors) -> ParameterCount:
    buffers = {name for name in tensors if name.endswith(_BUFFERS)}
    return count_saved(tensors, targets=_targets(tensors), buffers=buffers)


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
