"""Stopping a forward pass, or the building of a model, before it takes too much memory."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlzoo import limits
from rlzoo.errors import is_out_of_memory
from rlzoo.graph.calls import TorchCall, as_in_python, identify, operands
from rlzoo.graph.operations import AFFINE

#: Passes up to this size run on real tensors, since the meta device doubles the start-up time.
SMALL_PASS = 256 * 2**20
_ALLOCATORS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


class PassTooLarge(BaseException):
    """It is no Exception, so that a user's `except Exception` does not catch it."""


class PassLimit(TorchFunctionMode):
    """Raises PassTooLarge when the block has made too many bytes of tensors, or too many calls."""

    def __init__(self, size: float, calls: float = math.inf) -> None:
        super().__init__()
        self.size, self.calls = size, calls
        self.exceeded = False

    def _spend(self, size: int, *, foreseen: int = 0) -> None:
        self.size -= size
        if self.size < foreseen or self.calls < 0:
            self.exceeded = True
            raise PassTooLarge

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = operands([args, kwargs])
        if not any(x.is_meta for x in given) and str(kwargs.get("device")) != "meta":
            self._spend(0, foreseen=4 * _values_to_come(func, args, given))
        elif func in (Tensor.unbind, torch.unbind) and given[0].numel() and self.calls < math.inf:
            return _alike_slices(*args, **kwargs)
        result = func(*args, **kwargs)
        call = TorchCall.of(func, args, kwargs, result)
        if call.results:
            self.calls -= 1
        self._spend(0 if any(x.is_meta for x in call.results) else call.new_bytes())
        return result

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        # TorchScript turns whatever is raised inside it into a RuntimeError.
        if isinstance(error, Exception) and (self.exceeded or is_out_of_memory(error)):
            raise PassTooLarge from None


def _alike_slices(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """`unbind` on the meta device, where making each of a long sequence's steps takes seconds."""
    return (input.select(dim, 0),) * input.shape[dim]


def _values_to_come(func: Any, args: Any, given: list[Tensor]) -> int:
    """About how large a result will be, for the calls whose result can dwarf their arguments."""
    name, args = as_in_python(identify(func)[0], tuple(args))
    if name in _GROWING:
        try:
            return _GROWING[name](*args)
        except (TypeError, IndexError, AttributeError):
            # Called by keyword or in a rarer form. It is then counted once it has run.
            return 0
    return _broadcast(*(x.shape for x in given)) if name in _BROADCASTING else 0


def _broadcast(*shapes: Sequence[int]) -> int:
    return math.prod(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))


def _product(*sizes: Any) -> int:
    return math.prod(map(int, sizes[0] if isinstance(sizes[0], Sequence) else sizes))


def _all_pairs(rows: Tensor, others: Tensor, *_: Any) -> int:
    """[..., n, d] with [..., m, d] -> [..., n, m]"""
    return _broadcast(rows.shape[:-2], others.shape[:-2]) * rows.shape[-2] * others.shape[-2]


def _conv(x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *_: Any) -> int:
    axes = weight.dim() - 2
    steps = stride**axes if isinstance(stride, int) else math.prod(stride)
    return int(x.numel() // max(x.shape[-axes - 1], 1) * len(weight) // steps)


_BROADCASTING = AFFINE | {"pow", "where", "eq", "lt", "gt", "le", "ge"}
_GROWING: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("empty", "zeros", "ones", "full", "rand", "randn"), _product),
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones"), lambda x, *size: _product(*size)),
    **dict.fromkeys(("repeat", "tile"), lambda x, *times: x.numel() * _product(*times)),
    # These copy an expanded tensor at its full size.
    **dict.fromkeys(("contiguous", "clone", "reshape", "flatten"), lambda x, *_: x.numel()),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _conv),
    **dict.fromkeys(
        ("matmul", "mm", "bmm"), lambda a, b: _all_pairs(a, b.mT) if b.dim() > 1 else 0
    ),
    **dict.fromkeys(("scaled_dot_product_attention", "cdist"), _all_pairs),
    **dict.fromkeys(("cat", "stack"), lambda parts, *_: sum(x.numel() for x in parts)),
    "addmm": lambda _, a, b: _all_pairs(a, b.mT),
    "linear": lambda x, weight, *_: math.prod(x.shape[:-1]) * len(weight),
    "embedding": lambda x, table, *_: x.numel() * table.shape[-1],
    "one_hot": lambda x, classes: x.numel() * classes,
    "multi_head_attention_forward": lambda q, k, v, _, heads, *rest: len(q) * len(k) * heads,
}


class BuildTooLarge(BaseException):
    """It is no Exception, so that a user's `except Exception` does not catch it."""


class BuildLimit(TorchFunctionMode):
    """Stops a build before its new tensors pass `allowed` bytes, or a sane number of tensors."""

    def __init__(self, allowed: float) -> None:
        super().__init__()
        self.left = allowed
        self.tensors = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ALLOCATORS:
            size = kwargs.get("size", args)
            size = size[0] if size and isinstance(size[0], Sequence) else size
            self.left -= 4 * math.prod(map(int, size))
            self.tensors += 1
            limits.within(self.tensors, limits.TENSORS, "the number of tensors in the model")
            if self.left < 0:
                raise BuildTooLarge
        return func(*args, **kwargs)
