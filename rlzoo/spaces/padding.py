"""Marking the Sequences and texts that a model reads, and padding their values."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pydantic import TypeAdapter, ValidationError

from rlzoo.catalog.options.types import Count
from rlzoo.errors import RlzooError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf, PaddedLeaf, leaves_of
from rlzoo.spaces.ragged import PRESENT, KeyPath, PaddedSequence, PaddedText, WrongElementError

_Mark = Callable[[Space[Any], KeyPath], Space[Any]]


def is_text(space: Space[Any]) -> bool:
    """Whether it is text. MiniGrid's missions count, which a saved model knows only by name."""
    if space.shape is not None:
        return False
    return isinstance(space, spaces.Text | PaddedText) or describe(space).endswith("MissionSpace()")


def is_sequence_of_arrays(space: Space[Any]) -> bool:
    parts = leaves_of(space.feature_space) if isinstance(space, spaces.Sequence) else []
    return bool(parts) and all(leaf.readable for leaf in parts)


def marked(space: Space[Any], mark: _Mark, path: KeyPath = ()) -> Space[Any]:
    """Replace each leaf's space by `mark` of it, after removing any earlier padding."""
    if isinstance(space, spaces.Dict):
        pairs = [(key, marked(child, mark, (*path, key))) for key, child in space.spaces.items()]
        return space if all(new is space[key] for key, new in pairs) else spaces.Dict(pairs)
    if isinstance(space, spaces.Tuple):
        children = [marked(child, mark, (*path, i)) for i, child in enumerate(space.spaces)]
        same = all(new is old for new, old in zip(children, space.spaces, strict=True))
        return space if same else spaces.Tuple(children)
    return mark(space.source if isinstance(space, PaddedSequence | PaddedText) else space, path)


def unmarked(space: Space[Any]) -> Space[Any]:
    """A model's space as the environment has it."""
    return marked(space, lambda leaf, _: leaf)


def marks_of(space: Space[Any]) -> str:
    """Each padded leaf's limit and vocabulary as JSON, for the metadata of an exported file."""
    padded = {f.source_key: f.source for f in leaves_of(space) if isinstance(f, PaddedLeaf)}
    return json.dumps({k: [x.limit, getattr(x, "vocabulary", None)] for k, x in padded.items()})


def with_marks(space: Space[Any], text: str) -> Space[Any]:
    """The space as a model reads it, from what `marks_of` wrote."""
    try:
        marks = TypeAdapter(dict[str, tuple[Count, Count | list[str] | None]]).validate_json(text)
    except ValidationError:
        raise RlzooError(f"its record of padded inputs is damaged: {shorten(text)}") from None

    def mark(leaf: Space[Any], path: KeyPath) -> Space[Any]:
        if (found := marks.get(Leaf(path, leaf).key("obs"))) is None:
            return leaf
        if isinstance(leaf, spaces.Sequence) and is_sequence_of_arrays(leaf):
            return PaddedSequence(leaf, found[0])
        return PaddedText(leaf, *found) if is_text(leaf) else leaf

    return marked(space, mark)


def padded_batch(leaf: PaddedLeaf, obs: Any) -> Any:
    """Pad this leaf of a batch of observations. An array that is padded already stays."""
    try:
        value = Leaf(leaf.origin, leaf.space).pick(obs)
        if isinstance(value, Mapping) and PRESENT in value:
            return Leaf(leaf.path[len(leaf.origin) :], leaf.space).pick(value)
    except (LookupError, TypeError):
        raise RlzooError(
            f"the observation has no {leaf.source_key}. It must be nested as the space is."
        ) from None
    if isinstance(leaf.source, PaddedText) and getattr(value, "ndim", 0) == 2:
        return value
    try:
        if not isinstance(value, str | Mapping) and len(value):
            return np.stack([leaf.padded(row) for row in value])
        cause = f"{leaf.source_key} is {shorten(repr(value), 60)}."
    except TypeError:
        cause = f"{leaf.source_key} is of type {type(value).__name__}."
    except WrongElementError as error:
        cause = str(error)
    raise RlzooError(f"{cause} Give a list with one for each environment: [x] for a single one.")
