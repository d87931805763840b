"""Where the parts of a mixed action lie in one output of numbers."""

from typing import NamedTuple

from rlzoo.contract.actions import ActionLayout

#: The roles of such an output, which say whether its continuous or its discrete part is first.
MEANS_FIRST, LOGITS_FIRST = MIXED_ROLES = ("mean+logits", "logits+mean")


class MixedColumns(NamedTuple):
    means: list[int]
    log_stds: list[int]
    discrete: list[int]
    #: Whether the discrete columns hold the chosen actions, and not their logits.
    are_chosen: bool


def mixed_columns(layout: ActionLayout, width: int, role: str | None) -> MixedColumns | None:
    """The columns in the order of `role`, or else of the space. None if the width fits no form.

    A Box may have its log-stds after its means, as in RLlib.
    """
    means, entries = layout.means, sum(group.count for group in layout.groups)
    has_stds, are_chosen = width == 2 * means + layout.logits, width < means + layout.logits
    if width not in (means + layout.logits, means + entries) and not has_stds:
        return None
    leaves = layout.leaves
    if role:
        leaves = sorted(leaves, key=lambda leaf: leaf.continuous == (role == LOGITS_FIRST))
    found, columns = MixedColumns([], [], [], are_chosen), iter(range(width))
    for leaf in leaves:
        groups = [group for group in layout.groups if group.leaf is leaf]
        scores = sum(group.count if are_chosen else group.width for group in groups)
        size = leaf.size if leaf.continuous else 0
        for own, count in zip(found[:3], (size, size if has_stds else 0, scores), strict=True):
            own.extend(next(columns) for _ in range(count))
    return found
