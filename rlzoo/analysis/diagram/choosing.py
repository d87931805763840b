"""Choosing which layers to draw open, and putting the picture together."""

import re
from collections.abc import Hashable, Iterable, Iterator
from itertools import pairwise

from rlzoo.analysis.counting.costs import Costs
from rlzoo.analysis.counting.shapes import output_shapes
from rlzoo.analysis.diagram.boxes import Box, Diagram
from rlzoo.analysis.diagram.folding import folded
from rlzoo.analysis.diagram.frames import merge_frames, with_forks
from rlzoo.analysis.diagram.grouping import DrawnCalls
from rlzoo.analysis.diagram.tidying import fused, pruned
from rlzoo.analysis.summary import Summary
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, shorten
from rlzoo.graph.nodes import LayerVisit
from rlzoo.text import count_text, printable

# About what one page holds.
_MOST_BOXES = 24
_BOUNDS = {"lower": "at least ", "upper": "at most ", "assumed": "perhaps ", None: ""}


def diagram(
    model: Model, summary: Summary, depth: int | None = None, unknown: Iterable[str] = ()
) -> Diagram:
    """Lay out the model's boxes: `depth` levels without folding, or else as many as fit a page.

    `unknown` is what the model's file does not say, and the picture may therefore lack.
    """
    costs = Costs(model)
    calls = DrawnCalls(model, costs.trace, output_shapes(costs, 1, 1))
    if not calls.outputs:
        why = model.obstacle or "a pass of it gives no output."
        raise RlzooError(f"{model.name} cannot be drawn, since it cannot be run: {why}")
    opened = {call for call in calls.blocks if _acts_in_part(call, calls)}
    if depth is None:
        opened = _worth_opening(calls, opened)
    else:
        opened |= {call for call in calls.blocks if calls.rows[call[0]].level + 1 < depth}
    boxes = _tidy_boxes(calls, opened, fold_loops=depth is None)
    drawn = _share_out_parameters(boxes, calls)
    boxes = folded(boxes) if depth is None else boxes
    merge_frames(boxes)
    boxes = with_forks(boxes)
    # A paper has no use for the folders of a path.
    title = re.sub(r"^.*[/\\](?=[^/\\]+\.\w)", "", summary.model)
    caption = [*_caption(summary, model.acts, boxes, drawn)]
    caption += [printable(shorten(f"The file does not say {about}")) for about in unknown]
    return Diagram(printable(shorten(title)), caption, boxes)


def _tidy_boxes(calls: DrawnCalls, opened: set[LayerVisit], fold_loops: bool = True) -> list[Box]:
    boxes = pruned(calls.boxes(opened))
    # Loops fold first, or what follows one would join its last round and set that apart.
    return fused(folded(boxes, only_loops=True) if fold_loops else boxes)


def _worth_opening(calls: DrawnCalls, needed: set[LayerVisit]) -> set[LayerVisit]:
    """Open layers from the outside in while the picture stays small. Equal blocks open together."""
    parents = {inner: outer for path in calls.paths.values() for outer, inner in pairwise(path)}
    opened = set(needed)
    size, explained = len(folded(_tidy_boxes(calls, opened))), set()
    for alike in _equal_blocks(calls):
        group = [call for call in alike if call not in parents or parents[call] in opened]
        if opened.issuperset(group):
            continue
        kind = tuple(calls.types_in(group[0]))
        repeats = len(set(map(parents.get, group))) < len(group)
        # One open block shows what the other repeated ones of its kind hold, whatever their widths.
        if repeats and kind in explained:
            continue
        boxes = _tidy_boxes(calls, opened.union(group))
        if group[0] in parents and _is_one_formula(boxes, calls.names[group[0][0]]):
            continue
        # A picture whose acting part is one closed box would say nothing.
        is_all = _does_nearly_all(group[0], calls) and group[0] not in parents
        if (wider := len(folded(boxes))) <= max(size, _MOST_BOXES * (3 if is_all else 2) // 2):
            opened.update(group)
            size = wider
            explained |= {kind} if repeats else set()
    return opened


def _equal_blocks(calls: DrawnCalls) -> Iterable[list[LayerVisit]]:
    alike: dict[Hashable, list[LayerVisit]] = {}
    acting = {call for call in calls.blocks if not calls.acting.isdisjoint(calls.members[call])}
    acting_layers = {layer for layer, _ in acting}
    for call in sorted(calls.blocks, key=lambda call: calls.rows[call[0]].level):
        # A layer that training runs once more is shown where it acts.
        if call[0] in acting_layers and call not in acting:
            continue
        row = calls.rows[call[0]]
        steps = tuple((node.name, node.macs) for node in calls.members[call])
        alike.setdefault((row.level, row.type, row.params, steps), []).append(call)
    return alike.values()


def _does_nearly_all(call: LayerVisit, calls: DrawnCalls) -> bool:
    own = calls.acting.intersection(calls.members[call])
    return sum(x.macs or 0 for x in own) > 0.9 * sum(x.macs or 0 for x in calls.acting)


def _is_one_formula(boxes: list[Box], name: str) -> bool:
    """Whether a layer, as attention or a gate does, says more as one box than as loose calls."""
    frame = next(
        (box.frames[-1] for box in boxes if box.frames and box.frames[-1].name == name), None
    )
    inside = [box for box in boxes if frame in box.frames]
    loose = [box for box in inside if box.kind == "operation" and not box.only_merges]
    return len(loose) > 1 and not any(box.kind == "block" for box in inside)


def _acts_in_part(call: LayerVisit, calls: DrawnCalls) -> bool:
    """Whether acting needs only a part of the layer, which one box could not show."""
    return len({node in calls.acting for node in calls.members[call] if node.macs != 0}) > 1


def _share_out_parameters(boxes: list[Box], calls: DrawnCalls) -> int:
    """Give each parameter to the first box that reads it, or to its layer's. Returns the sum."""
    left = dict(calls.sizes)
    # A learned first state may come from layers that have boxes of their own.
    for box in sorted(boxes, key=lambda box: box.kind == "state"):
        box.params = sum(left.pop(name, 0) for name in box.weights)
    by_name = {box.name: box for box in reversed(boxes) if box.name}
    for name, size in left.items():
        parts = name.split(".")
        layers = (calls.names.get(".".join(parts[:n]), "") for n in range(len(parts), 0, -1))
        if owner := next((by_name[layer] for layer in layers if layer in by_name), None):
            owner.params += size
    return sum(box.params for box in boxes)


def _caption(summary: Summary, acts: bool, boxes: list[Box], drawn: int) -> Iterator[str]:
    def figure(key: str, value: int) -> str:
        return _BOUNDS[summary.bounds.get(key)] + count_text(value)

    def costs(part: str) -> str:
        params, macs = getattr(summary.params, part), getattr(summary.macs, part)
        return f"{figure(f'params.{part}', params)} params, {figure(f'macs.{part}', macs)} MACs"

    yield f"In all: {costs('total')}"
    if any(box.acting for box in boxes) and not all(box.acting for box in boxes):
        yield f"{'Acting' if acts else 'Inference'} (solid, in colour): {costs('inference')}"
    if (missing := summary.params.total - drawn) > 0:
        yield f"Not drawn: {count_text(missing)} params of other or unused layers"
