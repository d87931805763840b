"""Choosing layouts: images stay channels-last from one conv to the next.

Lowering puts a transpose on each side of a conv. Here the one after it moves down through whatever
follows, until it meets the one before the next conv, and the two cancel. After the last
conv, it goes into the weights of the dense layer.
"""

import math

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.fusion import is_fixed
from rlzoo.compiler.graph import (
    OWN,
    Builder,
    attributes_of,
    dtype_of,
    inputs_of,
    made_by,
    rebuild,
    shape_of,
    size_of,
)
from rlzoo.compiler.lowering.products import dense
from rlzoo.compiler.lowering.table import RULES
from rlzoo.compiler.operators import POINTWISE
from rlzoo.onnx_model.graph import attribute


def with_transposes_cancelled(graph: ir.Graph) -> ir.Graph:
    for rule in (_before_transpose, _into_weights):
        graph = rebuild(graph, Builder(graph.opset_imports[""], RULES), rule)
    return graph


def _into_weights(b: Builder, node: ir.Node) -> ir.Value | None:
    """dense(flatten(transpose(x)), weight) -> dense(flatten(x), weight with its rows reordered)"""
    for value in inputs_of(node):
        # In order, so that this never has far to look back.
        is_fixed(value)
    if node.op_type != "Dense" or attribute(node, "depth_axes") != 1:
        return None
    x, weight = inputs_of(node)[:2]
    flatten = made_by(x, "Reshape")
    transpose = made_by(inputs_of(flatten)[0], "Transpose") if flatten else None
    if not (transpose and is_fixed(weight) and len(shape_of(weight)) == 2):
        return None
    order, (depth, width) = attribute(transpose, "perm"), shape_of(weight)
    image = shape_of(transpose.outputs[0])[1:]
    if order[0] != 0 or math.prod(image) != depth:
        return None
    rows = b.transpose(
        b.reshape(weight, [*image, width]), [*np.argsort(order[1:]).tolist(), len(image)]
    )
    return dense(
        b, b.reshape(inputs_of(transpose)[0], shape_of(x)), b.reshape(rows, [depth, width])
    )


def _before_transpose(b: Builder, node: ir.Node) -> ir.Value | None:
    """f(transpose(x), y) -> transpose(f(x, y transposed back))"""
    if node.op_type not in POINTWISE and node.op_type != "Concat":
        return None
    inputs, result = inputs_of(node), node.outputs[0]
    rank, largest = len(shape_of(result)), max(map(size_of, inputs))
    leading = (x for x in inputs if size_of(x) == largest and len(shape_of(x)) == rank)
    if not (transpose := next(filter(None, (made_by(x, "Transpose") for x in leading)), None)):
        return None
    order = attribute(transpose, "perm")
    back = np.argsort(order).tolist()
    turned = [
        b.transpose(b.reshape(x, (1,) * (rank - len(shape_of(x))) + shape_of(x)), back)
        for x in inputs
    ]
    if node.op_type == "Concat":
        moved = b.op("Concat", *turned, axis=order[attribute(node, "axis")])
    elif node.domain == OWN:
        shape = [shape_of(result)[axis] for axis in back]
        (moved,) = b.own(node.op_type, turned, [(dtype_of(result), shape)])
    else:
        moved = b.op(node.op_type, *turned, **attributes_of(node))
    return b.transpose(moved, order)
