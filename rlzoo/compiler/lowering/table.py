"""From any ONNX graph to one of the operators that have C, with constants folded."""

from collections.abc import Collection, Mapping
from typing import Any

import onnx
import onnx.inliner
import onnx_ir as ir

from rlzoo.compiler.graph import (
    Builder,
    Rule,
    attributes_of,
    constant_of,
    dtype_of,
    shape_of,
    unsupported,
)
from rlzoo.compiler.lowering import arithmetic, indexing, layers, products, recurrent, signals
from rlzoo.compiler.operators import WITH_C
from rlzoo.onnx_model.graph import STANDARD_DOMAINS, attribute, upgraded

#: The rules are written for this opset and later ones. An older graph is converted first.
LEAST_OPSET = 20
#: To give an operator C, add a rule to one of these that writes it in terms of others.
RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **indexing.RULES,
    **layers.RULES,
    **products.RULES,
    **recurrent.RULES,
    **signals.RULES,
}
# C would give these the same numbers in every call.
_RANDOM = ("Random", "Bernoulli", "Multinomial")

Scope = dict[ir.Value, ir.Value]


def lowered(model: onnx.ModelProto, weights: Collection[str]) -> tuple[ir.Graph, list[str]]:
    """The graph and the names of its inputs: the model's, then the initialisers in `weights`.

    Those are marked `weight` in their `meta`. Its last output is true unless an index was out of
    range.
    """
    source = ir.from_proto(_in_recent_opset(model))
    builder = Builder(source.opset_imports[""], RULES)
    given = [value for value in source.graph.inputs if value.const_value is None]
    scope = {value: builder.value(dtype_of(value), shape_of(value)) for value in given}
    for name, value in source.graph.initializers.items():
        if name in weights:
            assert value.const_value is not None
            scope[value] = builder.value(dtype_of(value), value.const_value.shape.numpy())
            scope[value].meta["weight"] = True
    inputs = dict(scope)
    outputs = _lower(builder, source.graph, scope)
    in_range = builder.constant(True)
    for guard in builder.guards:
        throughout = builder.reduce("Min", guard, range(len(shape_of(guard))), keep=False)
        in_range = builder.op("And", in_range, throughout)
    graph = builder.graph(list(inputs.values()), [*outputs, in_range])
    return graph, [str(value.name) for value in inputs]


def _in_recent_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    return upgraded(model, LEAST_OPSET)


def _lower(builder: Builder, graph: ir.Graph, scope: Scope) -> list[ir.Value]:
    """Append a graph whose inputs are in `scope`. Returns its outputs."""

    def translated(value: ir.Value) -> ir.Value:
        if value not in scope:
            scope[value] = builder.constant(constant_of(value), label=str(value.name))
        return scope[value]

    graph.sort()
    for node in graph:
        inputs = [translated(value) if value and value.name else None for value in node.inputs]
        # Results that nothing reads, such as a pool's indices, may have no C.
        used = [n for n, x in enumerate(node.outputs) if x.uses() or x.is_graph_output()]
        if used:
            count = len(node.outputs) if node.op_type in ("Split", "TopK") else used[-1] + 1
            results = _lower_node(builder, node, inputs, count, scope)
            scope.update(zip(node.outputs, results, strict=False))
    return [translated(value) for value in graph.outputs]


def _lower_node(
    builder: Builder, node: ir.Node, inputs: list[Any], count: int, scope: Scope
) -> list[Any]:
    kind = node.op_type
    if node.domain not in STANDARD_DOMAINS:
        raise unsupported(f"{node.domain}.{kind}")
    if kind.startswith(_RANDOM) or kind == "Loop":
        raise unsupported(kind)
    if kind == "If":
        if (condition := constant_of(inputs[0])) is None:
            raise unsupported("If")
        return _lower(
            builder, attribute(node, "then_branch" if condition else "else_branch"), scope
        )
    if kind in indexing.ON_SEQUENCES:
        return [indexing.on_sequences(builder, node, inputs)]
    if kind == "Scan":
        return _scan(builder, node, inputs, scope)
    if kind == "Constant" and "value" in node.attributes:
        return [builder.constant(attribute(node, "value").numpy())]
    fixed = all(value is None or value.const_value is not None for value in inputs)
    if kind in RULES or kind in WITH_C or fixed:
        return builder.ops(kind, inputs, attributes_of(node), count)
    return _by_definition(builder, kind, inputs, attributes_of(node), len(node.outputs))


def _scan(builder: Builder, node: ir.Node, inputs: list[Any], scope: Scope) -> list[Any]:
    """A loop that carries one value. Its body is written between an Enter and a Leave."""
    first, *tables = inputs
    settings = node.attributes.keys() - {"body", "num_scan_inputs"}
    if len(node.outputs) > 1 or attribute(node, "num_scan_inputs") != len(tables) or settings:
        raise unsupported("Scan, other than with one carried value")
    carried = (dtype_of(first), shape_of(first))
    rows = [(dtype_of(table), shape_of(table)[1:]) for table in tables]
    entered, body = builder.own("Enter", inputs, [carried, *rows]), attribute(node, "body")
    scope.update(zip(body.inputs, entered, strict=True))
    guards = len(builder.guards)
    (last,) = _lower(builder, body, scope)
    del builder.guards[guards:]
    return builder.own("Leave", [last, entered[0]], [carried])


def _by_definition(
    builder: Builder, kind: str, inputs: list[Any], attributes: Mapping[str, Any], count: int
) -> list[Any]:
    """The standard defines many operators by a graph of others."""
    outputs = [ir.val(f"result{number}") for number in range(count)]
    model = builder.one_node_model(ir.node(kind, inputs, attributes, outputs=outputs))
    try:
        # Only this one: a Range within it folds to a constant, but is defined by a loop.
        model = onnx.inliner.inline_selected_functions(model, [("", kind)], False, True)
    except Exception as error:
        raise unsupported(kind) from error
    if any(node.op_type == kind for node in model.graph.node):
        raise unsupported(kind)
    graph = ir.from_proto(model).graph
    given = dict.fromkeys(filter(None, inputs))
    return _lower(builder, graph, dict(zip(graph.inputs, given, strict=True)))
