"""The back ends by name, and which of them can run where."""

import torch

from rlzoo.c_model.model import CModel
from rlzoo.contract.model import Model
from rlzoo.errors import RlzooError, choose, installed, require_extra
from rlzoo.runtime.backends.compiled import Compiled
from rlzoo.runtime.backends.cuda_graph import CudaGraph
from rlzoo.runtime.backends.eager import Eager
from rlzoo.runtime.backends.native import Native
from rlzoo.runtime.backends.onnx import Onnx
from rlzoo.runtime.backends.own_code import OwnCode
from rlzoo.runtime.backends.own_graph import CompiledGraph, OwnGraph
from rlzoo.runtime.backends.program import Program

AUTO = "auto"
BACKENDS: dict[str, type[Program]] = {
    "eager": Eager,
    "onnx": Onnx,
    "native": Native,
    "compile": Compiled,
    "cudagraph": CudaGraph,
}
# `auto` takes the first that works. It times none, since a busy machine would sway that.
_FASTEST_FIRST = ("cudagraph", "native", "onnx", "eager")
#: The back ends of a model that declares its graph. The first is the one that `auto` takes.
_FOR_GRAPHS: dict[str, type[Program]] = {"onnx": OwnGraph, "eager": Eager, "native": CompiledGraph}
#: The same for a .c file, whose eager steps run in a process of its own.
_FOR_C: dict[str, type[Program]] = {"eager": Eager, "native": OwnCode}


def program_type(name: str, model: Model, dtype: str = "float32") -> type[Program]:
    if name not in (able := _backends_of(model)):
        model.require_torch(f"run by the {name} back end")
    if dtype != "float32" and able[name] is not CompiledGraph:
        model.require_torch(f"run in {dtype} by the {name} back end")
    return able[name]


def _backends_of(model: Model) -> dict[str, type[Program]]:
    if model.declared_graph is None:
        return BACKENDS
    return _FOR_C if isinstance(model, CModel) else _FOR_GRAPHS


def backend_name(name: str) -> str:
    return choose("back end", name, (AUTO, *BACKENDS))


def candidates(device: torch.device, dtype: str, model: Model | None = None) -> list[str]:
    """What `auto` tries, in order. If none can run, the one that is best placed to say why."""
    if model is not None and model.declared_graph is not None:
        return list(_backends_of(model))[:1]
    able = [name for name in _FASTEST_FIRST if dtype in BACKENDS[name].dtypes]
    usable = [
        name
        for name in able
        if _runs_on(backend := BACKENDS[name], device)
        if installed(*backend.modules) and not backend.lacks()
    ]
    return usable or able[-1:]


def require_usable(name: str, device: torch.device, dtype: str) -> None:
    name = candidates(device, dtype)[0] if name == AUTO else name
    backend = BACKENDS[name]
    others = [other for other in _with_dtype(dtype) if _runs_on(BACKENDS[other], device)]
    if not others:
        able = _with_dtype(dtype)[0]
        raise RlzooError(f"{dtype} needs the {able} back end, on {_places(BACKENDS[able])}.")
    if not _runs_on(backend, device):
        raise RlzooError(
            f"the {name} back end needs {_places(backend)}. On {device.type} use {_either(others)}."
        )
    if dtype not in backend.dtypes:
        raise RlzooError(f"{dtype} needs the {_either(others)} back end; {name} has no {dtype}.")
    require_extra(backend.extra, f"the {name} back end", *backend.modules)
    if lack := backend.lacks():
        raise RlzooError(f"the {name} back end cannot run: {lack}.")


def require_live(name: str) -> None:
    if name != AUTO and not BACKENDS[name].reads_live:
        able = [other for other, backend in BACKENDS.items() if backend.reads_live]
        raise RlzooError(
            f"the {name} back end runs on its own copy of the weights, so it cannot be live. "
            f"Use {_either([AUTO, *able])}."
        )


def why_only_acting(name: str, dtype: str) -> str | None:
    """Why this cannot run a whole model over sequences, or None if it can."""
    if name == AUTO or BACKENDS[name].only_acts:
        return f"the {name} back end only acts"
    return None if dtype in BACKENDS[name].dtypes else f"{dtype} only acts"


def _with_dtype(dtype: str) -> list[str]:
    return [name for name, backend in BACKENDS.items() if dtype in backend.dtypes]


def _runs_on(backend: type[Program], device: torch.device) -> bool:
    return backend.devices is None or device.type in backend.devices


def _places(backend: type[Program]) -> str:
    kinds = backend.devices or ()
    return _either(["the CPU" if kind == "cpu" else f"a {kind.upper()} device" for kind in kinds])


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
