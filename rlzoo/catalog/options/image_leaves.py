"""The options that say which leaves are images, for every encoder with convs."""

from collections.abc import Sequence
from typing import Any, Literal

from rlzoo.catalog.options.declaration import Need, option
from rlzoo.catalog.options.scope import Input, named
from rlzoo.catalog.options.types import Leaves, Maybe, Word

Layout = Maybe[Word[Literal["hwc", "chw"]]]
Images = Maybe[Leaves[list[str]]]


def layout_option() -> Any:
    return option(
        None,
        "Where the channels are. Auto: read from the shape.",
        needs=Need(
            "an image with a channel axis",
            lambda o, s: any(image.axes > 2 for image in o.images_among(s.inputs)),
        ),
        changes="leaves",
    )


def images_option() -> Any:
    return option(
        None,
        "The leaves that get a conv stream. Auto: those shaped like images.",
        needs=Need("an image", lambda o, s: any(found.could_be_image for found in s.inputs)),
        changes="tensors",
    )


def named_or_likely(names: list[str] | None, inputs: Sequence[Input]) -> list[Input]:
    candidates = [found for found in inputs if found.could_be_image]
    if names is not None and candidates:
        return named("encoder.images", names, candidates)
    return [found for found in candidates if found.looks_like_image]
