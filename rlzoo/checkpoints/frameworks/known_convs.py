"""Stacks of convs that libraries ship, whose strides their channels and kernels give away."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium import Space, spaces

from rlzoo.checkpoints.frameworks.layers import Conv, Layer
from rlzoo.checkpoints.frameworks.network import Side

#: The channels, kernel and stride of each conv. None is padded.
Stack = tuple[tuple[int, int, int], ...]

NATURE: Stack = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_ATARI_FEATURES = 64 * 7 * 7


def with_strides(layers: Sequence[Layer], *stacks: Stack) -> list[Layer]:
    """Convs that are none of these stacks stay as they are, so their strides are asked for."""
    shapes = [(len(c.weight), *c.weight.shape[2:]) for c in layers if isinstance(c, Conv)]
    for stack in stacks:
        if shapes == [(channels, kernel, kernel) for channels, kernel, _ in stack]:
            strides = (stride for _, _, stride in stack)
            return [replace(x, stride=next(strides)) if isinstance(x, Conv) else x for x in layers]
    return list(layers)


def atari_frames(layers: Sequence[Layer]) -> Space[np.ndarray] | None:
    """The 84x84 frames that the Nature network was made for, if its dense layer fits those."""
    first, side = layers[0], Side.of(layers)
    if isinstance(first, Conv) and first.stride and side.inputs == _ATARI_FEATURES:
        return spaces.Box(0, 255, (first.weight.shape[1], 84, 84), np.uint8)
    return None
