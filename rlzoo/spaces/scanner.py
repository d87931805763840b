"""The words, numbers and arrays of a space's text."""

import ast
import re
from typing import Any

from rlzoo import limits
from rlzoo.errors import RlzooError, shorten

_BLANK = re.compile(r"\s*")
_WORD = re.compile(r"[^\W\d][\w.]*")
_INTEGER = re.compile(r"[+-]?[0-9]{1,30}(?![0-9.eE])")
_REAL = re.compile(r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)")
_INFINITY = re.compile(r"([+-]?)(?:(?:np|numpy|math)\.)?inf(?:inity)?\b", re.IGNORECASE)
_BOOLEAN = re.compile(r"(True|False)\b")
_WRAPPER = re.compile(r"(?:(?:np|numpy)\.)?(?:array|u?int\d+|float\d*)\(")
_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")


class Scanner:
    """A position in the text. Every method skips white space first."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        # Set when an array held NumPy's "...", so that some of its entries are unknown.
        self.shortened = False

    def expected(self, what: str) -> RlzooError:
        self._skip()
        rest = self.text[self.position :]
        found = repr(shorten(rest, 20)) if rest else "the end"
        return RlzooError(f"expected {what} at character {self.position + 1}, but found {found}.")

    def done(self) -> bool:
        self._skip()
        return self.position == len(self.text)

    def peek(self, symbol: str) -> bool:
        self._skip()
        return self.text.startswith(symbol, self.position)

    def take(self, symbol: str) -> bool:
        if found := self.peek(symbol):
            self.position += len(symbol)
        return found

    def need(self, symbol: str) -> None:
        if not self.take(symbol):
            raise self.expected(repr(symbol))

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._skip()
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def word(self) -> str | None:
        found = self.match(_WORD)
        return found[0] if found else None

    def string(self) -> str | None:
        if not (found := self.match(_STRING)):
            return None
        try:
            return str(ast.literal_eval(found[0]))
        except (SyntaxError, ValueError):
            raise RlzooError(f"{shorten(found[0])} is not a valid quoted name.") from None

    def integer(self) -> int | None:
        found = self.match(_INTEGER)
        return int(found[0]) if found else None

    def value(self, depth: int = 0) -> Any:
        """A number, a word, a quoted string, or nested lists with commas or spaces."""
        limits.within(depth, limits.SPACE_AXES, "the nesting of an array")
        if self.match(_WRAPPER):
            return self._wrapped(depth)
        for opening, closing in ("[]", "()"):
            if self.take(opening):
                return self._items(closing, depth)
        if (whole := self.integer()) is not None:
            return whole
        if found := self.match(_INFINITY):
            return float(f"{found[1]}inf")
        if found := self.match(_REAL):
            return float(found[0])
        if found := self.match(_BOOLEAN):
            return int(found[0] == "True")
        if (text := self.string()) is not None or (text := self.word()) is not None:
            return None if text == "None" else text
        raise self.expected("a value")

    def skip_bracketed(self) -> None:
        """Pass everything up to the ')' that closes the '(' just taken."""
        depth = 1
        for found in re.compile(r"[()]").finditer(self.text, self.position):
            depth += 1 if found[0] == "(" else -1
            if depth == 0:
                self.position = found.end()
                return
        self.position = len(self.text)
        raise self.expected("')'")

    def _wrapped(self, depth: int) -> Any:
        """The inside of np.float32(1.0), float('inf') or array([1, 2], dtype=float32)."""
        inside = self.value(depth + 1)
        self.skip_bracketed()
        return float(inside) if inside in ("inf", "-inf") else inside

    def _items(self, closing: str, depth: int) -> list[Any]:
        items = []
        while not self.take(closing):
            if self.take("..."):
                self.shortened = True
            else:
                items.append(self.value(depth + 1))
            self.take(",")
        return items

    def _skip(self) -> None:
        self.position = _BLANK.match(self.text, self.position).end()  # type: ignore[union-attr]
