"""Reading a training checkpoint of torch.save whose other objects stay inert."""

import io
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rlzoo import limits
from rlzoo.checkpoints.containers import checked_tensors, open_zip
from rlzoo.errors import RlzooError, first_line, shorten
from rlzoo.files import read_bytes
from rlzoo.torch_tools.tensors import Tensors

# The start of torch.save's format from before it was a zip file, after the pickle's protocol.
_OLD_FORMAT = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"


class _Inert:
    """In place of any class or function that a file names. It only keeps what it is handed."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: Any) -> None:
        vars(self)["state"] = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("state", {})[key] = value

    def extend(self, items: Any) -> None:
        pass

    append = add = extend


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> torch.Tensor:
    dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage.dtype)
    # Unlike set_ with a shape, as_strided refuses a view that leaves its storage.
    return torch.empty(0, dtype=dtype).set_(storage.untyped()).as_strided(shape, strides, offset)


# Python's own, since the compiled one allocates its memo as the file tells it to.
class _Unpickler(pickle._Unpickler):
    def load(self) -> Any:
        # For a module saved whole, torch would compare sources and might write a patch file.
        load_storage = self.persistent_load
        vars(self)["persistent_load"] = lambda saved: (
            load_storage(saved) if saved[0] == "storage" else saved[1]
        )
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        """Each callable is made anew, so that a file that sets its attributes changes nothing."""
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return SimpleNamespace(dtype=torch.uint8)
        if (module, name) == ("collections", "OrderedDict"):
            return lambda items=(): OrderedDict(items)
        if module == "torch._utils" and name.startswith("_rebuild_tensor"):
            return lambda *arguments: _tensor(*arguments)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *rest: tensor
        return type("Inert", (_Inert,), {})


def _unpickled(data: bytes) -> Any:
    """Its tensors, dicts, lists and plain values. Nothing that it names is imported or called."""
    if data.startswith(b"PK"):
        # By the bytes, as zip readers can disagree, and torch would run what its own reader finds.
        if b"/constants.pkl" in data:
            raise RlzooError("it is TorchScript, which is code. Save the state dict instead.")
        with open_zip(io.BytesIO(data)) as archive:
            known = any(name.endswith("/data.pkl") for name in archive.namelist())
    else:
        known = data.startswith(b"\x80") and _OLD_FORMAT in data[:32]
    if not known:
        raise RlzooError("it is neither a file of torch.save nor a .safetensors file.")
    inert = SimpleNamespace(
        __name__="inert",
        Unpickler=_Unpickler,
        load=lambda file, **options: _Unpickler(file, **options).load(),
    )
    # weights_only refuses the whole file for one Namespace; this unpickler admits less than it.
    with warnings.catch_warnings(action="ignore"):
        return torch.load(io.BytesIO(data), "cpu", inert, weights_only=False)


def read_tensors(path: Path) -> Tensors:
    """Its tensors by their dotted paths, without those of optimisers."""
    data = read_bytes(path, limits.CHECKPOINT_BYTES)
    try:
        content = safetensors.torch.load(data) if data[8:9] == b"{" else _unpickled(data)
        tensors = checked_tensors(dict(_named(content, (), set())))
    except RlzooError as error:
        raise RlzooError(f"cannot read {path}: {error}") from error
    except Exception as error:
        told = shorten(first_line(error), 120)
        raise RlzooError(f"cannot read {path}: it is cut short or damaged ({told}).") from error
    if not tensors:
        raise RlzooError(f"{path} holds no state dict.")
    return tensors


def _named(value: Any, path: tuple[str, ...], barren: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor by its dotted path. `barren` has what is being read or has no tensor."""
    if isinstance(value, Tensor):
        yield ".".join(path), value
        return
    if id(value) in barren or len(path) > limits.CHECKPOINT_DEPTH:
        return
    barren.add(id(value))
    count = 0
    for key, child in _children(value):
        for item in _named(child, (*path, str(key)), barren):
            count += 1
            limits.within(count, limits.TENSORS, "its number of tensors")
            yield item
    if count:
        barren.remove(id(value))


def _children(value: Any) -> list[tuple[Any, Any]]:
    content = vars(value).get("state") if isinstance(value, _Inert) else value
    if isinstance(content, list | tuple):
        return list(enumerate(content))
    if not isinstance(content, dict) or "param_groups" in content:
        return []
    if "_modules" not in content:
        return [(key, child) for key, child in content.items() if isinstance(key, str | int)]
    # A module that was saved whole.
    unsaved = content.get("_non_persistent_buffers_set")
    unsaved = unsaved if isinstance(unsaved, set) else ()
    parts = (content.get(name, {}) for name in ("_parameters", "_buffers", "_modules"))
    return [(key, child) for part in parts for key, child in part.items() if key not in unsaved]
