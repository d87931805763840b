"""Which dense layers run as `tiled_product` of tiles.h.

The generator's product is one dot product for each result, which reads every weight once for each
row. Tiles need the weights transposed, which is done once for each set of weights.
"""

import numpy as np
from onnx import NodeProto

from rlzoo.runtime.c.graph import Graph, attribute

# With fewer rows there is little to gain, and the columns must fill one vector on any CPU.
_FEWEST_ROWS, _FEWEST_COLUMNS = 4, 16
_AS_IN_LINEAR = {"transA": (0, 0), "transB": (0, 1), "alpha": (1, 1), "beta": (1, 1)}


def tile_products(graph: Graph) -> dict[str, str]:
    """Rewrites those nodes, and gives the bodies that `Kernels` takes for them."""
    varying, bodies = set(graph.inputs.values()), {}
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if not varying.isdisjoint(node.input):
            if _suits(graph, node) and node.input[1] not in varying:
                node.input[1] = graph.transpose(node.input[1], [1, 0])
                del node.attribute[:]
                bodies[node.output[0]] = _body(graph, node)
            varying.update(node.output)
        graph.nodes.append(node)
    return bodies


def _suits(graph: Graph, node: NodeProto) -> bool:
    if node.op_type != "Gemm" or graph.values[node.output[0]].dtype != np.float32:
        return False
    rows, width = graph.shape(node.output[0])
    return (
        rows >= _FEWEST_ROWS
        and width >= _FEWEST_COLUMNS
        and all(attribute(node, n, unset) == x for n, (unset, x) in _AS_IN_LINEAR.items())
        and all(graph.shape(bias) == (width,) for bias in node.input[2:] if bias)
    )


def _body(graph: Graph, node: NodeProto) -> str:
    (rows, depth), (_, width) = graph.shape(node.input[0]), graph.shape(node.input[1])
    bias, out = ("{2}", "{3}") if any(node.input[2:]) else ("0", "{2}")
    return f"tiled_product({rows}, {depth}, {width}, *{{0}}, *{{1}}, {bias}, *{out});"
