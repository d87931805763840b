"""The options for how observations become floats, which every built-in encoder has."""

from collections.abc import Sequence
from typing import Literal

from rlzoo.catalog.options.declaration import Need, Options, option
from rlzoo.catalog.options.scope import Input, Scope, named
from rlzoo.catalog.options.types import Leaves, Maybe, Positive, Real, Width, Word

_BOX = Need("a Box observation", lambda o, s: any(found.box for found in s.inputs))
_SCALED = Need("a Box observation", lambda o, s: o.scaled_among(s.inputs))
_STANDARDISED = Need("encoder.normalize", lambda o, s: o.standardises(s))


class InputOptions(Options):
    clip: Maybe[Positive] = option(
        None, "Clip Box leaves to this size before all else.", needs=_BOX
    )
    scale: Maybe[Real] = option(
        None,
        "Factor on images (without one, on Box leaves). Auto: 1/255 for images in 0..255, else 1.",
        needs=_SCALED,
        changes="leaves",
    )
    offset: Real = option(0.0, "Added after the scale.", needs=_SCALED, changes="leaves")
    scaled: Maybe[Leaves[list[str]]] = option(
        None, "The leaves that scale and offset apply to.", needs=_BOX, changes="leaves"
    )
    embedding: Maybe[Width] = option(
        None,
        "Embed discrete leaves this wide in place of one-hot.",
        needs=Need("a discrete leaf", lambda o, s: any(found.discrete for found in s.inputs)),
    )
    normalize: Leaves[bool | list[str]] = option(
        False,
        "Standardise Box leaves (all, or those named) by running statistics.",
        needs=_BOX,
        changes="tensors",
    )
    critic_normalize: Maybe[bool] = option(
        None,
        "Whether the critic's own encoder standardises. Auto: as encoder.normalize.",
        needs=Need(
            "a Box observation, a critic and shared=false",
            lambda o, s: s.critic_encoder and any(found.box for found in s.inputs),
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

    def images_among(self, inputs: Sequence[Input]) -> list[Input]:
        """Those that get a conv stream."""
        return []

    def scaled_among(self, inputs: Sequence[Input]) -> list[Input]:
        boxes = [found for found in inputs if found.box]
        if self.scaled is not None and boxes:
            return named("encoder.scaled", self.scaled, boxes)
        images = set(self.images_among(inputs)) or {i for i in inputs if i.looks_like_image}
        return [box for box in boxes if not images or box in images or box.pixels]

    def standardised_among(self, inputs: Sequence[Input]) -> list[Input]:
        boxes = [found for found in inputs if found.box]
        if isinstance(self.normalize, list) and boxes:
            return named("encoder.normalize", self.normalize, boxes)
        return boxes if self.normalize else []

    def standardises(self, scope: Scope) -> bool:
        for_critic = scope.critic_encoder and self.critic_normalize
        return bool(
            self.standardised_among(scope.inputs)
            or (for_critic and any(found.box for found in scope.inputs))
        )
