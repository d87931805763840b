"""The options with which a zoo model computes, from a source's weights, what that source does."""

from dataclasses import replace
from typing import Any

from rlzoo.build import Plan
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import canonical, resolve
from rlzoo.catalog.options.stacks import StackOptions
from rlzoo.checkpoints.transfer.pairing import renaming_between
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError
from rlzoo.models.policy import Policy

# These add or remove tensors, and yet are no part of the architecture that the user chose.
_STATISTICS = ("encoder.normalize", "encoder.critic_normalize", "encoder.normalize_double")
# Each of these is valid only with the others.
_STD_LIMITS = ("head.log_std_min", "head.log_std_max", "head.log_std_init")


def _trained_settings(source: Model, target: Model) -> dict[str, Any]:
    """The source's options that change what weights compute, under the target's keys."""
    assert source.recipe is not None and target.recipe is not None
    if source.recipe.factory != target.recipe.factory:
        return {}
    options = source.recipe.options
    groups = resolve(FACTORIES[source.recipe.factory], [options], {}).groups
    found = {key: options[key] for key in _STATISTICS if key in options}
    for key in source.options:
        group, _, field = key.rpartition(".")
        is_reading = group in groups and groups[group].effect(field).changes == "leaves"
        if key in source.recipe.behaviour or is_reading:
            found[key] = options[key]
    return found | {
        f"{group}.{field}": found[f"{old}.{field}"]
        for group, old in _moved_groups(source, target).items()
        for field in StackOptions.model_fields
        if f"{old}.{field}" in found
    }


def unlike_settings(source: Model, target: Model) -> dict[str, Any]:
    """Those of the source that the target has too, with another value."""
    own = target.recipe.options if target.recipe else {}
    settings = _trained_settings(source, target).items()
    return {key: value for key, value in settings if key in target.options and own[key] != value}


def as_trained(plan: Plan, source: Model) -> tuple[Plan, dict[str, Any]]:
    """The plan with those of the settings that its layers can take, and which those are.

    The plan's own options stay as the user gave them.
    """
    assert source.recipe is not None
    model, taken = plan.outline(), dict[str, Any]()
    wanted, own = _trained_settings(source, model), canonical(plan.options)
    for key, value in wanted.items():
        assert model.recipe is not None
        if key in own or model.recipe.options.get(key, value) == value:
            continue
        keys = _STD_LIMITS if key in _STD_LIMITS else ()
        layer = {other: source.recipe.options[other] for other in keys} | {key: value}
        trial = replace(plan, inherited=[*plan.inherited, layer])
        try:
            changed = trial.outline()
        except RlzooError:
            continue
        assert changed.recipe is not None
        if key in _STATISTICS:
            matters = changed.state_dict().keys() != model.state_dict().keys()
            matters = matters or (key == _STATISTICS[-1] and key in changed.options)
        else:
            same_layers = _shapes(changed) == _shapes(model)
            matters = same_layers and changed.recipe.behaviour != model.recipe.behaviour
        if matters:
            taken |= {k: x for k, x in layer.items() if k in wanted and model.options.get(k) != x}
            plan, model = trial, changed
    return plan, taken


def _moved_groups(source: Model, target: Model) -> dict[str, str]:
    """For each group of the target's options, the source's that has its first dense layer."""
    renaming = renaming_between(source, target)
    if renaming is None or not isinstance(target, Policy):
        return {}
    found: dict[str, str] = {}
    for old, new in renaming.layers.items():
        found.setdefault(_group(new), _group(old))
    return found


def _group(layer: str) -> str:
    """The critic's own encoder has the options of the actor's."""
    part, _, rest = layer.partition(".")
    inner = rest.partition(".")[0]
    return inner if part == "critic" and inner in ("encoder", "core") else part


def _shapes(model: Model) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in model.state_dict().values()]
