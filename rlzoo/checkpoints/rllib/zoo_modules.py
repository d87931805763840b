"""Modules that were trained through rlzoo's own adapter. Their config names a model."""

from typing import Any

from gymnasium import spaces

from rlzoo import limits
from rlzoo.build import plan_model
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import canonical
from rlzoo.catalog.options.values import flatten
from rlzoo.catalog.references import is_reference
from rlzoo.catalog.registry import load_catalog
from rlzoo.checkpoints.contents import Checkpoint
from rlzoo.checkpoints.pickled_values import as_setting
from rlzoo.checkpoints.pickles import PickledName, as_dict
from rlzoo.checkpoints.reader import Flags
from rlzoo.checkpoints.translation import Translation
from rlzoo.contract.ports import FEEDBACK
from rlzoo.errors import Obstacle, RlzooError, shorten

CLASSES = tuple(PickledName("rlzoo.interop.rllib", n) for n in ("ZooModule", "ZooCuriosityModule"))
RESCALE = "head.rescale"


def translate_own(config: dict[Any, Any], checkpoint: Checkpoint, flags: Flags) -> Translation:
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
        raise Obstacle(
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


def _unnamed_code(name: object) -> Obstacle:
    return Obstacle(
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
