"""What each row and column of a tensor stands for, so that it can be found in another network."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.model import Model
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.spaces.leaves import Leaf

Position = tuple[int, ...]
UnitKind = Literal["obs", "action", "reward", "network"]
_SIDES: dict[str, UnitKind] = {
    "obs": "obs",
    "next_obs": "obs",
    "prev_reward": "reward",
    "target_return": "reward",
    "layer": "network",
}


class LayerUnit(NamedTuple):
    #: The role of an input, the name of an output, or "layer" for a hidden unit.
    role: str
    #: The key of the observation or action, or the layer.
    name: str
    #: The entry, followed by the category if it is discrete.
    place: Position
    #: Tells apart the atoms or quantiles of one action, and feature maps of different sizes.
    variant: int = 0

    @property
    def side(self) -> UnitKind:
        return _SIDES.get(self.role, "action")


class Axis(NamedTuple):
    units: list[LayerUnit]
    #: Whether the layer sums over it, so that zeros make a new unit count for nothing.
    summed: bool = False


#: For each tensor by name, those of its axes that are understood.
Axes = dict[str, dict[int, Axis]]


def places(leaf: Leaf, pairs: bool = False) -> list[Position]:
    """The positions of an array's values as a network reads them, discrete ones as one-hot."""
    entries = list(np.ndindex(leaf.shape or (1,)))
    if not (leaf.categorical or (leaf.binary and pairs)):
        return entries
    low, high = (bound.ravel().tolist() for bound in leaf.bounds)
    return [
        (*entry, category)
        for entry, first, last in zip(entries, low, high, strict=True)
        for category in range(first, last + 1)
    ]


def output_units(layout: ActionLayout, output: str) -> list[LayerUnit]:
    """What stands along the action axis of one of a model's outputs."""
    paired = {group.leaf for group in layout.groups if group.choices}
    return [
        LayerUnit(output, leaf.name, place)
        for leaf in layout.leaves
        if leaf.continuous == (output in ("mean", "log_std"))
        for place in places(leaf, leaf in paired)
    ]


@dataclass(frozen=True)
class Renaming:
    """From the source's names of keys, layers and tensors to the target's."""

    obs: Mapping[str, str] = field(default_factory=dict)
    action: Mapping[str, str] = field(default_factory=dict)
    #: An encoder numbers its streams, so a new key moves those after it.
    streams: Mapping[str, str] = field(default_factory=dict)
    #: Layers that stand elsewhere, by their names once the streams have been moved.
    layers: Mapping[str, str] = field(default_factory=dict)

    def name(self, name: str) -> str:
        encoder, found, rest = name.partition(".streams.")
        number, dot, inner = rest.partition(".")
        stream = encoder + found + number
        name = self.streams.get(stream, stream) + dot + inner
        layer, dot, tensor = name.rpartition(".")
        return self.layers.get(name) or self.layers.get(layer, layer) + dot + tensor

    def unit(self, unit: LayerUnit) -> LayerUnit:
        if unit.side == "network":
            return unit._replace(name=self.name(unit.name))
        leaves = self.obs if unit.side == "obs" else self.action
        return unit._replace(name=leaves.get(unit.name, unit.name))


def streams_of(model: Model) -> dict[str, list[str]]:
    """The observation keys that each built-in encoder reads, in the order of its streams."""
    return {
        name: [leaf.name for leaf in module.leaves]
        for name, module in model.named_modules()
        if isinstance(module, Encoder)
    }


def moved_streams(old: dict[str, list[str]], new: dict[str, list[str]]) -> dict[str, str]:
    """The new name of each stream. One whose key is gone gets a name that matches none."""
    return {
        f"{encoder}.streams.{number}": f"{encoder}.streams."
        + (str(new[encoder].index(leaf)) if leaf in new[encoder] else f"[{leaf}]")
        for encoder in old.keys() & new.keys()
        for number, leaf in enumerate(old[encoder])
    }
