"""The options for sets, which every built-in encoder has."""

from typing import Literal

from rlzoo.catalog.options.declaration import Need, option
from rlzoo.catalog.options.inputs import InputOptions
from rlzoo.catalog.options.scope import Scope
from rlzoo.catalog.options.types import Count, Depth, Leaves, Maybe, Width, Widths, Word


def _has_sets(scope: Scope) -> bool:
    return any(found.set_name for found in scope.inputs)


_ATTENTION = Need(
    "a set and encoder.set_pooling=attention",
    lambda o, s: _has_sets(s) and o.set_pooling == "attention",
)


class SetOptions(InputOptions):
    sets: Leaves[bool | list[str]] = option(
        False,
        "Read arrays (those with two axes, or those named) as sets, with an element in each row.",
        needs=Need("an array", lambda o, s: any(f.axes or f.set_name for f in s.inputs)),
        changes="tensors",
    )
    set_masks: Maybe[Leaves[list[str]]] = option(
        None,
        "For each of those, the leaf that is true for real elements; or not:LEAF, or no-mask. "
        "Auto: found by name and length.",
        needs=Need("encoder.sets", lambda o, s: o.sets and _has_sets(s)),
        changes="leaves",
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
