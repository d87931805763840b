"""A file's graph as part of an exported step, which is how it reaches the compiler.

While the step is traced, one node stands for each call of the graph. `joined` then puts the graph
in the place of those nodes.
"""

import hashlib
from collections.abc import Mapping

import onnx
import onnx.inliner
import torch
from onnx import helper

from rlzoo.errors import RlzooError
from rlzoo.onnx_model.arrays import Values
from rlzoo.onnx_model.graph import STANDARD_DOMAINS, TensorInfo, standard_opset, upgraded
from rlzoo.onnx_model.runner import GraphRunner, packed
from rlzoo.torch_tools.tensors import torch_dtype

_DOMAIN, _FUNCTION, _WEIGHTS = "rlzoo_file", "Graph", "file."


class TracedRunner(GraphRunner):
    """Takes and gives tensors. Outside an export, the graph's results are zeros."""

    def __init__(self, runner: GraphRunner) -> None:
        super().__init__(runner.graph, runner.inputs, runner.outputs, runner.batch)
        self._runner = runner
        self.takes_any_batch, self._takes_fewer = runner.takes_any_batch, runner.takes_one_row
        # So that the key of compiled code follows the file's weights.
        self._digest = hashlib.sha256(_part(runner, runner.batch).SerializeToString()).hexdigest()

    def __call__(
        self, feeds: Mapping[str, Values], rows: int, threads: int | None = None
    ) -> dict[str, Values]:
        # Some files are for thousands of environments, and filling those up would waste them all.
        if rows < self.batch and self._takes_fewer:
            return self._call(feeds, rows, 1)
        return super().__call__(feeds, rows, 1)

    def results(self, given: Mapping[str, Values], rows: int, threads: int) -> list[Values]:
        trial = self.trial_feeds(rows)
        arrays = {slot.name: packed(slot, trial[slot.name], rows) for slot in self.inputs}
        examples = self._runner.results(arrays, rows, threads)
        results = torch.onnx.ops.symbolic_multi_out(
            f"{_DOMAIN}::{_FUNCTION}",
            list(given.values()),
            {"rows": rows, "digest": self._digest},
            dtypes=[torch_dtype(example.dtype) for example in examples],
            shapes=[example.shape for example in examples],
            version=1,
        )
        return list(results)


def joined(step: onnx.ModelProto, runner: GraphRunner) -> onnx.ModelProto:
    """The traced step, with the graph of `runner` for each node that stands for it."""
    calls = [node for node in step.graph.node if node.domain == _DOMAIN]
    if not calls:
        return step
    part = _part(runner, helper.get_node_attr_value(calls[0], "rows"))
    if part.graph.sparse_initializer:
        raise RlzooError("there is no C for sparse weights.")
    part = upgraded(part, standard_opset(step).version)
    # What the step does around the graph means the same in each later opset.
    standard_opset(step).version = standard_opset(part).version
    step.opset_import.extend(
        entry for entry in part.opset_import if entry.domain not in STANDARD_DOMAINS
    )
    graph = part.graph
    weights = [tensor.name for tensor in graph.initializer]
    # An output may be an input or a weight itself, which that of a function may not.
    results = [f"{_DOMAIN}.result.{number}" for number in range(len(graph.output))]
    copies = [
        helper.make_node("Identity", [port.name], [name])
        for port, name in zip(graph.output, results, strict=True)
    ]
    parameters = [*(slot.name for slot in runner.inputs), *weights]
    nodes, opsets = [*graph.node, *copies], list(part.opset_import)
    step.functions.append(
        helper.make_function(_DOMAIN, _FUNCTION, parameters, results, nodes, opsets)
    )
    for tensor in graph.initializer:
        tensor.name = _WEIGHTS + tensor.name
    step.graph.initializer.extend(graph.initializer)
    for node in calls:
        node.input.extend(_WEIGHTS + name for name in weights)
        del node.attribute[:]
    return onnx.inliner.inline_local_functions(step)


def _part(runner: GraphRunner, rows: int) -> onnx.ModelProto:
    """What the runner computes, for just this many rows."""
    inputs = []
    for slot in runner.inputs:
        dims = (rows if axis == slot.axis else size for axis, size in enumerate(slot.shape))
        inputs.append(TensorInfo(slot.name, slot.dtype, tuple(dims)))
    return runner.graph.part(inputs, [slot.name for slot in runner.outputs])
