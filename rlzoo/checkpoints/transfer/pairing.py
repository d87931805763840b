"""Which leaves and layers of one model are which of another."""

from collections.abc import Callable
from dataclasses import replace

from gymnasium import spaces

from rlzoo.build import Plan
from rlzoo.checkpoints.transfer.slots import Renaming, moved_streams, streams_of
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError
from rlzoo.models.policy import Policy
from rlzoo.spaces.leaves import Leaf, size_of

_SIDES = ("encoder", "critic.encoder")


def renaming_between(source: Model, target: Model) -> Renaming | None:
    """None if their leaves have no names in common, and no other way to be told apart."""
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
    """The source with a leaf for its actor and one for its critic, if only the target has those."""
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
        # Its options name its one leaf.
        return source
    return model.eval()


def _unmatched(
    own: dict[str, list[str]], other: dict[str, list[str]], renaming: Renaming
) -> tuple[str, ...]:
    """The streams of leaves that only this side has."""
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
    """The new name of a leaf that has become part of a Dict, or the whole."""
    if {leaf.name for leaf in old} & {leaf.name for leaf in new}:
        return {}
    pairs = [(a, b) for a in old for b in new] if min(len(old), len(new)) == 1 else []
    if len(pairs) > 1:
        pairs = [(a, b) for a, b in pairs if _form(a) == _form(b)]
    return {a.name: b.name for a, b in pairs} if len(pairs) == 1 else None


def _form(leaf: Leaf) -> object:
    return leaf.shape, leaf.categorical, size_of(leaf.space)
