"""Which axis of a tensor holds a layer's units. Axes count from the end."""

import math

from torch import Tensor

from rlzoo.analysis.graph.nodes import Node

VIEWS = {"permute", "transpose", "movedim", "swapaxes", "T", "mT", "getitem", "select"}
RESHAPES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"),
    *("to", "float", "double", "type", "detach", "as_tensor", "alias", "expand"),
}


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
    if axis is None or not isinstance(x, Tensor) or node.name not in VIEWS | RESHAPES:
        return axis if axis and -axis <= out.dim() else None
    places = range(-1, -out.dim() - 1, -1)
    if -axis > x.dim():
        return None
    if node.name in VIEWS:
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
