"""Which leaves are images, and where their channels are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import Space

from rlzoo.spaces.leaves import Leaf, PaddedLeaf, leaves_of

Order = Literal["hwc", "chw"]

#: Scaled or standardised pixels stay far below this, and random raw ones far above.
RAW_PIXEL = 32
# Below this, a matrix is more likely a table of features than a picture.
_SMALLEST_PLAIN_IMAGE = 16


@dataclass(frozen=True)
class ImageLayout:
    """An image of `frames` stacked pictures. Frames fold into channels, frame by frame."""

    order: Order
    height: int
    width: int
    colours: int
    frames: int = 1

    @property
    def channels(self) -> int:
        return self.frames * self.colours


def could_be_image(leaf: Leaf) -> bool:
    return (leaf.continuous or leaf.binary) and 2 <= len(leaf.shape) <= 4 and not leaf.is_mask


def is_image(leaf: Leaf) -> bool:
    """Three or four axes; or two, when it holds pixels or is large."""
    return could_be_image(leaf) and (
        len(leaf.shape) > 2 or holds_pixels(leaf) or min(leaf.shape) >= _SMALLEST_PLAIN_IMAGE
    )


def has_image(space: Space[Any]) -> bool:
    return any(is_image(leaf) for leaf in leaves_of(space) if not isinstance(leaf, PaddedLeaf))


def holds_pixels(leaf: Leaf) -> bool:
    """Whether it is shaped like an image and bounded 0..255, in any dtype."""
    if not could_be_image(leaf):
        return False
    low, high = leaf.bounds
    return bool((low == 0).all() and (high == 255).all())


def guess_order(shape: Sequence[int]) -> Order:
    """Two equal neighbours are height and width; otherwise the smaller end is the channels."""
    if len(shape) == 2:
        return "hwc"
    first, middle, last = shape[-3:]
    if first == middle != last:
        return "hwc"
    if first != middle == last:
        return "chw"
    return "chw" if first < last else "hwc"


def layout_of(shape: Sequence[int], order: Order | None = None) -> ImageLayout:
    if len(shape) == 2:
        return ImageLayout("hwc", shape[0], shape[1], 1)
    order = order or guess_order(shape)
    first, middle, last = shape[-3:]
    frames = math.prod(shape[:-3])
    if order == "hwc":
        return ImageLayout(order, first, middle, last, frames)
    return ImageLayout(order, middle, last, first, frames)


def is_sb3_image(leaf: Leaf) -> bool:
    return holds_pixels(leaf) and len(leaf.shape) == 3 and leaf.dtype == np.uint8


def is_sb3_channels_first(leaf: Leaf) -> bool:
    """Whether it is an image whose smallest axis, which SB3 takes as the channels, is first."""
    return is_sb3_image(leaf) and leaf.shape[0] == min(leaf.shape)
