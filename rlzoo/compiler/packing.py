"""Choosing a kernel for each Dense, and laying its weights out in the order that it reads them.

The layouts are written as operators too. On constants they are folded at once. On weights that can
change they become the code that runs when new weights are loaded.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rlzoo.compiler import plain_c, quantising
from rlzoo.compiler.fusion import is_fixed
from rlzoo.compiler.graph import (
    Builder,
    constant_of,
    dtype_of,
    inputs_of,
    made_by,
    operands,
    rebuild,
    shape_of,
)
from rlzoo.compiler.lowering.table import RULES
from rlzoo.compiler.target import Target
from rlzoo.onnx_model.graph import attribute

# Packing anew in each call pays from this many rows.
_ROWS_TO_PACK = 4
# Skipping the rows of zero inputs pays for a matrix this wide, and too large for the L1 cache.
_SPARSE_WIDTH, _SPARSE_WEIGHTS = 128, 2**15
# Below this many multiplications for a row of the batch, rounding activations saves no time.
_LOW_PRECISION_WORK = 2**17
# Finding the taps that lie on the image pays when this share of a conv's do not.
_PADDING_TO_SKIP = 0.25
# F(4x4, 3x3) at 0, these four points, and infinity. They lose fewer digits than ±1 and ±2.
_POINTS = np.array([0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)])
_WINOGRAD_CHANNELS = 16


def with_packed_weights(graph: ir.Graph, target: Target, dtype: str) -> ir.Graph:
    """`dtype` is float32, int8 or bfloat16."""
    small = plain_c.is_small(graph)

    def rule(b: Builder, node: ir.Node) -> ir.Value | None:
        for value in inputs_of(node):
            # In order, so that these never have far to look back.
            is_fixed(value), quantising.follows_a_layer(value)
        if node.op_type != "Dense":
            return plain_c.cheaper(b, node, small=small) if target.portable else None
        result = _Layer(b, node, target, small).packed(dtype)
        result.meta["follows_a_layer"] = True
        return result

    graph = rebuild(graph, Builder(graph.opset_imports[""], RULES), rule)
    return rebuild(graph, Builder(graph.opset_imports[""], RULES), _with_borders)


def _with_borders(b: Builder, node: ir.Node) -> ir.Value | None:
    """Windows that reach beyond their input become a view of a padded one."""
    if node.op_type != "Windows" or not any(pads := attribute(node, "pads")):
        return None
    axes = list(range(1, 1 + len(pads) // 2))
    padded = b.op("Pad", node.inputs[0], pads, attribute(node, "fill"), axes)
    return b.again(node, [padded], pads=[0] * len(pads))[0]


@dataclass(frozen=True)
class Tile:
    """The outputs that stay in registers: `rows` times `vectors` vectors."""

    rows: int
    vectors: int

    @classmethod
    def best(cls, rows: int, width: int, target: Target) -> "Tile":
        def cycles(height: int, vectors: int) -> float:
            """For one step along the depth.

            Two products start in a cycle, and each takes four. Eight sums leave no slack for loads.
            A vector of weights takes a cycle to come from the L2 cache.
            """
            return max(height * vectors / 2, height / 2 + vectors, 5) if height else 0

        def cost(tile: Tile) -> tuple[float, int]:
            panels, (full, rest) = (
                -(-width // (tile.vectors * target.lanes)),
                divmod(rows, tile.rows),
            )
            total = panels * (full * cycles(tile.rows, tile.vectors) + cycles(rest, tile.vectors))
            # Of equals, the one that loads least.
            return total, panels * -(-rows // tile.rows) * (tile.rows + tile.vectors)

        tiles = [
            cls(height, vectors)
            for height in range(1, min(rows, 8) + 1)
            for vectors in range(1, 9)
            # Several rows share the weights, which then need registers too. So does one input.
            if height * vectors + (vectors if height > 1 else 0) + 1 <= target.registers
        ]
        return min(tiles, key=cost)


class _Layer:
    def __init__(self, b: Builder, node: ir.Node, target: Target, small: bool) -> None:
        self.b, self.node, self.target, self.small = b, node, target, small
        self.x, self.weight, self.bias, self.residual = operands(node, 4)
        self.depth_axes, self.relu = attribute(node, "depth_axes"), attribute(node, "relu")
        *self.batch, self.depth, self.width = shape_of(self.weight)
        self.shape = shape_of(node.outputs[0])
        self.rows = math.prod(self.shape[len(self.batch) : -1])
        self.windows = made_by(self.x, "Windows")

    def packed(self, dtype: str) -> ir.Value:
        b, target, fixed = self.b, self.target, is_fixed(self.weight) and not self.batch
        if dtype_of(self.x) != np.float32:
            return self._as_sum()
        rounded = self._rounded() if dtype == "int8" and fixed else None
        if target.portable:
            known = fixed and constant_of(self.weight) is not None
            return self._in_plain_c(rounded) if known else self._as_sum()
        if fixed and self._gains_from_low_precision():
            if rounded and quantising.never_negative(self.x) and self._depth_divides_by(4):
                return self._in_bytes(rounded)
            if dtype == "bfloat16" and target.dot_bfloat16 and self._depth_divides_by(2):
                return self._in_bfloat16()
        if rounded:
            self.weight = b.op("Mul", rounded.steps, rounded.scale)
        if (self.rows < _ROWS_TO_PACK and not fixed) or (
            self.rows == 1 and self.width < target.lanes
        ):
            return self._as_sum()
        if fixed and self._suits_winograd():
            return self._winograd()
        wide = self.width >= _SPARSE_WIDTH and self.depth * self.width >= _SPARSE_WEIGHTS
        if fixed and self.rows == 1 and wide and self._follows_relu():
            return self._skipping_zeros()
        return self._in_tiles(self.x, self.weight)

    def _rounded(self) -> quantising.Rounded:
        raw = not (self.windows or quantising.follows_a_layer(self.x))
        rounded = quantising.rounded_weight(self.b, self.weight, equalise=raw)
        if rounded.equaliser is not None:
            self.x = self.b.op("Mul", self.x, rounded.equaliser)
        return rounded

    def _as_sum(self) -> ir.Value:
        """As a sum of products, with the weights read where they lie."""
        b, shape = self.b, shape_of(self.x)
        depth = shape[-self.depth_axes :]
        row_axes = len(self.shape) - 1 - len(self.batch)
        weight = b.reshape(self.weight, [*self.batch, *[1] * row_axes, *depth, self.width])
        terms = b.op("Mul", b.reshape(self.x, [*shape, 1]), weight)
        y = b.reduce("Sum", terms, range(len(shape) - len(depth), len(shape)), keep=False)
        for addend in filter(None, (self.bias, self.residual)):
            y = b.op("Add", y, addend)
        return b.op("Relu", y) if self.relu else y

    def _in_plain_c(self, rounded: quantising.Rounded | None) -> ir.Value:
        values = constant_of(self.b.cast(rounded.steps, np.int8) if rounded else self.weight)
        assert values is not None
        packed = plain_c.packed(values, small=self.small)
        weight = self.b.constant(packed.weight, label=self.weight.doc_string or "")
        inputs = [self.x, weight, self.bias, None, rounded.scale if rounded else None]
        return self._node("Dense", *inputs, kernel=packed.kernel, most=packed.most)

    def _in_tiles(
        self, x: ir.Value, weight: ir.Value, scales: tuple[ir.Value, ...] = (), group: int = 1
    ) -> ir.Value:
        """[*batch, panel, depth / group, panel's width, group]. A group fills 32 bits."""
        b, tile = self.b, Tile.best(self.rows, self.width, self.target)
        panel, lead = tile.vectors * self.target.lanes, len(self.batch)
        split = [*self.batch, self.depth // group, group, -(-self.width // panel), panel]
        order = [*range(lead), lead + 2, lead, lead + 3, lead + 1]
        packed = b.transpose(b.reshape(b.pad(weight, -1, panel), split), order)
        bias = self.bias and b.pad(self.bias, 0, panel)
        scales = (b.pad(scales[0], 0, panel), scales[1]) if scales else ()
        settings = {"tile": [tile.rows, tile.vectors], "batch_axes": lead}
        if axes := self._padded_axes():
            settings |= dict(zip(("lines", "pixels"), axes, strict=True))
        return self._node("Dense", x, packed, bias, self.residual, *scales, **settings)

    def _padded_axes(self) -> list[list[int]]:
        """For a conv with enough padding to skip: each `window_axis` of kernels/tiles.h."""
        if (
            not self.windows
            or self.depth_axes != 3
            or set(attribute(self.windows, "dilations")) != {1}
        ):
            return []
        (_, *shape, _), (_, *sizes, _) = shape_of(self.x), shape_of(self._source())
        steps, pads = attribute(self.windows, "strides"), attribute(self.windows, "pads")
        axes = list(map(list, zip(shape[:2], shape[2:], steps, pads[:2], sizes, strict=True)))
        on_image = 1.0
        for positions, taps, step, padding, size in axes:
            places = step * np.arange(positions)[:, None] + np.arange(taps) - padding
            on_image *= ((places >= 0) & (places < size)).mean()
        return axes if 1 - on_image >= _PADDING_TO_SKIP else []

    def _in_bytes(self, rounded: quantising.Rounded) -> ir.Value:
        b, source = self.b, self._source()
        rank = len(shape_of(source))
        # Without the instruction, two products are first summed in 16 bits, and must fit those.
        most = 255 if self.target.dot_int8 else 127
        axes = range(1 if self.windows else rank - 1, rank)
        steps, scale = quantising.rounded_activations(b, source, axes, most)
        weight = b.cast(rounded.steps, np.int8)
        return self._in_tiles(self._seen(steps), weight, (rounded.scale, scale), group=4)

    def _in_bfloat16(self) -> ir.Value:
        def halved(x: ir.Value) -> ir.Value:
            return self.b.own("ToBfloat16", [x], [(np.uint16, shape_of(x))])[0]

        return self._in_tiles(self._seen(halved(self._source())), halved(self.weight), group=2)

    def _skipping_zeros(self) -> ir.Value:
        b, lanes = self.b, self.target.lanes
        weight = b.pad(self.weight, 1, lanes)
        padded = shape_of(weight)[1]
        results = [(np.float32, self.shape), (np.int32, [self.depth + 8]), (np.float32, [padded])]
        inputs = [self.x, weight, self.bias, self.residual]
        return b.own("SparseDense", inputs, results, relu=self.relu)[0]

    def _winograd(self) -> ir.Value:
        """The weights as [36, panel, channels, panel's width]."""
        b, source, channels = self.b, self._source(), self.depth // 9
        assert self.windows is not None
        rectifies = made_by(source, "Relu")
        scales = [np.prod([p - q for q in _POINTS if q != p]) for p in _POINTS]
        along = np.vstack([np.vander(_POINTS, 3, True) / np.c_[scales], [0, 0, 1]])
        transform = np.kron(along, along).astype(np.float32)[..., None]
        taps = b.reshape(self.weight, [9, channels * self.width])
        weight = b.reduce("Sum", b.op("Mul", transform, taps), [1], keep=False)
        tile = Tile.best(min(self._winograd_tiles(), 24), self.width, self.target)
        panel = tile.vectors * self.target.lanes
        weight = b.pad(b.reshape(weight, [36, channels, self.width]), -1, panel)
        padded = shape_of(weight)[-1]
        weight = b.transpose(
            b.reshape(weight, [36, channels, padded // panel, panel]), [0, 2, 1, 3]
        )
        # Enough tiles at a time that reading the weights is a small part of the work.
        group = min(tile.rows * -(-max(channels // 4, 24) // tile.rows), self._winograd_tiles())
        scratch = 36 * (group * (channels + padded) + 32)
        return b.own(
            "Winograd",
            [rectifies.inputs[0] if rectifies else source, weight, self.bias, self.residual],
            [(np.float32, self.shape), (np.float32, [scratch])],
            pads=attribute(self.windows, "pads"),
            rectify=int(bool(rectifies)),
            relu=self.relu,
            tile=[tile.rows, tile.vectors],
            group=group,
        )[0]

    def _suits_winograd(self) -> bool:
        if not self.windows or shape_of(self.x)[3:-1] != (3, 3) or self.depth_axes != 3:
            return False
        steps = (*attribute(self.windows, "strides"), *attribute(self.windows, "dilations"))
        channels, lanes = (self.depth // 9, self.width), self.target.lanes
        wide = all(n >= _WINOGRAD_CHANNELS and n % lanes == 0 for n in channels)
        tiles = self._winograd_tiles()
        # It reads four times the weights, and computes whole tiles at the map's edges.
        return set(steps) == {1} and wide and tiles >= 4 and 36 * tiles <= 0.5 * 9 * self.rows

    def _winograd_tiles(self) -> int:
        return self.shape[0] * math.prod(-(-length // 4) for length in self.shape[1:3])

    def _follows_relu(self) -> bool:
        return quantising.follows_a_layer(self.x) and quantising.never_negative(self.x)

    def _gains_from_low_precision(self) -> bool:
        positions = self.rows // self.shape[0] if len(self.shape) > 1 else 1
        return positions * self.depth * self.width >= _LOW_PRECISION_WORK

    def _depth_divides_by(self, group: int) -> bool:
        """Whether each run of neighbouring inputs is a whole number of groups."""
        run = shape_of(self.x)[-1]
        if self.windows and attribute(self.windows, "dilations")[-1] == 1:
            run *= shape_of(self.x)[-2]
        return run % group == 0

    def _source(self) -> ir.Value:
        """The input, or for a conv the image that its windows look at."""
        return inputs_of(self.windows)[0] if self.windows else self.x

    def _seen(self, source: ir.Value) -> ir.Value:
        """What the layer sees of another source of the same shape."""
        if not self.windows:
            return source
        settings = {name: given.value for name, given in self.windows.attributes.items()}
        return self.b.own("Windows", [source], [(dtype_of(source), shape_of(self.x))], **settings)[
            0
        ]

    def _node(self, op_type: str, *inputs: ir.Value | None, **settings: object) -> ir.Value:
        settings |= {"depth_axes": self.depth_axes, "relu": self.relu}
        return self.b.own(op_type, inputs, [(np.float32, self.shape)], **settings)[0]
