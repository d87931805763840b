"""SB3's habit of taking an image channels-first or -last, as its `predict` does."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gymnasium import spaces
from torch import Tensor

from rlzoo.catalog.options.declaration import Options, named
from rlzoo.catalog.options.families import PolicyOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.ports import Port, Ports, by_name
from rlzoo.models.policy import Policy
from rlzoo.nn.context import BuildContext
from rlzoo.spaces.leaves import Leaf, leaves_of
from rlzoo.torch_tools.tensors import Inputs, Tensors


@dataclass(frozen=True)
class EitherLayoutPort(Port):
    def arranged(self, value: Tensor) -> Tensor:
        if value.dim() < 3:
            return value
        turned = (value.movedim(-1, -3), value.movedim(-3, -1))
        return next((other for other in turned if other.shape[-3:] == self.shape), value)


class EitherLayoutPolicy(Policy):
    """Its encoder reads the images that `either_layout` names with their smallest axis first."""

    def __init__(self, encoder: Options, settings: Settings, context: BuildContext) -> None:
        super().__init__(encoder, settings, context)
        names = settings.group("", PolicyOptions).either_layout or []
        read = {f.key("obs"): f.shape for f, found in context.leaves.items() if found.name in names}
        self.images = list(read)
        given = {leaf.key("obs"): leaf.shape for leaf in leaves_of(self.obs_space)}
        self.channels_last = [name for name, shape in read.items() if shape != given[name]]

    @cached_property
    def input_ports(self) -> Ports:
        return by_name(
            EitherLayoutPort(**vars(port)) if name in self.images else port
            for name, port in super().input_ports.items()
        )

    def _compute(self, inputs: Inputs, *rest: Any) -> tuple[Tensors, Tensors]:
        return super()._compute(self._channels_first(inputs), *rest)

    def _observe(self, inputs: Inputs) -> None:
        super()._observe(self._channels_first(inputs))

    def _channels_first(self, inputs: Inputs) -> Inputs:
        given = (name for name in self.channels_last if name in inputs)
        return {**inputs, **{name: inputs[name].movedim(-1, -3) for name in given}}


def read_channels_first(names: list[str], context: BuildContext) -> BuildContext:
    """The context in which the encoder sees these images as the policy hands them to it."""
    candidates = [found for found in context.inputs if found.pixels and found.axes == 3]
    images, leaves = named("either_layout", names, candidates), {}
    for leaf, found in context.leaves.items():
        if found in images:
            first, middle, last = leaf.shape
            shape = leaf.shape if first == min(leaf.shape) else (last, first, middle)
            leaf = Leaf(leaf.path, spaces.Box(0, 255, shape, leaf.dtype.type))
            context.note(
                f"{leaf.key('obs')} may come channels first or last; it is read as {shape}."
            )
        leaves[leaf] = found
    return replace(context, leaves=leaves)
