"""From a graph of operators that have C to calls of small functions, in order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from rlzoo.compiler import loops
from rlzoo.compiler.c_text import c_type, function
from rlzoo.compiler.calls import BODIES, Body
from rlzoo.compiler.fusion import is_fixed
from rlzoo.compiler.graph import (
    Array,
    constant_of,
    consumers,
    dtype_of,
    inputs_of,
    numbers,
    operands,
    shape_of,
    size_of,
    unsupported,
)
from rlzoo.compiler.lowering.arithmetic import reduced_axes
from rlzoo.compiler.operators import POINTWISE, POINTWISE_KERNELS, REDUCTIONS, VIEWS
from rlzoo.compiler.planning import Call
from rlzoo.compiler.target import Target
from rlzoo.compiler.views import Buffer, View
from rlzoo.onnx_model.graph import attribute

#: When a node runs: "derive" for new weights, "step", or in the loop that this Enter starts.
Stage = str | ir.Node


class Schedule:
    """`inputs` has the C for each input's address. Without `derives`, all runs at each step."""

    def __init__(
        self, graph: ir.Graph, inputs: Sequence[str], target: Target, *, derives: bool
    ) -> None:
        self.target, self._derives = target, derives
        #: What runs when the weights change, and what runs at each step.
        self.calls: dict[str, list[Call]] = {"derive": [], "step": []}
        #: The name of each function, by its parameters and body. Equal ones are written once.
        self._names: dict[str, str] = {}
        self.functions: list[str] = []
        #: Files in kernels/, each with the type that stands for its ELEMENT.
        self.needs: dict[tuple[str, str], None] = {}
        #: By their names in the C, each with a label.
        self.constants: dict[str, tuple[Array, str]] = {}
        self._views = {
            value: View.of(Buffer(dtype_of(value), size_of(value), address), shape_of(value))
            for value, address in zip(graph.inputs, inputs, strict=True)
        }
        self._copies: dict[ir.Value, View] = {}
        self._readers = consumers(graph)
        self._stages = _stages(graph, derives)
        self._groups = self._fused(graph)
        self._stage: Stage = "step"
        for node in _in_order(graph, self._stages):
            self._stage = self._stages[node]
            if node not in self._groups or self._groups[node] is node:
                self._write(node)
        self._stage = "step"
        #: Each is row-major and apart from the inputs, so that the caller may write over those.
        self.outputs = [self._apart(value) for value in graph.outputs]

    def view(self, value: ir.Value) -> View:
        if value not in self._views:
            array, name = constant_of(value), f"constant{len(self.constants)}"
            assert array is not None
            self.constants[name] = array, value.doc_string or ""
            self._views[value] = View.of(Buffer(array.dtype, array.size, name), array.shape)
        return self._views[value]

    def contiguous(self, value: ir.Value) -> View:
        if (view := self.view(value)).contiguous:
            return View(
                view.buffer,
                view.shape,
                View.of(view.buffer, view.shape).strides,
                view.offset,
                view.per_round,
            )
        if is_fixed(value) and self._derives:
            if value not in self._copies:
                stage, self._stage = self._stage, "derive"
                self._copies[value], self._stage = self._copy(value, _new(value)), stage
            return self._copies[value]
        return self._copy(value, _new(value))

    def result(self, value: ir.Value) -> View:
        if value not in self._views:
            self._views[value] = self._place_in_concat(value) or _new(value)
        return self._views[value]

    def _write(self, node: ir.Node) -> None:
        kind, value = node.op_type, node.outputs[0]
        if kind in VIEWS:
            self._views[value] = self._viewed(node)
        elif kind in POINTWISE:
            formula, out = self._formula(value, node), self.result(value)
            self._loop(formula, out, loops.pointwise(formula, out, self.target))
        elif kind in REDUCTIONS:
            x = inputs_of(node)[0]
            formula, axes = self._formula(x, node), reduced_axes(node)
            lines = loops.reduction(formula, shape_of(x), axes, REDUCTIONS[kind], self.target)
            self._loop(formula, self.result(value), lines, kind)
        elif kind == "Concat":
            for position, part in enumerate(inputs_of(node)):
                if (place := self._part_of_concat(node, position)) != self._views.get(part):
                    self._copy(part, place)
        elif kind == "Enter":
            self._enter(node)
        elif kind == "Leave":
            self._leave(node)
        else:
            self._call(kind, BODIES[kind](node, self))

    def _viewed(self, node: ir.Node) -> View:
        x, shape = inputs_of(node)[0], shape_of(node.outputs[0])
        view = self.view(x)
        if node.op_type == "Reshape":
            return view.reshaped(shape) or self.contiguous(x).reshaped(shape)  # type: ignore[return-value]
        if node.op_type == "Transpose":
            return view.transposed(attribute(node, "perm"))
        if node.op_type == "Expand":
            return view.broadcast(shape)
        if node.op_type == "Windows":
            # Its kernels read each pixel's channels, and the pixels of a line, in one run.
            steps = attribute(node, "strides"), attribute(node, "dilations")
            return (view if view.strides[-1] == 1 else self.contiguous(x)).windows(shape, *steps)
        starts = numbers(node, 1) or []
        axes, jumps = numbers(node, 3) or range(len(starts)), numbers(node, 4) or [1] * len(starts)
        for start, axis, step in zip(starts, axes, jumps, strict=True):
            length = view.shape[axis]
            first = min(max(start + length if start < 0 else start, 0), length - 1)
            view = view.sliced(axis, first, shape[axis], step)
        return view

    def _fused(self, graph: ir.Graph) -> dict[ir.Node, ir.Node]:
        """For each pointwise node and reduction, the one in whose loop it is computed."""
        groups: dict[ir.Node, ir.Node] = {}
        for node in reversed(graph):
            if node.op_type not in POINTWISE and node.op_type not in REDUCTIONS:
                continue
            value = node.outputs[0]
            root, *others = {groups.get(reader) for reader in self._readers[value]}  # type: ignore[arg-type]
            joins = node.op_type in POINTWISE and root and not others
            if joins and root and self._stages[root] == self._stages[node]:
                # In a loop over more elements than its own, each would be computed many times.
                over = root.inputs[0] if root.op_type in REDUCTIONS else root.outputs[0]
                if over and size_of(over) == size_of(value):
                    groups[node] = root
            groups.setdefault(node, node)
        return groups

    def _formula(self, value: ir.Value, root: ir.Node | None) -> loops.Formula:
        nodes: dict[ir.Node, None] = {}
        arrays: dict[ir.Value, View] = {}
        pending = [value]
        while pending:
            node = pending[-1].producer()
            if root and node and node.op_type in POINTWISE and self._groups[node] is root:
                waiting = [
                    x
                    for x in node.inputs
                    if x
                    and x not in arrays
                    and x.producer() not in nodes
                    and not loops.is_literal(x)
                ]
                if waiting:
                    pending += reversed(waiting)
                    continue
                nodes[node] = None
            elif not loops.is_literal(pending[-1]):
                arrays[pending[-1]] = self.view(pending[-1]).broadcast(shape_of(value))
            pending.pop()
        return loops.Formula(list(nodes), value, arrays)

    def _place_in_concat(self, value: ir.Value) -> View | None:
        """A value that is only joined to others is computed where it will lie, if it can be."""
        (reader, *others), node = self._readers[value] or [None], value.producer()
        if others or not node or not reader or reader.op_type != "Concat":
            return None
        if reader.inputs.count(value) > 1 or self._stages[reader] != self._stages[node]:
            return None
        if node.op_type in POINTWISE or node.op_type == "Concat":
            return self._part_of_concat(reader, reader.inputs.index(value))
        if node.op_type == "Dense" and len(shape_of(value)) <= 4:
            return self._part_of_concat(reader, reader.inputs.index(value))
        return None

    def _part_of_concat(self, node: ir.Node, position: int) -> View:
        axis = attribute(node, "axis")
        lengths = [shape_of(part)[axis] for part in operands(node, position + 1)]
        return self.result(node.outputs[0]).sliced(axis, sum(lengths[:-1]), lengths[-1])

    def _enter(self, node: ir.Node) -> None:
        (first, *tables), (carried, *rows) = inputs_of(node), node.outputs
        self._copy(first, self.result(carried))
        for table, row in zip(tables, rows, strict=True):
            view = self.view(table)
            self._views[row] = replace(
                view, shape=view.shape[1:], strides=view.strides[1:], per_round=view.strides[0]
            )
        head = f"for (int round = 0; round < {shape_of(tables[0])[0]}; ++round) {{{{"
        self.calls["step"].append(Call(head, nesting=1))

    def _leave(self, node: ir.Node) -> None:
        last, carried = operands(node, 2)
        if self.view(last).buffer is self.view(carried).buffer:
            self._views[last] = self._copy(last, _new(last))
        self._views[node.outputs[0]] = self._copy(last, self.view(carried))
        self.calls["step"].append(Call("}}", nesting=-1))

    def _apart(self, value: ir.Value) -> View:
        view = None if loops.is_literal(value) else self.view(value)
        own = view and view.contiguous and not view.buffer.address and not is_fixed(value)
        return view if view and own else self._copy(value, _new(value))

    def _copy(self, value: ir.Value, out: View) -> View:
        formula = self._formula(value, None)
        self._loop(formula, out, loops.pointwise(formula, out, self.target), "copy")
        return out

    def _loop(self, formula: loops.Formula, out: View, lines: list[str], last: str = "") -> None:
        words = dict.fromkeys(filter(None, [*(node.op_type for node in formula.nodes), last]))
        reads = {f"a{number}": view for number, view in enumerate(formula.arrays.values())}
        needs = [(POINTWISE_KERNELS[word], "") for word in words if word in POINTWISE_KERNELS]
        self._call("_".join(list(words)[-3:]), Body(lines, reads, {"out": out}, needs))

    def _call(self, name: str, body: Body) -> None:
        parameters = [f"const {c_type(view.dtype)} *{n}" for n, view in body.reads.items()]
        parameters += [f"{c_type(view.dtype)} *{n}" for n, view in body.writes.items()]
        text = function(f"({', '.join(parameters)})", body.lines)
        if text not in self._names:
            self._names[text] = f"{name.lower()}_{len(self._names)}"
            # Inlined into one function, they would take long to compile and gain nothing.
            kind = (
                "static void" if self.target.portable else "static __attribute__((noinline)) void"
            )
            self.functions.append(f"{kind} {self._names[text]}{text}")
        self.needs |= dict.fromkeys(body.needs)
        views = [*body.reads.values(), *body.writes.values()]
        call = Call(f"{self._names[text]}({', '.join(['{}'] * len(views))});", views)
        self.calls["derive" if self._stage == "derive" else "step"].append(call)


def _new(value: ir.Value) -> View:
    return View.of(Buffer(dtype_of(value), size_of(value)), shape_of(value))


def _stages(graph: ir.Graph, derives: bool) -> dict[ir.Node, Stage]:
    stages: dict[ir.Node, Stage] = {}
    for node in graph:
        makers = filter(None, (value.producer() for value in node.inputs if value))
        inside = {stages[m] for m in makers if m.op_type != "Leave"} - {"derive", "step"}
        if len(inside) + (node.op_type == "Enter") > 1:
            raise unsupported("Scan inside a Scan")
        fixed = all(is_fixed(value) for value in inputs_of(node)) and derives
        own = node if node.op_type == "Enter" else "derive" if fixed else "step"
        stages[node] = inside.pop() if inside else own
    return stages


def _in_order(graph: ir.Graph, stages: Mapping[ir.Node, Stage]) -> list[ir.Node]:
    """Each loop in one piece, after all that it reads from outside."""
    ordered: list[ir.Node] = []
    for node in graph:
        if node.op_type == "Leave":
            ordered += [other for other in graph if stages[other] is stages[node]]
        elif isinstance(stages[node], str):
            ordered.append(node)
    return ordered
