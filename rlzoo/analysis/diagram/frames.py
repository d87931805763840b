"""Which frames to keep, and how arrows enter them."""

from collections import Counter

from rlzoo.analysis.diagram.boxes import Box, Frame, common_frames, users_of


def merge_frames(boxes: list[Box]) -> None:
    """Drop a frame around a single box, and join two frames that hold the same boxes."""
    sizes = Counter(frame for box in boxes if not box.is_port for frame in box.frames)
    for box in boxes:
        kept: list[Frame] = []
        for frame in box.frames:
            if sizes[frame] == 1 and not (frame.repeat and box.repeat):
                box.repeat = box.repeat or (None if box.is_port else frame.repeat)
            elif kept and sizes[kept[-1]] == sizes[frame] and not frame.repeat:
                if not kept[-1].name:
                    kept[-1].name, kept[-1].type = frame.name, frame.type
            elif kept and sizes[kept[-1]] == sizes[frame] and not kept[-1].repeat:
                kept[-1] = frame
            else:
                kept.append(frame)
        box.frames = tuple(kept)


def with_forks(boxes: list[Box]) -> list[Box]:
    """Split an arrow to several boxes inside their frame, since a skip belongs to each repeat."""
    forks: dict[Box, list[Box]] = {}
    for source, users in users_of(boxes).items():
        entering: dict[object, list[Box]] = {}
        for user in users:
            entered = user.frames[len(common_frames([source, user])) :]
            if entered and "state" not in (source.kind, user.kind):
                entering.setdefault((entered[0], user.sources[source]), []).append(user)
        for group in entering.values():
            if len(group) > 1:
                fork = Box("fork", "", sources={source: group[0].sources[source]})
                fork.frames, fork.acting = common_frames(group), any(x.acting for x in group)
                for user in group:
                    del user.sources[source]
                    user.sources[fork] = None
                forks.setdefault(group[0], []).append(fork)
    return [each for box in boxes for each in (*forks.get(box, ()), box)]
