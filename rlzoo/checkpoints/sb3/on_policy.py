"""The policies of PPO, A2C and TRPO, their recurrent and masked forms, and those of ARS."""

from gymnasium.spaces import Box

from rlzoo.checkpoints.pickled_values import as_setting
from rlzoo.checkpoints.pickles import as_dict
from rlzoo.checkpoints.sb3.translator import Translator
from rlzoo.checkpoints.translation import widths
from rlzoo.errors import Obstacle, shorten
from rlzoo.questions import Question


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
            raise Obstacle(f"its LSTM has the setting {shorten(key)}, which rlzoo lacks")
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
