"""Choosing layouts: images stay channels-last from one conv to the next.

Lowering puts a transpose on each side of a conv. Here the one after it moves down through whatever
follows, until it meets the one before the next conv, and the two cancel.
"""

import numpy as np
import onnx_ir as ir

from rlzoo.compiler.graph import (
    OWN,
    Builder,
    attribute,
    attributes_of,
    dtype_of,
    inputs_of,
    made_by,
    rebuild,
    shape_of,
    size_of,
)
from rlzoo.compiler.lowering.table import RULES
from rlzoo.compiler.operators import POINTWISE


def with_transposes_cancelled(graph: ir.Graph) -> ir.Graph:
    return rebuild(graph, Builder(graph.opset_imports[""], RULES), _before_transpose)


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
