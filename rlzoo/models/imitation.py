"""What the policies that imitate actions share: their training noise, and their chunks."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rlzoo.builders.context import BuildContext
from rlzoo.catalog.options.families import ChunkOptions
from rlzoo.catalog.options.settings import OptionError
from rlzoo.contract.actions import ActionLayout
from rlzoo.contract.ports import CHUNK, Port, Ports, by_name, output
from rlzoo.models.zoo_model import ZooModel
from rlzoo.torch_tools.tensors import Constant, Inputs, Tensors, cast, cleared

TARGET, PADDING = "target_chunk", "target_padding"


def training_noise(model: ZooModel, inputs: Inputs, name: str, like: Tensor) -> Tensor:
    """The noise input `name`. If it is left out: a sample in train mode, and zeros otherwise."""
    if name in inputs:
        return cast(inputs[name], like.dtype)
    return torch.randn_like(like) if model.training else torch.zeros_like(like)


class ChunkPolicy(ZooModel):
    """A policy that gives the next actions at once, and learns from demonstrated ones."""

    training_outputs = ("loss",)

    def __init__(self, options: ChunkOptions, context: BuildContext, past: int = 0) -> None:
        """The first `past` actions of the horizon lie before the present."""
        super().__init__(context)
        self.layout.require("continuous", context.name)
        self.horizon, ahead = options.horizon, options.horizon - past
        if not (played := options.played or 1) <= ahead:
            raise OptionError(
                f"a horizon of {self.horizon} holds {max(ahead, 0)} actions from the present on, "
                f"too few to play {played}. Raise chunk.horizon or lower chunk.played.",
                "chunk.horizon",
            )
        self.played = range(past, past + (options.played or ahead))
        entries = self.layout.means
        #: The shape of a predicted or demonstrated chunk, before it is cut to the played part.
        self.chunk_shape = (self.horizon, entries)
        self.chunk_ports = [output(CHUNK, len(self.played), entries), output("mean", entries)]
        self.centre, self.radius = (
            _for_each_entry(key, getattr(options, key), self.layout) for key in ("centre", "radius")
        )
        bounds = [box.leaf.bounds for box in self.layout.boxes]
        with np.errstate(over="ignore"):
            self.low, self.high = (
                Constant(np.concatenate([x.ravel() for x in side]))
                for side in zip(*bounds, strict=True)
            )

    def chunk_outputs(self, scaled: Tensor) -> Tensors:
        """The played part of a scaled [..., horizon, entries], in the action's own units."""
        chunk = self.clipped(self.unscaled(scaled[..., self.played.start : self.played.stop, :]))
        return {CHUNK: chunk, "mean": chunk[..., 0, :]}

    def scaled(self, actions: Tensor) -> Tensor:
        """The actions in the network's units, where by default a Box's bounds are -1 and 1."""
        centre, radius = self._centre_and_radius(actions)
        return (actions - centre) / radius

    def unscaled(self, scaled: Tensor) -> Tensor:
        centre, radius = self._centre_and_radius(scaled)
        return centre + radius * scaled

    def _centre_and_radius(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return cast(self.centre.on(like), like.dtype), cast(self.radius.on(like), like.dtype)

    def clipped(self, actions: Tensor) -> Tensor:
        return actions.clamp(*(cast(x.on(actions), actions.dtype) for x in (self.low, self.high)))

    def mean_error(self, errors: Tensor, inputs: Inputs) -> Tensor:
        """[..., horizon, entries] -> [...], with padded actions counted as no error."""
        return cleared(errors, inputs[PADDING].bool() if PADDING in inputs else None).mean((-2, -1))

    @cached_property
    def input_ports(self) -> Ports:
        ports = list(super().input_ports.values())
        if not self.inference_only:
            shape = self.chunk_shape
            ports.append(Port(TARGET, "target", shape, acting=False, required=False))
            ports.append(Port(PADDING, "target", shape[:1], torch.bool, False, required=False))
        return by_name(ports)

    def example_inputs(self, batch: int = 1, time: int = 1, *, seed: int = 0) -> Tensors:
        inputs = super().example_inputs(batch, time, seed=seed)
        if not self.inference_only:
            del inputs[PADDING]
            inputs[TARGET] = self.clipped(inputs[TARGET])
        return inputs


def _for_each_entry(key: str, given: list[float] | None, layout: ActionLayout) -> Constant:
    """The values of the option `centre` or `radius`, or else those of the Boxes' bounds."""
    if given is None:
        on_cpu = torch.empty(0, device="cpu")
        parts = [getattr(box, key).on(on_cpu).expand(box.leaf.size) for box in layout.boxes]
        return Constant(np.concatenate([part.numpy() for part in parts]))
    if len(given) != layout.means:
        raise OptionError(
            f"chunk.{key} has {len(given):,} values, but the action has {layout.means:,} entries.",
            f"chunk.{key}",
        )
    return Constant(given)
