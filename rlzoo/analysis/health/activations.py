"""Which calls are activations, and which axis holds a layer's units. Axes count from the end."""

import math
from dataclasses import dataclass

from torch import Tensor

from rlzoo.graph.nodes import Node
from rlzoo.graph.operations import ACTIVATIONS, AFFINE, KEEP_ORDER, MULTIPLIES, TRANSPOSES

_STRIDED = TRANSPOSES | {"getitem", "select"}
_RESHAPED = KEEP_ORDER | {"expand"}
_ARITHMETIC = AFFINE | {"pow"}


@dataclass(frozen=True)
class _Formula:
    """A function of each entry of one tensor."""

    given: Node
    activations: tuple[Node, ...] = ()


class Activations:
    """A tensor times an activation of itself, as in SiLU, GELU and Mish, is one activation."""

    def __init__(self) -> None:
        self.kinds: dict[Node, str] = {}
        #: Those that are only a part of another.
        self.inner: set[Node] = set()
        self._formulas: dict[Node, _Formula] = {}
        self._splits: set[Node] = set()

    def add(self, node: Node, data: list[Node], results: int) -> None:
        """`data` are its sources that are no weights or constants."""
        if results > 1:
            self._splits.add(node)
        if kind := _kind(node):
            self.kinds[node] = kind
        elif node.name not in _ARITHMETIC:
            return
        parts = [self._formulas.get(source) or _Formula(source) for source in data]
        given = {part.given for part in parts}
        if len(given) != 1 or given <= self._splits:
            return
        inner = tuple(activation for part in parts for activation in part.activations)
        if node.name in MULTIPLIES and inner and not all(part.activations for part in parts):
            self.kinds[node] = f"x*{self.kinds[inner[-1]]}"
            self.inner.update(inner)
        found = (*inner, node) if node in self.kinds else inner
        self._formulas[node] = _Formula(given.pop(), found)

    def given(self, node: Node) -> Node:
        """What an activation is applied to."""
        return self._formulas[node].given if node.name in MULTIPLIES else node.sources[0]


def _kind(node: Node) -> str | None:
    if node.name in ("clamp", "clip", "clamp_min") and node.call and len(node.sources) == 1:
        low, high = node.call.arg(1, "min"), node.call.arg(2, "max")
        return "relu" if low == 0 and high is None else None
    return (
        "sigmoid"
        if node.name == "special_expit"
        else node.name
        if node.name in ACTIVATIONS
        else None
    )


def unit_axis(layer: Node, product: Tensor, weights: list[Tensor], weight_first: bool) -> int:
    """In a layer's own result."""
    if layer.name.startswith("conv"):
        return 1 - weights[0].dim()
    by_columns = layer.name in ("matmul", "mm", "bmm") and weight_first and product.dim() > 1
    return -2 if by_columns else -1


def axis_after(node: Node, axis: int | None) -> int | None:
    """Where a call puts an axis of its input. None if it merges or splits it."""
    assert node.call is not None
    x, out = node.call.arg(0, "input"), node.call.out
    if axis is None or not isinstance(x, Tensor) or node.name not in _STRIDED | _RESHAPED:
        return axis if axis and -axis <= out.dim() else None
    places = range(-1, -out.dim() - 1, -1)
    if -axis > x.dim():
        return None
    if node.name in _STRIDED:
        found = [p for p in places if out.stride(p) == x.stride(axis)]
        # An axis of size 1 may have any stride.
        found = [p for p in found if out.size(p) == x.size(axis) or out.size(p) > 1]
    else:
        behind = math.prod(x.shape[axis:])
        found = [
            p for p in places if (out.size(p), math.prod(out.shape[p:])) == (x.size(axis), behind)
        ]
    units = x.shape[axis]
    return min(found, key=lambda p: out.shape[p] != units, default=None)


def by_unit(x: Tensor, axis: int | None, product: Tensor, own: int, members: int | None) -> Tensor:
    """[samples, units]. A conv's units are its channels, and an ensemble's those of all members.

    `own` is the axis of the units in the layer's `product`, and `axis` that in `x`, if it has one.
    """
    if x.dim() == 0 or product.dim() == 0:
        return x.reshape(-1, 1)
    if axis is not None:
        x = x.movedim(axis, -1)
        if x.dim() > 2 and len(x) == members:
            x = x.movedim(0, -2).flatten(-2)
    elif x.numel() == product.numel():
        # A map may be flattened, and a dense layer's result viewed as a map.
        x = x.reshape(product.shape).movedim(own, -1)
    elif own < -1 and x.dim() == 2 and x.shape[1] % product.shape[own] == 0:
        x = x.reshape(len(x), product.shape[own], -1).movedim(1, -1)
    return x.reshape(-1, x.shape[-1]) if x.numel() else x.new_empty(0, x.shape[-1])
