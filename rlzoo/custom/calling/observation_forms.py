"""The forms in which users' code takes an observation."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from gymnasium import Space

from rlzoo.contract.actions import discrete_spans, one_hot
from rlzoo.spaces.images import guess_order, holds_pixels, is_image
from rlzoo.spaces.leaves import Leaf, assemble
from rlzoo.torch_tools.tensors import Inputs, Tensors, flatten_last


class AttributeDict(dict[Any, Any]):
    """A Dict observation, whose entries some code reads as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the observation has no {name!r}")
        return self[name]


@dataclass(frozen=True)
class ObservationForm:
    """By default a batch of tensors: discrete leaves as int64, and the rest as unscaled floats."""

    #: What comes before a leaf's own axes. The last two take one observation at a time.
    leading: Literal["batch", "nothing", "batch and time"] = "batch"
    numpy: bool = False
    #: Whether images have their channels moved to the other end, or get an axis for them.
    turned: bool = False
    #: Whether each leaf is flattened, with discrete values as one-hot.
    flat: bool = False
    #: The key under which an observation that is no Dict comes in one.
    key: str | None = None
    pixel_scale: float = 1.0

    def tensors(self, leaves: Sequence[Leaf], inputs: Inputs, dtype: torch.dtype) -> Tensors:
        """Each leaf of these [B, ...] inputs as the code takes it."""
        tensors = {}
        for leaf in leaves:
            x, axes = inputs[leaf.key("obs")], len(leaf.shape)
            if leaf.categorical:
                x = one_hot(x, axes, discrete_spans(leaf), dtype) if self.flat else x.long()
            else:
                x = flatten_last(x.to(dtype), axes) if self.flat else x.to(dtype)
            if self.pixel_scale != 1 and holds_pixels(leaf):
                x = x * self.pixel_scale
            if self.turned and is_image(leaf):
                x = _turned(x, leaf)
            if self.leading != "batch":
                x = x[0] if self.leading == "nothing" else x.unsqueeze(1)
            tensors[leaf.key("obs")] = x
        return tensors

    def nested(self, space: Space[Any], leaves: Sequence[Leaf], values: dict[str, Any]) -> Any:
        by_path = {leaf.path: values[leaf.key("obs")] for leaf in leaves}
        nested = assemble(space, by_path.get)
        return _with_fields(nested if self.key is None else {self.key: nested})

    def __str__(self) -> str:
        kind = "NumPy arrays" if self.numpy else "tensors"
        changes = {
            "without a batch axis": self.leading == "nothing",
            "with a time axis": self.leading == "batch and time",
            "with the channels of images moved": self.turned,
            "flattened": self.flat,
            f"under the key {self.key}": self.key is not None,
        }
        return ", ".join([kind, *(text for text, made in changes.items() if made)])


def forms(leaves: Sequence[Leaf], key: str | None = None) -> Iterator[ObservationForm]:
    """The forms that differ for these leaves, the usual one first. The code looks up `key`."""
    images = any(map(is_image, leaves))
    shapes: list[dict[str, Any]] = [{}, *([{"turned": True}] if images else [])]
    if images and not leaves[0].path:
        shapes.append({"key": "image"})
    if any(leaf.categorical or len(leaf.shape) != 1 for leaf in leaves):
        shapes.append({"flat": True})
    if key is not None:
        shapes += [shape | {"key": key} for shape in shapes if "key" not in shape]
    ways: list[dict[str, Any]] = [{}, {"leading": "nothing"}, {"leading": "batch and time"}]
    ways += [{"leading": "nothing", "numpy": True}, {"numpy": True}]
    return (ObservationForm(**way, **shape) for way, shape in itertools.product(ways, shapes))


def _turned(x: torch.Tensor, leaf: Leaf) -> torch.Tensor:
    if len(leaf.shape) == 2:
        return x.unsqueeze(1)
    if len(leaf.shape) == 4:
        # Stacked frames fold into channels, frame by frame.
        return (x.movedim(-1, -3) if guess_order(leaf.shape) == "hwc" else x).flatten(1, 2)
    return (x.movedim(-1, 1) if guess_order(leaf.shape) == "hwc" else x.movedim(1, -1)).contiguous()


def _with_fields(value: Any) -> Any:
    if isinstance(value, dict):
        return AttributeDict({key: _with_fields(child) for key, child in value.items()})
    return value
