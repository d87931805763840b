"""Which of a file's loose values, such as `obs_mean`, belong in attributes of a user's object."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlzoo.custom.calling.attributes import AttributeValue, attribute, is_statistic, place_of
from rlzoo.vocabulary import words


class AttributeMatch(NamedTuple):
    #: The value's name in the file, the place there that it lies in, and the attribute's name.
    name: str
    place: str
    attribute: str


def matches(values: Mapping[str, AttributeValue], network: nn.Module) -> list[AttributeMatch]:
    """The values whose names end in that of an attribute which the state dict does not cover."""
    own = network.state_dict(keep_vars=True)
    covered, ends = set(map(id, own.values())), {name.rpartition(".")[2] for name in own}
    return [
        AttributeMatch(name, place, rest)
        for name in values
        for place, rest in _cuts(name)
        if place_of(network, rest) is not None
        and id(attribute(network, rest)) not in covered
        # An attribute called `weight` or `bias` is not that of every layer.
        and rest not in ends
    ]


def trained_attributes(
    values: Mapping[str, AttributeValue], network: nn.Module, places: Collection[str]
) -> dict[str, AttributeValue]:
    """By attribute, those that differ from what it holds. `places` are where the weights were."""
    found = matches(values, network)
    chosen: dict[str, AttributeValue] = {}
    for match in sorted(found, key=lambda match: len(match.place)):
        start = f"{match.place}." if match.place else ""
        is_beside = any(f"{place}.".startswith(start) for place in places)
        is_only = sum(other.attribute == match.attribute for other in found) == 1
        # Elsewhere in the file, only a name such as obs_mean leaves no doubt of what it is.
        is_plain = is_statistic(("", match.attribute)) and len(words(match.attribute)) > 1
        if is_beside or (is_only and is_plain):
            chosen[match.attribute] = values[match.name]
    return {name: x for name, x in chosen.items() if _changes(name, attribute(network, name), x)}


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    parts = name.split(".")
    return ((".".join(parts[:cut]), ".".join(parts[cut:])) for cut in range(len(parts)))


def _changes(name: str, own: object, value: AttributeValue) -> bool:
    """Whether the value fits the attribute, and is not there yet."""
    if own is None:
        return True
    if isinstance(own, list) and not (own and all(isinstance(x, int | float) for x in own)):
        return False
    if not isinstance(own, Tensor) and np.asarray(own).dtype.kind not in "fiu":
        return False
    old = own.detach().cpu() if isinstance(own, Tensor) else torch.tensor(np.array(own))
    new = torch.as_tensor(value)
    # Whole numbers are sizes, or count the steps of training.
    if not (old.is_floating_point() or new.is_floating_point() or is_statistic(("", name))):
        return False
    if old.numel() != math.prod(new.shape):
        return old.numel() == 1
    return not torch.equal(old.flatten().double(), new.flatten().double())
