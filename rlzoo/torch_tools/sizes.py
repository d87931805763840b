"""Learning a model's size before allocating it."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from rlzoo.torch_tools.hooks import watching
from rlzoo.torch_tools.tensors import Inputs, Tensors


@contextmanager
def layer_widths(model: nn.Module, batch: int) -> Iterator[list[int]]:
    """Collect how many values each layer gives for one batch element, in a call on this batch."""
    widths: list[int] = []

    def record(name: str, result: Any) -> None:
        if isinstance(result, torch.Tensor) and result.shape[:1] == (batch,):
            widths.append(result.numel() // batch)

    with watching(model, leave=record):
        yield widths


def weight_bytes(module: nn.Module) -> int:
    """The size of its parameters and buffers, each counted once."""
    tensors = itertools.chain(distinct_parameters(module).values(), module.buffers())
    return sum(count_values(tensor) * tensor.element_size() for tensor in tensors)


def count_parameters(module: nn.Module) -> int:
    return sum(map(count_values, distinct_parameters(module).values()))


def distinct_parameters(module: nn.Module, left_out: Collection[str] = ()) -> Tensors:
    """Its weights by name, each once, with those that quantising packed away."""
    own = {name: p for name, p in module.named_parameters() if name not in left_out}
    views = views_among(own)
    return {name: p for name, p in own.items() if name not in views} | packed_parameters(module)


def views_among(parameters: Inputs) -> dict[str, str]:
    """Each parameter that lies in the memory of another, with the name of that one."""
    by_storage: dict[torch.UntypedStorage, list[str]] = {}
    for name, p in parameters.items():
        if type(p) is nn.Parameter and p.layout == torch.strided and p.numel():
            by_storage.setdefault(p.untyped_storage(), []).append(name)
    views = {}
    for names in by_storage.values():
        # Of two that are equally large, the one that is trained owns the memory.
        names.sort(key=lambda name: (-parameters[name].numel(), not parameters[name].requires_grad))
        for number, name in enumerate(names):
            owners = (n for n in names[:number] if _covers(parameters[n], parameters[name]))
            if (owner := next(owners, None)) is not None:
                views[name] = owner
    return views


def _covers(whole: torch.Tensor, part: torch.Tensor) -> bool:
    def span(x: torch.Tensor) -> range:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return range(x.storage_offset(), x.storage_offset() + last + 1)

    outer, inner = span(whole), span(part)
    return len(outer) == whole.numel() and inner[0] in outer and inner[-1] in outer


def packed_parameters(module: nn.Module) -> Tensors:
    """The weights of torch's quantised layers, which keep them in objects of their own."""
    found: dict[str, Any] = {}
    for path, layer in module.named_modules():
        if not any(".quantized." in kind.__module__ for kind in type(layer).__mro__):
            continue
        for kind in ("weight", "bias"):
            # A recurrent layer has several of each kind, and any other layer at most one.
            if hasattr(layer, f"get_{kind}"):
                own = getattr(layer, f"get_{kind}")()
            else:
                own = {kind: read()} if callable(read := getattr(layer, kind, None)) else {}
            found |= {f"{path}.{name}".lstrip("."): x for name, x in own.items()}
    return {name: x.detach() for name, x in found.items() if x is not None}


def count_values(tensor: torch.Tensor) -> int:
    """The number of values. It is 0 for the parameter of a lazy layer that has not run."""
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel()
