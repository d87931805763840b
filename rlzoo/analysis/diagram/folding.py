"""Drawing once what repeats: runs of equal boxes, wired alike, in a row or side by side."""

from collections.abc import Hashable

from rlzoo.analysis.diagram.boxes import Box, Frame, Repeat, common_frames, users_of

_LONGEST_BLOCK = 128
# Two networks side by side, such as twin critics, are clearer as two.
_FEWEST_SIDE_BY_SIDE = 3

Block = list[Box]


def folded(boxes: list[Box], *, only_loops: bool = False) -> list[Box]:
    """Fold repeats, the short blocks first, so that a block may hold repeats of its own."""
    inner = [box for box in boxes if not box.is_port]
    numbers: dict[Hashable, int] = {}

    def look(box: Box) -> int:
        return numbers.setdefault((_look(box), only_loops and tuple(box.weights)), len(numbers))

    users, looks = users_of(boxes), list(map(look, inner))
    for length in range(1, _LONGEST_BLOCK + 1):
        start = 0
        while start + 2 * length <= len(inner):
            may_repeat = (
                looks[start] == looks[start + length]
                and looks[start : start + length] == looks[start + length : start + 2 * length]
                and (not only_loops or any(box.weights for box in inner[start : start + length]))
                and not _cuts_a_frame(inner, start, length, 2)
            )
            blocks = _run_at(inner, looks, start, length, users) if may_repeat else []
            if len(blocks) > 1:
                gone = _fold(blocks, users)
                boxes = [box for box in boxes if box not in gone]
                inner = [box for box in inner if box not in gone]
                users, looks = users_of(boxes), list(map(look, inner))
            start += 1
    return boxes


def _look(box: Box) -> Hashable:
    words = (box.kind, box.title, *box.before, *box.settings, *box.after)
    costs = (sum(box.weights.values()), box.macs, box.uncounted)
    frames = tuple((frame.type, frame.repeat and frame.repeat.times) for frame in box.frames)
    return words, costs, box.shape, box.acting, len(box.sources), frames


def _run_at(
    inner: list[Box], looks: list[int], start: int, length: int, users: dict[Box, list[Box]]
) -> list[Block]:
    """The blocks from here on that the first can stand for."""
    blocks = [inner[start : start + length]]
    for at in range(start + length, len(inner) - length + 1, length):
        if looks[at : at + length] != looks[start : start + length]:
            break
        block = inner[at : at + length]
        if not _continues(blocks, block, users):
            break
        blocks.append(block)
    while len(blocks) > 1 and _cuts_a_frame(inner, start, length, len(blocks)):
        blocks.pop()
    if len(blocks) > 1 and not _in_a_row(blocks) and len(blocks) < _FEWEST_SIDE_BY_SIDE:
        return []
    return blocks


def _continues(blocks: list[Block], block: Block, users: dict[Box, list[Box]]) -> bool:
    """Whether it is wired as the others are, so that no arrow of the picture would be untrue."""
    first, last = blocks[0], blocks[-1]
    for n, (box, model) in enumerate(zip(block, first, strict=True)):
        own, handed, outer = _wiring(box, block, last)
        first_own, _, first_outer = _wiring(model, first, [])
        if own != first_own or not outer <= first_outer:
            return False
        if len(blocks) > 1 and (own, handed, outer) != _wiring(blocks[1][n], blocks[1], first):
            return False
        # What leaves one block for the outside must leave them all, unlike a U-Net's skips.
        leaving = set(users[last[n]]).difference(last, block)
        if not leaving <= set(users[box]):
            return False
        if len(blocks) > 1 and leaving != set(users[model]).difference(first, blocks[1]):
            return False
    # Either all use the same weights, or each has its own.
    shared = _weights(first) & _weights(block)
    if len(blocks) > 1 and shared != _weights(first) & _weights(blocks[1]):
        return False
    return not shared or _weights(first) == _weights(block)


def _wiring(box: Box, block: Block, before: Block) -> tuple[set[int], set[int], set[Box]]:
    """Its sources: by place in its own block, by place in the block before, and the others."""
    own, handed = ({b.index(x) for x in box.sources if x in b} for b in (block, before))
    return own, handed, set(box.sources).difference(block, before)


def _weights(block: Block) -> set[str]:
    return {name for box in block for name in box.weights}


def _same_weights(blocks: list[Block]) -> bool:
    return bool(_weights(blocks[0]) & _weights(blocks[1]))


def _in_a_row(blocks: list[Block]) -> bool:
    return any(source in blocks[0] for box in blocks[1] for source in box.sources)


def _cuts_a_frame(inner: list[Box], start: int, length: int, count: int) -> bool:
    end = start + length * count
    depth = len(common_frames(inner[start:end]))
    borders = (at for at in range(start, end + 1, length) if 0 < at < len(inner))
    return any(len(common_frames(inner[at - 1 : at + 1])) > depth for at in borders)


def _fold(blocks: list[Block], users: dict[Box, list[Box]]) -> set[Box]:
    """Make the first block stand for all, and return the boxes of the others."""
    first, *others = blocks
    stand_ins = {box: model for block in others for box, model in zip(block, first, strict=True)}
    for user in {user for box in stand_ins for user in users[box]} - stand_ins.keys():
        user.sources = {stand_ins.get(box, box): shape for box, shape in user.sources.items()}
    depth = len(common_frames([first[0], blocks[-1][-1]]))
    last = blocks[-1][0]
    name = last.part_at(depth).name
    frame = Frame(repeat=Repeat(len(blocks), not _in_a_row(blocks), _same_weights(blocks), name))
    for box in first:
        box.frames = (*box.frames[:depth], frame, *box.frames[depth:])
    return set(stand_ins)
