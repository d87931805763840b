"""What a Step computes, from one call of it. That takes milliseconds, and an export seconds."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlzoo.graph.calls import TorchCall, identify
from rlzoo.graph.macs import count_macs
from rlzoo.graph.operations import TO_HOST, TRUTH_TESTS
from rlzoo.runtime.snapshot import named_weights
from rlzoo.runtime.step import Step
from rlzoo.runtime.tracing import for_tracing
from rlzoo.torch_tools.copies import attribute_tensors
from rlzoo.torch_tools.modes import eagerly, running, without_validation
from rlzoo.torch_tools.private import DispatchMode, without_function_modes
from rlzoo.torch_tools.tensors import Inputs, Tensors, cloned

_LEAVING_TORCH = TO_HOST | TRUTH_TESTS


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


class _Operations(DispatchMode):
    """Writes down each operation, with a tensor as its origin or, failing that, as its content."""

    supports_higher_order_operators = False

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.work = 0
        #: The ids of the tensors that are neither given, nor weights, nor results.
        self.constants: set[int] = set()
        # It holds each tensor, or a later one could take its id.
        self._labels: dict[int, tuple[Tensor, str]] = {}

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
            flat = value.detach().to_dense().flatten().clone(memory_format=torch.contiguous_format)
            content = flat.view(torch.uint8).numpy()
            self.label(value, hashlib.sha256(content.tobytes()).hexdigest())
        return self._labels[id(value)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            self.lines.append(f"{func}{self.text([args, kwargs])}")
            result = func(*args, **kwargs or {})
            call = TorchCall.of(func, args, kwargs or {}, result)
            for number, x in enumerate(call.results):
                self.label(x, f"{len(self.lines)}.{number}")
            if call.results and not func.is_view:
                self.work += count_macs(call) or sum(x.numel() for x in call.results)
        return result


class _Exits(TorchFunctionMode):
    taken = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.taken |= identify(func)[0] in _LEAVING_TORCH
        return func(*args, **kwargs or {})


def fingerprint(step: Step, feeds: Inputs) -> Fingerprint:
    if (graph := step.model.declared_graph) is None:
        return _recorded(step, feeds)
    around, rows = _recorded(for_tracing(step), feeds), len(next(iter(feeds.values())))
    work = around.work + rows * sum(operation.macs or 0 for operation in graph.operations)
    return replace(around, work=work, results=step(dict(feeds)))


def _recorded(step: Step, feeds: Inputs) -> Fingerprint:
    operations, exits = _Operations(), _Exits()
    feeds = cloned(feeds)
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
