"""Spaces from text: short forms, and whatever Gymnasium prints. The text is never evaluated."""

import inspect
import math
import re
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from rlzoo import limits
from rlzoo.errors import RlzooError, nearest, shorten
from rlzoo.spaces import primitives
from rlzoo.spaces.leaves import leaves_of, size_of
from rlzoo.spaces.padding import unmarked
from rlzoo.spaces.scanner import Scanner

SpaceRole = Literal["obs", "act"]
SpaceLike = Space[Any] | str | int

_EXAMPLES = "Examples: 17, 84x84x4, discrete:6, box:6, Dict(image=84x84x4, state=9)."
_TIMES = re.compile(r"[xX×*]")
_KEYWORD = re.compile(r"(\w+)\s*=")
_BARE_KEY = re.compile(r"[\w./-]+")
_CONSTRUCTORS: dict[str, Callable[..., Space[Any]]] = {
    "box": primitives.box,
    "discrete": primitives.discrete,
    "multidiscrete": primitives.multi_discrete,
    "multibinary": primitives.multi_binary,
}
_NAMES = (*_CONSTRUCTORS, "dict", "tuple", "text", "sequence", "graph", "oneof")


def read_space(space: SpaceLike, role: SpaceRole, notes: list[str] | None = None) -> Space[Any]:
    """Parse a space, or check a given one against the limits. Assumptions go to `notes`."""
    what = "observation" if role == "obs" else "action"
    if isinstance(space, Space):
        leaves_of(space)
        return unmarked(space)
    if not isinstance(space, str | int):
        raise RlzooError(
            f"the {what} space must be a Gymnasium space or text, not {type(space).__name__}. "
            + _EXAMPLES
        )
    text = str(space)
    try:
        limits.within(len(text), limits.SPACE_TEXT, "its length")
        parsed = _Parser(text.lstrip("\ufeff"), role, [] if notes is None else notes).whole()
        leaves_of(parsed)
    except RlzooError as error:
        raise RlzooError(
            f"cannot read the {what} space {shorten(text, 60)!r}: {error}\n{_EXAMPLES}"
        ) from None
    return parsed


class _Parser:
    def __init__(self, text: str, role: SpaceRole, notes: list[str]) -> None:
        self.scan = Scanner(text)
        self.role = role
        self.notes = notes
        self.leaves = 0
        self.values = 0

    def whole(self) -> Space[Any]:
        space = self.space(0)
        if not self.scan.done():
            raise self.scan.expected("the end")
        return space

    def space(self, depth: int) -> Space[Any]:
        limits.within(depth, limits.SPACE_DEPTH, "its nesting")
        scan = self.scan
        word = scan.word()
        if word is None:
            return self.counted(self.bare_shape(depth))
        written = word.rpartition(".")[2]
        name = written.lower().replace("_", "")
        if name in _CONSTRUCTORS and scan.take(":"):
            return self.counted(self.short_form(name, depth))
        if name not in _NAMES and not (written.endswith("Space") and scan.peek("(")):
            raise RlzooError(f"there is no space called {shorten(word)!r}.{nearest(name, _NAMES)}")
        scan.need("(")
        if name in _CONSTRUCTORS:
            return self.counted(self.constructor(name))
        if name == "dict":
            return self.mapping(depth)
        if name == "tuple":
            return spaces.Tuple(self.children(depth))
        return self.counted(self.unreadable(name, written, depth))

    def counted(self, space: Space[Any]) -> Space[Any]:
        """Stop at the limits as leaves are made, before many large ones use up the memory."""
        self.leaves += 1
        self.values += size_of(space)
        limits.within(self.leaves, limits.SPACE_LEAVES, "the number of leaves")
        limits.within(self.values, limits.SPACE_VALUES, "the number of values in a space")
        return space

    def sizes(self, depth: int) -> Any:
        """`6` as an int; `84x84x4`, `[3, 4]` and, outside any brackets, `3,4` as a list."""
        scan = self.scan
        if scan.peek("(") or scan.peek("["):
            return scan.value()
        if depth == 0 and scan.match(re.compile(r"(?=[0-9,]*,0[0-9])")):
            raise RlzooError("write a number without separators, such as 1024.")
        sizes = []
        while (size := scan.integer()) is not None:
            sizes.append(size)
            if not (scan.match(_TIMES) or (depth == 0 and scan.take(",") and not scan.done())):
                return sizes if len(sizes) > 1 else size
        raise scan.expected("a whole number" if sizes or scan.position else "a space")

    def bare_shape(self, depth: int) -> Space[Any]:
        sizes = self.sizes(depth)
        if self.role == "act" and type(sizes) is int:
            return primitives.discrete(sizes)
        axes = len(primitives.shape_of(sizes))
        if axes > 4:
            raise RlzooError("an image has three or four axes. For more, write box:SHAPE.")
        return primitives.box(0, 255, sizes, "uint8") if axes >= 3 else self.float_box(sizes)

    def float_box(self, shape: Any) -> Space[Any]:
        bound = 1.0 if self.role == "act" else math.inf
        return primitives.box(-bound, bound, primitives.shape_of(shape))

    def short_form(self, name: str, depth: int) -> Space[Any]:
        sizes = self.sizes(depth)
        return self.float_box(sizes) if name == "box" else _CONSTRUCTORS[name](sizes)

    def constructor(self, name: str) -> Space[Any]:
        scan = self.scan
        scan.shortened = False
        positional, named = [], {}
        while not scan.take(")"):
            if keyword := scan.match(_KEYWORD):
                named[keyword[1]] = scan.value()
            else:
                positional.append(scan.value())
            self.separator(")")
        if name == "box" and len(positional) == 1 and not named:
            return self.float_box(positional[0])
        bare = not named and all(type(value) is int for value in positional)
        if name == "box" and bare and positional and min(positional) > 0:
            shape = "x".join(map(str, positional))
            raise RlzooError(
                f"this may be a shape or bounds. Write {shape}, or Box(low, high, shape)."
            )
        signature = inspect.signature(_CONSTRUCTORS[name])
        try:
            given = signature.bind(*positional, **named).arguments
        except TypeError:
            raise RlzooError(f"{name} takes ({', '.join(signature.parameters)}).") from None
        if scan.shortened:
            self.widen(name, given)
        return _CONSTRUCTORS[name](**given)

    def widen(self, name: str, given: dict[str, Any]) -> None:
        """Replace bounds that NumPy shortened by the widest of those it showed."""
        if name != "box" or self.role == "act" or "shape" not in given:
            raise RlzooError(
                "NumPy shortened it with '...', and the missing entries matter here. "
                "Use --env, or print it after np.set_printoptions(threshold=sys.maxsize)."
            )
        given["low"] = np.min(primitives.numbers(given["low"]))
        given["high"] = np.max(primitives.numbers(given["high"]))
        self.notes.append(
            "NumPy shortened some bounds with '...', so they are taken as "
            f"{given['low']} to {given['high']} throughout."
        )

    def separator(self, closing: str) -> None:
        if not self.scan.take(",") and not self.scan.peek(closing):
            raise self.scan.expected(f"',' or {closing!r}")

    def children(self, depth: int) -> list[Space[Any]]:
        scan = self.scan
        closing = ")"
        # Tuple((Discrete(2), ...)) as written in code; "(84, 84)" is a shape and stays.
        if wrapped := scan.match(re.compile(r"[(\[](?=\s*[^\W\d])")):
            closing = ")" if wrapped[0] == "(" else "]"
        children = []
        while not scan.take(closing):
            children.append(self.space(depth + 1))
            self.separator(closing)
        if wrapped:
            scan.take(",")
            scan.need(")")
        return children

    def mapping(self, depth: int) -> Space[Any]:
        scan = self.scan
        closing = "}" if scan.take("{") else ")"
        children: dict[Any, Space[Any]] = {}
        while not scan.take(closing):
            key = self.key()
            if key in children:
                raise RlzooError(f"the key {shorten(key)!r} appears twice.")
            if not scan.take("=") and not scan.take(":"):
                raise scan.expected("'=' or ':' (a list inside needs brackets: [3,4])")
            children[key] = self.space(depth + 1)
            self.separator(closing)
        if closing == "}":
            scan.need(")")
        return spaces.Dict(list(children.items()))

    def key(self) -> str | int:
        if (quoted := self.scan.string()) is not None:
            return quoted
        if not (bare := self.scan.match(_BARE_KEY)):
            raise self.scan.expected("a key")
        printed_integer = re.fullmatch(r"-?[0-9]{1,18}", bare[0]) and self.scan.peek(":")
        return int(bare[0]) if printed_integer else bare[0]

    def unreadable(self, name: str, written: str, depth: int) -> Space[Any]:
        """Spaces that no network reads. They are kept, so that the whole prints back the same."""
        scan = self.scan
        if name == "text":
            return self.text()
        if name == "oneof" and (children := self.children(depth)):
            return spaces.OneOf(children)
        if name == "sequence":
            feature = self.space(depth + 1)
            stack = scan.match(re.compile(r",\s*stack\s*=\s*(True|False)"))
            scan.need(")")
            if stack and stack[1] == "True":
                return spaces.Sequence(feature, stack=True)
            return spaces.Sequence(feature)
        if name == "graph":
            nodes = self.space(depth + 1)
            scan.need(",")
            edges = None if scan.take("None") else self.space(depth + 1)
            scan.need(")")
            plain = (spaces.Box, spaces.Discrete)
            if isinstance(nodes, plain) and (edges is None or isinstance(edges, plain)):
                return spaces.Graph(nodes, edges)
            raise RlzooError("a Graph's nodes and edges must be Box or Discrete.")
        scan.skip_bracketed()
        return primitives.Opaque(written)

    def text(self) -> Space[Any]:
        scan = self.scan
        found = scan.match(re.compile(r"(?:([0-9]{1,9})\s*,\s*)?([0-9]{1,9})"))
        if not found or int(found[1] or 1) > int(found[2]):
            raise scan.expected("the least and the greatest length")
        lengths: dict[str, Any] = {"max_length": int(found[2]), "min_length": int(found[1] or 1)}
        if scan.match(re.compile(r",\s*characters=")):
            lengths["charset"] = scan.string() or ""
        elif scan.match(re.compile(r",\s*charset=")):
            lengths["charset"] = self.raw_charset()
        scan.need(")")
        return spaces.Text(**lengths)

    def raw_charset(self) -> str:
        """Gymnasium prints a charset unquoted and sorted: it ends where the order breaks."""
        text, start = self.scan.text, self.scan.position
        end = start + 1
        while end < len(text) and text[end] > text[end - 1]:
            end += 1
        self.scan.position = max(text.rfind(")", start, end + 1), start)
        return text[start : self.scan.position]
