"""Which of a graph's constants are trained parameters, and which are a normaliser's statistics.

A file does not mark them, so what is done with a constant decides, and then its name.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from rlzoo.graph.operations import KEEP_ORDER
from rlzoo.onnx_model.graph import (
    MOVING,
    OnnxGraph,
    input_name,
    input_names,
    output_names,
    source_names,
)
from rlzoo.onnx_model.macs import PRODUCTS, factors_of, is_known
from rlzoo.onnx_model.names import output_role
from rlzoo.onnx_model.shapes import ValueShapes
from rlzoo.torch_tools.statistics import MeanStd
from rlzoo.torch_tools.tensors import Array
from rlzoo.vocabulary import MEAN, NORMALISER, says

_NORMS = ("Layer", "Batch", "Group", "Instance", "RMS", "SimplifiedLayer")
_WEIGHT_INPUTS: dict[str, tuple[int, ...]] = {
    **{f"{norm}Normalization": (1, 2) for norm in _NORMS},
    "SkipLayerNormalization": (2, 3, 4),
    "BiasGelu": (1,),
    "PRelu": (1,),
}
_QUANTISING = frozenset({"QuantizeLinear", "DequantizeLinear"})
_UNCHANGED = MOVING | _QUANTISING
_TRAINED = re.compile(
    r"(^|[./])(weight|bias|kernel|gamma|beta)(_[a-z]{2}(_l\d+)?)?(:0)?$"
    r"|(log_?std|log_?sigma|_param(eter)?|_token|_embed(ding)?s?)$|(^|\.)(sigma|std)$"
)
_BEFORE_LAYERS = {"Sub", "Add", "Mul", "Div", "Clip", "Min", "Max", "Concat", "Slice", "Split"}


class GraphParameters:
    def __init__(self, graph: OnnxGraph, measured: ValueShapes) -> None:
        self._graph, self._measured = graph, measured
        self._constants = graph.constants | _equal_copies(graph)
        products = [node for node in graph.nodes if node.op_type in PRODUCTS or not is_known(node)]
        # What some layer is fed by.
        self._inside = set(graph.upstream(name for node in products for name in output_names(node)))
        #: The operation that first uses each parameter, by the name of its value.
        self.owners: dict[str, ir.Node] = {}
        self._owning: set[ir.Node] = set()
        for node in graph.nodes:
            for value in self._weights_of(node):
                for name in self._behind(value):
                    self.owners.setdefault(name, node)
                    self._owning.add(node)
        trained = graph.downstream(self.owners)
        noise = _only_for_the_std(graph)
        #: Constants that may be parameters or not.
        self.doubtful: list[str] = []
        for name, array in self._constants.items():
            users = graph.users[name]
            if name in self.owners or not users or array.dtype.kind in "biuOSU":
                continue
            is_std = array.size > 1 and noise.issuperset(users) and array.min() < array.max()
            if (is_std or _TRAINED.search(name)) and not _is_statistic(name, users):
                self.owners[name] = users[0]
            elif array.size > 1 and array.min() < array.max() and self._may_train(name, trained):
                if re.search("(weight|bias|gain|scale)$", name):
                    self.owners[name] = users[0]
                else:
                    self.doubtful.append(name)

    def value(self, name: str) -> Array:
        return self._constants[name]

    def _weights_of(self, node: ir.Node) -> Iterator[str]:
        """The inputs that are weights if they are constant."""
        graph = self._graph
        if product := PRODUCTS.get(node.op_type):
            yield from (*factors_of(node), *map(partial(input_name, node), product.biases))
        elif node.op_type == "InstanceNormalization" and self._is_blank(input_name(node, 1)):
            # torch writes GroupNorm as this with ones and zeros, followed by the real weights.
            return
        elif node.op_type in _WEIGHT_INPUTS:
            yield from map(partial(input_name, node), _WEIGHT_INPUTS[node.op_type])
        elif node.op_type == "Gather" and input_name(node, 1) in graph.varying:
            # An embedding feeds a layer, unlike a table of poses that is only handed out.
            if node in self._inside:
                yield input_name(node, 0)
        elif node.op_type in ("Add", "Mul") and len(input_names(node)) == 2:
            for data, other in (input_names(node), input_names(node)[::-1]):
                if data in graph.varying and self._completes(node.op_type, data, other):
                    yield other

    def _completes(self, kind: str, data: str, constant: str) -> bool:
        """Whether this adds a layer's bias, or is the scale or shift of a norm written in parts."""
        graph, size = self._graph, self._measured.size(constant)
        maker = graph.makers.get(graph.origin(data, KEEP_ORDER | _QUANTISING | {"Transpose"}))
        if maker is None or constant in graph.varying:
            return False
        if size == 1 and (self._measured.shape(data) or (1,))[-1] != 1:
            return False
        if kind == "Mul":
            return size != 1 and self._normalises(maker)
        if maker.op_type == "Mul":
            scaled = (graph.op_type(graph.origin(name)) for name in input_names(maker))
            return maker in self._owning or any("Integer" in kind for kind in scaled)
        product = PRODUCTS.get(maker.op_type)
        return product is not None and not any(map(partial(input_name, maker), product.biases))

    def _normalises(self, node: ir.Node) -> bool:
        """Whether it divides by a root of the data, as a layer norm does."""
        graph = self._graph
        roots = [graph.origin(name, KEEP_ORDER | {"Reciprocal"}) for name in input_names(node)]
        by_root = any(name in graph.varying and graph.op_type(name) == "Sqrt" for name in roots)
        return node.op_type == "InstanceNormalization" or (
            node.op_type in ("Div", "Mul") and by_root
        )

    def _behind(self, value: str) -> Iterator[str]:
        """The constants that a value is made of, if it does not vary."""
        graph, waiting, seen = self._graph, [value], set()
        worked_on = graph.origin(value, _UNCHANGED) not in self._constants
        while waiting and value not in graph.varying:
            name = waiting.pop()
            if name in seen:
                continue
            seen.add(name)
            if name in self._constants:
                # A number in the arithmetic on a weight is none itself.
                alone = self._constants[name].size == 1 and worked_on
                if not alone and "lifted_tensor" not in name:
                    yield name
            elif (node := graph.makers.get(name)) and node.op_type != "ConstantOfShape":
                waiting += source_names(node)[: 1 if node.op_type in _UNCHANGED | {"Pad"} else None]

    def _is_blank(self, value: str) -> bool:
        array = self._constants.get(self._graph.origin(value, _UNCHANGED))
        return array is None or bool((array == 1).all() and not _TRAINED.search(value))

    def _may_train(self, name: str, trained: set[str]) -> bool:
        """Whether it lies between layers. Normalisers come before the first, and bounds after."""
        if _is_statistic(name, self._graph.users[name]):
            return False
        graph, waiting = self._graph, [name]
        seen: set[ir.Node] = set()
        while waiting:
            for user in set(graph.users[waiting.pop()]) - seen:
                seen.add(user)
                if graph.varying.isdisjoint(source_names(user)):
                    waiting += output_names(user)
                elif not is_known(user):
                    return True
                elif user in self._inside and not trained.isdisjoint(source_names(user)):
                    return user.op_type in ("Add", "Mul", "Concat", "Where")
        return False


def _only_for_the_std(graph: OnnxGraph) -> set[ir.Node]:
    """The operations that no other output needs. Folding takes a free std's name from it."""
    names = {info.name for info in graph.outputs}
    stds = {name for name in names if output_role(name) in ("std", "log_std")}
    own = set(graph.upstream(stds)) - set(graph.upstream(names - stds))
    # A std that a layer computes may pass constants too, such as its limits.
    return set() if any(node.op_type in PRODUCTS for node in own) else own


def _is_statistic(name: str, users: list[ir.Node]) -> bool:
    """A batch norm's mean or variance, a quantiser's scale, or what an observation is scaled by."""
    if says(name, NORMALISER | MEAN) or "lifted_tensor" in name or name.endswith("_scale"):
        return True
    if name.endswith(("std", "sigma")) and "log" not in name:
        return any(user.op_type in ("Div", "Add", "Reciprocal") for user in users)
    return all(
        (user.op_type == "BatchNormalization" and name in input_names(user)[3:])
        or (user.op_type in _QUANTISING | PRODUCTS.keys() and name in input_names(user)[1:])
        for user in users
    )


def _equal_copies(graph: OnnxGraph) -> dict[str, Array]:
    """torch's older exporter stores equal tensors once, and names the others by an Identity."""
    results = {info.name for info in graph.outputs}
    return {
        name: graph.constants[input_name(node, 0)]
        for node in graph.nodes
        if node.op_type == "Identity" and input_name(node, 0) in graph.constants
        for name in output_names(node)
        if graph.model.producer_name == "pytorch" and "." in name and name not in results
    }


def graph_statistics(graph: OnnxGraph, constant: Callable[[str], Array]) -> Iterator[MeanStd]:
    """`constant` computes a value that does not depend on the inputs, as a flat array."""
    raw = {info.name for info in graph.inputs}
    for node in graph.nodes:
        data = [name for name in source_names(node) if name in graph.varying]
        if graph.is_nested(node) or not data or not raw.issuperset(data):
            continue
        if node.op_type in _BEFORE_LAYERS or graph.origin(output_names(node)[0]) in raw:
            raw.update(output_names(node))
        if node.op_type == "BatchNormalization":
            yield MeanStd(constant(input_name(node, 3)), np.sqrt(constant(input_name(node, 4))))
        elif node.op_type in ("Div", "Mul") and (factor := _fixed_operand(graph, node)):
            scale = np.abs(constant(factor))
            std = scale if node.op_type == "Div" else 1 / np.where(scale, scale, 1)
            shifts = [sign * constant(name) for sign, name in _subtracted(graph, data[0])]
            if all(shift.size in (1, std.size) or std.size == 1 for shift in shifts):
                yield MeanStd(*np.broadcast_arrays(sum(shifts, np.zeros(1)), std))


def _subtracted(graph: OnnxGraph, value: str) -> Iterator[tuple[int, str]]:
    """The constants that were subtracted (1) or added (-1) just before this value."""
    while (node := graph.makers.get(graph.origin(value))) and node.op_type in ("Sub", "Add"):
        if not (shift := _fixed_operand(graph, node)):
            return
        yield (1 if node.op_type == "Sub" else -1), shift
        value = next(name for name in input_names(node) if name != shift)


def _fixed_operand(graph: OnnxGraph, node: ir.Node) -> str | None:
    fixed = [name for name in input_names(node) if name not in graph.varying]
    return fixed[0] if len(fixed) == 1 else None
