"""Reading a training checkpoint of torch.save whose other objects stay inert."""

import io
import pickle
import warnings
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import torch

from rlzoo.checkpoints.containers import open_zip
from rlzoo.errors import RlzooError

# The start of torch.save's format from before it was a zip file, after the pickle's protocol.
_OLD_FORMAT = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"


class Inert:
    """In place of any class or function that a file names. It only keeps what it is handed."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert()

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
        return type("Inert", (Inert,), {})


def read_training_file(data: bytes) -> Any:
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
