"""An ONNX graph in int8, for a file or for ONNX Runtime."""

import contextlib
import io
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from rlzoo.runtime.tracing import quiet, simplify
from rlzoo.torch_tools.tensors import Array, Inputs

if TYPE_CHECKING:
    import onnx

# Full-range weights overflow the 16-bit sums of CPUs without VNNI.
_WEIGHTS = {"per_channel": True, "reduce_range": True}
# After a conv these work on its integers, so that a stack of convs need not return to floats.
_BETWEEN_CONVS = ("Relu", "MaxPool", "Pad")


def has_convs(graph: "onnx.ModelProto") -> bool:
    return any(node.op_type == "Conv" for node in graph.graph.node)


def quantised(graph: "onnx.ModelProto", feeds: Iterable[Inputs] | None = None) -> "onnx.ModelProto":
    """Weights as int8, with a scale for each output. No row of a batch depends on another.

    Convs also compute in 8 bits, within the ranges that `feeds` give them. All else computes in
    float32: ONNX Runtime would round a dense layer's inputs by one range for the whole batch.
    """
    import onnx
    import onnx_ir as ir

    with quiet(), tempfile.TemporaryDirectory() as folder:
        model = ir.from_proto(graph)
        simplify(model, fold_weights=True, input_size_limit=2**31, output_size_limit=2**31)
        graph = ir.to_proto(model)
        if feeds is not None and has_convs(graph):
            _quantise_convs(graph, feeds, Path(folder, "int8.onnx"))
            graph = onnx.load(Path(folder, "int8.onnx"))
    return _with_int8_weights(graph)


def _with_int8_weights(proto: "onnx.ModelProto") -> "onnx.ModelProto":
    import onnx_ir as ir

    from rlzoo.compiler.quantising import rounded_array

    model = ir.from_proto(proto)
    graph, restored = model.graph, dict[tuple[ir.Value, bool], ir.Value]()

    def constant(name: str, array: Array) -> ir.Value:
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        graph.register_initializer(value)
        return value

    for node in [node for node in graph if node.op_type in ("MatMul", "Gemm", "Conv")]:
        weight = node.inputs[1]
        if not (weight and weight.const_value and weight.dtype == ir.DataType.FLOAT):
            continue
        array = weight.const_value.numpy()
        outputs_first = node.op_type == "Conv" or bool(node.attributes.get_int("transB"))
        if array.ndim != 2 and node.op_type != "Conv":
            continue
        if (weight, outputs_first) not in restored:
            name = f"{weight.name}.int8.{len(restored)}"
            steps, *scales = rounded_array(array, outputs_first=outputs_first)
            added = [ir.node("Cast", [constant(name, steps)], {"to": int(ir.DataType.FLOAT)})]
            for number, scale in enumerate(scales):
                factors = [added[-1].outputs[0], constant(f"{name}.scale{number}", scale)]
                added.append(ir.node("Mul", factors))
            for number, new in enumerate(added):
                new.outputs[0].name = f"{name}.value{number}"
            graph.insert_before(node, added)
            restored[weight, outputs_first] = added[-1].outputs[0]
        node.replace_input_with(1, restored[weight, outputs_first])
        if not weight.uses():
            graph.initializers.pop(str(weight.name), None)
    return ir.to_proto(model)


def _quantise_convs(graph: "onnx.ModelProto", feeds: Iterable[Inputs], path: Path) -> None:
    from onnxruntime import quantization

    nodes, results = [], set[str]()
    for number, node in enumerate(graph.graph.node):
        node.name = f"{node.op_type}_{number}"
        if node.op_type == "Conv" or (node.op_type in _BETWEEN_CONVS and node.input[0] in results):
            nodes.append(node.name)
            results.update(node.output)
    names = [port.name for port in graph.graph.input]
    arrays = ({name: given[name].numpy() for name in names} for given in feeds)
    with contextlib.redirect_stdout(io.StringIO()):
        quantization.quantize_static(
            graph,
            path,
            SimpleNamespace(get_next=lambda: next(arrays, None)),
            op_types_to_quantize=["Conv", *_BETWEEN_CONVS],
            nodes_to_quantize=nodes,
            activation_type=quantization.QuantType.QUInt8,
            **_WEIGHTS,
        )
