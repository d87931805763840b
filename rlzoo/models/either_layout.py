"""SB3's habit of taking an image channels-first or -last, as its `predict` does."""

from dataclasses import dataclass, replace
from functools import cached_property

from gymnasium import spaces
from torch import Tensor

from rlzoo.catalog.options.factories import PolicyOptions
from rlzoo.catalog.options.settings import Settings
from rlzoo.contract.ports import Port, Ports, by_name
from rlzoo.models.policy import Policy
from rlzoo.nn.context import BuildContext
from rlzoo.spaces.images import holds_pixels
from rlzoo.spaces.leaves import Leaf, named_leaves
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

    def __init__(self, settings: Settings, context: BuildContext) -> None:
        names = settings.group("", PolicyOptions).either_layout or []
        images = [leaf for leaf in context.leaves if holds_pixels(leaf) and len(leaf.shape) == 3]
        read = {leaf: _as_read(leaf) for leaf in named_leaves("either_layout", names, images)}
        for leaf in read.values():
            context.note(
                f"{leaf.key('obs')} may come channels first or last; it is read as {leaf.shape}."
            )
        leaves = tuple(read.get(leaf, leaf) for leaf in context.leaves)
        super().__init__(settings, replace(context, leaves=leaves))
        self.images = [leaf.key("obs") for leaf in read]
        self.channels_last = [a.key("obs") for a, b in read.items() if a.shape != b.shape]

    @cached_property
    def input_ports(self) -> Ports:
        return by_name(
            EitherLayoutPort(**vars(port)) if name in self.images else port
            for name, port in super().input_ports.items()
        )

    def compute(
        self, inputs: Inputs, state: Inputs, reset: Tensor | None
    ) -> tuple[Tensors, Tensors]:
        return super().compute(self._channels_first(inputs), state, reset)

    def _observe(self, inputs: Inputs) -> None:
        super()._observe(self._channels_first(inputs))

    def _channels_first(self, inputs: Inputs) -> Inputs:
        return {**inputs, **{name: inputs[name].movedim(-1, -3) for name in self.channels_last}}


def _as_read(leaf: Leaf) -> Leaf:
    first, middle, last = leaf.shape
    shape = leaf.shape if first == min(leaf.shape) else (last, first, middle)
    return Leaf(leaf.path, spaces.Box(0, 255, shape, leaf.dtype.type))
