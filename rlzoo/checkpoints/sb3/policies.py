"""SB3's and sb3-contrib's policies as options and weights.

Sizes come from the tensors, since they cannot be out of date; the settings give the rest.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.pickled_values import as_activation, as_setting, describe_class
from rlzoo.checkpoints.pickles import PickledName, as_dict
from rlzoo.checkpoints.translation import (
    Translation,
    UnclaimedTensors,
    require_zero_based,
    stacked_layers,
    widths,
)
from rlzoo.errors import Obstacle, shorten
from rlzoo.spaces.images import holds_pixels
from rlzoo.spaces.leaves import Leaf, leaves_of, size_of
from rlzoo.torch_tools.tensors import Tensors

# Settings that are read below, that show in the tensors' shapes, or that only training uses.
_KNOWN = {
    *("net_arch", "activation_fn", "ortho_init", "normalize_images", "optimizer_class"),
    *("optimizer_kwargs", "features_extractor_class", "features_extractor_kwargs"),
    *("share_features_extractor", "use_sde", "log_std_init", "full_std", "use_expln"),
    *("squash_output", "clip_mean", "n_critics", "n_quantiles", "lstm_hidden_size"),
    *("n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs"),
}
_EXTRACTORS = {
    PickledName("stable_baselines3.common.torch_layers", name)
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
}
_NATURE = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]]


def is_sb3_image(leaf: Leaf) -> bool:
    return holds_pixels(leaf) and len(leaf.shape) == 3 and leaf.dtype == np.uint8


class _Translator:
    def __init__(
        self, kwargs: dict[Any, Any], data: dict[str, Any], checkpoint: Checkpoint, tensors: Tensors
    ) -> None:
        assert checkpoint.obs_space is not None and checkpoint.act_space is not None
        require_zero_based(checkpoint.obs_space, checkpoint.act_space, library="SB3")
        self.kwargs = kwargs
        self.data = data
        self.checkpoint = checkpoint
        self.obs_space = checkpoint.obs_space
        self.leaves = leaves_of(checkpoint.obs_space)
        self.actions = size_of(checkpoint.act_space)
        self.unclaimed = UnclaimedTensors(tensors)
        self.options: dict[str, Any] = {"mask": False, "encoder.hiddens": []}
        self.parts: dict[str, list[Tensor]] = {}
        self.columns: Tensor | None = None

    def setting(self, key: str, default: Any) -> Any:
        return as_setting(self.kwargs.get(key, default))

    def encoder(self, theirs: str, ours: str = "encoder") -> None:
        """A features extractor: Nature convs for some leaves, and the others flattened."""
        images, sizes, self.parts[ours] = [], {}, []
        for leaf in self.leaves:
            prefix = f"{theirs}.extractors.{leaf.name}" if leaf.path else theirs
            sizes[leaf.path] = size_of(leaf.space)
            if tensors := self.unclaimed.take(f"{prefix}.cnn", f"{prefix}.linear"):
                images.append(leaf.name or "obs")
                self.parts[ours] += tensors
                sizes[leaf.path] = len(tensors[-1])
                self.options["encoder.image_hiddens"] = [len(tensors[-1])]
        if images:
            self.options |= {
                "encoder.kind": "conv",
                "encoder.images": images,
                "encoder.filters": _NATURE,
                "encoder.layout": "chw",
                "encoder.flatten": "chw",
            }
        pixels = list(filter(is_sb3_image, self.leaves))
        scaled = pixels if self.setting("normalize_images", True) else []
        turnable = [leaf for leaf in pixels if leaf.shape[0] == min(leaf.shape)]
        self.options["encoder.scaled"] = [leaf.name or "obs" for leaf in scaled]
        self.options["either_layout"] = [leaf.name or "obs" for leaf in turnable]
        # SB3 joins a Dict's leaves in the space's own order, and rlzoo in sorted order.
        order = [(key,) for key in getattr(self.obs_space, "spaces", ())]
        if order and order != list(sizes):
            spans = torch.arange(sum(sizes.values())).split([sizes[path] for path in order])
            self.columns = torch.cat([spans[order.index(path)] for path in sizes])

    def after_encoder(self, tensors: list[Tensor]) -> list[Tensor]:
        """Layers whose first one reads the features, with its columns in rlzoo's order."""
        if self.columns is None or not tensors:
            return tensors
        first, count = tensors[0], len(self.columns)
        return [torch.cat([first[:, self.columns], first[:, count:]], 1), *tensors[1:]]

    def dense(self, group: str, hidden: list[Tensor], default: str) -> None:
        self.options[f"{group}.hiddens"] = widths(hidden)
        self.options[f"{group}.activation"] = as_activation(
            self.kwargs.get("activation_fn", default)
        )

    def exploration_matrix(self, log_std: Tensor, reads_encoder: bool) -> Tensor:
        self.options["head.log_std"] = "sde" if log_std.shape[1] == self.actions else "sde-shared"
        self.options["head.expln"] = bool(self.setting("use_expln", False))
        self.options |= {"head.log_std_min": None, "head.log_std_max": None}
        self.checkpoint.notes.append(
            "It was trained with gSDE. Sampled actions have its distribution at each step, but "
            "their noise is not held over several steps."
        )
        return self.after_encoder([log_std.T])[0].T if reads_encoder else log_std

    def actor_critic(self, masked: bool = False) -> None:
        unclaimed = self.unclaimed
        shared = self.setting("share_features_extractor", True)
        self.encoder(
            "pi_features_extractor"
            if unclaimed.has("pi_features_extractor")
            else "features_extractor"
        )
        if not shared:
            self.encoder("vf_features_extractor", "critic.encoder")
        unclaimed.take("features_extractor", "vf_features_extractor")
        self.options["shared"] = bool(shared)
        policy, value = (
            unclaimed.take("mlp_extractor.policy_net"),
            unclaimed.take("mlp_extractor.value_net"),
        )
        self.dense("head", policy, "tanh")
        self.dense("critic", value, "tanh")
        head, critic = policy + unclaimed.take("action_net"), value + unclaimed.take("value_net")
        if recurrent := unclaimed.has("lstm_actor"):
            self.lstms(shared)
        else:
            head, critic = self.after_encoder(head), self.after_encoder(critic)
        for log_std in unclaimed.take("log_std"):
            self.options |= {
                "head.log_std": "free",
                "head.log_std_min": None,
                "head.log_std_max": None,
            }
            if log_std.dim() == 2:
                log_std = self.exploration_matrix(log_std, not policy and not recurrent)
            head.append(log_std)
            if self.setting("squash_output", False):
                self.options |= {"head.kind": "squashed", "critic.kind": "value"}
        if masked:
            self.options |= {"mask": "input", "head.binary_pairs": True}
        self.parts |= {"head": head, "critic.head": critic}

    def lstms(self, shared_encoder: bool) -> None:
        settings = as_dict(self.kwargs.get("lstm_kwargs") or {})
        for key, value in settings.items():
            if key not in ("bias", "dropout") and as_setting(value):
                raise Obstacle(f"its LSTM has the setting {shorten(key)}, which rlzoo lacks")
        actor = self.unclaimed.take("lstm_actor")
        self.parts["core"] = self.after_encoder(actor)
        self.options |= {
            "core.kind": "lstm",
            "core.size": actor[1].shape[1],
            "core.layers": len(widths(actor)) // 2,
            "core.bias": bool(as_setting(settings.get("bias", True))),
        }
        if own := self.unclaimed.take("lstm_critic"):
            self.parts["critic.core"] = self.after_encoder(own)
        elif own := self.unclaimed.take("critic"):
            self.parts["critic.neck"] = self.after_encoder(own)
            self.options["critic.memory"] = False
        if own and shared_encoder:
            self.options["shared"] = "encoder"

    def q_network(self, name: str) -> None:
        self.encoder(f"{name}.features_extractor")
        layers = self.unclaimed.take(f"{name}.{name}")
        self.dense("head", layers[:-2], "relu")
        self.parts["head"] = self.after_encoder(layers)
        self.options |= {"head.kind": "q", "head.epsilon": self.data.get("exploration_rate", 0.05)}
        if name == "quantile_net":
            self.options |= {
                "head.kind": "quantile",
                "head.quantiles": len(layers[-1]) // self.actions,
            }

    def action_critics(self) -> None:
        self.encoder("actor.features_extractor")
        self.options["shared"] = bool(self.setting("share_features_extractor", False))
        if self.options["shared"]:
            self.unclaimed.take("critic.features_extractor")
        else:
            self.encoder("critic.features_extractor", "critic.encoder")
        critics: list[list[Tensor]] = []
        while layers := self.unclaimed.take(f"critic.qf{len(critics)}"):
            critics.append(self.after_encoder(layers))
        self.dense("critic", critics[0][:-2], "relu")
        self.options["critic.count"] = len(critics)
        self.parts["critic.head"] = [tensor for layers in critics for tensor in layers]

    def sac(self) -> None:
        self.action_critics()
        hidden, mean, log_std = (
            self.unclaimed.take(f"actor.{n}") for n in ("latent_pi", "mu", "log_std")
        )
        self.dense("head", hidden, "relu")
        self.options |= {"head.kind": "squashed", "head.log_std_min": -20, "head.log_std_max": 2}
        if len(log_std) == 1:
            last = [*mean, self.exploration_matrix(log_std[0], not hidden)]
            clip = self.setting("clip_mean", 2.0)
            self.options["head.mean_clip"] = clip if clip > 0 else None
        else:
            last = stacked_layers(mean, log_std)
        self.parts["head"] = self.after_encoder(hidden + last)

    def td3(self) -> None:
        self.action_critics()
        layers = self.unclaimed.take("actor.mu")
        self.dense("head", layers[:-2], "relu")
        self.options["head.kind"] = "deterministic"
        self.parts["head"] = self.after_encoder(layers)


_BY_MODULE: dict[str, Callable[[_Translator], None]] = {
    "stable_baselines3.common.policies": _Translator.actor_critic,
    "sb3_contrib.common.recurrent.policies": _Translator.actor_critic,
    "sb3_contrib.common.maskable.policies": lambda t: t.actor_critic(masked=True),
    "stable_baselines3.dqn.policies": lambda t: t.q_network("q_net"),
    "sb3_contrib.qrdqn.policies": lambda t: t.q_network("quantile_net"),
    "stable_baselines3.sac.policies": _Translator.sac,
    "stable_baselines3.td3.policies": _Translator.td3,
}


def translate(
    policy: Any,
    kwargs: dict[Any, Any],
    data: dict[str, Any],
    checkpoint: Checkpoint,
    tensors: Tensors,
) -> Translation:
    if not isinstance(policy, PickledName) or policy.module not in _BY_MODULE:
        raise Obstacle(f"its policy class is {describe_class(policy)}, which rlzoo does not know")
    extractor = kwargs.get("features_extractor_class")
    if extractor is not None and not (
        isinstance(extractor, PickledName) and extractor in _EXTRACTORS
    ):
        raise Obstacle(f"it has a custom features extractor, {describe_class(extractor)}")
    extra = set(as_dict(kwargs.get("features_extractor_kwargs") or {}))
    unknown = (set(kwargs) - _KNOWN) | (
        extra - {"features_dim", "cnn_output_dim", "normalized_image"}
    )
    if unknown:
        raise Obstacle(f"its policy has the unknown setting {shorten(min(map(str, unknown)))}")
    translator = _Translator(kwargs, data, checkpoint, tensors)
    _BY_MODULE[policy.module](translator)
    translator.unclaimed.require_empty()
    return Translation(translator.options, translator.parts)
