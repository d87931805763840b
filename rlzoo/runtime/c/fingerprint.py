"""What a Step computes, from one call of it. That takes milliseconds, and an export seconds."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlzoo.runtime.snapshot import named_weights
from rlzoo.runtime.step import Step
from rlzoo.torch_tools.copies import attribute_tensors
from rlzoo.torch_tools.modes import eagerly, running, without_validation
from rlzoo.torch_tools.tensors import Inputs, Tensors

_LEAVING_TORCH = {
    *("numpy", "tolist", "item", "equal", "allclose", "is_nonzero"),
    *("__array__", "__bool__", "__float__", "__int__", "__index__", "__dlpack__"),
}
# For each product, the argument whose last axis is summed over.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


@dataclass(frozen=True)
class Fingerprint:
    #: The same for two Steps that differ only in their weights' values. None if values leave
    #: torch, where what becomes of them cannot be seen.
    digest: str | None
    #: About how many multiplications and other operations on one value a call takes.
    work: int
    #: The tensors that it reads from plain attributes, which compiled code holds as constants.
    attributes: list[str]
    results: Tensors


class _Operations(TorchDispatchMode):
    """Writes down each operation, with a tensor as its origin or, failing that, as its content."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lines: list[str] = []
        self.work = 0
        #: The ids of the tensors that are neither given, nor weights, nor results.
        self.constants: set[int] = set()
        # It holds each tensor, or a later one could take its id.
        self._labels: dict[int, tuple[Tensor, str]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch's hook for a mode that need not import torch._dynamo, which takes a second."""
        return False

    def label(self, x: Tensor, origin: str) -> None:
        # A weight may have several names, and an operation may change a tensor in place.
        earlier = self._labels.get(id(x), (x, ""))[1]
        self._labels[id(x)] = x, f"{earlier}{origin!r}{x.dtype}{tuple(x.shape)}"

    def text(self, value: Any) -> str:
        if isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, list | tuple):
            return f"[{','.join(map(self.text, value))}]"
        if not isinstance(value, Tensor):
            return repr(value)
        if id(value) not in self._labels:
            self.constants.add(id(value))
            content = value.detach().to_dense().flatten().clone().view(torch.uint8).numpy()
            self.label(value, hashlib.sha256(content.tobytes()).hexdigest())
        return self._labels[id(value)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            self.lines.append(f"{func}{self.text([args, kwargs])}")
            result = func(*args, **kwargs or {})
            name, parts = func.__name__.partition(".")[0], result
            parts = parts if isinstance(parts, list | tuple) else [parts]
            for number, x in enumerate(part for part in parts if isinstance(part, Tensor)):
                self.label(x, f"{len(self.lines)}.{number}")
                depth = args[_PRODUCTS[name]].shape[-1] if name in _PRODUCTS else 1
                self.work += 0 if func.is_view else x.numel() * depth
            if "rnn" in name:
                self.work += math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel())
            if "convolution" in name:
                self.work += result.numel() * args[1][0].numel()
        return result


class _Exits(TorchFunctionMode):
    taken = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.taken |= getattr(func, "__name__", "") in _LEAVING_TORCH
        return func(*args, **kwargs or {})


def fingerprint(step: Step, feeds: Inputs) -> Fingerprint:
    operations, exits = _Operations(), _Exits()
    feeds = {name: x.clone() for name, x in feeds.items()}
    for name, x in (*feeds.items(), *named_weights(step).items()):
        operations.label(x, name)
    ports = operations.text(feeds)
    held = {
        f"{path}.{name}".lstrip("."): x
        for path, module in step.model.named_modules()
        for name, x in attribute_tensors(module)
    }
    with running(step.model.name), torch.no_grad(), eagerly(), without_validation():
        with exits, operations:
            results = step(feeds)
        record = "\n".join([ports, *operations.lines, operations.text(results)])
    digest = None if exits.taken else hashlib.sha256(record.encode()).hexdigest()
    read = [name for name, x in held.items() if id(x) in operations.constants]
    return Fingerprint(digest, operations.work, read, results)
