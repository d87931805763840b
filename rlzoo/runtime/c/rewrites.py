"""Operations that the generator lacks, or for which its C would be slow or unsafe."""

import math
from collections.abc import Callable

import numpy as np
from onnx import NodeProto, helper

from rlzoo.runtime.c.graph import Graph, attribute
from rlzoo.runtime.c.recurrent import unrolled

#: A value, and a letter for each of its axes.
Term = tuple[str, str]
# Letters that no equation can hold, for the axes behind an ellipsis.
_SPARE = "0123456789!#$%&+"


def rewrite(graph: Graph) -> None:
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        rule = _RULES.get(node.op_type)
        if not (result := rule(graph, node) if rule else None):
            graph.nodes.append(node)
            continue
        results = [result] if isinstance(result, str) else result
        for new, old in zip(results, node.output, strict=False):
            graph.nodes += [helper.make_node("Identity", [new], [old])] if old else []


def _dense(graph: Graph, node: NodeProto) -> str | None:
    """A product with a matrix as dot products of rows, which is how torch keeps a weight."""
    x, matrix = node.input
    if len(graph.shape(matrix)) != 2 or graph.values[x].dtype.kind != "f":
        return None
    maker = next((n for n in graph.nodes if matrix in n.output and n.op_type == "Transpose"), None)
    flipped = maker is not None and attribute(maker, "perm") != [0, 1]
    rows = maker.input[0] if maker and flipped else graph.transpose(matrix, [1, 0])
    count, (width, depth) = math.prod(graph.shape(x)[:-1]), graph.shape(rows)
    product = graph.add("Gemm", [graph.reshape(x, [count, depth]), rows], [count, width], transB=1)
    return graph.reshape(product, graph.shape(node.output[0]))


def _einsum(graph: Graph, node: NodeProto) -> str | None:
    """As one matrix product for each operand after the first."""
    given, arrow, wanted = attribute(node, "equation").decode().replace(" ", "").partition("->")
    if not arrow:
        once = sorted(c for c in given if c.isalpha() and given.count(c) == 1)
        wanted = "..." + "".join(once)
    shape = graph.shape(node.output[0])
    wanted, sizes = _long_axes(wanted, shape)
    terms = []
    for name, letters in zip(node.input, given.split(","), strict=True):
        letters, lengths = _long_axes(letters, graph.shape(name))
        if len(set(letters)) < len(letters):
            return None
        terms.append((graph.reshape(name, list(lengths.values())), letters))
        sizes |= lengths
    term, *rest = terms
    while rest:
        other = rest.pop(0)
        term = _product(graph, term, other, wanted + "".join(t[1] for t in rest), sizes)
    name, letters = _summed(graph, term, wanted, sizes)
    return graph.reshape(graph.transpose(name, [letters.index(c) for c in wanted]), shape)


def _long_axes(letters: str, shape: tuple[int, ...]) -> tuple[str, dict[str, int]]:
    """Without the axes of length 1, nothing is left to broadcast."""
    hidden = len(shape) - len(letters.replace("...", ""))
    pairs = zip(letters.replace("...", _SPARE[:hidden][::-1]), shape, strict=True)
    long = [(letter, length) for letter, length in pairs if length != 1]
    return "".join(letter for letter, _ in long), dict(long)


def _summed(graph: Graph, term: Term, kept: str, sizes: dict[str, int]) -> Term:
    name, letters = term
    left = "".join(c for c in letters if c in kept)
    if left == letters:
        return term
    axes = graph.constant(np.array([i for i, c in enumerate(letters) if c not in kept], np.int64))
    return graph.add("ReduceSum", [name, axes], [sizes[c] for c in left], keepdims=0), left


def _product(graph: Graph, a: Term, b: Term, kept: str, sizes: dict[str, int]) -> Term:
    a, b = _summed(graph, a, kept + b[1], sizes), _summed(graph, b, kept + a[1], sizes)
    batch = "".join(c for c in a[1] if c in b[1] and c in kept)
    inner = "".join(c for c in a[1] if c in b[1] and c not in kept)
    rows, columns = ("".join(c for c in x[1] if c not in batch + inner) for x in (a, b))

    def lengths(*groups: str) -> list[int]:
        return [math.prod(sizes[c] for c in group) for group in groups]

    def matrices(term: Term, *groups: str) -> str:
        order = [term[1].index(c) for c in "".join(groups)]
        return graph.reshape(graph.transpose(term[0], order), lengths(*groups))

    factors = [matrices(a, batch, rows, inner), matrices(b, batch, inner, columns)]
    product = graph.add("MatMul", factors, lengths(batch, rows, columns))
    letters = batch + rows + columns
    return graph.reshape(product, lengths(*letters)), letters


def _gather(graph: Graph, node: NodeProto) -> str | None:
    """Taking the one entry of an axis, such as the time of a single step, moves nothing."""
    data, indices = node.input
    alone = graph.shape(data)[attribute(node, "axis", 0)] == 1
    if alone and indices in graph.constants and graph.constants[indices].size == 1:
        return graph.reshape(data, graph.shape(node.output[0]))
    _guard_indices(graph, node)
    return None


def _slice(graph: Graph, node: NodeProto) -> str | None:
    """The generator has no negative step, which `flip` gives."""
    name: str = node.input[0]
    arguments = node.input[1:]
    if len(arguments) < 4 or not all(given in graph.constants for given in arguments):
        return None
    starts, ends, axes, steps = (graph.constants[given].tolist() for given in arguments)
    if min(steps) > 0:
        return name if graph.shape(name) == graph.shape(node.output[0]) else None
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        shape = list(graph.shape(name))
        taken = np.arange(shape[axis], dtype=np.int64)[start:end:step]
        shape[axis] = len(taken)
        name = graph.add("Gather", [name, graph.constant(taken)], shape, axis=axis)
    return name


def _log_sum_exp(graph: Graph, node: NodeProto) -> str | None:
    """The generator's overflows from 89 on, since it does not subtract the largest value."""
    x, *axes = filter(None, node.input)
    if axes and axes[0] not in graph.constants:
        return None
    shape, dtype = graph.shape(x), graph.values[x].dtype
    listed = graph.constants[axes[0]].ravel().tolist() if axes else []
    summed = [axis % len(shape) for axis in listed] or range(len(shape))
    kept = [1 if axis in summed else length for axis, length in enumerate(shape)]
    # Kept finite, so that a row of -inf gives -inf and not NaN.
    bounds = [graph.constant(np.array(sign * np.finfo(dtype).max, dtype)) for sign in (-1, 1)]
    most = graph.add("Clip", [graph.add("ReduceMax", [x, *axes], kept), *bounds], kept)
    rest = graph.add("ReduceLogSumExp", [graph.add("Sub", [x, most], shape), *axes], kept)
    return graph.reshape(graph.add("Add", [rest, most], kept), graph.shape(node.output[0]))


def _guard_indices(graph: Graph, node: NodeProto) -> None:
    """The generator trusts an index, so one that comes from an observation could leave memory."""
    data, indices = node.input[:2]
    if indices in graph.constants:
        return
    shape, dtype = graph.shape(indices), graph.values[indices].dtype
    if node.op_type.endswith("ND"):
        lengths = np.array(graph.shape(data)[attribute(node, "batch_dims", 0) :][: shape[-1]])
    else:
        lengths = np.array(graph.shape(data)[attribute(node, "axis", 0)])
    low, high = (graph.constant(np.array(bound, dtype)) for bound in (-lengths, lengths - 1))
    node.input[1] = graph.add("Max", [graph.add("Min", [indices, high], shape), low], shape)
    graph.guards.append(graph.add("Equal", [node.input[1], indices], shape, bool))


#: A rule adds nodes, and gives what replaces the node's results, or None to keep the node.
_RULES: dict[str, Callable[[Graph, NodeProto], str | list[str] | None]] = {
    "LSTM": unrolled,
    "GRU": unrolled,
    "MatMul": _dense,
    "Einsum": _einsum,
    "Slice": _slice,
    "ReduceLogSumExp": _log_sum_exp,
    "Gather": _gather,
    **dict.fromkeys(("GatherElements", "GatherND", "ScatterElements", "ScatterND"), _guard_indices),
}
