"""Which rows and columns of their input the convs really read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlzoo.graph.calls import TorchCall
from rlzoo.graph.nodes import Node
from rlzoo.graph.operations import RESHAPES, TRANSPOSES

Flags = np.ndarray[Any, np.dtype[np.bool_]]
# For the rows and for the columns: which are needed.
PixelsNeeded = tuple[Flags, Flags]

# A longer one belongs to no image, and its mask could be larger than memory.
_LONGEST_SIDE = 2**26
_REARRANGING = TRANSPOSES | RESHAPES | {"flip", "roll"}


@dataclass(frozen=True)
class Window:
    """How a conv or a pool slides along one axis."""

    kernel: int
    stride: int
    before: int
    dilation: int = 1

    def taps(self, outputs: Flags) -> Any:
        """The input positions that the kernel reads for the needed outputs, padding included."""
        starts = np.flatnonzero(outputs) * self.stride - self.before
        return (starts[:, None] + np.arange(self.kernel) * self.dilation).ravel()

    def reads(self, outputs: Flags, size: int) -> Flags:
        return np.isin(np.arange(size), self.taps(outputs))


def windows(call: TorchCall) -> list[Window] | None:
    """The row and column windows of a 2-D conv, pool or zero padding."""
    if call.name == "conv2d":
        kernel = tuple(call.arg(1, "weight").shape[2:])
        stride, padding = call.arg(3, "stride", 1), call.arg(4, "padding", 0)
        dilation = _pair(call.arg(5, "dilation", 1))
        if isinstance(padding, str):
            same = [d * (k - 1) // 2 for d, k in zip(dilation, kernel, strict=True)]
            padding = same if padding == "same" else 0
    elif call.name in ("max_pool2d", "avg_pool2d"):
        kernel, padding = call.arg(1, "kernel_size"), call.arg(3, "padding", 0)
        stride = call.arg(2, "stride") or kernel
        dilation = _pair(call.arg(4, "dilation", 1) if call.name == "max_pool2d" else 1)
    elif call.name == "pad" and call.arg(2, "mode", "constant") == "constant":
        sides: list[int] = [*call.arg(1, "pad"), 0, 0]
        kernel, stride, padding, dilation = (1, 1), 1, (sides[2], sides[0]), (1, 1)
    else:
        return None
    return list(map(Window, _pair(kernel), _pair(stride), _pair(padding), dilation))


def everything(shape: Sequence[int]) -> PixelsNeeded:
    return np.ones(shape[-2], bool), np.ones(shape[-1], bool)


def needs(nodes: list[Node]) -> dict[Node, PixelsNeeded]:
    """For each call that gives a map: which of its rows and columns later calls use."""
    found: dict[Node, PixelsNeeded] = {}
    for node in reversed(nodes):
        if node.call is not None and node.call.out.dim() in (3, 4):
            shape = node.call.out.shape
            if max(shape[-2:]) > _LONGEST_SIDE:
                continue
            asked = [input_need(user, found.get(user), shape) for user in node.users]
            rows, columns = zip(*asked or [everything(shape)], strict=True)
            found[node] = np.any(rows, 0), np.any(columns, 0)
    return found


def input_need(node: Node, own: PixelsNeeded | None, shape: Sequence[int]) -> PixelsNeeded:
    """What `node` needs of an input of this shape. When in doubt: everything."""
    if node.call is None or own is None:
        return everything(shape)
    sliding = windows(node.call)
    if sliding and node.call.arg(0, "input").shape == shape:
        return sliding[0].reads(own[0], shape[-2]), sliding[1].reads(own[1], shape[-1])
    mixes = node.macs != 0 or node.name in _REARRANGING or node.name.endswith(("norm", "softmax"))
    return own if node.call.out.shape == shape and not mixes else everything(shape)


def padding_share(conv: Node) -> float:
    """The share of a conv's products that multiply zero padding, its own or the layer's before."""
    assert conv.call is not None
    size, sliding = conv.call.arg(0, "input").shape[-2:], windows(conv.call) or []
    shifts = [0, 0]
    padder = conv.sources[0].call if conv.sources else None
    if padder is not None and padder.name == "pad" and (explicit := windows(padder)):
        size, shifts = padder.arg(0, "input").shape[-2:], [window.before for window in explicit]
    real = 1.0
    for window, outputs, n, shift in zip(
        sliding, everything(conv.call.out.shape), size, shifts, strict=True
    ):
        taps = window.taps(outputs) - shift
        real *= float(((taps >= 0) & (taps < n)).mean())
    return 1 - real


def _pair(value: Any) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * 2 if len(values) == 1 else values
