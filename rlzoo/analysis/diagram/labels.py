"""The words and colours of a picture, whatever its format. Nothing here is escaped yet."""

import re
import textwrap
from dataclasses import dataclass

from rlzoo.analysis.diagram.boxes import (
    ACTIVATION_CLASSES,
    SIGNS,
    Box,
    BoxShape,
    Frame,
    Repeat,
    shape_words,
)
from rlzoo.errors import shorten
from rlzoo.graph.operations import JOINS
from rlzoo.text import count_text, printable

INK, FAINT, FRAME, FRAME_FILL = "#1f2933", "#5f6b7a", "#c3cad3", "#f8f9fb"
#: Fill and outline.
COLOURS = {
    "port": ("#ffffff", INK),
    "memory": ("#e6dcf5", "#6b4fa3"),
    "attention": ("#fde3c8", "#b8661a"),
    "conv": ("#d5eedd", "#36845a"),
    "dense": ("#d8e7f8", "#376ca8"),
    "other": ("#fdf4cf", "#a08722"),
    "training": ("#eef0f2", "#7d8793"),
}
# By the functions that a box calls. The first that fits decides.
_FAMILIES = {
    "memory": r"lstm|gru|rnn",
    "attention": r"attention|^(?=.*softmax)(.*(einsum|matmul|bmm)){2}",
    "conv": r"conv",
}
# One spelling, whether the code has a layer or calls a function.
_SPELLINGS = {
    **ACTIVATION_CLASSES,
    **{name.lower(): name for name in ("LayerNorm", "BatchNorm", "GroupNorm", "Dropout")},
    **dict.fromkeys(JOINS - {"stack"}, "concat"),
    **{f"{side}{name}": name for side in "ir" for name in ("add", "sub", "mul")},
    "scaleddotproductattention": "attention",
}
_ROWS_OF_LAYERS = ("Sequential", "Stack")
_WIDTH, _MOST_NAMES = 44, 8


@dataclass(frozen=True)
class Label:
    title: str
    #: What follows the title on its line.
    rest: str = ""
    lines: tuple[str, ...] = ()
    small: tuple[str, ...] = ()


def family(box: Box) -> str:
    """The box's key in COLOURS."""
    if not box.acting:
        return "training"
    if box.is_port:
        return "memory" if box.kind == "state" else "port"
    if not box.multiplies:
        return "other"
    calls = " ".join([box.title.lower() if box.kind == "layer" else "", *box.calls])
    return next((name for name, sign in _FAMILIES.items() if re.search(sign, calls)), "dense")


def sign(box: Box) -> str:
    """+ or ×, for a box that does only that to its sources."""
    return SIGNS.get(box.title, "") if box.only_merges and not box.repeat else ""


def box_label(box: Box) -> Label:
    costs = _costs(box)
    name = _informative(_relative(box.name, box.frames, box.repeat))
    # The class of a plain row of layers says less than its name.
    by_name = bool(name) and box.title in _ROWS_OF_LAYERS and not box.repeat
    named = name and not by_name and (costs or box.kind == "block")
    small = _wrapped([name, *costs] if named else costs, " · ", _WIDTH + 8)
    if box.is_port:
        return _port_label(box, small)
    times = f" ×{box.repeat.times}" if box.repeat else ""
    before, after = (list(map(_spelt, names)) for names in (box.before, box.after))
    if box.kind == "operation":
        if not box.sources and box.weights:
            return Label("Parameter", times.strip(), small=small)
        spreads = (
            box.title == "eq" and len(box.sources) == 1 and box.shape not in box.sources.values()
        )
        words = list(dict.fromkeys([*before, "one-hot" if spreads else _spelt(box.title), *after]))
        # How a Categorical normalises its logits.
        words = ["LogSoftmax"] if words == ["logsumexp", "sub"] else words
        return Label("", "", _wrapped(_few(words), ", ", 30, times), small)
    title = " + ".join([*before, name if by_name else _short(box.title), *after]) + times
    settings = ", ".join(_short(_typeset(setting)) for setting in box.settings)
    if len(title) + len(settings) <= _WIDTH:
        return Label(title, settings, (), small)
    return Label(title, "", tuple(textwrap.wrap(settings, _WIDTH)), small)


def _port_label(box: Box, small: tuple[str, ...]) -> Label:
    names = [_short(name) for name in (box.title, *box.after)]
    if not box.settings:
        return Label(names[0], small=small)
    title = "hidden state" if box.kind == "state" else f"{len(names)} inputs"
    if box.kind == "state" and box.frames:
        names = [name.removeprefix(f"{box.frames[0].name}.") for name in names]
    entries = [f"{name}: {shape}" for name, shape in zip(names, box.settings, strict=True)]
    entries = box.settings if names == [title] else entries
    return Label(title, "", _wrapped(_few(entries), ", ", 28), small)


def frame_label(frame: Frame, around: tuple[Frame, ...]) -> Label:
    """A frame's label, kept narrow so that it stays clear of the arrow into the frame."""
    name = _relative(frame.name, around, frame.repeat)
    # `encoder Encoder` says one thing twice.
    kind = "" if frame.type.lower() == name.lower() else _short(frame.type)
    if frame.repeat is None and kind and not _informative(name):
        return Label(kind)
    if frame.repeat is None:
        return Label(name, small=(kind,) if kind else ())
    how = "side by side" if frame.repeat.side_by_side else "in a row"
    small = [kind, _informative(name), "same weights" if frame.repeat.same_weights else ""]
    return Label(f"×{frame.repeat.times}", how, small=tuple(filter(None, small)))


def arrow_label(source: Box, target: Box, shape: BoxShape) -> str:
    """The shape to write on an arrow. A hidden state has its shapes in its own box."""
    if "state" in (source.kind, target.kind) or (source.kind == "input" and source.settings):
        return ""
    if target.kind == "output" and len(target.sources) == 1 and target.shape is not None:
        return shape_words(target.shape)
    return shape_words(source.shape if source.kind == "input" and shape is None else shape)


def _costs(box: Box) -> list[str]:
    costs = []
    if box.params:
        costs.append(f"{count_text(box.params)} params")
    elif box.weights:
        costs.append("shared weights")
    if box.multiplies:
        macs = count_text(box.macs) if box.macs else ""
        costs.append(f"{macs}+? MACs" if box.uncounted else f"{macs} MACs")
    repeats = [r for r in (box.repeat, *(frame.repeat for frame in box.frames)) if r]
    if costs and repeats:
        costs[-1] += " each"
    if box.repeat and box.repeat.side_by_side:
        costs.append("side by side")
    if box.repeat and box.repeat.same_weights:
        costs.append("same weights")
    if box.kind == "operation" and box.weights:
        # Its own name, or that of its list and its place there.
        costs.insert(0, _short(re.sub(r"^.*\.(?!\d+(\.|$))", "", next(iter(box.weights)))))
    return costs


def _relative(name: str, frames: tuple[Frame, ...], repeat: Repeat | None) -> str:
    """The name without what its frames say already. A repeat is named from first to last."""
    outer = next((frame.name for frame in reversed(frames) if frame.name), "")
    short = _short(name.removeprefix(f"{outer}."))
    if name and repeat and repeat.last and repeat.last != name:
        pairs = zip(name.split("."), repeat.last.split("."), strict=False)
        same = next((n for n, (first, last) in enumerate(pairs) if first != last), -1)
        return f"{short} … {_short('.'.join(repeat.last.split('.')[same:]))}"
    return short


def _informative(name: str) -> str:
    """The name, unless it is a bare place in a list, which the arrows show already."""
    return "" if re.fullmatch(r"[\d.… ]*", name) else name


def _spelt(name: str) -> str:
    return _SPELLINGS.get(name.replace("_", ""), _short(name))


def _short(text: str) -> str:
    return printable(shorten(text, 60))


def _typeset(setting: str) -> str:
    return re.sub(r"(?<=\d) to (?=\d)", " → ", re.sub(r"(?<=\d)x(?=\d)", "×", setting))


def _few(names: list[str]) -> list[str]:
    more = len(names) - _MOST_NAMES
    return names if more <= 1 else [*names[:_MOST_NAMES], f"{more} more"]


def _wrapped(parts: list[str], joint: str, width: int, end: str = "") -> tuple[str, ...]:
    """Lines that break only between two parts."""
    lines: list[str] = []
    for part in parts:
        if lines and len(lines[-1]) + len(joint) + len(part) <= width:
            lines[-1] += joint + part
        else:
            lines[-1:] = [*(line + joint.strip(" ·") for line in lines[-1:]), part]
    return (*lines[:-1], *(line + end for line in lines[-1:]))
