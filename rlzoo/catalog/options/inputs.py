"""The options for turning an observation into floats, which the built-in encoders share."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rlzoo.catalog.options.declaration import Need, ObservationKey, Options, Scope, named, option
from rlzoo.catalog.options.types import (
    Count,
    Depth,
    KeyNames,
    Maybe,
    Positive,
    Real,
    Width,
    Widths,
    Word,
)

_BOX = Need("a Box observation", lambda o, s: any(key.box for key in s.inputs))
_SCALED = Need("a Box observation", lambda o, s: o.scaled_among(s.inputs))
_STANDARDISED = Need("encoder.normalize", lambda o, s: o.standardises(s))


class InputOptions(Options):
    clip: Maybe[Positive] = option(None, "Clip Box keys to this size before all else.", needs=_BOX)
    scale: Maybe[Real] = option(
        None,
        "Factor on images (without one, on Box keys). Auto: 1/255 for images in 0..255, else 1.",
        needs=_SCALED,
        changes="per_key",
    )
    offset: Real = option(0.0, "Added after the scale.", needs=_SCALED, changes="per_key")
    scaled: Maybe[KeyNames[list[str]]] = option(
        None, "The observation keys that scale and offset apply to.", needs=_BOX, changes="per_key"
    )
    embedding: Maybe[Width] = option(
        None,
        "Embed discrete observations this wide in place of one-hot.",
        needs=Need("a discrete observation", lambda o, s: any(key.discrete for key in s.inputs)),
    )
    normalize: KeyNames[bool | list[str]] = option(
        False,
        "Standardise Box keys (all, or those named) by running statistics.",
        needs=_BOX,
        changes="tensors",
    )
    critic_normalize: Maybe[bool] = option(
        None,
        "Whether the critic's own encoder standardises. Auto: as encoder.normalize.",
        needs=Need(
            "a Box observation, a critic and shared=false",
            lambda o, s: s.critic_encoder and any(key.box for key in s.inputs),
        ),
        changes="tensors",
    )
    normalize_clip: Maybe[Positive] = option(
        None, "Clip standardised values to this size.", needs=_STANDARDISED
    )
    normalize_eps: Positive = option(1e-8, "Keeps the divisor above 0.", needs=_STANDARDISED)
    normalize_eps_on: Word[Literal["var", "std"]] = option(
        "var", "Whether that is added to the variance or to its root.", needs=_STANDARDISED
    )
    normalize_double: bool = option(
        False,
        "Standardise in float64, as SB3's VecNormalize does.",
        needs=_STANDARDISED,
        changes="tensors",
    )

    def images_among(self, inputs: Sequence[ObservationKey]) -> list[ObservationKey]:
        """Those that get a conv stream."""
        return []

    def scaled_among(self, inputs: Sequence[ObservationKey]) -> list[ObservationKey]:
        boxes = [key for key in inputs if key.box]
        if self.scaled is not None and boxes:
            return named("encoder.scaled", self.scaled, boxes)
        images = set(self.images_among(inputs)) or {i for i in inputs if i.looks_like_image}
        return [box for box in boxes if not images or box in images or box.pixels]

    def standardised_among(self, inputs: Sequence[ObservationKey]) -> list[ObservationKey]:
        boxes = [key for key in inputs if key.box]
        if isinstance(self.normalize, list) and boxes:
            return named("encoder.normalize", self.normalize, boxes)
        return boxes if self.normalize else []

    def standardises(self, scope: Scope) -> bool:
        for_critic = scope.critic_encoder and self.critic_normalize
        return bool(
            self.standardised_among(scope.inputs)
            or (for_critic and any(key.box for key in scope.inputs))
        )


LayoutChoice = Maybe[Word[Literal["hwc", "chw"]]]
Images = Maybe[KeyNames[list[str]]]


def layout_option() -> Any:
    return option(
        None,
        "Where the channels are. Auto: read from the shape.",
        needs=Need(
            "an image with a channel axis",
            lambda o, s: any(image.axes > 2 for image in o.images_among(s.inputs)),
        ),
        changes="per_key",
    )


def images_option() -> Any:
    return option(
        None,
        "The observation keys that get a conv stream. Auto: those shaped like images.",
        needs=Need("an image", lambda o, s: any(key.could_be_image for key in s.inputs)),
        changes="tensors",
    )


def named_or_likely(
    names: list[str] | None, inputs: Sequence[ObservationKey]
) -> list[ObservationKey]:
    candidates = [key for key in inputs if key.could_be_image]
    if names is not None and candidates:
        return named("encoder.images", names, candidates)
    return [key for key in candidates if key.looks_like_image]


def _has_sets(scope: Scope) -> bool:
    return any(key.set_name for key in scope.inputs)


_ATTENTION = Need(
    "a set and encoder.set_pooling=attention",
    lambda o, s: _has_sets(s) and o.set_pooling == "attention",
)


class SetOptions(InputOptions):
    sets: KeyNames[bool | list[str]] = option(
        False,
        "Read arrays (those with two axes, or those named) as sets, with an element in each row.",
        needs=Need("an array", lambda o, s: any(f.axes or f.set_name for f in s.inputs)),
        changes="tensors",
    )
    set_masks: Maybe[KeyNames[list[str]]] = option(
        None,
        "For each of those, the key that is true for real elements; or not:KEY, or no-mask. "
        "Auto: found by name and length.",
        needs=Need("encoder.sets", lambda o, s: o.sets and _has_sets(s)),
        changes="per_key",
    )
    max_elements: Maybe[Count] = option(
        None,
        "Read each Sequence as a set of at most this many elements.",
        needs=Need("a Sequence observation", lambda o, s: s.sequence),
        changes="tensors",
    )
    set_pooling: Word[Literal["mean", "sum", "max", "attention"]] = option(
        "mean",
        "How a set's elements are combined; attention is the Set Transformer.",
        needs=Need("encoder.sets or encoder.max_elements", lambda o, s: _has_sets(s)),
    )
    set_hiddens: Widths = option(
        [128, 128],
        "Dense layers on each element, with ReLU between them.",
        needs=Need(
            "a set that is pooled without attention",
            lambda o, s: _has_sets(s) and o.set_pooling != "attention",
        ),
        changes="tensors",
    )
    set_width: Width = option(
        128, "Width of the attention blocks.", needs=_ATTENTION, changes="tensors"
    )
    set_heads: Count = option(4, "Their heads.", needs=_ATTENTION)
    set_layers: Depth = option(2, "Induced layers.", needs=_ATTENTION, changes="tensors")
    set_points: Count = option(
        32, "Inducing points in each of those.", needs=_ATTENTION, changes="tensors"
    )


_READ = Need("encoder.text", lambda o, s: any(key.text for key in s.inputs))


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
    codes: KeyNames[bool | list[str]] = option(
        False,
        "Embed grids of category codes (all integer grids, or the keys named).",
        needs=Need("an array", lambda o, s: any(key.axes for key in s.inputs)),
        changes="tensors",
    )
    code_width: Width = option(
        8,
        "Width of each code's embedding.",
        needs=Need("encoder.codes", lambda o, s: any(key.codes for key in s.inputs)),
        changes="tensors",
    )
