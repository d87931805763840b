"""What a picture is made of: boxes, the arrows into each, and frames around several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from rlzoo.graph.operations import ADDS, JOINS, MULTIPLIES

#: Without its axes of size 1, and so without batch and time. None if it is not known.
BoxShape = tuple[int, ...] | None
#: A block is a layer that calls other layers, drawn closed. An operation is a call outside any.
#: A fork is the point where an arrow splits.
Kind = Literal["input", "output", "state", "layer", "block", "operation", "fork"]

#: Their classes, by the names of their functions without underscores.
ACTIVATION_CLASSES = {name.lower(): name for name in nn.modules.activation.__all__}
SIGNS = dict.fromkeys(ADDS, "+") | dict.fromkeys(MULTIPLIES, "×")


@dataclass(frozen=True)
class Repeat:
    times: int
    side_by_side: bool
    same_weights: bool
    #: The name of the last one.
    last: str


@dataclass(eq=False)
class Frame:
    """One call of a layer that is drawn open, or the first of several equal runs of boxes."""

    name: str = ""
    type: str = ""
    repeat: Repeat | None = None


@dataclass(eq=False)
class Box:
    kind: Kind
    #: The class of a layer, the function of an operation, or the name of a port.
    title: str
    name: str = ""
    settings: list[str] = field(default_factory=list)
    #: The activations, norms and the like that are drawn as part of it.
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    #: The functions that it calls.
    calls: list[str] = field(default_factory=list)
    #: The parameters that it reads, by name, with their sizes.
    weights: dict[str, int] = field(default_factory=dict)
    #: Those that no earlier box reads.
    params: int = 0
    macs: int = 0
    uncounted: bool = False
    acting: bool = False
    shape: BoxShape = None
    sources: dict["Box", BoxShape] = field(default_factory=dict)
    frames: tuple[Frame, ...] = ()
    repeat: Repeat | None = None

    @property
    def is_port(self) -> bool:
        return self.kind in ("input", "output", "state")

    @property
    def multiplies(self) -> bool:
        return bool(self.macs or self.uncounted)

    @property
    def only_merges(self) -> bool:
        """Whether it joins, adds or multiplies its sources, and does no more."""
        plain = self.kind == "operation" and not (self.before or self.after or self.weights)
        return plain and len(self.sources) > 1 and (self.title in JOINS or self.title in SIGNS)

    def part_at(self, depth: int) -> "Box | Frame":
        """What stands for it inside that many frames."""
        return self.frames[depth] if depth < len(self.frames) else self

    def absorb(self, other: "Box") -> None:
        """Take over its costs."""
        self.calls += other.calls
        self.weights |= other.weights
        self.macs += other.macs
        self.uncounted |= other.uncounted


@dataclass(frozen=True)
class Diagram:
    title: str
    #: The totals, and what the boxes leave out.
    caption: list[str]
    #: Each comes after its sources, unless it is a state.
    boxes: list[Box]

    def arrows(self) -> Iterator[tuple[Box, Box, BoxShape]]:
        return ((source, box, shape) for box in self.boxes for source, shape in box.sources.items())

    def inside(self, frames: tuple[Frame, ...]) -> list[Box | Frame]:
        """What lies directly in the innermost of these frames."""
        depth = len(frames)
        held = (box for box in self.boxes if box.frames[:depth] == frames)
        return list(dict.fromkeys(box.part_at(depth) for box in held))


def squeezed(shape: Sequence[int] | None) -> BoxShape:
    return None if shape is None else tuple(size for size in shape if size != 1)


def users_of(boxes: list[Box]) -> dict[Box, list[Box]]:
    users: dict[Box, list[Box]] = {box: [] for box in boxes}
    for box in boxes:
        for source in box.sources:
            users[source].append(box)
    return users


def common_frames(boxes: Sequence[Box]) -> tuple[Frame, ...]:
    levels = zip(*(box.frames for box in boxes), strict=False)
    return tuple(level[0] for level in levels if len(set(level)) == 1)


def shape_words(shape: BoxShape) -> str:
    return "" if shape is None else "×".join(map(str, shape)) or "1"
