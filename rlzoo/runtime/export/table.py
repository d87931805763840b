"""The deterministic one-step policy as one verified file."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rlzoo.catalog.registry import StrPath
from rlzoo.checkpoints import zoo_format as native
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError
from rlzoo.files import atomic_write, require_writable, user_path
from rlzoo.runtime import tracing
from rlzoo.runtime.drift import BATCH, Drift, measure_drift, model_drift
from rlzoo.runtime.export.verify import exported_feeds, verify
from rlzoo.runtime.step import DTYPES, POLICY, Step, dtype_name, example_feeds, snapshot
from rlzoo.spaces.describe import describe
from rlzoo.torch_tools.tensors import Inputs, Tensors

FORMATS = {
    ".onnx": ("float32", "float16", "int8"),
    ".pt2": ("float32", "bfloat16", "float16"),
    ".safetensors": ("float32", "bfloat16", "float16"),
}
_CPU = torch.device("cpu")
_EXAMPLE_BATCH = 3

Runner = Callable[[Inputs], Tensors]


@dataclass(frozen=True)
class Export:
    """What was written. Inputs and outputs map to their dtype and shape after the batch axis."""

    path: str
    dtype: str
    bytes: int
    inputs: dict[str, dict[str, Any]]
    outputs: dict[str, dict[str, Any]]
    #: The largest difference from eager that the check of the reloaded file found.
    max_error: float
    drift: Drift | None


def export(
    model: Model, path: StrPath, *, dtype: str = "float32", mask: bool = False, force: bool = False
) -> Export:
    """Write `.onnx`, `.pt2` or `.safetensors`. `mask` adds an `action_mask` input.

    The file takes its name only after it has been reloaded and checked.
    """
    path, dtype = user_path(path), dtype_name(dtype)
    suffix = check_destination(path, dtype, force)
    if suffix == ".safetensors":
        return _weights(model, path, dtype, mask)
    lean = snapshot(model, _CPU, dtype).for_inference()
    lean.require_policy()
    if mask and not lean.layout.logits:
        raise RlzooError(f"a mask needs discrete actions, and {model.name} has none.")
    step = Step(lean, sample=False)
    masked = mask or lean.always_masks
    feeds = exported_feeds(lean, _EXAMPLE_BATCH, masked)
    with atomic_write(path) as scratch:
        write = _write_onnx if suffix == ".onnx" else _write_program
        error = verify(write(step, feeds, scratch, dtype), lean, masked, dtype)
        drift = None if dtype == "float32" else _drift(model, lean, dtype)
    with torch.no_grad():
        ports = _ports(feeds), _ports(step(feeds))
    return Export(str(path), dtype, path.stat().st_size, *ports, error, drift)


def check_destination(path: Path, dtype: str, force: bool) -> str:
    """The format, after every refusal that needs no model."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise RlzooError(f"cannot export to {path}: the name must end in {', '.join(FORMATS)}.")
    if dtype not in FORMATS[suffix]:
        raise RlzooError(f"{suffix} cannot hold {dtype}. It takes {', '.join(FORMATS[suffix])}.")
    if path.exists() and not force:
        raise RlzooError(f"{path} exists. Choose another name, or overwrite it with --force.")
    require_writable(path)
    return suffix


def _write_onnx(step: Step, feeds: Inputs, path: Path, dtype: str) -> Runner:
    graph = tracing.to_onnx(step, feeds, portable=True)
    graph = tracing.quantised(graph) if dtype == "int8" else graph
    model = step.model
    for key, space in (("obs", model.obs_space), ("act", model.act_space)):
        graph.metadata_props.add(key=f"rlzoo.{key}", value=describe(space))
    path.write_bytes(graph.SerializeToString())
    return _onnx_runner(str(path))


def _onnx_runner(graph: bytes | str) -> Runner:
    session = tracing.session(graph)
    names = [output.name for output in session.get_outputs()]

    def run(feeds: Inputs) -> Tensors:
        arrays = {used.name: feeds[used.name].numpy() for used in session.get_inputs()}
        return dict(zip(names, map(torch.from_numpy, session.run(None, arrays)), strict=True))

    return run


def _write_program(step: Step, feeds: Inputs, path: Path, dtype: str) -> Runner:
    # torch writes the names into source code, unescaped.
    if unfit := [name for name in feeds if set(name) & set("'\"\\\n")]:
        raise RlzooError(
            f"a .pt2 file cannot have an input named {unfit[0]!r}. Rename the key so that it has "
            "no quote, backslash or line break, or export to .onnx."
        )
    # Through memory, since torch's own writer reports a full disk by aborting the process.
    content = io.BytesIO()
    torch.export.save(tracing.to_program(step, feeds), content)
    path.write_bytes(content.getvalue())
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        module = torch.export.load(file).module()
    return lambda feeds: module(dict(feeds))


def _weights(model: Model, path: Path, dtype: str, mask: bool) -> Export:
    if mask:
        raise RlzooError("--mask has no effect on .safetensors: a loaded model always takes masks.")
    native.save(model, path, dtype=dtype)
    drift = None
    if dtype != "float32" and model.acts:
        # A loaded model computes in float32, on the rounded parameters.
        rounded = snapshot(model, _CPU, "float32")
        for parameter in rounded.parameters():
            parameter.copy_(parameter.to(DTYPES[dtype]))
        drift = model_drift(model, rounded)
    return Export(str(path), dtype, path.stat().st_size, {}, {}, 0.0, drift)


def _drift(model: Model, lean: Model, dtype: str) -> Drift:
    if dtype != "int8":
        return model_drift(model, lean)
    step = Step(lean, sample=False, expose=True)
    graph = tracing.to_onnx(step, example_feeds(lean, BATCH), portable=False)
    run = _onnx_runner(tracing.quantised(graph).SerializeToString())
    return measure_drift(model, BATCH, lambda feeds: run(feeds)[POLICY], {})


def _ports(tensors: Inputs) -> dict[str, dict[str, Any]]:
    return {
        name: {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape[1:])}
        for name, value in tensors.items()
    }
