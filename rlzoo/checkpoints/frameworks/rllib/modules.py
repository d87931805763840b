"""RLModules as options and weights: RLlib's default one, two of its examples, and rlzoo's own."""

from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from torch import Tensor

from rlzoo import limits
from rlzoo.build import plan_model
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import canonical
from rlzoo.catalog.options.values import flatten
from rlzoo.catalog.references import is_reference
from rlzoo.catalog.registry import load_catalog
from rlzoo.checkpoints.answers import LoadFlags
from rlzoo.checkpoints.checkpoint import Checkpoint
from rlzoo.checkpoints.containers.pickled_values import as_activation, as_setting, describe_class
from rlzoo.checkpoints.containers.pickles import PickledName, as_dict
from rlzoo.checkpoints.translation import (
    Translation,
    UnclaimedTensors,
    require_zero_based,
    rows_by_role,
    widths,
)
from rlzoo.contract.ports import FEEDBACK
from rlzoo.errors import RebuildError, RlzooError, shorten
from rlzoo.nn.layers.filters import RLLIB_FILTERS, Filter, sizes_through
from rlzoo.spaces.leaves import leaves_of
from rlzoo.torch_tools.tensors import Tensors

_PPO_CATALOG = PickledName("ray.rllib.algorithms.ppo.ppo_catalog", "PPOCatalog")
# APPO's is PPO's with target networks. The names without "Default" are those of Ray 2.40.
_DEFAULT_MODULES = [
    PickledName(f"ray.rllib.algorithms.{module}_torch_rl_module", f"{name}TorchRLModule")
    for module, name in (
        ("ppo.torch.default_ppo", "DefaultPPO"),
        ("ppo.torch.ppo", "PPO"),
        ("appo.torch.default_appo", "DefaultAPPO"),
        ("appo.torch.appo", "APPO"),
    )
]
_EXAMPLES = "ray.rllib.examples.rl_modules.classes"
CLASSES = tuple(PickledName("rlzoo.interop.rllib", n) for n in ("ZooModule", "ZooCuriosityModule"))
RESCALE = "head.rescale"


def _default_ppo(
    unclaimed: UnclaimedTensors, config: dict[Any, Any], checkpoint: Checkpoint
) -> Translation:
    assert checkpoint.obs_space is not None and checkpoint.act_space is not None
    shape = checkpoint.obs_space.shape or ()
    separate = unclaimed.has("encoder.actor_encoder")
    translation = Translation({"shared": not separate}, inference_only=not unclaimed.has("vf"))
    options, parts = translation.options, translation.parts
    towers = {"": "encoder.actor_encoder" if separate else "encoder.encoder"}
    if unclaimed.has("encoder.critic_encoder"):
        towers["critic."] = "encoder.critic_encoder"
    for ours, theirs in towers.items():
        parts[f"{ours}encoder"] = unclaimed.take(f"{theirs}.tokenizer", f"{theirs}.net")
        if lstm := unclaimed.take(f"{theirs}.lstm"):
            parts[f"{ours}core"] = lstm
            options |= {"core.kind": "lstm", "core.size": lstm[1].shape[1]}
    if len(shape) == 3:
        options |= {
            "encoder.kind": "conv",
            "encoder.layout": "hwc",
            "encoder.filters": _filters(config, shape, parts["encoder"]),
            "encoder.activation": as_activation(config.get("conv_activation", "relu")),
        }
    else:
        options |= _dense("encoder", parts["encoder"], config, "fcnet", "tanh")
    head, critic = unclaimed.take("pi.net"), unclaimed.take("vf.net")
    options |= _dense("head", head[:-2], config, "head_fcnet", "relu")
    options |= _dense("critic", head[:-2], config, "head_fcnet", "relu")
    if (
        "core" in parts
        and head[:-2]
        and options["head.activation"].endswith(("softmax", "softmin"))
    ):
        raise RebuildError("RLlib takes a softmax after an LSTM across the batch")
    free = unclaimed.take("pi.log_std")
    if free:
        options["head.log_std"] = "free"
    else:
        rows = rows_by_role(checkpoint.act_space)
        head[-2:] = [tensor[rows] for tensor in head[-2:]]
    parts["head"] = head + free
    if critic:
        parts["critic.head"] = critic
    # RLlib clips the log-std only when the whole action is one Box.
    clip = as_setting(config.get("log_std_clip_param", 20.0))
    clipped = not leaves_of(checkpoint.act_space)[0].path and clip < 1e30
    options["head.log_std_min"], options["head.log_std_max"] = (
        (-clip, clip) if clipped else (None, None)
    )
    return translation


def _lstm_module(
    unclaimed: UnclaimedTensors, config: dict[Any, Any], checkpoint: Checkpoint
) -> Translation:
    names = {"core": "_lstm", "neck": "_fc_net", "head": "_pi_head", "critic.head": "_values"}
    parts = {ours: unclaimed.take(theirs) for ours, theirs in names.items()}
    options = {"encoder.hiddens": [], "core.kind": "lstm", "core.size": parts["core"][1].shape[1]}
    return Translation(options | {"neck.hiddens": widths(parts["neck"])}, parts)


def _temperature_module(
    unclaimed: UnclaimedTensors, config: dict[Any, Any], checkpoint: Checkpoint
) -> Translation:
    names = {"encoder": "_encoder", "head": "_policy_net", "critic.head": "_vf"}
    parts = {ours: unclaimed.take(theirs) for ours, theirs in names.items()}
    temperature = as_setting(config["action_dist_temperature"])
    options = {"encoder.hiddens": widths(parts["encoder"]), "head.temperature": temperature}
    return Translation(options, parts)


_BY_CLASS: dict[
    PickledName, Callable[[UnclaimedTensors, dict[Any, Any], Checkpoint], Translation]
] = {
    **dict.fromkeys(_DEFAULT_MODULES, _default_ppo),
    PickledName(f"{_EXAMPLES}.lstm_containing_rlm", "LSTMContainingRLModule"): _lstm_module,
    PickledName(
        f"{_EXAMPLES}.custom_action_distribution_rlm", "CustomActionDistributionRLModule"
    ): _temperature_module,
}


def translate(
    module: Any, arguments: dict[Any, Any], checkpoint: Checkpoint, tensors: Tensors
) -> Translation:
    assert checkpoint.obs_space is not None and checkpoint.act_space is not None
    if not isinstance(module, PickledName) or module not in _BY_CLASS:
        raise RebuildError(
            f"its module class is {describe_class(module)}, which rlzoo does not know"
        )
    catalog = arguments.get("catalog_class")
    if _BY_CLASS[module] is _default_ppo and catalog not in (None, _PPO_CATALOG):
        raise RebuildError(f"it was built by a custom catalog, {describe_class(catalog)}")
    require_zero_based(checkpoint.obs_space, checkpoint.act_space, library="RLlib")
    unclaimed = UnclaimedTensors(tensors)
    translation = _BY_CLASS[module](
        unclaimed, as_dict(arguments.get("model_config") or {}), checkpoint
    )
    unclaimed.require_empty()
    # RLlib's networks never scale pixels.
    translation.options |= {"encoder.scale": 1, "mask": False}
    return translation


def _dense(
    group: str, tensors: list[Tensor], config: dict[Any, Any], prefix: str, activation: str
) -> dict[str, Any]:
    # By the tensors, as older versions ignore the setting.
    has_norms = len(tensors) > 2 * len(widths(tensors))
    return {
        f"{group}.hiddens": widths(tensors),
        f"{group}.activation": as_activation(config.get(f"{prefix}_activation", activation)),
        f"{group}.norm": has_norms,
    }


def _filters(
    config: dict[Any, Any], shape: tuple[int, ...], tensors: list[Tensor]
) -> list[list[Any]]:
    # RLlib also matches its table by the last two axes, and still reads the image channels-last.
    table = [found for size, found in RLLIB_FILTERS.items() if size in (shape[:2], shape[1:])]
    rows = as_setting(config.get("conv_filters"))
    if not rows:
        # Older versions have twice the channels for 64x64 images.
        channels = [len(tensor) for tensor in tensors if tensor.dim() == 4]
        rows = [(count, *row[1:]) for count, row in zip(channels, table[0], strict=False)]
    filters = [
        Filter.of(row, "same" if list(row[3:]) in ([], ["same"]) else "valid") for row in rows
    ]
    for conv, size in zip(filters, sizes_through(filters, (shape[0], shape[1])), strict=False):
        axes = zip(conv.output(size), conv.stride, conv.kernel, size, strict=True)
        if conv.padding == "same" and any((out - 1) * s + k < n for out, s, k, n in axes):
            raise RebuildError(
                f"RLlib pads its filter {conv} by a negative amount, cropping the image"
            )
    return [conv.row() for conv in filters]


def translate_own(config: dict[Any, Any], checkpoint: Checkpoint, flags: LoadFlags) -> Translation:
    """Its options state `head.rescale` only if the module's did."""
    obs = checkpoint.obs_space
    if isinstance(obs, spaces.Dict) and set(obs) == {"obs", *FEEDBACK}:
        checkpoint.obs_space = obs = obs["obs"]
    name, catalog = str(as_setting(config["model"])), load_catalog(flags.config)
    options = flatten(_settings(config.get("options") or {}))
    entry = catalog.get(name) if name in catalog else None
    if entry and entry.factory in FACTORIES:
        options = canonical(options)
    if flags.factory is not None and entry and is_reference(options.get("encoder.kind")):
        options["encoder.kind"] = flags.factory
    elif flags.factory is not None:
        entry = catalog.get(flags.factory)
    elif entry is None and not is_reference(name):
        raise RebuildError(
            f"its model {shorten(name)} is not in the catalogue. Give its zoo.toml with --config"
        )
    elif entry is None or is_reference(options.get("encoder.kind")):
        raise _unnamed_code(options.get("encoder.kind", name))
    plan = plan_model(entry, obs, checkpoint.act_space, options)
    if plan.runs_user_code and flags.factory is None:
        raise _unnamed_code(name)
    if not plan.runs_user_code and flags.factory is not None:
        raise RlzooError("it holds a built-in network, so --factory would have no effect.")
    named = {n.removeprefix("model."): tensor for n, tensor in checkpoint.tensors.items()}
    recipe = (plan.build(seed=0) if plan.runs_user_code else plan.outline()).recipe
    assert recipe is not None
    is_stated = any(RESCALE in layer for layer in (options, *plan.inherited))
    settled = {key: value for key, value in recipe.options.items() if is_stated or key != RESCALE}
    return Translation(settled, named=named, factory=recipe.factory)


def _unnamed_code(name: object) -> RebuildError:
    return RebuildError(
        f"it was trained with your own code ({shorten(name)}), which rlzoo never imports on a "
        "file's word. Name it again: --factory FILE.py:FACTORY, or factory= in rlzoo.load"
    )


def _settings(options: Any, depth: int = 0) -> dict[str, Any]:
    """Options may be grouped in dicts, as in {"core": {"size": 64}}."""
    limits.within(len(options), limits.LAYERS, "its number of options")
    return {
        str(key): _settings(value, 1)
        if isinstance(value, dict) and not depth
        else as_setting(value)
        for key, value in as_dict(options).items()
    }
