"""An observation as the stack of planes that a board network reads."""

import numpy as np
import torch
from torch import Tensor

from rlzoo.catalog.options.families import PlaneOptions
from rlzoo.errors import UnfitSpaceError, shorten
from rlzoo.nn.context import BuildContext
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.nn.encoders.images import noted_layout
from rlzoo.nn.encoders.inputs import InputLayers
from rlzoo.nn.layers.dense import Stack
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import stated_bounds
from rlzoo.torch_tools.tensors import Inputs, join


class Planes(Encoder):
    """The board or image, and a constant plane for each value of any other leaf.

    [..., *shape] for each leaf -> [N, channels, height, width]
    """

    def __init__(self, options: PlaneOptions, context: BuildContext) -> None:
        inputs = InputLayers(options, context)
        if len(inputs.images) != 1:
            raise UnfitSpaceError(
                f"{context.name} needs one board or image, such as 3x6x7, but the observation is "
                f"{shorten(describe(context.obs_space))}."
            )
        [board] = inputs.images
        layout = noted_layout(board, options.layout, context)
        others = [leaf for leaf in context.read if leaf != board]
        pixels, flats = inputs.pixels(board, layout), [inputs.flat(leaf) for leaf in others]
        self.size = (layout.height, layout.width)
        self.channels = layout.channels + sum(flat.width for flat in flats)
        width = self.channels * layout.height * layout.width
        super().__init__([board, *others], [pixels, *flats], Stack.of([], width))
        for leaf, flat in zip(others, flats, strict=True):
            planes = f"{flat.width:,} constant plane{'s' * (flat.width > 1)}"
            context.note(f"{leaf.key('obs')} joins the board as {planes}.")
        bounds = np.abs(np.nan_to_num(stated_bounds(board), posinf=1, neginf=1), dtype=float)
        #: About the size of the largest value on the board.
        self.reach = 1.0 if pixels.standardize else float(bounds.max()) * abs(pixels.scale)

    def forward(self, inputs: Inputs) -> Tensor:
        board: Tensor
        board, *others = (
            stream(inputs[key]) for key, stream in zip(self.keys, self.streams, strict=True)
        )
        return with_planes(board, join(others)) if others else board


def with_planes(x: Tensor, values: Tensor) -> Tensor:
    """[N, channels, height, width], [..., count] -> [N, channels + count, height, width]"""
    planes = values.reshape(-1, values.shape[-1], 1, 1).expand(-1, -1, *x.shape[2:])
    return torch.cat([x, planes], 1)
