"""Which inputs, layers and options of one model correspond to which of another."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gymnasium import spaces

from rlzoo.build import Plan
from rlzoo.catalog.options.factories import FACTORIES
from rlzoo.catalog.options.settings import canonical, resolve
from rlzoo.catalog.options.stacks import StackOptions
from rlzoo.checkpoints.transfer.units import Renaming, moved_streams, streams_of
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError
from rlzoo.models.policy.network import Policy
from rlzoo.spaces.leaves import Leaf, size_of

_SIDES = ("encoder", "critic.encoder")
# These add or remove tensors, and yet are no part of the architecture that the user chose.
_STATISTICS = ("encoder.normalize", "encoder.critic_normalize", "encoder.normalize_double")
# Each of these is valid only with the others.
_STD_LIMITS = ("head.log_std_min", "head.log_std_max", "head.log_std_init")


def renaming_between(source: Model, target: Model) -> Renaming | None:
    """Map the source's names to the target's. Returns None if their keys cannot be paired."""
    obs = _paired(source.obs_leaves, target.obs_leaves)
    action = _paired(source.layout.leaves, target.layout.leaves)
    if obs is None or action is None:
        return None
    old = {e: [obs.get(leaf, leaf) for leaf in own] for e, own in streams_of(source).items()}
    renaming = Renaming(obs, action, moved_streams(old, new := streams_of(target)))
    if not (isinstance(source, Policy) and isinstance(target, Policy)):
        return renaming
    # One policy may have a layer in its encoder that the other has in its head, as SB3's do.
    ours = _layers(source, renaming.name, _unmatched(old, new, renaming))
    theirs = _layers(target, str, _unmatched(new, old, Renaming()))
    layers: dict[str, str] = {}
    for of_critic in (False, True):
        first, second = (
            {n: kind for n, kind in each.items() if n.startswith("critic.") == of_critic}
            for each in (ours, theirs)
        )
        if list(first.values()) == list(second.values()):
            layers |= dict(zip(first, second, strict=True))
    return replace(renaming, layers=layers)


def with_sides_of(target: Model, source: Model) -> Model:
    """The source with a key for its actor and one for its critic, if only the target has those."""
    old, new = ([streams_of(m).get(side, []) for side in _SIDES] for m in (source, target))
    is_plain = old == [[""], [""]] and source.recipe and not source.recipe.runs_user_code
    if not is_plain or new[0] == new[1] or any(len(side) != 1 for side in new):
        return source
    assert source.recipe is not None
    both = spaces.Dict({name: source.obs_space for [name] in new})
    options = {**source.recipe.options, "actor_reads": new[0], "critic_reads": new[1]}
    try:
        plan = Plan(source.name, source.recipe.factory, both, source.act_space, [options])
        model = plan.build(seed=0)
        model.load_state_dict(source.state_dict())
    except (RlzooError, RuntimeError):
        # Its options name its one observation key.
        return source
    return model.eval()


def _unmatched(
    own: dict[str, list[str]], other: dict[str, list[str]], renaming: Renaming
) -> tuple[str, ...]:
    """The streams of observation keys that only this side has."""
    return tuple(
        renaming.name(f"{encoder}.streams.{number}.")
        for encoder, leaves in own.items()
        for number, leaf in enumerate(leaves)
        if leaf not in other.get(encoder, leaves)
    )


def _layers(
    model: Model, rename: Callable[[str], str], skipped: tuple[str, ...]
) -> dict[str, type]:
    """The modules that have parameters of their own, in order."""
    return {
        rename(name): type(module)
        for name, module in model.named_modules()
        if list(module.parameters(recurse=False)) and not rename(name).startswith(skipped)
    }


def _paired(old: list[Leaf], new: list[Leaf]) -> dict[str, str] | None:
    """The new name of an array that has become part of a Dict, or the whole."""
    if {leaf.name for leaf in old} & {leaf.name for leaf in new}:
        return {}
    pairs = [(a, b) for a in old for b in new] if min(len(old), len(new)) == 1 else []
    if len(pairs) > 1:
        pairs = [(a, b) for a, b in pairs if _form(a) == _form(b)]
    return {a.name: b.name for a, b in pairs} if len(pairs) == 1 else None


def _form(leaf: Leaf) -> object:
    return leaf.shape, leaf.categorical, size_of(leaf.space)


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
        is_reading = group in groups and groups[group].effect(field).changes == "per_key"
        if key in source.recipe.behaviour or is_reading:
            found[key] = options[key]
    return found | {
        f"{group}.{field}": found[f"{old}.{field}"]
        for group, old in _moved_groups(source, target).items()
        for field in StackOptions.model_fields
        if f"{old}.{field}" in found
    }


def unlike_settings(source: Model, target: Model) -> dict[str, Any]:
    """The source's options that the target has too, with another value."""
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
