"""What the policies that imitate actions share: their training noise, and their chunks."""

import math
from collections.abc import Collection
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlzoo.catalog.options.families import ChunkOptions
from rlzoo.catalog.options.settings import OptionError
from rlzoo.contract.model import Model
from rlzoo.contract.ports import CHUNK, Port, Ports, by_name, output
from rlzoo.nn.context import BuildContext
from rlzoo.torch_tools.tensors import Constant, Inputs, Tensors, cast, cleared, join

TARGET, PADDING = "target_chunk", "target_padding"


def training_noise(model: Model, inputs: Inputs, name: str, like: Tensor) -> Tensor:
    """That input. Left out, it is drawn in train mode, and zero otherwise."""
    if name in inputs:
        return cast(inputs[name], like.dtype)
    return torch.randn_like(like) if model.training else torch.zeros_like(like)


def uniform(normal: Tensor) -> Tensor:
    """Unit normals as values spread evenly over 0..1."""
    return 0.5 + 0.5 * (normal / math.sqrt(2)).erf()


class ChunkPolicy(Model):
    """A policy that gives the next actions at once, and learns from demonstrated ones.

    A subclass writes `compute_only`, and names what it computes from a target in `declare_losses`.
    """

    reads_mask_leaves = False

    def __init__(self, options: ChunkOptions, context: BuildContext, past: int = 0) -> None:
        """The first `past` actions of the horizon lie before the present."""
        super().__init__(context.obs_space, context.act_space)
        self.layout.require("continuous", context.name)
        self.horizon, ahead = options.horizon, options.horizon - past
        if not (played := options.played or 1) <= ahead:
            raise OptionError(
                f"a horizon of {self.horizon} holds {max(ahead, 0)} actions from the present on, "
                f"too few to play {played}. Raise chunk.horizon or lower chunk.played.",
                "chunk.horizon",
            )
        self.played = range(past, past + (options.played or ahead))
        self.leaf_inputs = [leaf.key("obs") for leaf in context.read]
        #: The shape of a demonstrated chunk. None if the model only acts.
        self.target_shape = None if context.inference_only else (self.horizon, self.layout.means)
        bounds = [box.leaf.bounds for box in self.layout.boxes]
        with np.errstate(over="ignore"):
            self.low, self.high = (
                Constant(np.concatenate([x.ravel() for x in side]))
                for side in zip(*bounds, strict=True)
            )

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        learns = self.target_shape is not None and TARGET in inputs
        return self.compute_only([CHUNK, *["loss"] * learns], inputs, state, reset)

    def chunk_outputs(self, scaled: Tensor) -> Tensors:
        """From [..., horizon, entries], scaled."""
        chunk = self.clipped(self.unscaled(scaled[..., self.played.start : self.played.stop, :]))
        return {CHUNK: chunk, "mean": chunk[..., 0, :]}

    def scaled(self, actions: Tensor) -> Tensor:
        """With the bounds of each finite Box at -1 and 1."""
        centre, radius = self._centre_and_radius(actions)
        return (actions - centre) / radius

    def unscaled(self, scaled: Tensor) -> Tensor:
        centre, radius = self._centre_and_radius(scaled)
        return centre + radius * scaled

    def _centre_and_radius(self, like: Tensor) -> tuple[Tensor, Tensor]:
        boxes = self.layout.boxes
        centre = join([box.centre.on(like).expand(box.leaf.size) for box in boxes])
        radius = join([box.radius.on(like).expand(box.leaf.size) for box in boxes])
        return cast(centre, like.dtype), cast(radius, like.dtype)

    def clipped(self, actions: Tensor) -> Tensor:
        return actions.clamp(*(cast(x.on(actions), actions.dtype) for x in (self.low, self.high)))

    def mean_error(self, errors: Tensor, inputs: Inputs) -> Tensor:
        """[..., horizon, entries] -> [...], with padded actions counted as no error."""
        return cleared(errors, inputs[PADDING].bool() if PADDING in inputs else None).mean((-2, -1))

    def asks_for_actions(self, only: Collection[str]) -> bool:
        return CHUNK in only or "mean" in only

    def asks_for_losses(self, only: Collection[str]) -> bool:
        return not set(only) <= {CHUNK, "mean"}

    def inputs_for(self, only: Collection[str]) -> Collection[str]:
        return [*self.leaf_inputs, *[TARGET] * self.asks_for_losses(only)]

    def declare_losses(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the outputs that need a target, besides `loss`."""
        raise NotImplementedError

    def declare_outputs(self) -> list[Port]:
        entries = self.layout.means
        losses = self.declare_losses() | {"loss": ()} if self.target_shape else {}
        return [
            output(CHUNK, len(self.played), entries),
            output("mean", entries),
            *(output(name, *shape, acting=False) for name, shape in losses.items()),
        ]

    @cached_property
    def input_ports(self) -> Ports:
        ports = list(super().input_ports.values())
        if shape := self.target_shape:
            ports.append(Port(TARGET, "target", shape, acting=False, required=False))
            ports.append(Port(PADDING, "target", shape[:1], torch.bool, False, required=False))
        return by_name(ports)

    def example_inputs(self, batch: int = 1, time: int = 1, *, seed: int = 0) -> Tensors:
        inputs = super().example_inputs(batch, time, seed=seed)
        if self.target_shape:
            del inputs[PADDING]
            inputs[TARGET] = self.clipped(inputs[TARGET])
        return inputs

    def for_inference(self) -> Self:
        return self._without("target_shape")
