"""How an action space maps onto a network's outputs, and an action onto its inputs."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from rlzoo.errors import RlzooError, UnfitSpaceError, shorten
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import Leaf, leaves_of
from rlzoo.spaces.ragged import repeated
from rlzoo.torch_tools.tensors import (
    ILLEGAL,
    Array,
    Constant,
    Inputs,
    cast,
    cleared,
    flatten_last,
    join,
    split,
    torch_dtype,
    unflatten_last,
)

# What the Gaussian's numbers mean: the action itself, -1..1 for its bounds, or the same after tanh.
# With "beta" they are the mean and log-std of a Beta distribution over the bounds.
ActionUnits = Literal["action", "rescaled", "squashed", "beta"]
#: The largest float32 is a common way to write "no bound".
NO_BOUND = 1e30
# The logit of an action that a file did not choose: out of any sample's reach, and not masked.
_NOT_CHOSEN = -1e4


@dataclass(frozen=True)
class DiscreteSpan:
    """`count` neighbouring entries that each take `choices` values, from `start` on."""

    count: int
    choices: int
    start: int

    @property
    def width(self) -> int:
        return self.count * self.choices


def discrete_spans(leaf: Leaf) -> list[DiscreteSpan]:
    low, high = leaf.bounds
    entries = zip(low.ravel().tolist(), high.ravel().tolist(), strict=True)
    return [
        DiscreteSpan(sum(1 for _ in group), last - first + 1, first)
        for (first, last), group in itertools.groupby(entries)
    ]


def one_hot(x: Tensor, axes: int, spans: list[DiscreteSpan], dtype: torch.dtype) -> Tensor:
    """[..., *shape] -> [..., width]. A value that is out of range is encoded as all zeros."""
    parts = split(flatten_last(x.long(), axes), [span.count for span in spans])
    flags = []
    for part, span in zip(parts, spans, strict=True):
        values = torch.arange(span.start, span.start + span.choices, device=x.device)
        flags.append((part.unsqueeze(-1) == values).flatten(-2))
    return join(flags).to(dtype)


@dataclass(frozen=True)
class LogitGroup:
    """The logits of `count` discrete entries: `choices` each, or a single one if that is None."""

    leaf: Leaf
    count: int
    choices: int | None
    start: int = 0

    @property
    def width(self) -> int:
        return self.count * (self.choices or 1)

    def shaped(self, logits: Tensor) -> Tensor:
        """[..., width] -> [..., *entries, choices]; the entries keep the shape of their space."""
        entries = self.leaf.shape if self.count == self.leaf.size else (self.count,)
        return unflatten_last(logits, (*entries, self.choices) if self.choices else entries)


class Bounds:
    """The limits of one Box of the action, flattened."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self.shape = leaf.shape
        self.dtype = torch_dtype(leaf.dtype)
        low, high = (bound.astype(np.float64).ravel() for bound in leaf.bounds)
        self.finite = bool((np.abs(low) < NO_BOUND).all() and (np.abs(high) < NO_BOUND).all())
        self.centre = Constant((low + high) / 2 if self.finite else 0.0)
        # A fixed entry has no width to divide by. It varies as one of -1..1 would, until `fit`.
        self.radius = Constant(np.where(high > low, (high - low) / 2, 1) if self.finite else 1.0)
        self.whole = leaf.dtype.kind != "f"
        if self.whole:
            # Past this, a double rounds to a value outside int64.
            low, high = low.clip(-(2.0**62), 2.0**62), high.clip(-(2.0**62), 2.0**62)
        exact = np.float32 if leaf.dtype in (np.float16, np.float32) else np.float64
        self.low = Constant(low.reshape(leaf.shape), exact)
        self.high = Constant(high.reshape(leaf.shape), exact)

    def narrow(self, low: Any, high: Any) -> None:
        """Clip to these limits as well, as a user's own code does."""
        own_low, own_high = (
            bound.on(torch.empty(0, device="cpu")).numpy() for bound in (self.low, self.high)
        )
        self.low = Constant(np.clip(low, own_low, own_high), own_low.dtype)
        self.high = Constant(np.clip(high, own_low, own_high), own_low.dtype)

    def without_limits(self) -> Self:
        box = copy.copy(self)
        box.low, box.high = Constant(-np.inf), Constant(np.inf)
        box.whole, box.dtype = False, torch.float32
        return box

    def fit(self, sample: Tensor) -> Tensor:
        """The nearest value in the space, in its dtype."""
        low, high = self.low.on(sample), self.high.on(sample)
        value = cast(sample, low.dtype)
        value = value.round() if self.whole else value
        return cast(value.clamp(low, high), self.dtype)


class ActionLayout:
    """Where each part of an action lies among the logits, if discrete, or among the means.

    With `binary_pairs`, a binary action has two logits (off, on), as Discrete(2) does.
    """

    #: (N,) if N agents each choose such an action. That axis then comes before all of these.
    agents: tuple[int, ...] = ()

    def __init__(
        self, space: Space[Any], units: ActionUnits = "action", binary_pairs: bool = False
    ) -> None:
        self.space = space
        self.units = units
        self.leaves = leaves_of(space)
        for leaf in self.leaves:
            if not leaf.readable:
                raise RlzooError(
                    f"no network can produce {leaf.key('action')}, which is "
                    f"{shorten(describe(leaf.space))}. "
                    "Use Box, Discrete, MultiDiscrete or MultiBinary, nested if need be."
                )
        if not self.leaves:
            raise RlzooError("the action space is empty. Give one with --act.")
        self.groups = [group for leaf in self.leaves for group in _groups(leaf, binary_pairs)]
        self.boxes = [Bounds(leaf) for leaf in self.leaves if leaf.continuous]
        self.dtypes = {leaf: torch_dtype(leaf.dtype) for leaf in self.leaves}
        self.group_widths = [group.width for group in self.groups]
        self.box_widths = [box.leaf.size for box in self.boxes]
        self.logits = sum(self.group_widths)
        self.means = sum(self.box_widths)

    def for_agents(self, count: int) -> Self:
        layout = copy.copy(self)
        layout.agents = (count,)
        return layout

    def unadapted(self) -> Self:
        """The layout in which means are neither mapped from -1..1 onto the bounds nor clipped."""
        layout = copy.copy(self)
        layout.units = "action" if self.units == "rescaled" else self.units
        layout.boxes = [box.without_limits() for box in self.boxes]
        return layout

    @property
    def mask_shape(self) -> tuple[int, ...]:
        """The shape of the logits, and so of a mask, at one step."""
        return (*self.agents, self.logits)

    def joint_leaves(self) -> list[Leaf]:
        """The parts of one step's action, with a first axis of agents if it is a team's."""
        if not self.agents:
            return self.leaves
        return [Leaf(leaf.path, repeated(leaf.space, *self.agents)) for leaf in self.leaves]

    def box_bounds(self) -> tuple[Array, Array]:
        """The space's own low and high for each of the means."""
        lows, highs = zip(*(box.leaf.bounds for box in self.boxes), strict=True)
        return np.concatenate(lows, axis=None), np.concatenate(highs, axis=None)

    def require(self, kind: Literal["discrete", "continuous", "bounded"], who: str) -> None:
        """Raise unless all parts of the action are of this kind. `who` names the model."""
        if kind == "discrete" and self.boxes:
            needs = "discrete actions"
        elif kind == "continuous" and self.groups:
            needs = "Box actions"
        elif kind == "bounded" and (self.groups or not all(box.finite for box in self.boxes)):
            needs = "Box actions with finite bounds"
        else:
            return
        raise UnfitSpaceError(
            f"{who} needs {needs}, but the action is {shorten(describe(self.space))}."
        )

    def masked(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        """Logits or Q-values with the illegal ones set to -1e9. If none is legal, all are."""
        if mask is None:
            return scores
        legal = []
        for group, flags in zip(self.groups, split(mask, self.group_widths), strict=True):
            if group.choices:
                flags = flags.unflatten(-1, (group.count, group.choices))
                flags = (flags | ~flags.any(-1, keepdim=True)).flatten(-2)
            legal.append(flags)
        return torch.where(join(legal), scores, ILLEGAL)


def _groups(leaf: Leaf, binary_pairs: bool) -> Iterator[LogitGroup]:
    if leaf.binary:
        yield LogitGroup(leaf, leaf.size, 2 if binary_pairs else None)
    elif leaf.categorical:
        yield from (
            LogitGroup(leaf, span.count, span.choices, span.start) for span in discrete_spans(leaf)
        )


def only_chosen(groups: list[LogitGroup], chosen: Tensor, chooser: str = "") -> Tensor:
    """[..., entries] discrete actions -> [..., logits] that allow just those.

    With the name of a `chooser`, an action outside the space is an error. An export cannot ask.
    """
    parts = []
    for group, values in zip(groups, split(chosen, [g.count for g in groups]), strict=True):
        hits = values[..., None] == torch.arange(group.start, group.start + (group.choices or 2))
        if chooser and not (known := hits.any(-1)).all():
            value, space = values[~known][0].item(), describe(group.leaf.space)
            raise RlzooError(f"{chooser} chose {value}, which is not in {space}.")
        logits = torch.where(hits, 0.0, _NOT_CHOSEN)
        parts.append(logits.flatten(-2) if group.choices else logits[..., 1] - logits[..., 0])
    return join(parts)


class ActionFeatures:
    """An action as floats, in the order of a head's outputs.

    Discrete actions are one-hot, binary ones 0 or 1, and bounded Boxes are mapped to -1..1.
    """

    def __init__(self, layout: ActionLayout, prefix: str) -> None:
        self.layout = layout
        # A binary action with two logits is one-hot over (off, on).
        self.binary = {group.leaf for group in layout.groups if group.choices is None}
        self.prefix = prefix
        self.discrete = [
            (leaf, discrete_spans(leaf)) for leaf in self.layout.leaves if not leaf.continuous
        ]
        self.width = self.layout.logits + self.layout.means
        #: The model's inputs that hold the action.
        self.inputs = [leaf.key(prefix) for leaf in layout.leaves]

    def __call__(self, inputs: Inputs, dtype: torch.dtype, reset: Tensor | None = None) -> Tensor:
        parts = []
        for leaf, spans in self.discrete:
            value = cleared(inputs[leaf.key(self.prefix)].long(), reset)
            axes = len(leaf.shape)
            parts.append(
                flatten_last(value, axes).to(dtype)
                if leaf in self.binary
                else one_hot(value, axes, spans, dtype)
            )
        for box in self.layout.boxes:
            value = cleared(inputs[box.leaf.key(self.prefix)].float(), reset)
            unit = (flatten_last(value, len(box.shape)) - box.centre.on(value)) / box.radius.on(
                value
            )
            # The zero that stands for no previous action may lie far outside the bounds.
            past = box.finite and self.prefix == "prev_action"
            parts.append((unit.clamp(-1, 1) if past else unit).to(dtype))
        return join(parts)
