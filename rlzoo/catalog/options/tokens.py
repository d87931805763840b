"""The options for text and grids of category codes, which every built-in encoder has."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlzoo.catalog.options.declaration import Need, option
from rlzoo.catalog.options.inputs import InputOptions
from rlzoo.catalog.options.types import Count, Leaves, Maybe, Width, Word

_READ = Need("encoder.text", lambda o, s: any(found.text for found in s.inputs))


def _switch(value: Any) -> Any:
    return ("words" if value else None) if isinstance(value, bool) else value


class TokenOptions(InputOptions):
    text: Annotated[Maybe[Word[Literal["words", "bytes"]]], BeforeValidator(_switch)] = option(
        None,
        "Read text, such as MiniGrid's missions, in these tokens.",
        needs=Need("text in the observation", lambda o, s: s.text),
    )
    max_tokens: Maybe[Count] = option(
        None,
        "The most tokens in a text. Auto: as a Text space allows, or 64 words, or 256 bytes.",
        needs=_READ,
        changes="tensors",
    )
    vocabulary: Count | Annotated[list[str], Field(min_length=1)] = option(
        2000,
        "Every word that may occur, or the number of rows that words are hashed to.",
        needs=Need("encoder.text=words", lambda o, s: _READ.met(o, s) and o.text == "words"),
    )
    text_width: Width = option(64, "Width of a text's features.", needs=_READ, changes="tensors")
    codes: Leaves[bool | list[str]] = option(
        False,
        "Embed grids of category codes (all integer grids, or the leaves named).",
        needs=Need("an array", lambda o, s: any(found.axes for found in s.inputs)),
        changes="tensors",
    )
    code_width: Width = option(
        8,
        "Width of each code's embedding.",
        needs=Need("encoder.codes", lambda o, s: any(found.codes for found in s.inputs)),
        changes="tensors",
    )
