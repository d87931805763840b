"""Leaving out of the boxes what a paper would: reshapes, constants, a box for each activation."""

import math

from rlzoo.analysis.diagram.boxes import (
    ACTIVATION_CLASSES,
    Box,
    BoxShape,
    common_frames,
    shape_words,
    users_of,
)
from rlzoo.graph.operations import JOINS, MOVES

# A box has the names of its calls in lower case.
_MOVES = {name.lower() for name in MOVES | JOINS}
_MOVES |= {"pad", "copy", "long", "int", "bool", "numpy", "array"}
_MOST_PORTS_SIDE_BY_SIDE = 4


def pruned(boxes: list[Box]) -> list[Box]:
    return _without_feature_outputs(_without_moves(boxes))


def fused(boxes: list[Box]) -> list[Box]:
    return _with_ports_joined(_with_formulas(_with_activations_inside(boxes)))


def _without_moves(boxes: list[Box]) -> list[Box]:
    """Arrows pass through what only moves values, and weights go to the box that applies them."""
    users = users_of(boxes)
    gone = set()
    for box in boxes:
        if box.is_port or box.multiplies:
            continue
        moves = _MOVES.issuperset(box.calls)
        if moves and box.kind == "operation" and box.sources and box.weights:
            continue
        if not box.sources:
            # A weight that is an output, as a free log-std is, keeps a box.
            ends = any(user.is_port for user in users[box])
            skipped = not box.weights or (box.kind == "operation" and not ends)
        else:
            skipped = moves and (len(box.sources) == 1 or _only_fills_state(box, users))
        if skipped:
            _bypass(box, users)
            gone.add(box)
    return [box for box in boxes if box not in gone]


def _only_fills_state(box: Box, users: dict[Box, list[Box]]) -> bool:
    if box.is_port:
        return box.kind == "state"
    return _MOVES.issuperset(box.calls) and all(_only_fills_state(x, users) for x in users[box])


def _bypass(box: Box, users: dict[Box, list[Box]]) -> None:
    for source in box.sources:
        users[source].remove(box)
    for user in users[box]:
        taken = user.sources.pop(box)
        user.weights |= box.weights
        for source, given in box.sources.items():
            if source not in user.sources and source is not user:
                user.sources[source] = _part(given, taken)
                users[source].append(user)


def _part(given: BoxShape, taken: BoxShape) -> BoxShape:
    """An arrow shows what its source gives, unless only a part of that is taken."""
    if given is None or taken is None:
        return given
    return taken if math.prod(taken) < math.prod(given) else given


def _without_feature_outputs(boxes: list[Box]) -> list[Box]:
    """Leave out the outputs that only show features on their way to other layers."""
    users = users_of(boxes)
    goes_on: set[Box] = set()
    for box in reversed(boxes):
        if any(user.multiplies or user in goes_on for user in users[box] if not user.is_port):
            goes_on.add(box)

    def is_idle(box: Box) -> bool:
        if box.kind == "output":
            return not box.acting and not box.weights and goes_on.issuperset(box.sources)
        return box.kind == "input" and not users[box] and box.title.split(".")[0] != "obs"

    return [box for box in boxes if not is_idle(box)]


def _with_activations_inside(boxes: list[Box]) -> list[Box]:
    """What works on each value alone joins the layer before it, or else the one after it."""
    users = users_of(boxes)
    gone = set()

    def can_join(light: Box, layer: Box) -> bool:
        is_layer = layer.kind == "layer" or (layer.kind == "operation" and layer.multiplies)
        return is_layer and (layer.frames, layer.acting) == (light.frames, light.acting)

    for box in boxes:
        if box.kind not in ("layer", "operation") or box.multiplies or len(box.sources) != 1:
            continue
        ((source, shape),) = box.sources.items()
        if shape != box.shape or shape is None:
            continue
        # A bias belongs to its layer, and a table of positions does not.
        if box.kind == "operation" and max(box.weights.values(), default=0) > max(shape, default=1):
            continue
        words = [*box.before, box.title, *box.after]
        if users[source] == [box] and can_join(box, source) and not source.after[3:]:
            host = source
            host.after += words
        elif len(users[box]) == 1 and can_join(box, host := users[box][0]) and not box.settings:
            if (
                len(host.sources) > 1
                or box.title.lower().replace("_", "") not in ACTIVATION_CLASSES
            ):
                continue
            host.before = words
        else:
            continue
        host.absorb(box)
        box.weights = {}
        _bypass(box, users)
        gone.add(box)
    return [box for box in boxes if box not in gone]


def _with_formulas(boxes: list[Box]) -> list[Box]:
    """Loose calls that lead to one result share a box."""
    users = users_of(boxes)
    gone = set()

    def is_term(box: Box) -> bool:
        applies_weights = box.multiplies and box.weights
        return box.kind == "operation" and box.title not in JOINS and not applies_weights

    for box in reversed(boxes):
        if not is_term(box) or len(users[box]) != 1 or not is_term(user := users[box][0]):
            continue
        if (box.frames, box.acting) == (user.frames, user.acting):
            user.before = [*box.before, box.title, *box.after, *user.before]
            user.absorb(box)
            user.sources[box] = None
            _bypass(box, users)
            gone.add(box)
    return [box for box in boxes if box not in gone]


def _with_ports_joined(boxes: list[Box]) -> list[Box]:
    """Use one box for the entries of one hidden state, and for many inputs that go the same way."""
    users = users_of(boxes)
    alike: dict[object, list[Box]] = {}
    for box in boxes:
        if box.kind in ("input", "state"):
            key = box.kind, box.acting, frozenset(box.sources), frozenset(users[box])
            alike.setdefault(key, []).append(box)
    gone = set()
    for first, *others in alike.values():
        if first.kind == "input" and len(others) < _MOST_PORTS_SIDE_BY_SIDE:
            continue
        first.settings = [shape_words(box.shape) for box in (first, *others)]
        for other in others:
            first.after.append(other.title)
            first.absorb(other)
            gone.add(other)
        for user in users[first]:
            user.sources = {s: x for s, x in user.sources.items() if s not in others}
            user.sources[first] = None
        if first.kind == "state" and (near := [*users[first], *first.sources]):
            first.frames = common_frames([box for box in near if not box.is_port] or near)
    return [box for box in boxes if box not in gone]
