"""A diagram as a Mermaid flowchart."""

import itertools
import re
from collections.abc import Iterator

from rlzoo.analysis.diagram import labels
from rlzoo.analysis.diagram.boxes import Box, Diagram, Frame
from rlzoo.analysis.diagram.labels import COLOURS, INK, Label

# All that Mermaid, or its Markdown and HTML, might obey. `direction TB` counts even in quotes.
_SPECIAL = re.compile(r"[^\w ,.:()+=/?×→·…-]|:(?! )|\b_|_\b|(?<=direction) |(?<=\d)\.(?= )|^[+-]")


def mermaid_text(diagram: Diagram) -> str:
    ids = {box: f"n{number}" for number, box in enumerate(diagram.boxes)}
    caption = Label(diagram.title, small=tuple(diagram.caption))
    lines = [*_contents(diagram, (), ids, itertools.count())]
    for source, target, shape in diagram.arrows():
        text = "next step" if target.kind == "state" else labels.arrow_label(source, target, shape)
        arrow = "-->" if target.acting else "-.->"
        if text:
            arrow += f'|"{text}"|'
        lines.append(f"{ids[source]} {arrow} {ids[target]}")
    lines.append(f"caption[{_quoted(caption)}]")
    lines.append("style caption fill:none,stroke:none")
    for name in dict.fromkeys(map(labels.family, diagram.boxes)):
        fill, line = COLOURS[name]
        dashes = ",stroke-dasharray:4 3" if name == "training" else ""
        lines.append(f"classDef {name} fill:{fill},stroke:{line},color:{INK}{dashes}")
    return "\n".join(["flowchart TB", *(f"  {line}" for line in lines), ""])


def _contents(
    diagram: Diagram, frames: tuple[Frame, ...], ids: dict[Box, str], numbers: Iterator[int]
) -> Iterator[str]:
    for part in diagram.inside(frames):
        if isinstance(part, Box):
            yield f"{ids[part]}{_box(part)}:::{labels.family(part)}"
            continue
        name, label = f"frame{next(numbers)}", labels.frame_label(part, frames)
        # A second line would lie under the first box.
        yield f"subgraph {name}[{_quoted(label, ', ')}]"
        yield from (f"  {line}" for line in _contents(diagram, (*frames, part), ids, numbers))
        yield "end"
        yield f"style {name} fill:{labels.FRAME_FILL},stroke:{labels.FRAME},color:{INK}"


def _box(box: Box) -> str:
    if box.kind == "fork":
        return '((" "))'
    if sign := labels.sign(box):
        return f'(("{_text(sign)}"))'
    text = _quoted(labels.box_label(box))
    return f"([{text}])" if box.is_port else f"({text})" if box.kind == "operation" else f"[{text}]"


def _quoted(label: Label, joint: str = "<br/>") -> str:
    first = [f"<b>{_text(label.title)}</b>" if label.title else "", _text(label.rest)]
    rows = [" ".join(filter(None, first)), *map(_text, label.lines)]
    # <small> would be printed as it stands wherever Mermaid draws its labels as SVG text.
    rows += map(_text, label.small)
    return f'"{joint.join(filter(None, rows)) or " "}"'


def _text(text: str) -> str:
    return _SPECIAL.sub(lambda found: f"#{ord(found[0])};", text)
