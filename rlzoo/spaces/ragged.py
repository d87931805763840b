"""Sequences and text, which have no fixed size, as padded arrays up to a stated length."""

import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlzoo.errors import RlzooError, shorten

#: The Dict keys and Tuple positions that lead to a part of a space.
KeyPath = tuple[Any, ...]

#: A padded Sequence is a dict of these two.
ELEMENTS, PRESENT = "elements", "mask"
_WORD = re.compile(r"\w+|[^\w\s]")


class WrongElementError(RlzooError):
    """A value is not the text, or the sequence of elements, that its space describes."""


class PaddedSequence(spaces.Sequence):
    """A Sequence that a model reads. It equals, and prints as, the Sequence itself."""

    def __init__(self, source: spaces.Sequence, limit: int) -> None:
        super().__init__(source.feature_space, stack=source.stack)
        self.source, self.limit = source, limit

    def column(
        self, value: Any, path: KeyPath, element: Space[Any], name: str
    ) -> tuple[np.ndarray, int]:
        """One part of every element, as [limit, *element.shape], and the number of elements."""
        shape, dtype = element.shape or (), np.dtype(element.dtype)
        try:
            if isinstance(value, Mapping) or self._is_stacked_tuple(value):
                rows = np.asarray(_at(value, path))
            else:
                rows = np.asarray([_at(item, path) for item in value] if path else value)
        except (LookupError, TypeError, ValueError):
            rows = np.asarray(None)
        if rows.shape == (0,):
            rows = rows.reshape(0, *shape)
        if rows.dtype.kind not in "biuf" or not rows.ndim or rows.shape[1:] != shape:
            raise WrongElementError(
                f"{name} must be a sequence of {shorten(self.feature_space, 60)}, not "
                f"{shorten(value, 60)}."
            )
        if len(rows) > self.limit:
            raise RlzooError(
                f"{name} has {len(rows):,} elements, but the model takes at most {self.limit:,}. "
                "Raise encoder.max_elements; the weights do not depend on it."
            )
        # Discrete elements are padded with their first value, so that the array lies in the space.
        padded = np.full((self.limit, *shape), getattr(element, "start", 0), dtype)
        with np.errstate(all="ignore"):
            padded[: len(rows)] = rows
        if dtype.kind != "f" and (padded[: len(rows)] != rows).any():
            raise RlzooError(f"{name} holds values that do not fit the space's {dtype}.")
        return padded, len(rows)

    def _is_stacked_tuple(self, value: Any) -> bool:
        return self.stack and isinstance(self.feature_space, spaces.Tuple) and len(value) > 0


class PaddedText(Space[Any]):
    """Text that a model reads, as numbers from 1, padded with 0. It equals its source."""

    def __init__(self, source: Space[Any], limit: int, vocabulary: int | list[str] | None) -> None:
        """Without a `vocabulary` the tokens are bytes; a number of rows is filled by hashing."""
        super().__init__()
        self.source, self.limit, self.vocabulary = source, limit, vocabulary
        self.known: dict[str, int] = {}
        if isinstance(vocabulary, list):
            self.known = {word.lower(): number for number, word in enumerate(vocabulary, 1)}
        self.count = len(vocabulary) if isinstance(vocabulary, list) else vocabulary or 256

    def encode(self, text: Any, name: str) -> np.ndarray:
        if not isinstance(text, str):
            raise WrongElementError(f"{name} must be text, not {shorten(text, 60)}.")
        if self.vocabulary is None:
            tokens = [byte + 1 for byte in text.encode(errors="replace")]
        else:
            tokens = [self._number(word, name) for word in _WORD.findall(text.lower())]
        if len(tokens) > self.limit:
            raise RlzooError(
                f"{name} has {len(tokens):,} tokens ({shorten(text, 60)!r}), but the model takes "
                f"at most {self.limit:,}. Raise encoder.max_tokens."
            )
        return np.array(tokens + [0] * (self.limit - len(tokens)), np.int64)

    def _number(self, word: str, name: str) -> int:
        if not self.known:
            return zlib.crc32(word.encode(errors="replace")) % self.count + 1
        if word not in self.known:
            raise RlzooError(f"{name} has the word {shorten(word)!r}; encoder.vocabulary does not.")
        return self.known[word]

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        return self.source.sample(*args, **kwargs)

    def contains(self, x: Any) -> bool:
        return self.source.contains(x)

    def __eq__(self, other: object) -> bool:
        return self.source == (other.source if isinstance(other, PaddedText) else other)

    def __repr__(self) -> str:
        return repr(self.source)


def repeated(element: Space[Any], count: int) -> Space[Any]:
    """The space of `count` such values in one array."""
    shape = (count, *(element.shape or ()))
    kind: Any = np.dtype(element.dtype).type
    if isinstance(element, spaces.Box):
        low, high = (np.broadcast_to(bound, shape).copy() for bound in (element.low, element.high))
        return spaces.Box(low, high, shape, kind)
    if isinstance(element, spaces.Discrete | spaces.MultiDiscrete):
        sizes = element.n if isinstance(element, spaces.Discrete) else element.nvec
        return spaces.MultiDiscrete(
            np.full(shape, sizes), kind, start=np.full(shape, element.start)
        )
    return spaces.MultiBinary(shape)


def single(space: Space[Any]) -> Space[Any]:
    """The space of one row of an array, with bounds that fit every row."""
    shape = (space.shape or ())[1:]
    kind: Any = np.dtype(space.dtype).type
    if isinstance(space, spaces.Box):
        return spaces.Box(np.array(space.low.min(0)), np.array(space.high.max(0)), shape, kind)
    if isinstance(space, spaces.MultiDiscrete):
        start, end = space.start.min(0), (space.start + space.nvec).max(0)
        if shape:
            return spaces.MultiDiscrete(end - start, kind, start=start)
        return spaces.Discrete(int(end - start), start=int(start))
    return spaces.Box(0, 1, shape, np.int8)


def _at(value: Any, path: KeyPath) -> Any:
    for step in path:
        value = value[step]
    return value
