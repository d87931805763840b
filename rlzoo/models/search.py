"""What the networks of a tree search share: planes in, a policy and a value out."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from rlzoo.builders.context import BuildContext
from rlzoo.builders.inputs import InputLayers, noted_layout
from rlzoo.catalog.options.families import PlaneOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.errors import UnfitSpaceError, shorten
from rlzoo.models.zoo_model import ZooModel
from rlzoo.nn.encoders.encoder import Encoder
from rlzoo.spaces.describe import describe
from rlzoo.spaces.leaves import stated_bounds
from rlzoo.torch_tools.tensors import Inputs, Tensors, at_least_float32, join


class SearchModel(ZooModel):
    """A subclass writes `evaluate`, which has a single batch axis."""

    supervised = True
    updates_batch_norms = True

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        super().__init__(context)
        self.encoder = Planes(settings.group("encoder", PlaneOptions), context)
        self.layout.require("discrete", context.name)
        self.require_fitting_masks()

    def evaluate(self, stages: Collection[str], planes: Tensor, inputs: Inputs) -> Tensors:
        """[N, channels, height, width] -> the outputs of these stages, [N, ...] each."""
        raise NotImplementedError

    def compute_stages(
        self, stages: Collection[str], inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        board = self.encoder.leaves[0]
        leading = inputs[board.key("obs")].shape[: -len(board.shape)]
        outputs = unflattened(self.evaluate(stages, self.encoder(inputs), inputs), leading)
        if "logits" in outputs:
            logits = at_least_float32(outputs["logits"])
            outputs["logits"] = self.layout.masked(logits, self.action_mask(inputs))
        return outputs, {}

    def declare_groups(self) -> Mapping[str, str]:
        trunk = "actor" if self.inference_only else "shared"
        return {"": trunk, "policy": "actor", "value": "critic"}


def unflattened(batch: Inputs, leading: tuple[int, ...]) -> Tensors:
    """[N, ...] -> [*leading, ...]"""
    if len(leading) == 1:
        return dict(batch)
    return {name: x.reshape((*leading, *x.shape[1:])) for name, x in batch.items()}


class Planes(Encoder):
    """The board or image, and a constant plane for each value of any other observation key.

    [..., *shape] for each key -> [N, channels, height, width]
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
        pixels = inputs.pixels(board, layout)
        flats = {leaf: inputs.flat(leaf) for leaf in context.read if leaf != board}
        #: How many constant planes each other key adds.
        self.constant_planes = {leaf.key("obs"): flat.width for leaf, flat in flats.items()}
        self.size = (layout.height, layout.width)
        self.channels = layout.channels + sum(self.constant_planes.values())
        super().__init__({board: pixels, **flats}, None)
        bounds = np.abs(np.nan_to_num(stated_bounds(board), posinf=1, neginf=1), dtype=float)
        #: About the size of the largest value on the board.
        self.reach = 1.0 if pixels.standardize else float(bounds.max()) * abs(pixels.scale)

    def forward(self, inputs: Inputs) -> Tensor:
        board: Tensor
        board, *others = (
            stream(inputs[key]) for (key,), stream in zip(self.keys, self.streams, strict=True)
        )
        return with_planes(board, join(others)) if others else board


def with_planes(x: Tensor, values: Tensor) -> Tensor:
    """[N, channels, height, width], [..., count] -> [N, channels + count, height, width]"""
    planes = values.reshape(-1, values.shape[-1], 1, 1).expand(-1, -1, *x.shape[2:])
    return torch.cat([x, planes], 1)
