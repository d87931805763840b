"""SB3's and sb3-contrib's policies as options and weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.counting import count_saved
from rlzoo.checkpoints.pickled_spaces import as_space
from rlzoo.checkpoints.reader import Flags
from rlzoo.checkpoints.sb3 import off_policy, on_policy
from rlzoo.checkpoints.sb3.saved import SavedPolicy
from rlzoo.checkpoints.sb3.translator import Translator
from rlzoo.checkpoints.translation import Translation
from rlzoo.errors import Obstacle, shorten
from rlzoo.torch_tools.tensors import Tensors

FAMILIES: dict[str, Callable[[Translator], None]] = {
    "actor-critic": on_policy.actor_critic,
    "maskable": on_policy.maskable,
    "ars": on_policy.ars,
    "ars-linear": partial(on_policy.ars, linear=True),
    "dqn": partial(off_policy.q_network, name="q_net"),
    "qr-dqn": partial(off_policy.q_network, name="quantile_net"),
    "sac": off_policy.sac,
    "td3": off_policy.td3,
}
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
    *(f".{name}" for name in off_policy.RENORM_BUFFERS),
    *(f".standardize.{name}" for name in ("mean", "var", "count")),
)


def listed(path: Path, source: str, tensors: Tensors, spaces: list[Any]) -> Checkpoint:
    """A checkpoint with its count, and its pickled observation and action spaces."""
    buffers = {name for name in tensors if name.endswith(_BUFFERS)}
    count = count_saved(tensors, targets=_targets(tensors), buffers=buffers)
    obs_space, act_space = map(as_space, spaces)
    return Checkpoint(path, source, tensors, *count, obs_space, act_space, library="sb3")


def translate(saved: SavedPolicy, checkpoint: Checkpoint, flags: Flags) -> Translation:
    if unknown := set(saved.arguments) - _KNOWN:
        raise Obstacle(f"its policy has the unknown setting {shorten(min(map(str, unknown)))}")
    targets = _targets(saved.tensors)
    online = {n: x for n, x in saved.tensors.items() if n.partition(".")[0] not in targets}
    translator = Translator(replace(saved, tensors=online), checkpoint, flags)
    FAMILIES[saved.family](translator)
    translator.unclaimed.require_empty()
    return translator.result


def _targets(tensors: Tensors) -> list[str]:
    parts = dict.fromkeys(name.partition(".")[0] for name in tensors)
    return [part for part in parts if part.endswith("_target")]
