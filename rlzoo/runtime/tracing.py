"""A Step as a torch.export program or an ONNX graph."""

import contextlib
import io
import logging
import threading
import warnings
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rlzoo import limits
from rlzoo.blame import blame
from rlzoo.errors import RlzooError, first_line, require_extra
from rlzoo.progress import working
from rlzoo.runtime.onnx_exporter import USUAL_OPSET, onnx_program
from rlzoo.runtime.scans import marked_round, roll_up
from rlzoo.runtime.snapshot import named_weights
from rlzoo.runtime.step import Step
from rlzoo.torch_tools.copies import shallow_copy
from rlzoo.torch_tools.loops import first_round, loops_run_by
from rlzoo.torch_tools.modes import process_wide, without_validation
from rlzoo.torch_tools.sizes import weight_bytes
from rlzoo.torch_tools.tensors import Inputs

if TYPE_CHECKING:
    import onnx

ONNX_MODULES = ("onnx", "onnxruntime", "onnxscript")
# How the Step's tensors are named among a graph's initialisers.
WEIGHT_PREFIX = "step."
_LEAST_ONNXSCRIPT = "0.6"
# What torch's errors say, and what a model must then do.
_ADVICE = {
    ("data-dependent", "DataDependent"): "A step must not branch on tensor values.",
    (".numpy()", "__array__"): "A step must not call NumPy.",
    ("Constraints violated",): "A step must use x.shape[0] for the batch size, not len(x).",
}
# torch.export keeps the trace that it is making in globals.
_one_at_a_time = threading.Lock()


class _Positional(nn.Module):
    """ONNX has lists of inputs and outputs where a Step has dicts."""

    def __init__(self, step: Step, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.step = step
        self.inputs = inputs
        self.outputs = outputs

    def forward(self, values: list[Tensor]) -> list[Tensor]:
        result = self.step(dict(zip(self.inputs, values, strict=True)))
        return [result[name] for name in self.outputs]


def to_program(step: Step, feeds: Inputs, free_batch: bool = True) -> torch.export.ExportedProgram:
    """For a free batch axis, the example's must be above 1."""
    batch = torch.export.Dim("batch")
    with _tracing(step, "torch.export"):
        return torch.export.export(
            for_tracing(step),
            (dict(feeds),),
            dynamic_shapes=({name: {0: batch} for name in feeds},) if free_batch else None,
        )


def to_onnx(
    step: Step,
    feeds: Inputs,
    *,
    portable: bool,
    free_batch: bool = False,
    opset: int = USUAL_OPSET,
    scans: bool = False,
) -> "onnx.ModelProto":
    """A `portable` graph is optimised as a whole. Any other keeps each weight as an initialiser
    under its own name, so that it can be replaced. Without `scans`, loops are unrolled.
    """
    _require_exporter()
    limits.within(weight_bytes(step), limits.ONNX_BYTES, "the size of an ONNX graph in bytes")
    with torch.no_grad(), loops_run_by(first_round):
        outputs = list(step(feeds))
    traceable = for_tracing(step)
    loops = loops_run_by(marked_round) if scans else contextlib.nullcontext()
    with working(f"tracing {step.model.name}"), _tracing(step, "ONNX export"), loops:
        program = onnx_program(
            _Positional(traceable, list(feeds), outputs).eval(),
            list(feeds.values()),
            free_batch,
            opset,
            input_names=list(feeds),
            output_names=outputs,
            optimize=False,
        )
        _reserve_port_names(program.model.graph)
        if not portable:
            _name_listed_weights(program.model.graph, step)
        simplify(program.model, fold_weights=portable)
        _restore_constants(program.model.graph)
        graph: onnx.ModelProto = program.model_proto
    for node in graph.graph.node:
        # These hold stack traces, with the paths of the exporting machine.
        del node.metadata_props[:]
    roll_up(graph)
    return step.model.completed(graph)


def _reserve_port_names(graph: Any) -> None:
    """The exporter lets an inner value keep its name, such as `mean`, although a port has it."""
    ports = [*graph.inputs, *graph.outputs]
    taken = {port.name for port in ports}
    inner = [*graph.initializers.values(), *(x for node in graph.all_nodes() for x in node.outputs)]
    for value in inner:
        if value.name in taken and not any(value is port for port in ports):
            value.name = f"{value.name}/{max(taken, key=len)}"


def _restore_constants(graph: Any) -> None:
    """Where one value is clipped twice, the optimiser loses the first bounds to the second."""
    for value in (x for node in graph for x in node.inputs if x and x.const_value is not None):
        if value.producer() is None and graph.initializers.get(value.name) is not value:
            while value.name in graph.initializers:
                value.name += "_"
            graph.register_initializer(value)


def for_tracing(step: Step) -> Step:
    twin = shallow_copy(step)
    twin.model = step.model.for_tracing()
    return twin


def _require_exporter() -> None:
    require_extra("onnx", "ONNX", *ONNX_MODULES)
    # It comes with onnxscript.
    from packaging.version import Version

    if Version(found := metadata.version("onnxscript")) < Version(_LEAST_ONNXSCRIPT):
        raise RlzooError(
            f"ONNX needs onnxscript {_LEAST_ONNXSCRIPT} or later, and {found} is installed.\n"
            f'Upgrade it: pip install "onnxscript>={_LEAST_ONNXSCRIPT}"'
        )


def _name_listed_weights(graph: Any, step: Step) -> None:
    """torch takes a weight for a constant where the code reaches it through a list or a dict."""

    def memory(x: Tensor) -> tuple[object, ...]:
        return (x.data_ptr(), x.dtype, x.shape, x.stride()) if x.layout == torch.strided else ()

    weights = {WEIGHT_PREFIX + name: x for name, x in named_weights(step).items()}
    names = {memory(x): name for name, x in weights.items() if memory(x)}
    for value in [value for name, value in graph.initializers.items() if name not in weights]:
        held = getattr(value.const_value, "raw", None)
        if isinstance(held, Tensor) and (name := names.get(memory(held))):
            del graph.initializers[value.name]
            if name in graph.initializers:
                value.replace_all_uses_with(graph.initializers[name])
            else:
                value.name = name
                graph.register_initializer(value)


def simplify(model: Any, *, fold_weights: bool, **limits: Any) -> None:
    """onnxscript's optimiser on an onnx-ir model, kept from what it would get wrong.

    It takes `x + 1e-8` and `x * 0.99999` for x. It also folds weights and merges equal ones, after
    which they cannot be replaced. So it sees all those constants as inputs.
    """
    import onnx_ir.passes.common
    import onnxscript.optimizer

    graph = model.graph

    def hide(values: list[Any]) -> list[tuple[Any, Any]]:
        hidden = [(value, value.const_value) for value in values]
        for value in values:
            del graph.initializers[value.name]
            value.const_value = None
            graph.inputs.append(value)
        return hidden

    weights = [v for name, v in graph.initializers.items() if name.startswith(WEIGHT_PREFIX)]
    hidden = [] if fold_weights else hide(weights)
    onnx_ir.passes.common.InlinePass()(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, **limits)
    onnx_ir.passes.common.LiftConstantsToInitializersPass(True, size_limit=0)(model)
    hidden += hide([value for value in graph.initializers.values() if _nearly_neutral(value)])
    onnxscript.optimizer.optimize(model, **limits)
    for value, tensor in hidden:
        graph.inputs.remove(value)
        value.const_value = tensor
        if value.uses():
            graph.register_initializer(value)


def _nearly_neutral(value: Any) -> bool:
    """Whether it is one number that is close to 0 or 1, but is neither."""
    if value.const_value.size != 1 or not value.const_value.dtype.is_floating_point():
        return False
    number = float(value.const_value.numpy().item())
    return 0 < abs(number) < 1e-7 or 0 < abs(number - 1) < 1e-4


@contextlib.contextmanager
def _tracing(step: Step, what: str) -> Iterator[None]:
    try:
        with _one_at_a_time, quiet(), _traceable():
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if isinstance(cause, RlzooError):
            raise RlzooError(f"{what} failed for {step.model.name}: {cause}") from error
        said = f"{type(cause).__name__}: {cause}"
        advice = [text for signs, text in _ADVICE.items() if any(s in said for s in signs)]
        failure = f"{what} failed for {step.model.name}: {blame(cause) or first_line(cause)}"
        raise RlzooError("\n".join([failure, *advice[:1]])) from error


@contextlib.contextmanager
def _traceable() -> Iterator[None]:
    """Turn off what torch's own modules do that cannot be exported."""
    attention = torch.backends.mha
    fused = attention.get_fastpath_enabled()
    attention.set_fastpath_enabled(False)
    try:
        with without_validation():
            yield
    finally:
        attention.set_fastpath_enabled(fused)


@process_wide
@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporters warn, log and print about their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
