"""The policy as a .pt file of TorchScript, which libtorch loads.

`forward` takes the inputs in order, with `reset` last and optional. It returns the action, or a
tuple if there are more outputs. The code is scripted from a torch.export program: a trace would
keep whichever branch its example took, and say nothing.
"""

import builtins
import io
import json
import keyword
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Optional

import torch
from torch import Tensor, fx

from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, first_line
from rlzoo.runtime import tracing
from rlzoo.runtime.drift import model_drift
from rlzoo.runtime.export.file_step import FileStep
from rlzoo.runtime.export.format import NOTHING_WRITTEN, Format, Written, described
from rlzoo.runtime.export.options import ExportOptions
from rlzoo.runtime.export.policy import exported_step, verified
from rlzoo.runtime.step import RESET
from rlzoo.spaces.describe import describe
from rlzoo.torch_tools.tensors import Inputs, Tensors

_CHECKS = ("aten::_assert", "aten::sym_constrain_range")
# Operators that torch.export has, under the names by which TorchScript knows them.
_OLD_NAMES = {"sym_size": "size", "sym_numel": "numel", "lift_fresh_copy": "clone"}


def _write(model: Model, path: Path, options: ExportOptions) -> Written:
    step = exported_step(model, options)
    ports = sorted(step.ports, key=RESET.__eq__)
    inputs, outputs = ([step.names[name] for name in side] for side in (ports, step.results))
    feeds = step.outward(step.varied_example(options.batch or 3))
    program = tracing.to_program(
        _with_numbers(step, inputs), _numbered(feeds, inputs), not options.batch
    )
    arguments = _identifiers(inputs)
    with torch.no_grad():
        about = {
            "obs": describe(model.obs_space),
            "act": describe(model.act_space),
            "inputs": described({name: feeds[name] for name in inputs}),
            "outputs": described(step(feeds)),
        }
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        try:
            scripted = torch.jit.script(_scriptable(program, arguments, RESET in ports))
            torch.jit.save(scripted, content, {"rlzoo.json": json.dumps(about)})
        except Exception as error:
            raise RlzooError(
                f"{model.name} cannot be written as TorchScript: {first_line(error)} "
                f"{NOTHING_WRITTEN} .pt2 and .onnx hold more operations."
            ) from error
        path.write_bytes(content.getvalue())
        with path.open("rb") as file:
            loaded = torch.jit.load(file)

    def run(feeds: Inputs) -> Tensors:
        got = loaded(*(feeds[name] for name in inputs))
        return dict(zip(outputs, got if len(outputs) > 1 else [got], strict=True))

    written = verified(run, step, lambda: model_drift(model, step.model, options.observed))
    shown = [
        f"{name}=None" if port == RESET else name
        for name, port in zip(arguments, ports, strict=True)
    ]
    returned = f"({', '.join(outputs)})" if len(outputs) > 1 else outputs[0]
    return replace(
        written,
        inputs={name: written.inputs[name] for name in inputs},
        details={"forward": f"forward({', '.join(shown)}) -> {returned}"},
    )


def _with_numbers(step: FileStep, inputs: list[str]) -> FileStep:
    """The same Step, with names that are safe in the source code that torch writes."""
    usual = {new: old for old, new in step.names.items()}
    names = {usual[name]: f"input_{number}" for number, name in enumerate(inputs)}
    names |= {name: f"output_{number}" for number, name in enumerate(step.results)}
    return FileStep(step.model, replace(step.options, rename=names))


def _numbered(feeds: Inputs, inputs: list[str]) -> Tensors:
    return {f"input_{number}": feeds[name] for number, name in enumerate(inputs)}


def _identifiers(names: Iterable[str]) -> list[str]:
    found: list[str] = []
    reserved = {"self", "torch", "inf", "nan", "device", *keyword.kwlist, *vars(builtins)}
    for name in names:
        word = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        while word in found or word in reserved:
            word += "_"
        found.append(word)
    return found


def _or_no_reset(reset: Optional[Tensor], like: Tensor) -> Tensor:  # noqa: UP045
    if reset is None:
        return torch.zeros([like.size(0)], dtype=torch.bool, device=like.device)
    return reset


def _scriptable(
    program: torch.export.ExportedProgram, arguments: list[str], resets: bool
) -> fx.GraphModule:
    source, graph = program.module(), fx.Graph()
    given = [graph.placeholder(name, Tensor) for name in arguments[: len(arguments) - resets]]
    if resets:
        reset = graph.placeholder(arguments[-1], Optional[Tensor], None)  # noqa: UP045
        given.append(graph.call_function(_or_no_reset, (reset, given[0])))
    values: dict[fx.Node, Any] = {}
    for node, x in zip(source.graph.find_nodes(op="placeholder"), given, strict=True):
        # C++ makes float32 or float64 tensors as it pleases.
        dtype = node.meta["val"].dtype
        values[node] = graph.call_method("to", (x, dtype)) if dtype.is_floating_point else x
    for node in source.graph.nodes:
        operator = getattr(node.target, "overloadpacket", None)
        if node.op == "output":
            results = tuple(values[result] for result in node.args[0])
            graph.output(results if len(results) > 1 else results[0])
        elif operator is not None:
            if not node.target.name().startswith(_CHECKS):
                values[node] = _call(graph, node, values)
        elif node.op in ("get_attr", "call_function"):
            values[node] = graph.node_copy(node, values.__getitem__)
            values[node].type = None
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    return fx.GraphModule(source, graph, "Policy")


def _call(graph: fx.Graph, node: fx.Node, values: dict[fx.Node, Any]) -> fx.Node:
    """TorchScript picks an operator's overload itself."""
    operator = getattr(node.target, "overloadpacket")  # noqa: B009
    if operator.__name__ in _OLD_NAMES:
        operator = getattr(torch.ops.aten, _OLD_NAMES[operator.__name__])
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return graph.call_function(operator, args, dict(kwargs))


TORCHSCRIPT = Format(("float32", "bfloat16", "float16"), _write, ("outputs", "rename", "batch"))
