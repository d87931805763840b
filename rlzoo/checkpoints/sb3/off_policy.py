"""The policies of DQN, QR-DQN, SAC, TQC, CrossQ, TD3 and DDPG."""

from torch import Tensor

from rlzoo.checkpoints.sb3.translator import Translator
from rlzoo.checkpoints.translation import stacked_layers

#: The buffers of CrossQ's batch renormalisation, and what rlzoo calls them.
RENORM_BUFFERS = {"ra_mean": "mean", "ra_var": "var", "steps": "count"}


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
