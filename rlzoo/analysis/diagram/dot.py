"""A diagram in Graphviz's language."""

import html
import re
from collections.abc import Iterator

from rlzoo.analysis.diagram import labels
from rlzoo.analysis.diagram.boxes import Box, Diagram, Frame, common_frames, users_of
from rlzoo.analysis.diagram.labels import COLOURS, FAINT, INK, Label

_FONT = 'fontname="Helvetica"'


def dot_text(diagram: Diagram) -> str:
    ids = {box: f"n{number}" for number, box in enumerate(diagram.boxes)}
    caption = Label(diagram.title, small=tuple(diagram.caption))
    lines = [
        "digraph network {",
        f"graph [{_FONT} fontsize=11 newrank=true ranksep=0.16 nodesep=0.3 pad=0.15",
        f'  fontcolor="{INK}" labelloc=t label={_html(caption, 9, bottom=6)}]',
        f'node [{_FONT} fontsize=10 fontcolor="{INK}" shape=box width=0.3 height=0.25',
        '  margin="0.1,0.03"]',
        f'edge [{_FONT} fontsize=8 fontcolor="{FAINT}" arrowsize=0.6]',
        *_contents(diagram, (), ids),
        *_arrows(diagram, ids),
        *_ranks(diagram, ids),
        "}",
    ]
    return "\n".join([*lines, ""])


def _contents(diagram: Diagram, frames: tuple[Frame, ...], ids: dict[Box, str]) -> Iterator[str]:
    for part in diagram.inside(frames):
        if isinstance(part, Box):
            yield f"{ids[part]} [{_box(part)}]"
            continue
        first = next(box for box in diagram.boxes if part in box.frames)
        fill = "#ffffff" if len(frames) % 2 else labels.FRAME_FILL
        yield f"subgraph cluster_{ids[first]}_{len(frames)} {{"
        yield f'graph [style="rounded,filled" fillcolor="{fill}" margin=9 labeljust=l fontsize=9'
        yield f'  color="{FAINT if part.repeat else labels.FRAME}"'
        yield f"  label={_html(labels.frame_label(part, frames), align='left')}]"
        yield from _contents(diagram, (*frames, part), ids)
        yield "}"


def _box(box: Box) -> str:
    fill, line = COLOURS[labels.family(box)]
    if box.kind == "fork":
        return f'shape=point width=0.05 color="{INK if box.acting else line}"'
    style = ["filled"] if box.acting else ["filled", "dashed"]
    colours = f'fillcolor="{fill}" color="{line}"'
    if sign := labels.sign(box):
        size = "shape=circle fixedsize=true width=0.24 height=0.24 fontsize=12"
        return f'label="{sign}" {size} style="{",".join(style)}" {colours}'
    if box.is_port or box.kind == "operation":
        style.append("rounded")
    outline = f"penwidth={1.6 if box.kind == 'block' or box.repeat else 1}"
    return f'label={_html(labels.box_label(box))} style="{",".join(style)}" {outline} {colours}'


def _arrows(diagram: Diagram, ids: dict[Box, str]) -> Iterator[str]:
    users = users_of(diagram.boxes)
    for source, target, shape in diagram.arrows():
        is_state_arrow = "state" in (source.kind, target.kind)
        colour = COLOURS["memory"][1] if is_state_arrow else INK
        style = f'color="{colour if target.acting else COLOURS["training"][1]}"'
        state_box = source if source.kind == "state" else target
        if is_state_arrow and source in users[target] and len(users[state_box]) > 1:
            # With a loop for each of several layers, one line for each is enough.
            if source is state_box:
                yield f"{ids[source]} -> {ids[target]} [{style} dir=both]"
            continue
        if target.kind == "state":
            # Drawn backwards, so that the loop does not upset the order from top to bottom.
            yield f"{ids[target]} -> {ids[source]} [{style} dir=back]"
            continue
        # Of the ways into a box, a skip connection is the one to bend.
        others = (box for box in users[source] if box is not target and box.kind != "state")
        latest = source is max(target.sources, key=diagram.boxes.index)
        straight = latest and all(len(box.sources) > 1 for box in others)
        style += f" weight={1 if target.is_port else 8 if straight else 2}"
        if target.kind == "fork":
            style += " arrowhead=none"
        if text := labels.arrow_label(source, target, shape):
            nested = straight and len(source.frames) > 1 and len(users[source]) == 1
            if nested and common_frames([source, target]) in (source.frames, target.frames):
                style += _beside_an_end(text, leaves=len(source.frames) > len(target.frames))
            else:
                style += f' label="  {text} "'
        yield f"{ids[source]} -> {ids[target]} [{style}]"


def _beside_an_end(text: str, leaves: bool) -> str:
    """In a frame within a frame, Graphviz bends an arrow around an ordinary label."""
    cells = f'<td width="{5 * len(text) + 16}"></td><td>{text}</td>'
    table = f'<<table border="0" cellspacing="0" cellpadding="0"><tr>{cells}</tr></table>>'
    # The end that no frame's border is near.
    end = "head" if leaves else "tail"
    return f' label=" " {end}label={table} labelangle=0 labeldistance=0.9'


def _ranks(diagram: Diagram, ids: dict[Box, str]) -> Iterator[str]:
    """Inputs at the top, outputs at the bottom, and a hidden state beside its one layer."""
    for kind, rank in (("input", "source"), ("output", "sink")):
        yield f"{{rank={rank} {' '.join(ids[box] for box in diagram.boxes if box.kind == kind)}}}"
    users = users_of(diagram.boxes)
    for box in diagram.boxes:
        near = {*users[box], *box.sources}
        if box.kind == "state" and len(near) == 1 and (layer := near.pop()).frames == box.frames:
            yield f"{{rank=same {ids[layer]} {ids[box]}}}"


def _html(label: Label, small: int = 8, align: str = "center", bottom: int = 0) -> str:
    first = [f"<b>{_text(label.title)}</b>" if label.title else "", _text(label.rest)]
    rows = ["&#160;&#160;".join(filter(None, first)), *map(_text, label.lines)]
    rows += [f'<font point-size="{small}" color="{FAINT}">{_text(x)}</font>' for x in label.small]
    cells = [f'<td align="{align}">{row}</td>' for row in rows if row]
    if bottom or not cells:
        cells.append(f'<td height="{bottom}"></td>')
    table = "".join(f"<tr>{cell}</tr>" for cell in cells)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{table}</table>>'


def _text(text: str) -> str:
    """Graphviz reads `\\N` as the name of a node even here, and XML has no room for U+FFFF."""
    return html.escape(re.sub("[\ufffe\uffff]", "\ufffd", text)).replace("\\", "\\\\")
